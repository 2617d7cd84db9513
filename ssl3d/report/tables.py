"""Encoder × pretext tables, one for each evaluation and metric."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ssl3d.report.arms import Arm, Label, grouped
from ssl3d.report.noise import Gain, Sample, paired_gain
from ssl3d.report.study import Evaluation
from ssl3d.report.theses import Published, published

_DETAILS = ("miou_", "silhouette_", "accuracy_std")


class Cell(NamedTuple):
    arm: Arm
    sample: Sample | None
    """None while no seed has a score."""
    gain: Gain | None
    """Over the arm's own control."""
    lacking: list[str]
    collapsed: int
    thesis: Published | None


class Row(NamedTuple):
    label: Label
    controls: list[Cell]
    """Several where the pretexts pool differently, or see different numbers of points."""
    cells: dict[Label, Cell]


@dataclass(frozen=True)
class Table:
    evaluation: Evaluation
    metric: str

    @cached_property
    def cells(self) -> dict[Arm, Cell]:
        return {arm: self._cell(arm) for arm in [*self.evaluation.done, *self.evaluation.lacking]}

    def _cell(self, arm: Arm) -> Cell:
        evaluation = self.evaluation
        scores, lacking = evaluation.scores(arm, self.metric), evaluation.lacking.get(arm, [])
        if not scores:
            return Cell(arm, None, None, lacking, 0, None)
        gain = paired_gain(scores, evaluation.scores(arm.control, self.metric))
        collapsed = sum(bool(arm.runs[seed].result.get("collapsed")) for seed in scores)
        thesis = published(arm, evaluation.done[arm][min(scores)], self.metric)
        return Cell(arm, Sample.of(scores.values()), gain, lacking, collapsed, thesis)

    @cached_property
    def columns(self) -> list[Label]:
        return sorted({arm.pretext for arm in self.cells if not arm.is_control})

    @cached_property
    def groups(self) -> dict[str, list[Row]]:
        """The rows for each pretraining dataset, from the smallest to the largest."""
        trained = [arm for arm in self.cells if not arm.is_control]
        paired = {arm.control for arm in trained}
        arms = trained + [arm for arm in self.cells if arm.is_control and arm not in paired]
        arms.sort(
            key=lambda arm: (arm.is_control, arm.settings.get("data.shapes") or 0, arm.dataset, arm.encoder)
        )
        return {
            dataset: [
                self._row(*row) for row in grouped(members, lambda x: x.encoder.plus(x.variant)).items()
            ]
            for dataset, members in grouped(arms, lambda arm: arm.dataset).items()
        }

    def _row(self, label: Label, arms: list[Arm]) -> Row:
        controls = {arm if arm.is_control else arm.control for arm in arms}
        shown = sorted(
            (self.cells[arm] for arm in controls if arm in self.cells), key=lambda x: x.arm.variant
        )
        return Row(label, shown, {arm.pretext: self.cells[arm] for arm in arms if not arm.is_control})

    @cached_property
    def best(self) -> Cell:
        return max(self.cells.values(), key=lambda cell: cell.sample.mean if cell.sample else -float("inf"))

    @cached_property
    def rivals(self) -> list[Arm]:
        """The arms that the seeds cannot tell from the best."""
        best = self.evaluation.scores(self.best.arm, self.metric)
        others = [arm for arm, cell in self.cells.items() if cell.sample and arm is not self.best.arm]
        leads = {arm: paired_gain(best, self.evaluation.scores(arm, self.metric)) for arm in others}
        return [arm for arm, lead in leads.items() if lead is None or lead.is_noise or lead.mean < 0]

    @cached_property
    def budgets_differ(self) -> bool:
        return len({budget(arm) for arm in self.cells if not arm.is_control}) > 1

    @property
    def is_detail(self) -> bool:
        """Whether it is too fine for a table on the page."""
        return self.metric.startswith(_DETAILS)

    @property
    def is_percent(self) -> bool:
        return not self.metric.startswith("silhouette")

    def text(self, value: float, sign: str = "") -> str:
        return f"{100 * value:{sign}z.1f}" if self.is_percent else f"{value:{sign}z.3f}"


def tables_of(evaluation: Evaluation) -> list[Table]:
    """Led by the metric by which the task is usually judged."""
    metrics = {
        metric: None for seeds in evaluation.done.values() for x in seeds.values() for metric in x.scores
    }
    return [Table(evaluation, metric) for metric in metrics]


def budget(arm: Arm) -> str:
    steps, batch = arm.settings.get("train.steps"), arm.settings.get("train.batch_size")
    return f"{steps:,} × {batch}" if steps and not arm.is_control else ""
