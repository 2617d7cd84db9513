"""What a report is about: the arms, their evaluations, and the work that is still lacking."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from ssl3d.core.errors import BadInput
from ssl3d.core.workspace import Workspace
from ssl3d.report.arms import Arm, Label, form_arms
from ssl3d.runs import Folder, all_runs
from ssl3d.runs.ablations import ListedRun, Listing, read_listing
from ssl3d.runs.archive import has_file
from ssl3d.runs.naming import grouped
from ssl3d.runs.outcomes import Outcome, read_evaluations, read_outcome
from ssl3d.runs.shape_scores import FILE, SURFELS, TWIN
from ssl3d.runs.versions import Version


@dataclass(eq=False)
class Protocol:
    """One task with its settings on one dataset, and what each arm and seed scored."""

    name: str
    done: dict[Arm, dict[int, Outcome]] = field(default_factory=lambda: defaultdict(dict))
    lacking: dict[Arm, list[str]] = field(default_factory=dict)
    """The states of the seeds that have no score yet."""
    packing: str = ""
    """The version of its data or code, where that is not simply the present one."""
    is_outdated: bool = False
    """Whether the dataset was packed anew since, or the task's code has changed."""
    validation: "Protocol | None" = None
    """The same protocol on validation shapes."""
    choices: dict[Arm, str] = field(default_factory=dict)
    """The task's own settings that validation chose for each arm, where those were swept."""

    @property
    def title(self) -> str:
        return str(Label(self.name, self.packing))

    @property
    def example(self) -> Outcome:
        return next(outcome for seeds in self.done.values() for outcome in seeds.values())

    @property
    def outcomes(self) -> list[Outcome]:
        return [outcome for seeds in self.done.values() for outcome in seeds.values()]

    @property
    def is_validation(self) -> bool:
        return self.example.record.settings.get("split") == "validation"

    @property
    def reads_test_shapes(self) -> bool:
        return not self.is_validation and self.example.record.settings["task"] != "projection"

    @property
    def notes(self) -> list[str]:
        """What the evaluations had to say about their scores."""
        return list(dict.fromkeys(note for x in self.outcomes for note in x.result.get("notes", [])))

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
    protocols: list[Protocol] = field(default_factory=list)
    snapshots: list[Protocol] = field(default_factory=list)
    """The protocols on snapshots, one for each step. They are plotted, and stand in no table."""
    gaps: list[Gap] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    work: list[Outcome] = field(default_factory=list)
    """Every run and evaluation that has a folder, finished or not."""

    @property
    def runs(self) -> list[Outcome]:
        return [run for arm in self.arms for run in arm.runs.values()]

    @property
    def evaluated(self) -> list[Outcome]:
        return [outcome for protocol in self.protocols + self.snapshots for outcome in protocol.outcomes]

    @property
    def to_rescore(self) -> list[Outcome]:
        """The finished evaluations that lack their twin, their floor or their scores by shape."""

        def is_complete(arm: Arm, outcome: Outcome) -> bool:
            has_baselines = outcome.baseline(SURFELS) and (not arm.is_pretrained or outcome.baseline(TWIN))
            return bool(has_baselines or not outcome.is_frozen) and has_file(outcome.folder.path / FILE)

        return [
            outcome
            for protocol in self.protocols
            if not protocol.is_outdated
            for arm, seeds in protocol.done.items()
            for outcome in seeds.values()
            if not is_complete(arm, outcome)
        ]


class _Member(NamedTuple):
    listed: ListedRun
    run: Outcome
    evaluations: dict[str, Outcome]

    def unfinished(self) -> dict[str, str]:
        """Return the state of each evaluation that has no result."""
        # One with a folder is not among `evaluations` only if it is outdated, and so will never be done.
        folders = self.run.folder.path / "evaluations"
        states = {x.name: "planned" for x in self.listed.evaluations if not (folders / x.id).exists()}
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
            evaluations = read_evaluations(folder, listed.ids, study.problems, listed.forgotten)
            members.append(_Member(listed, run, evaluations))
            study.gaps += members[-1].gaps()
            study.work += [
                run,
                *(x for x in evaluations.values() if not ablation or x.record.id in listed.ids),
            ]
    study.gaps.sort(key=lambda gap: gap.state != "failed")
    study.gaps += [Gap(x.name, "waiting", x.reason) for x in listing.waiting]
    study.gaps += [Gap(x.name, "not applicable", x.reason) for x in listing.not_applicable]
    study.arms = form_arms([x.run for x in members], {x.id for x in listing.runs if x.outdated})
    for protocol in _collect(members, study.arms):
        is_of_snapshot = "snapshot" in protocol.example.record.settings
        (study.snapshots if is_of_snapshot else study.protocols).append(protocol)
    trains = any(not protocol.example.is_frozen for protocol in study.protocols)
    if trains and not any(arm.is_control for arm in study.arms):
        study.gaps.append(
            Gap("The from-scratch control", "not asked for", "Add `none` to the pretexts to see gains.")
        )
    if ablation:  # a shared control also carries the evaluations of other ablations
        asked = {x.name for listed in listing.runs for x in listed.evaluations}
        study.protocols = [
            x for x in study.protocols if x.name in asked or not all(arm.is_control for arm in x.done)
        ]
    return study


def _all_runs(workspace: Workspace) -> Listing:
    runs = [ListedRun(id=folder.path.name, name="", axes={}) for folder in all_runs(workspace)]
    if not runs:
        raise BadInput(f"There are no runs in {workspace.root}. Start with: ssl3d grid --ablation quick")
    return Listing(name="", runs=runs)


def _collect(members: list[_Member], arms: list[Arm]) -> list[Protocol]:
    """Return the protocols under which some run has been scored, with the probes first."""
    places = {run.folder: (arm, seed) for arm in arms for seed, run in arm.runs.items()}
    packings: dict[str, dict[Version, Protocol]] = defaultdict(dict)
    lacking: dict[str, dict[Arm, list[str]]] = defaultdict(lambda: defaultdict(list))
    for member in members:
        if member.run.folder not in places:  # a copy of another run's folder
            continue
        arm, seed = places[member.run.folder]
        for outcome in member.evaluations.values():
            if outcome.result:
                name = outcome.record.name
                packings[name].setdefault(outcome.version, Protocol(name)).done[arm][seed] = outcome
        for name, state in member.unfinished().items():
            lacking[name][arm].append("failed" if member.run.state == "failed" else state)
    names = sorted(packings, key=lambda name: ("/probe" not in name, name))
    for name in names:
        _label_versions(packings[name])
        for packing, protocol in packings[name].items():
            protocol.lacking = {} if protocol.is_outdated else lacking[name]
            if protocol.is_validation:
                dataset, _, task = name.rpartition("/")
                tested = packings.get(f"{dataset}/{task.replace('-validation', '')}", {})
                # The packings differ where few-shot learning is tested on the published folds.
                for partner in [tested[packing]] if packing in tested else tested.values():
                    if packing in tested or not (
                        partner.validation or protocol.is_outdated or partner.is_outdated
                    ):
                        partner.validation = protocol
    protocols = [protocol for name in names for protocol in packings[name].values()]
    return sorted(protocols, key=lambda protocol: protocol.is_outdated)


def _label_versions(namesakes: dict[Version, Protocol]) -> None:
    """Leave the plain name to the present version, if it is known which that is."""
    for protocol in namesakes.values():
        protocol.is_outdated = protocol.example.is_outdated
    for is_outdated, versions in grouped(namesakes, lambda version: namesakes[version].is_outdated).items():
        for version in versions:
            told = [version.data] * (len({x.fingerprint for x in versions}) > 1)
            told += [version.code] * (len({x.revisions for x in versions}) > 1)
            if is_outdated:
                earlier = namesakes[version].example.remark.partition(",")[0]
                told = [earlier, *(word for word in told if word not in earlier)]
            namesakes[version].packing = ", ".join(told)
