"""Bring MLflow up to date: one experiment for each ablation, touching only the runs whose files changed."""

import logging
from dataclasses import dataclass, field

from mlflow.entities import Experiment
from rich.console import Console
from rich.progress import track

from ssl3d.core.settings import digest
from ssl3d.core.workspace import Workspace
from ssl3d.runs import Folder, all_runs
from ssl3d.runs.ablations import ListedRun, ablation_names, read_listing
from ssl3d.runs.outcomes import noting
from ssl3d.tracking.histories import read_histories
from ssl3d.tracking.ledger import Ledger, stamp_of
from ssl3d.tracking.mirror import Mirror
from ssl3d.tracking.ranking import extend_ranking, ranking_page
from ssl3d.tracking.store import Store, choose_store

log = logging.getLogger(__name__)
SINGLE_RUNS = "single runs"  # no ablation has a space in its name


@dataclass
class Synced:
    tracking_uri: str
    """The URI, without its credentials."""
    pages: dict[str, str] = field(default_factory=dict)
    """For each experiment: where the UI ranks its runs, after the server's address."""
    updated: int = 0
    problems: list[str] = field(default_factory=list)
    """What was left out, and why."""


def sync(workspace: Workspace, *, quiet: bool = False) -> Synced:
    """Send what has changed, and show progress unless `quiet`. It raises `WorkFailed` if MLflow is away."""
    store = choose_store(workspace)
    synced = Synced(store.shown_uri)
    with store.opened():
        for name, members in _experiments(workspace, synced.problems).items():
            if experiment := _open_experiment(store, name, synced.problems, create=bool(members)):
                synced.updated += _update(store, experiment, members, synced.problems, quiet)
                synced.pages[name] = ranking_page(experiment)
    synced.problems = list(dict.fromkeys(synced.problems))
    if not quiet:
        for problem in synced.problems:
            log.warning("%s", problem)
    return synced


def _experiments(workspace: Workspace, problems: list[str]) -> dict[str, list[ListedRun]]:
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
        tags = {"mlflow.experimentKind": "custom_model_development"}  # or the UI opens on traces of chatbots
        return store.client.get_experiment(store.client.create_experiment(name, store.artifacts, tags))
    if experiment and experiment.lifecycle_stage != "active":
        problems.append(
            f"The experiment '{name}' was deleted in MLflow, and stays so. To have it back, run "
            f"`mlflow experiments restore -x {experiment.experiment_id}` with MLFLOW_TRACKING_URI set."
        )
        return None
    return experiment


def _update(
    store: Store, experiment: Experiment, members: list[ListedRun], problems: list[str], quiet: bool
) -> int:
    """Return the number of runs that changed in MLflow."""
    ledger, runs = Ledger(store, experiment), store.workspace.runs
    stamps = {run.id: digest(stamp_of(Folder(runs / run.id)), run.name, run.axes) for run in members}
    changed = [run for run in members if ledger.get(run.id)[1] != stamps[run.id]]
    # A run whose folder is gone stays, since MLflow may hold its last trace.
    departed = [run_id for run_id in ledger.runs if run_id not in stamps and (runs / run_id).exists()]
    if not (changed or departed):
        return 0
    mirror = Mirror(store, experiment.experiment_id, most_points=max(100, 50_000 // max(1, len(changed))))
    updated, headlines, console = 0, set[str](), Console(stderr=True)
    hidden = quiet or not console.is_terminal
    with ledger.changing():
        for run_id in departed:
            mirror.remove(ledger.runs.pop(run_id)[0])
        for listed in track(changed, experiment.name, console=console, transient=True, disable=hidden):
            damage: list[str] = []
            histories = read_histories(Folder(runs / listed.id), {x.id for x in listed.evaluations}, damage)
            # Without a stamp, a run is read and named again until it is repaired.
            known, stamp = ledger.get(listed.id)[0], "" if damage else stamps[listed.id]
            if histories and (known or histories[0].has_begun):
                known, has_changed = mirror.update(known, listed, histories, stamp)
                updated += has_changed
                headlines.update(key for history in histories[1:] for key in list(history.scores())[:1])
            ledger.runs[listed.id] = known, stamp
            problems += damage
        extend_ranking(store.client, experiment, headlines, (run.name for run in members))
    return updated
