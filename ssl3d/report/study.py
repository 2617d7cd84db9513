"""The runs of a report, grouped into arms: runs that differ in their seed and in nothing else."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from ssl3d.core.errors import BadInput
from ssl3d.core.notation import flatten
from ssl3d.core.settings import digest
from ssl3d.core.workspace import Workspace
from ssl3d.runs import Folder, all_runs
from ssl3d.runs.ablations import ListedRun, Listing, read_listing
from ssl3d.runs.outcomes import Outcome, read_evaluations, read_outcome

T, K = TypeVar("T"), TypeVar("K", bound=Hashable)


class Label(NamedTuple):
    name: str
    settings: str = ""
    """Those that tell it from its namesakes."""

    def __str__(self) -> str:
        return f"{self.name} ({self.settings})" if self.settings else self.name

    def plus(self, settings: str) -> "Label":
        return Label(self.name, ", ".join(filter(None, [self.settings, settings])))


@dataclass(eq=False)
class Arm:
    settings: dict[str, Any]
    """All that is hashed but the seed, under dotted keys."""
    encoder: Label
    pretext: Label
    dataset: str
    variant: str = ""
    """What tells it from an arm with the same three."""
    runs: dict[int, Outcome] = field(default_factory=dict)
    control: "Arm | None" = None

    @property
    def is_control(self) -> bool:
        return self.pretext.name == "none"

    @property
    def method(self) -> Label:
        return Label("untrained" if self.is_control else self.pretext.name, self.pretext.settings).plus(
            self.variant
        )

    def __str__(self) -> str:
        return f"{self.encoder}, {self.method}" + ("" if self.is_control else f" on {self.dataset}")


@dataclass(eq=False)
class Evaluation:
    """One protocol on one dataset, with what each arm and seed scored."""

    name: str
    done: dict[Arm, dict[int, Outcome]] = field(default_factory=lambda: defaultdict(dict))
    lacking: dict[Arm, list[str]] = field(default_factory=dict)
    """The states of the seeds that have no score yet."""
    packing: str = ""
    """The dataset's fingerprint, where its name has stood for different data."""

    @property
    def title(self) -> str:
        return str(Label(self.name, self.packing and f"data {self.packing}"))

    @property
    def example(self) -> Outcome:
        return next(outcome for seeds in self.done.values() for outcome in seeds.values())

    def scores(self, arm: Arm | None, metric: str) -> dict[int, float]:
        seeds = self.done.get(arm, {}) if arm else {}
        return {seed: outcome.scores[metric] for seed, outcome in seeds.items() if metric in outcome.scores}


class Gap(NamedTuple):
    """Work that the tables lack."""

    what: str
    state: str
    cause: str = ""


@dataclass
class Study:
    expected_runs: int
    arms: list[Arm] = field(default_factory=list)
    evaluations: list[Evaluation] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @property
    def runs(self) -> list[Outcome]:
        return [run for arm in self.arms for run in arm.runs.values()]

    @property
    def evaluated(self) -> list[Outcome]:
        return [
            x for evaluation in self.evaluations for seeds in evaluation.done.values() for x in seeds.values()
        ]


def read_study(workspace: Workspace, ablation: str | None) -> Study:
    if ablation:
        listing = read_listing(workspace, ablation)
    else:
        listing = Listing(
            name="", runs=[ListedRun(id=x.path.name, name="", axes={}) for x in all_runs(workspace)]
        )
        if not listing.runs:
            raise BadInput(f"There are no runs in {workspace.root}. Start with: ssl3d grid --ablation quick")
    study, arms = Study(len(listing.runs)), dict[str, Arm]()
    done: dict[tuple[str, str], Evaluation] = {}
    lacking: dict[str, dict[Arm, list[str]]] = defaultdict(lambda: defaultdict(list))
    for listed in listing.runs:
        folder = Folder(workspace.runs / listed.id)
        if not folder.file("record").exists():
            study.gaps.append(Gap(listed.name, "planned"))
        elif run := read_outcome(folder, study.problems):
            arm, seed = _join_arm(arms, run), run.record.settings["seed"]
            evaluations = read_evaluations(folder, {x.id for x in listed.evaluations}, study.problems)
            unfinished = {x.name: "planned" for x in listed.evaluations if x.name not in evaluations}
            for name, outcome in evaluations.items():
                if outcome.result:
                    packing = str(outcome.result.get("fingerprint", ""))
                    if (name, packing) not in done:
                        done[name, packing] = Evaluation(name, packing=packing)
                    done[name, packing].done[arm][seed] = outcome
                else:
                    unfinished[name] = outcome.state
            for name, state in unfinished.items():
                lacking[name][arm].append("failed" if run.state == "failed" else state)
            study.gaps += _gaps(listed.name or run.record.name, run, evaluations, unfinished)

    study.arms = list(arms.values())
    _pair_and_label(study.arms)
    asked = {x.name for listed in listing.runs for x in listed.evaluations}
    for name, packings in sorted(grouped(done.values(), lambda evaluation: evaluation.name).items()):
        for evaluation in packings:
            evaluation.lacking = lacking[name]
            evaluation.packing = evaluation.packing if len(packings) > 1 else ""
            # A shared control also carries the evaluations of other ablations.
            if not ablation or name in asked or not all(arm.is_control for arm in evaluation.done):
                study.evaluations.append(evaluation)
    study.evaluations.sort(key=lambda evaluation: "/probe" not in evaluation.name)
    study.gaps.sort(key=lambda gap: gap.state != "failed")
    study.gaps += [Gap(x.name, "waiting", x.reason) for x in listing.waiting]
    study.gaps += [Gap(x.name, "not applicable", x.reason) for x in listing.not_applicable]
    return study


def _join_arm(arms: dict[str, Arm], run: Outcome) -> Arm:
    record = run.record
    settings = {
        key: value for key, value in flatten(record.identity or record.settings).items() if key != "seed"
    }
    labels = Label(settings["encoder"]), Label(settings["pretext"])
    arm = arms.setdefault(digest(settings), Arm(settings, *labels, record.settings["dataset"]))
    arm.runs[record.settings["seed"]] = run
    return arm


def _gaps(name: str, run: Outcome, evaluations: dict[str, Outcome], unfinished: dict[str, str]) -> list[Gap]:
    if run.state != "done":
        return [Gap(name, run.state, run.cause or "")]
    gaps = [
        Gap(f"{name}: {x}", "failed", evaluations[x].cause or "")
        for x in unfinished
        if unfinished[x] == "failed"
    ]
    pending = grouped((x for x in unfinished if unfinished[x] != "failed"), unfinished.__getitem__)
    return gaps + [Gap(f"{name}: {', '.join(names)}", state) for state, names in pending.items()]


def _pair_and_label(arms: list[Arm]) -> None:
    def network(arm: Arm) -> str:
        return digest({key: x for key, x in arm.settings.items() if key.startswith(("encoder", "points"))})

    controls = {network(arm): arm for arm in arms if arm.is_control}
    for arm in arms:
        arm.control = None if arm.is_control else controls.get(network(arm))
    # The pretext decides the pooling, so that is no reason for a row of its own.
    for arm, text in _differences(arms, lambda arm: arm.encoder, "encoder.", but="encoder.pooling"):
        arm.encoder = arm.encoder.plus(text)
    for arm, text in _differences(arms, lambda arm: arm.pretext, "pretext."):
        arm.pretext = arm.pretext.plus(text)
    for arm, text in _differences(arms, lambda arm: (arm.encoder, arm.pretext, arm.dataset), ""):
        arm.variant = text


def _differences(
    arms: list[Arm], alike: Callable[[Arm], Hashable], prefix: str, but: str = ""
) -> Iterable[tuple[Arm, str]]:
    """Each arm, with its values of those settings under `prefix` that vary among the arms `alike`."""
    for group in grouped(arms, alike).values():
        keys = {key: None for arm in group for key in arm.settings if key.startswith(prefix) and key != but}
        varying = [key for key in keys if len({str(arm.settings.get(key)) for arm in group}) > 1]
        for arm in group:
            yield (
                arm,
                ", ".join(
                    f"{key.removeprefix(prefix)}={arm.settings.get(key, 'default')}" for key in varying
                ),
            )


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)
