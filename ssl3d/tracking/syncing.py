"""Bringing MLflow up to date: one experiment for each study, touching only the runs whose files changed."""

import logging
import random
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from mlflow.entities import Run
from mlflow.exceptions import MlflowException
from rich.console import Console
from rich.progress import track

from ssl3d import __version__
from ssl3d.core.settings import digest
from ssl3d.core.workspace import Workspace
from ssl3d.runs import Folder
from ssl3d.runs.ablations import ListedRun
from ssl3d.runs.outcomes import read_evaluations
from ssl3d.runs.versions import versions_stamp
from ssl3d.tracking import mirror, tags
from ssl3d.tracking.content import Content, ControlRun, read_content
from ssl3d.tracking.edits import edits_of, hand_on
from ssl3d.tracking.experiments import Experiments
from ssl3d.tracking.ledger import Ledger, Sent, stamp_of
from ssl3d.tracking.pictures import Artifact
from ssl3d.tracking.saved_view import extend_saved_view
from ssl3d.tracking.store import Store
from ssl3d.tracking.studies import SINGLE_RUNS, read_studies

log = logging.getLogger(__name__)
POINTS = 250_000
"""About how many points of curves one sync sends. MLflow's client takes 60 µs for each."""
_REFUSALS = ("INVALID_PARAMETER_VALUE", "PERMISSION_DENIED", "BAD_REQUEST", "RESOURCE_DOES_NOT_EXIST")
_SECONDS_FOR_REFUSED_PICTURES = 20


@dataclass
class Synced:
    tracking_uri: str
    """The URI, without its credentials."""
    experiments: dict[str, str] = field(default_factory=dict)
    """The id of each study's experiment."""
    updated: int = 0
    problems: list[str] = field(default_factory=list)
    """What was left out, and why."""


class _Upload(NamedTuple):
    """The pictures that an MLflow run lacks. The ledger marks the run as sent only once it has them."""

    run_id: str
    mlflow_id: str
    stamp: str
    uploaded: list[str]
    pictures: list[Artifact]


def sync(workspace: Workspace, *, quiet: bool = False) -> Synced:
    """Send what has changed, and show progress unless `quiet`. It raises `WorkFailed` if MLflow is away."""
    store = Store(workspace)
    with store.opened():
        synced = _Sync(store, quiet).run()
    synced.problems = list(dict.fromkeys(synced.problems))
    if not quiet:
        for problem in synced.problems:
            log.warning("%s", problem)
    return synced


class _Sync:
    def __init__(self, store: Store, quiet: bool) -> None:
        self.store, self.quiet, self.synced = store, quiet, Synced(store.shown_uri)
        self.problems = self.synced.problems
        self.ledgers: dict[str, Ledger] = {}
        self.uploads: dict[Ledger, list[_Upload]] = {}
        self.lost_seconds = 0.0
        # The page names paths and the evaluations' versions, and another ssl3d may show more.
        self.context = digest(__version__, str(store.workspace.root), versions_stamp(store.workspace))
        self.stamp_of = cache(lambda run_id: stamp_of(self._folder(run_id)))

    def run(self) -> Synced:
        experiments = Experiments(self.store)
        studies = read_studies(self.store.workspace, experiments.studies(), self.problems)
        for name, members in studies.items():
            experiment = experiments.open(name, members, studies)
            if experiment and experiment.lifecycle_stage == "active":
                self.ledgers[name] = Ledger(self.store, experiment, experiments.retired(name))
                self.synced.experiments[name] = experiment.experiment_id
            elif experiment and members:
                self.problems.append(
                    f"The experiment '{experiment.name}' was deleted in MLflow, and stays so. To have it "
                    f"back, run `mlflow experiments restore -x {experiment.experiment_id}` with "
                    "MLFLOW_TRACKING_URI set."
                )
        changed = {name: self._changed(ledger, studies[name]) for name, ledger in self.ledgers.items()}
        budget = POINTS // max(5, sum(map(len, changed.values())))
        for name, ledger in self.ledgers.items():
            self._update(ledger, studies[name], changed[name], budget)
            self._dismiss_unlisted(ledger, studies[name], is_study=name != SINGLE_RUNS)
        for ledger in self.ledgers.values():
            self._retire(ledger)
        for ledger, uploads in self.uploads.items():
            self._upload(ledger, uploads)
        return self.synced

    def _folder(self, run_id: str) -> Folder:
        return Folder(self.store.workspace.runs / run_id)

    def _changed(self, ledger: Ledger, members: dict[str, ListedRun]) -> dict[str, str]:
        """Return the new stamp, a hash of its files, for each run that has changed since it was sent."""
        stamps = {}
        for run_id, listed in members.items():
            control = members.get(listed.control or "")
            compared = control and (control.model_dump(), self.stamp_of(control.id))
            stamps[run_id] = digest(self.context, listed.model_dump(), self.stamp_of(run_id), compared)
        return {run_id: stamp for run_id, stamp in stamps.items() if ledger.get(run_id).stamp != stamp}

    def _update(
        self, ledger: Ledger, members: dict[str, ListedRun], stamps: dict[str, str], budget: int
    ) -> None:
        @cache
        def control_of(run_id: str | None) -> ControlRun | None:
            if not (listed := members.get(run_id or "")):
                return None
            return ControlRun(
                listed, read_evaluations(self._folder(listed.id), listed.ids, [], listed.forgotten)
            )

        if not stamps:
            return
        headlines: set[str] = set()
        with ledger.changing():
            for run_id in self._with_progress(stamps, ledger.experiment.name):
                listed = members[run_id]
                try:
                    headlines.update(
                        self._send(ledger, listed, control_of(listed.control), stamps[run_id], budget)
                    )
                except MlflowException as error:
                    if error.error_code not in _REFUSALS:
                        raise
                    self.problems.append(f"MLflow refused the run {run_id}: {self.store.cause_of(error)}.")
            if self.store.is_server:
                ledger.dismiss_duplicates()
            extend_saved_view(
                self.store.client, ledger.experiment, headlines, (x.name for x in members.values())
            )

    def _with_progress(self, run_ids: Iterable[str], title: str) -> Iterable[str]:
        console = Console(stderr=True)
        hidden = self.quiet or not console.is_terminal
        return track(list(run_ids), title, console=console, transient=True, disable=hidden)

    def _send(
        self, ledger: Ledger, listed: ListedRun, control: ControlRun | None, stamp: str, budget: int
    ) -> list[str]:
        """Bring one run up to date, and return the keys of its main scores."""
        known = ledger.get(listed.id).mlflow_id
        run = self.store.get_run(known)
        if known and not run:
            return []  # A user has deleted it. Without the new stamp, it catches up if it is restored.
        damage: list[str] = []
        content = read_content(self.store, listed, control, budget, damage)
        self.problems += damage
        stamp = "" if damage else stamp  # Without a stamp, the damage is named again until it is repaired.
        if not content or not (run or content.has_begun):
            if run and not damage:
                mirror.mark_abandoned(self.store, run)
            ledger.runs[listed.id] = Sent(known, stamp)
            return []
        run = self._fitting_run(ledger, run, content)
        self.synced.updated += mirror.update_run(self.store, run, content, budget)
        if pictures := mirror.missing_pictures(run, content):
            uploaded = run.data.tags.get(tags.PICTURES, "").split()
            self.uploads.setdefault(ledger, []).append(
                _Upload(listed.id, run.info.run_id, stamp, uploaded, pictures)
            )
        ledger.runs[listed.id] = Sent(run.info.run_id, "" if pictures else stamp)
        return content.tags[tags.HEADLINES].splitlines()

    def _fitting_run(self, ledger: Ledger, run: Run | None, content: Content) -> Run:
        """Return `run`, or a new one if there is none or it cannot be made to show the content."""
        experiment_id, run_id = ledger.experiment.experiment_id, content.tags[tags.ID]
        is_true = run and not mirror.is_contradicted(run, content)
        if run and is_true and run.info.experiment_id == experiment_id:
            return run
        new = mirror.create_run(self.store, experiment_id, content)
        ledger.runs[run_id] = Sent(new.info.run_id)
        if run:
            ledger.dismiss(run.info.run_id, run_id)
            moved = self.store.folder / "artifacts" / run.info.run_id / "artifacts"
            if is_true and moved.is_dir():  # The workspace has moved, with whatever users have logged.
                self.store.client.log_artifacts(new.info.run_id, str(moved))
        return new

    def _dismiss_unlisted(self, ledger: Ledger, members: dict[str, ListedRun], *, is_study: bool) -> None:
        """Mark unlisted runs for deletion. One of no study stays if its folder is gone, as its last trace."""
        stays = {x: not (is_study or self._folder(x).path.exists()) for x in ledger.runs if x not in members}
        stamps = {run_id: "trace" if stays[run_id] else "unlisted" for run_id in stays}
        if not (unseen := [run_id for run_id in stamps if ledger.get(run_id).stamp != stamps[run_id]]):
            return
        with ledger.changing():
            for run_id in unseen:
                known = ledger.get(run_id).mlflow_id
                if (run := self.store.get_run(known)) and stays[run_id]:
                    mirror.mark_abandoned(self.store, run)
                elif run:
                    ledger.dismiss(run.info.run_id, run_id)
                    known = None
                # The id of a run that a user has deleted is kept, so that it stays deleted.
                ledger.runs[run_id] = Sent(known, stamps[run_id])

    def _retire(self, ledger: Ledger) -> None:
        """Delete the MLflow runs that were replaced or have left, once another run has their notes."""
        client, done = self.store.client, set()
        for mlflow_id in sorted(ledger.leaving):
            if run := self.store.get_run(mlflow_id):
                if edits_of(run):
                    heirs = self._heirs(ledger, ledger.former[mlflow_id])
                    if not any([hand_on(client, run, heir) for heir in heirs]):  # noqa: C419 - All get them.
                        continue
                client.set_tag(mlflow_id, tags.RETIRED, "true")
                client.delete_run(mlflow_id)
            done.add(mlflow_id)
        if done:
            with ledger.changing():
                ledger.leaving -= done

    def _heirs(self, ledger: Ledger, run_id: str) -> list[Run]:
        """Return the run's successor in this experiment, or else its copies in the others."""
        if successor := self.store.get_run(ledger.get(run_id).mlflow_id):
            return [successor]
        copies = (self.store.get_run(other.get(run_id).mlflow_id) for other in self.ledgers.values())
        return [run for run in copies if run]

    def _upload(self, ledger: Ledger, uploads: list[_Upload]) -> None:
        """Send the pictures. They come last, so that a store which refuses them holds up no metric."""
        client, refused = self.store.client, []
        with ledger.changing():
            # In a fixed order, the same slow refusals would use up every sync's time.
            for run_id, mlflow_id, stamp, uploaded, pictures in random.sample(uploads, len(uploads)):
                new = []
                for picture in pictures:
                    began = time.monotonic()
                    try:
                        if self.lost_seconds < _SECONDS_FOR_REFUSED_PICTURES:
                            picture.upload(client, mlflow_id)
                            new.append(picture.hash)
                    except Exception as error:  # Each store of artifacts has errors of its own.
                        self.lost_seconds += time.monotonic() - began
                        refused.append((f"{picture.name} of the run {run_id}", self.store.cause_of(error)))
                if new:
                    client.set_tag(mlflow_id, tags.PICTURES, " ".join(uploaded + new))
                if len(new) == len(pictures):
                    ledger.runs[run_id] = Sent(mlflow_id, stamp)
        if refused:
            example, cause = min(refused)
            self.problems.append(
                f"MLflow refused pictures such as {example}: {cause}. The next sync tries again."
            )
