"""What a report is about: the arms, their evaluations, and the work that is still lacking."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ssl3d.core.errors import BadInput
from ssl3d.core.workspace import Workspace
from ssl3d.report.arms import Arm, Label, form_arms, grouped
from ssl3d.runs import Folder, all_runs
from ssl3d.runs.ablations import ListedRun, Listing, read_listing
from ssl3d.runs.outcomes import Outcome, read_evaluations, read_outcome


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


class _Member(NamedTuple):
    listed: ListedRun
    run: Outcome
    evaluations: dict[str, Outcome]

    def unfinished(self) -> dict[str, str]:
        """The state of each evaluation that has no result."""
        states = {x.name: "planned" for x in self.listed.evaluations}
        states |= {name: outcome.state for name, outcome in self.evaluations.items()}
        return {name: state for name, state in states.items() if state != "done"}

    def gaps(self) -> list[Gap]:
        name = self.listed.name or self.run.record.name
        if self.run.state != "done":
            return [Gap(name, self.run.state, self.run.cause or "")]
        states = self.unfinished()
        by_state = grouped(states, states.__getitem__)
        failed = [
            Gap(f"{name}: {x}", "failed", self.evaluations[x].cause or "") for x in by_state.pop("failed", [])
        ]
        return failed + [Gap(f"{name}: {', '.join(names)}", state) for state, names in by_state.items()]


def read_study(workspace: Workspace, ablation: str | None) -> Study:
    listing = read_listing(workspace, ablation) if ablation else _all_runs(workspace)
    study, members = Study(len(listing.runs)), []
    for listed in listing.runs:
        folder = Folder(workspace.runs / listed.id)
        if not folder.file("record").exists():
            study.gaps.append(Gap(listed.name, "planned"))
        elif run := read_outcome(folder, study.problems):
            evaluations = read_evaluations(folder, {x.id for x in listed.evaluations}, study.problems)
            members.append(_Member(listed, run, evaluations))
            study.gaps += members[-1].gaps()
    study.gaps.sort(key=lambda gap: gap.state != "failed")
    study.gaps += [Gap(x.name, "waiting", x.reason) for x in listing.waiting]
    study.gaps += [Gap(x.name, "not applicable", x.reason) for x in listing.not_applicable]
    study.arms = form_arms([member.run for member in members])
    study.evaluations = _collect(members, study.arms)
    if study.evaluations and not any(arm.is_control for arm in study.arms):
        study.gaps.append(
            Gap("The untrained control", "not asked for", "Add `none` to the pretexts to see gains.")
        )
    if ablation:  # a shared control also carries the evaluations of other ablations
        asked = {x.name for listed in listing.runs for x in listed.evaluations}
        study.evaluations = [
            x for x in study.evaluations if x.name in asked or not all(arm.is_control for arm in x.done)
        ]
    return study


def _all_runs(workspace: Workspace) -> Listing:
    runs = [ListedRun(id=folder.path.name, name="", axes={}) for folder in all_runs(workspace)]
    if not runs:
        raise BadInput(f"There are no runs in {workspace.root}. Start with: ssl3d grid --ablation quick")
    return Listing(name="", runs=runs)


def _collect(members: list[_Member], arms: list[Arm]) -> list[Evaluation]:
    """The evaluations that some run has finished, with the probes first."""
    places = {run.folder: (arm, seed) for arm in arms for seed, run in arm.runs.items()}
    packings: dict[str, dict[str, Evaluation]] = defaultdict(dict)
    lacking: dict[str, dict[Arm, list[str]]] = defaultdict(lambda: defaultdict(list))
    for member in members:
        if member.run.folder not in places:  # a copy of another run's folder
            continue
        arm, seed = places[member.run.folder]
        for name, outcome in member.evaluations.items():
            if outcome.result:
                packing = str(outcome.result.get("fingerprint", ""))
                packings[name].setdefault(packing, Evaluation(name)).done[arm][seed] = outcome
        for name, state in member.unfinished().items():
            lacking[name][arm].append("failed" if member.run.state == "failed" else state)
    names = sorted(packings, key=lambda name: ("/probe" not in name, name))
    return [
        replace(evaluation, lacking=lacking[name], packing=packing if len(packings[name]) > 1 else "")
        for name in names
        for packing, evaluation in packings[name].items()
    ]
