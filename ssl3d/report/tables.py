"""Encoder × pretext tables, one for each protocol and metric, and what can be concluded from them."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from ssl3d.report.arms import Arm, Label
from ssl3d.report.effects import Effect, effects
from ssl3d.report.intervals import Contrast, Interval, Sample, Scores, bare, difference, intervals
from ssl3d.report.scoring import Leak, Scoring
from ssl3d.report.study import Protocol, Study
from ssl3d.report.sweeps import Sweep, sweeps_among, tuned_protocols
from ssl3d.report.theses import Published, published
from ssl3d.runs.naming import grouped
from ssl3d.runs.shape_scores import MODEL, SURFELS, TWIN

RISK = 0.05
"""The chance that any interval of one kind, anywhere in a report, misses its truth."""
_MOST_COLUMNS = 7
_DETAILS = ("miou_", "miou.", "iou_", "silhouette_", "accuracy_std")


@dataclass(eq=False)
class Cell:
    """One arm's score in a table."""

    arm: Arm
    lacking: list[str]
    """The states of the seeds that have no score yet."""
    sample: Sample | None = None
    """The score over the seeds, or None while no seed has one."""
    whole: Sample | None = None
    """The score on the whole test split, which differs where leaked shapes are left out."""
    twin: Sample | None = None
    gain: Interval | None = None
    """The gain over the twin in a frozen task, and over the from-scratch control in any other."""
    over_floor: Interval | None = None
    seen: int = 0
    """The number of test shapes that were in the arm's pretraining data."""
    is_unchecked: bool = False
    """Whether it may have seen more, since the check for leaks was not made for every seed."""
    collapsed: int = 0
    thesis: Published | None = None


class Row(NamedTuple):
    label: Label
    controls: list[Cell]
    """The untrained arms. There are several where the pretexts differ in pooling or in points."""
    cells: dict[Label, Cell]


class Subtable(NamedTuple):
    """The rows of one pretraining dataset, under as many columns as fit a screen or a page."""

    dataset: str
    columns: tuple[Label, ...]
    rows: list[Row]

    def title(self, before_dataset: str) -> str:
        if any(cell.arm.is_given for row in self.rows for cell in row.cells.values()):
            return f"the model {self.dataset}"
        return "no pretraining" if self.dataset == "none" else f"{before_dataset} {self.dataset}"


class Floor(NamedTuple):
    """The best score that needs no training."""

    name: str
    sample: Sample


@dataclass(eq=False)
class Table:
    """One metric of one protocol for every arm, with the conclusions but not the scores by shape."""

    protocol: Protocol
    metric: str
    leak: Leak | None
    cells: dict[Arm, Cell] = field(default_factory=dict)
    sweeps: list[Sweep] = field(default_factory=list)
    floor: Floor | None = None
    surfels: Sample | None = None
    leader: Cell | None = None
    """The highest cell, unless it is one of a method's settings that validation has not chosen among."""
    leads: dict[Arm, Interval] = field(default_factory=dict)
    """How far the leader is ahead of each other cell."""
    effects: list[Effect] = field(default_factory=list)
    """The effects among the cells of the usual budget. Longer training must not pass for a better level."""

    @cached_property
    def shown(self) -> list[Arm]:
        """The arms in the table itself, with their controls. Validation has passed over the others."""
        passed_over = {arm for x in self.sweeps if x.chosen for arm in x.validation if arm is not x.chosen}
        kept = [arm for arm in _own_rows(self.cells) if arm not in passed_over]
        return list(dict.fromkeys([*kept, *(arm.control for arm in kept if arm.control in self.cells)]))

    @cached_property
    def scored(self) -> list[Cell]:
        return [self.cells[arm] for arm in self.shown if self.cells[arm].sample]

    @cached_property
    def ranked(self) -> list[Cell]:
        """The cells that conclusions are drawn from. Those of earlier code or data are only shown."""
        return [cell for cell in self.scored if not cell.arm.is_outdated] or self.scored

    @cached_property
    def pretrained(self) -> list[Cell]:
        return [cell for cell in self.ranked if not cell.arm.is_control]

    @cached_property
    def undecided(self) -> set[Arm]:
        """The arms of the sweeps that lack validation scores, and controls that differ because those do."""
        arms = {arm for sweep in self.sweeps if not sweep.chosen for arm in sweep.validation}
        decided = {arm.control for arm in self.shown if arm not in arms}
        return arms | {
            x.control for x in arms if x.control and x.control not in decided and x.encoder.settings
        }

    @cached_property
    def chosen(self) -> set[Arm]:
        return {sweep.chosen for sweep in self.sweeps if sweep.chosen}

    @cached_property
    def _namesakes(self) -> Counter[tuple[str, str, str]]:
        return Counter(arm.names for arm in _own_rows(self.shown))

    def place(self, arm: Arm) -> tuple[Label, Label]:
        """Return an arm's row and column. They name its settings only where it has a namesake."""
        if self._namesakes[arm.names] > 1:
            return arm.encoder.plus(arm.variant), arm.pretext
        return Label(arm.encoder.name), Label(arm.pretext.name)

    def remark(self, arm: Arm) -> str:
        """Return the settings that tell an arm from others, unless its row and column name them."""
        told = "" if self._namesakes[arm.names] > 1 and not arm.is_control else arm.differences
        return ", ".join(filter(None, [told, self.protocol.choices.get(arm)]))

    @cached_property
    def columns(self) -> list[Label]:
        return sorted({self.place(arm)[1] for arm in self.shown if not arm.is_control})

    @cached_property
    def subtables(self) -> list[Subtable]:
        """The table in pieces, from the smallest pretraining dataset to the largest."""
        groups, subtables = self._rows_by_dataset(), []
        for start in range(0, len(self.columns) or 1, _MOST_COLUMNS):
            columns = tuple(self.columns[start : start + _MOST_COLUMNS])
            for dataset, rows in groups.items():
                filled = [x for x in rows if x.cells.keys() & set(columns) or not (x.cells or start)]
                subtables += [Subtable(dataset, columns, filled)] if filled else []
        return subtables

    def _rows_by_dataset(self) -> dict[str, list[Row]]:
        arms = _own_rows(self.shown)
        arms.sort(
            key=lambda x: (
                x.is_control,
                x.is_given,
                "init" in x.settings,
                x.settings.get("data.shapes") or 0,
                x.dataset,
                self.place(x),
            )
        )
        return {
            dataset: [self._row(*row) for row in grouped(members, lambda arm: self.place(arm)[0]).items()]
            for dataset, members in grouped(arms, lambda arm: arm.dataset).items()
        }

    def _row(self, label: Label, arms: list[Arm]) -> Row:
        controls = {arm if arm.is_control else arm.control for arm in arms}
        shown = sorted((self.cells[x] for x in controls if x in self.cells), key=lambda x: str(x.arm))
        return Row(label, shown, {self.place(arm)[1]: self.cells[arm] for arm in arms if not arm.is_control})

    @property
    def example(self) -> Cell:
        """The cell whose pictures and details are shown."""
        return self.leader or next(cell for cell in self.cells.values() if cell.sample)

    @property
    def rivals(self) -> list[Arm]:
        """The arms that cannot be told from the leader."""
        return [arm for arm, lead in self.leads.items() if not lead.is_positive]

    @property
    def clearing(self) -> list[Cell]:
        """The cells that are above the floor by more than their noise."""
        return [cell for cell in self.pretrained if cell.over_floor and cell.over_floor.is_positive]

    @cached_property
    def shared_seeds(self) -> int | None:
        """The number of seeds, if all cells have the same."""
        counts = {cell.sample.seeds for cell in self.scored if cell.sample}
        return counts.pop() if len(counts) == 1 else None

    @cached_property
    def usual_budget(self) -> str:
        """The commonest budget, if the table has several."""
        budgets = Counter(filter(None, map(budget, self.shown)))
        return budgets.most_common(1)[0][0] if len(budgets) > 1 else ""

    def odd_budget(self, arm: Arm) -> str:
        """Return the arm's budget, if that is not the usual one."""
        return budget(arm) if self.usual_budget not in ("", budget(arm)) else ""

    @cached_property
    def is_detail(self) -> bool:
        """Whether it is too fine for a table on the page."""
        return self.metric.startswith(_DETAILS)

    @cached_property
    def is_percent(self) -> bool:
        return not self.metric.startswith("silhouette")

    def text(self, value: float, sign: str = "") -> str:
        return f"{100 * value:{sign}z.1f}" if self.is_percent else f"{value:{sign}z.3f}"


def tables_of(study: Study) -> list[list[Table]]:
    """Return each protocol's tables, led by the metric by which its task is usually judged."""
    protocols = [*study.protocols, *tuned_protocols(study.protocols)]
    protocols.sort(key=lambda protocol: protocol.is_validation)
    metrics = {
        x: list({metric: None for outcome in x.outcomes for metric in outcome.scores}) for x in protocols
    }
    risk = RISK / max(1, sum(not name.startswith(_DETAILS) for names in metrics.values() for name in names))
    sections = []
    for protocol in protocols:
        scoring = Scoring(protocol, study.problems)
        sections.append([_table(scoring, metric, risk) for metric in metrics[protocol]])
    return [tables for tables in sections if tables]


def _table(scoring: Scoring, metric: str, risk: float) -> Table:
    protocol = scoring.protocol
    scores, twins = (
        scoring.scores(metric, MODEL),
        scoring.scores(metric, TWIN) if protocol.example.is_frozen else {},
    )
    table = Table(protocol, metric, scoring.leak(metric))
    reads_test_shapes = protocol.reads_test_shapes
    for arm in {**protocol.done, **protocol.lacking}:
        cell = table.cells[arm] = Cell(arm, protocol.lacking.get(arm, []))
        if arm in scores:
            outcomes = [protocol.done[arm][seed] for seed in scores[arm].values]
            cell.sample, cell.whole = scores[arm].sample, Sample.of([x.scores[metric] for x in outcomes])
            cell.twin = twins[arm].sample if arm in twins else None
            cell.seen = max(outcome.result.get("seen_shapes", 0) for outcome in outcomes)
            needs_check = reads_test_shapes and not arm.is_control
            cell.is_unchecked = needs_check and any("seen_shapes" not in x.result for x in outcomes)
            cell.collapsed = sum(bool(arm.runs[seed].result.get("collapsed")) for seed in scores[arm].values)
            cell.thesis = published(arm, outcomes[0], metric)

    if reads_test_shapes:
        table.sweeps = sweeps_among(_own_rows(table.cells), protocol, metric)
    controls = {arm: scores[arm.control] for arm in scores if arm.control in scores}
    baselines = twins if protocol.example.is_frozen else controls
    pairs = {arm: difference(scores[arm], x) for arm, x in baselines.items() if arm in scores}
    gains = {arm: bare(x) for arm, x in pairs.items()} if table.is_detail else _intervals(pairs, risk)
    for arm, gain in gains.items():
        table.cells[arm].gain = gain
    if not table.is_detail and table.scored:
        if protocol.example.is_frozen:
            _set_floor(table, scores, twins, scoring.surfels(metric), risk)
        _set_leader(table, scores, risk)
        alike = [x.arm for x in table.pretrained if x.arm.is_pretrained and not table.odd_budget(x.arm)]
        table.effects = effects([(arm.names, scores[arm]) for arm in alike], risk)
    return table


def _set_floor(
    table: Table, scores: dict[Arm, Scores], twins: dict[Arm, Scores], surfels: Scores | None, risk: float
) -> None:
    earlier = {cell.arm for cell in table.scored} - {cell.arm for cell in table.ranked}
    untrained = {SURFELS: surfels} if surfels else {}
    untrained |= {str(arm): x for arm, x in scores.items() if arm.is_control and arm not in earlier}
    untrained |= {
        f"the twin of {arm}": x
        for arm, x in twins.items()
        if arm not in earlier and "init" not in arm.settings
    }
    if untrained:
        name, floor = max(untrained.items(), key=lambda pair: pair[1].sample.mean)
        table.floor, table.surfels = Floor(name, floor.sample), surfels.sample if surfels else None
        over = {arm: [(1.0, x), (-1.0, floor)] for arm, x in scores.items() if not arm.is_control}
        for arm, interval in _intervals(over, risk).items():
            table.cells[arm].over_floor = interval


def _set_leader(table: Table, scores: dict[Arm, Scores], risk: float) -> None:
    best = max(table.ranked, key=lambda cell: scores[cell.arm].sample.mean)
    if best.arm not in table.undecided:
        leads = {x.arm: difference(scores[best.arm], scores[x.arm]) for x in table.ranked if x is not best}
        # Any cell might have come first, so every pair of cells counts as a comparison.
        table.leader, table.leads = best, _intervals(leads, 2 * risk / len(table.ranked))


def _intervals(contrasts: Mapping[Arm, Contrast], risk: float) -> dict[Arm, Interval]:
    """Share the `risk` among the contrasts, as Bonferroni does."""
    return dict(
        zip(contrasts, intervals(list(contrasts.values()), risk / max(1, len(contrasts))), strict=True)
    )


def _own_rows(arms: Collection[Arm]) -> list[Arm]:
    """Return the pretrained arms, and the controls that stand beside none of them."""
    paired = {arm.control for arm in arms}
    return [arm for arm in arms if arm not in paired]


def budget(arm: Arm) -> str:
    steps, batch = arm.settings.get("train.steps"), arm.settings.get("train.batch_size")
    return f"{steps:,} × {batch}" if steps and arm.is_pretrained else ""
