"""What the folders of one run and of its evaluations have to show in MLflow."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from mlflow.entities import Metric

from ssl3d.core.notation import flatten
from ssl3d.core.settings import digest
from ssl3d.runs import Folder, LoggedStep
from ssl3d.runs.ablations import ListedRun
from ssl3d.runs.lineage import samples_seen, without_step
from ssl3d.runs.metric_log import parse
from ssl3d.runs.outcomes import Outcome, noting, read_evaluations, read_outcome
from ssl3d.runs.shape_scores import SURFELS, TWIN
from ssl3d.tracking import tags
from ssl3d.tracking.pictures import Artifact, artifacts_of
from ssl3d.tracking.store import Store

T = TypeVar("T")
GAIN, FLOOR, BY_SAMPLES = "_gain", "_floor", "_by_samples"
_MAIN_CURVE = 4
"""The pretraining's loss and probes get this many times as many points as any other curve."""
_FEWEST_POINTS = 10
_PROBE = b'"probe/'
_ENVIRONMENT = ("code", "hardware", "ranks", "torch", "rung", "slurm_job")


class Extent(NamedTuple):
    """How much of a history there is, in the files or in MLflow."""

    origin: str = ""
    """A hash of the first logged step, which differs between two starts of the same work."""
    result: str = ""
    """A hash of the result."""
    step: int = -1

    def grows_into(self, later: "Extent") -> bool:
        return self.origin in ("", later.origin) and self.result in ("", later.result)


@dataclass(frozen=True)
class History:
    """The numbers of a pretraining, of an evaluation, or of an evaluation's gain over the control's."""

    extent: Extent
    scores: dict[str, float]
    """The metrics that no curve ends in, by their keys in MLflow. The main one is first."""
    time: int
    """The time of its last entry, in milliseconds."""
    curves: dict[str, list[tuple[LoggedStep, float]]] = field(default_factory=dict)


@dataclass(frozen=True)
class Content:
    run: Outcome
    began: int
    """When it began, in milliseconds."""
    parameters: dict[str, str]
    tags: dict[str, str]
    histories: dict[str, History]
    """The histories, by the tag that tells how much of each has been sent. The pretraining's is first."""
    pictures: list[Artifact]

    @property
    def pretraining(self) -> History:
        return next(iter(self.histories.values()))

    @property
    def has_begun(self) -> bool:
        return bool(self.pretraining.curves) or self.run.state in ("done", "failed")

    @property
    def status(self) -> str:
        """MLflow's word for the state. Files cannot tell a cancelled job from one that waits to resume."""
        if self.run.state == "running":
            return "RUNNING"
        if tags.FAILURE in self.tags:
            return "FAILED"
        return "FINISHED" if self.run.state == "done" else "KILLED"

    def points(self, sent: Mapping[str, Extent], budget: int) -> Iterator[Metric]:
        """Yield about `budget` points that MLflow lacks: evenly spaced, with both ends of each curve."""
        # Each snapshot's evaluation adds a point to one curve.
        curves: dict[str, list[tuple[LoggedStep, float]]] = defaultdict(list)
        for tag, history in self.histories.items():
            for key, curve in history.curves.items():
                after = sent.get(tag, Extent()).step
                if new := [point for point in curve if point[0].step > after]:
                    curves[key] += new
        weights = {key: _MAIN_CURVE if key == "loss" or key.startswith("probe/") else 1 for key in curves}
        share = max(_FEWEST_POINTS, budget // max(1, sum(weights.values())))
        for key, curve in curves.items():
            for entry, value in _spaced(curve, share * weights[key]):
                yield Metric(key, value, int(1000 * entry.time), entry.step)


class ControlRun(NamedTuple):
    """The untrained run that a run is compared with."""

    listed: ListedRun
    evaluations: dict[str, Outcome]


def read_content(
    store: Store, listed: ListedRun, control: ControlRun | None, budget: int, problems: list[str]
) -> Content | None:
    """Return what MLflow should show of a run, in about `budget` points, or None if its record is unsound."""
    folder = Folder(store.workspace.runs / listed.id)
    if not folder.file("record").exists() or not (run := read_outcome(folder, problems)):
        return None
    evaluations = read_evaluations(folder, listed.ids, problems, listed.forgotten)
    most = max(_FEWEST_POINTS, budget // 10)
    entries = _read_log(run, _MAIN_CURVE * most, problems)
    histories = {tags.SENT + listed.id: _history(run, entries, "", {})}
    headlines, pictured = [], {"": run}
    plotted = {without_step(x.record) for x in evaluations.values() if "snapshot" in x.record.settings}
    for name, outcome in evaluations.items():
        label, tag = re.sub("[(),]", "", name), tags.SENT + outcome.folder.path.name
        if outcome.result and without_step(outcome.record) in plotted:
            histories[tag + BY_SAMPLES] = _by_samples(outcome, label, run)
        if "snapshot" in outcome.record.settings:
            continue
        steps = _read_log(outcome, most, problems)
        if steps or outcome.result:
            histories[tag] = _history(outcome, steps, label, _baselines(outcome, label, run))
            headlines += list(histories[tag].scores)[:1]
            pictured[key_for(label)] = outcome
        scratch = control.evaluations.get(name) if control and not outcome.is_frozen else None
        if scratch and (gains := _gains(outcome, label, _comparable(scratch, outcome))):
            histories[tag + GAIN] = History(Extent(result=digest(gains)), gains, histories[tag].time)

    labels = _labels(store, listed, run, evaluations, control)
    labels[tags.HEADLINES] = "\n".join(headlines)[: tags.LONGEST_VALUE]
    values = listed.axes | flatten(run.record.settings)
    parameters = {key_for(key): _text(value) for key, value in values.items()}
    return Content(run, _time(run, entries[:1]), parameters, labels, histories, artifacts_of(pictured))


def _read_log(outcome: Outcome, most: int, problems: list[str]) -> list[LoggedStep]:
    """Return about `most` evenly spaced steps, and those with a probe. Parsing all would double a sync."""
    log, lines = outcome.folder.log, []
    with noting(problems):
        lines = log.lines()
    if lines and outcome.state != "done" and not parse(lines[-1:]):
        lines.pop()  # It is being written, or a kill has cut it short.
    spaced = set(_spaced(range(len(lines)), most))
    chosen = [line for index, line in enumerate(lines) if index in spaced or _PROBE in line]
    entries = parse(chosen)
    if len(entries) < len(chosen):
        problems.append(f"{log.path} has damaged lines. The curves leave them out.")
    return entries


def _spaced(items: Sequence[T], most: int) -> Sequence[T]:
    """Return at `most` that many items, evenly spaced, with the first and the last."""
    if len(items) <= most:
        return items
    return [items[index * (len(items) - 1) // (most - 1)] for index in range(most)]


def _history(
    outcome: Outcome, entries: Sequence[LoggedStep], evaluation: str, baselines: dict[str, float]
) -> History:
    curves = defaultdict(list)
    for entry in entries:
        for name, value in entry.metrics.items():
            # The rates and memory of twenty evaluations would bury the scores.
            if not evaluation or name.endswith("loss"):
                curves[name].append((entry, value))
    scores = {
        key_for(f"{evaluation}/{name}" if evaluation else name): value
        for name, value in outcome.scores.items()
        if evaluation or name not in curves
    }
    extent = Extent(
        digest({}, entries[:1]) if entries else "",
        digest(outcome.result) if outcome.result else "",
        entries[-1].step if entries else -1,
    )
    keyed = {key_for(f"{evaluation}/train/{name}" if evaluation else name): x for name, x in curves.items()}
    return History(extent, scores | baselines, _time(outcome, entries), keyed)


def _by_samples(outcome: Outcome, evaluation: str, run: Outcome) -> History:
    """Return an evaluation's scores as points of the curves that its run's snapshots and model make."""
    label, time = evaluation.replace(outcome.record.name, without_step(outcome.record)), _time(outcome, ())
    entry = LoggedStep(samples_seen(run.record, outcome.record), time / 1000, {})
    curves = {key_for(f"{label}/{name}") + BY_SAMPLES: [(entry, x)] for name, x in outcome.scores.items()}
    return History(Extent(digest(label), digest(outcome.result), entry.step), {}, time, curves)


def _time(outcome: Outcome, entries: Sequence[LoggedStep]) -> int:
    """Return the time of the last entry in milliseconds, or else when the result or record was written."""
    if entries:
        return int(1000 * entries[-1].time)
    return int(1000 * outcome.folder.file("result" if outcome.result else "record").stat().st_mtime)


def _baselines(outcome: Outcome, evaluation: str, run: Outcome) -> dict[str, float]:
    """Return a frozen evaluation's gains over the twin, and the best main score without any training."""
    found = _gains(outcome, evaluation, outcome.baseline(TWIN))
    if outcome.is_frozen and (main := next(iter(outcome.scores), None)):
        is_untrained = run.record.settings["pretext"]["name"] == "none"
        untrained = [
            {} if run.record.settings.get("init") else outcome.baseline(TWIN),
            outcome.baseline(SURFELS),
            outcome.scores if is_untrained else {},
        ]
        if scores := [x[main] for x in untrained if main in x]:
            found[key_for(f"{evaluation}/{main}") + FLOOR] = max(scores)
    return found


def _comparable(scratch: Outcome, outcome: Outcome) -> dict[str, float]:
    """Return the control's scores, unless they are from other data or code."""
    return scratch.scores if scratch.version == outcome.version else {}


def _gains(outcome: Outcome, evaluation: str, baseline: Mapping[str, float]) -> dict[str, float]:
    # Scores by category would double the metrics of a task that trains, so that has one gain.
    names = list(outcome.scores)[: None if outcome.is_frozen else 1]
    return {
        key_for(f"{evaluation}/{x}") + GAIN: outcome.scores[x] - baseline[x] for x in names if x in baseline
    }


def _labels(
    store: Store, listed: ListedRun, run: Outcome, evaluations: dict[str, Outcome], control: ControlRun | None
) -> dict[str, str]:
    """Return the tags. They hold what may change, and so cannot be a parameter."""
    parts = {"pretraining": run} | evaluations
    failures = [f"{name}: {outcome.cause}" for name, outcome in parts.items() if outcome.state == "failed"]
    labels = {
        tags.NAME: listed.name or run.record.name,
        tags.USER: store.login or run.environment.get("user") or store.user,
        tags.DESCRIPTION: _description(listed.id, store),
        tags.ID: listed.id,
        tags.OWNER: store.owner,
        tags.SHOWN_ID: listed.id,
        tags.STATE: run.state,
        tags.FAILURE: "; ".join(failures)[:2000] or None,
        tags.COLLAPSED: run.result.get("collapsed"),
        tags.OUTDATED: listed.outdated or None,
        tags.WEIGHTS: str(run.folder.model) if run.folder.model.exists() else None,
        "ssl3d.control": f"{control.listed.name} ({control.listed.id})" if control else None,
        **{f"ssl3d.{key}": run.environment.get(key) for key in _ENVIRONMENT},
    }
    versions = defaultdict(set)
    for outcome in parts.values():
        if outcome.fingerprint not in ("", "none") and not outcome.is_outdated:
            versions[outcome.record.settings["dataset"]].add(outcome.fingerprint)
    labels |= {key_for(f"ssl3d.data.{name}"): ", ".join(sorted(x)) for name, x in versions.items()}
    return {key: _text(value) for key, value in labels.items() if value is not None}


def _description(run_id: str, store: Store) -> str:
    """Return the Markdown at the top of a run's page. It holds nothing that ages, since users add to it."""
    back = "" if store.is_server else "[Open the ranking](/). "
    return (
        f"{back}Once the run is done, the tag `{tags.WEIGHTS}` has the path of its weights. "
        f"`ssl3d export {run_id} --out DIR` copies them, and `ssl3d register {run_id}` "
        "makes an MLflow model of them."
    )


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def key_for(name: str) -> str:
    """Return `name` as MLflow accepts it, and still unique. A class may be called anything."""
    key = re.sub(r"[^\w. /-]|(?<![^/])[./]|/$", "_", name)[:235]
    return key if key == name else f"{key}-{digest(name)[:4]}"
