"""Bring MLflow up to date: one experiment for each ablation, touching only the runs whose files changed."""

import json
import logging
import os
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from mlflow.entities import Experiment
from rich.console import Console
from rich.progress import track

from ssl3d.core.errors import BadInput, Damaged
from ssl3d.core.files import read_document, write_document
from ssl3d.core.settings import digest
from ssl3d.core.workspace import Workspace
from ssl3d.runs import Folder, all_runs
from ssl3d.runs.ablations import ListedRun, ablation_names, read_listing
from ssl3d.runs.outcomes import AXES, noting, read_evaluations, read_outcome
from ssl3d.tracking.mirror import ID, OWNER, STAMP, Mirror, Part, key_for
from ssl3d.tracking.store import FORMAT, Store, choose_store

log = logging.getLogger(__name__)
SINGLE_RUNS = "single runs"  # no ablation can have a space in its name
PAGE = 500
_VIEW = "mlflow.sharedViewState.scores"
Ledger = dict[str, tuple[str | None, str]]
"""For each run: its id in MLflow, and the stamp of its files when they were sent."""


@dataclass
class Synced:
    tracking_uri: str
    """Without credentials."""
    pages: dict[str, str] = field(default_factory=dict)
    """For each experiment: where the UI ranks its runs, after the server's address."""
    updated: int = 0
    problems: list[str] = field(default_factory=list)
    """What was left out, and why."""


def sync(workspace: Workspace, *, quiet: bool = False) -> Synced:
    """Raises `WorkFailed` if MLflow cannot be reached. Unless `quiet`, it shows progress and problems."""
    store = choose_store(workspace)
    synced = Synced(store.shown_uri)
    with store.opened():
        files = cache(lambda run_id: _stamp(Folder(workspace.runs / run_id)))
        for name, members in _experiments(workspace, synced.problems).items():
            if experiment := _open_experiment(store, name, synced.problems, create=bool(members)):
                stamps = {run.id: digest(files(run.id), run.name, run.axes) for run in members}
                _update(store, experiment, members, stamps, synced, quiet)
                page = f"#/experiments/{experiment.experiment_id}/runs"
                synced.pages[name] = f"{page}?workflowType=machine_learning&viewStateShareKey=scores"
    synced.problems = list(dict.fromkeys(synced.problems))
    for problem in [] if quiet else synced.problems:
        log.warning("Left out: %s", problem)
    return synced


def _experiments(workspace: Workspace, problems: list[str]) -> dict[str, list[ListedRun]]:
    # A launcher lists runs before they start, so in this order none of them passes for a single run.
    present = [folder.path.name for folder in all_runs(workspace)]
    experiments = {}
    for name in ablation_names(workspace):
        with noting(problems):
            experiments[name] = read_listing(workspace, name).runs
    listed = {run.id for runs in experiments.values() for run in runs}
    single = [ListedRun(id=run_id, name="", axes={}) for run_id in present if run_id not in listed]
    return experiments | {SINGLE_RUNS: single}


def _open_experiment(store: Store, name: str, problems: list[str], *, create: bool) -> Experiment | None:
    experiment = store.client.get_experiment_by_name(name)
    if experiment is None and create:
        tags = {"mlflow.experimentKind": "custom_model_development", _VIEW: _view([])}
        return store.client.get_experiment(store.client.create_experiment(name, store.artifacts, tags))
    if experiment and experiment.lifecycle_stage != "active":
        problems.append(
            f"The experiment '{name}' was deleted in MLflow. To have it back, run "
            f"`mlflow experiments restore -x {experiment.experiment_id}` with MLFLOW_TRACKING_URI set."
        )
        return None
    return experiment


def _update(
    store: Store,
    experiment: Experiment,
    members: list[ListedRun],
    stamps: dict[str, str],
    synced: Synced,
    quiet: bool,
) -> None:
    # Asking MLflow for thousands of runs is slow, so a file remembers its answer for as long as that holds.
    path = (
        store.folder
        / "sent"
        / f"{digest(store.owner, experiment.experiment_id, experiment.creation_time)}.json"
    )
    ledger = _read_ledger(path) or _ask_for_ledger(store, experiment)
    changed = [run for run in members if run.id not in ledger or ledger[run.id][1] != stamps[run.id]]
    # A run whose folder is gone stays, since MLflow may hold its last trace.
    departed = [x for x in ledger if x not in stamps and (store.workspace.runs / x).exists()]
    if not (changed or departed) and path.exists():
        return
    path.unlink(missing_ok=True)
    mirror = Mirror(store, experiment.experiment_id, most_points=max(100, 50_000 // max(1, len(changed))))
    for run_id in departed:
        mirror.remove(ledger.pop(run_id)[0])
    headlines = set()
    console = Console(stderr=True)
    for listed in track(
        changed, "Syncing", console=console, transient=True, disable=quiet or not console.is_terminal
    ):
        problems: list[str] = []
        parts = _read_parts(Folder(store.workspace.runs / listed.id), listed, problems)
        # Without a stamp it is read again, and named again, until it is repaired.
        known, stamp = ledger.get(listed.id, (None, ""))[0], "" if problems else stamps[listed.id]
        if parts and (known or parts[0].has_begun):
            named = listed.model_copy(update={"name": listed.name or parts[0].outcome.record.name})
            known, updated = mirror.update(known, named, parts, stamp)
            synced.updated += updated
            headlines |= {
                f"{x.outcome.record.name}/{next(iter(x.outcome.scores))}"
                for x in parts[1:]
                if x.outcome.scores
            }
        ledger[listed.id] = known, stamp
        synced.problems += problems
    shown = json.loads(experiment.tags.get(_VIEW, "{}")).get("scores", [])
    if (view := _view([*shown, *map(key_for, headlines)])) != experiment.tags.get(_VIEW):
        store.client.set_experiment_tag(experiment.experiment_id, _VIEW, view)
    write_document(path, {"runs": ledger}, version=FORMAT)


def _read_parts(folder: Folder, listed: ListedRun, problems: list[str]) -> list[Part]:
    if not folder.file("record").exists() or not (run := read_outcome(folder, problems)):
        return []
    evaluations = read_evaluations(folder, {evaluation.id for evaluation in listed.evaluations}, problems)
    parts = [Part.read(evaluation, problems, is_evaluation=True) for evaluation in evaluations.values()]
    return [Part.read(run, problems, is_evaluation=False), *(part for part in parts if part.has_begun)]


def _stamp(run: Folder) -> str:
    """Changes whenever the run or one of its evaluations does. It opens no finished file."""
    marks: list[object] = [_marks(run.path, "record.json", "result.json", "failure.json", "metrics.jsonl")]
    with suppress(OSError, BadInput):
        if not run.file("result").exists():
            marks.append(run.state())
        for evaluation in sorted(entry.path for entry in os.scandir(run.path / "evaluations")):
            marks.append(
                _marks(evaluation, "result.json") or _marks(evaluation, "failure.json", "metrics.jsonl")
            )
    return digest(marks)


def _marks(folder: Path | str, *names: str) -> list[tuple[str, int, int]]:
    marks = []
    for name in names:
        with suppress(OSError):
            status = os.stat(f"{folder}/{name}")  # noqa: PTH116 - making a Path takes longer than the call
            marks.append((name, status.st_size, status.st_mtime_ns))
    return marks


def _read_ledger(path: Path) -> Ledger | None:
    with suppress(FileNotFoundError, Damaged, KeyError):
        return read_document(path, version=FORMAT, remedy="")["runs"]
    return None


def _ask_for_ledger(store: Store, experiment: Experiment) -> Ledger:
    ledger: Ledger = {}
    ours, token = f"tags.`{OWNER}` = '{store.owner}'", None
    while True:
        page = store.client.search_runs([experiment.experiment_id], ours, max_results=PAGE, page_token=token)
        ledger |= {run.data.tags.get(ID, ""): (run.info.run_id, run.data.tags.get(STAMP, "")) for run in page}
        if not (token := page.token):
            return ledger


def _view(scores: list[str]) -> str:
    """A saved view of the UI, which by default shows no score: the main ones, with the best probe on top."""
    scores = sorted(set(scores), key=lambda name: ("/probe" not in name, name))[:24]
    columns = [f"metrics.`{name}`" for name in scores] + [f"params.`{axis}`" for axis in AXES]
    order = {"orderByKey": columns[0], "orderByAsc": False} if scores else {}
    return json.dumps({"scores": scores, "selectedColumns": columns, **order})
