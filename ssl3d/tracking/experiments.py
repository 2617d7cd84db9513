"""Which MLflow experiment shows which study. A tag says so, since a user may rename the experiment."""

from collections.abc import Collection, Iterator
from functools import cached_property

from mlflow.entities import Experiment, ViewType
from mlflow.exceptions import MlflowException

from ssl3d.core.errors import WorkFailed
from ssl3d.tracking import tags
from ssl3d.tracking.saved_view import SAVED_VIEW
from ssl3d.tracking.store import Store, id_of
from ssl3d.tracking.studies import SINGLE_RUNS

_KIND = {"mlflow.experimentKind": "custom_model_development"}  # Without it the UI opens on chatbots' traces.


class Experiments:
    """The experiments of one workspace. On a server, several workspaces may each claim the same one."""

    def __init__(self, store: Store) -> None:
        self.store, self.claim = store, tags.STUDY + store.owner
        self.claimed = self._having(self.claim)

    def studies(self) -> set[str]:
        return {experiment.tags[self.claim] for experiment in self.claimed}

    def retired(self, study: str) -> list[Experiment]:
        """Return the study's experiments from before the workspace moved."""
        return [experiment for experiment in self._of(study) if tags.RETIRED in experiment.tags]

    def in_use(self) -> list[Experiment]:
        """Return the experiments that syncs keep current: the newest study first, and single runs last."""
        current = [x for x in self.claimed if _is_active(x) and tags.RETIRED not in x.tags]
        return sorted(current, key=lambda experiment: experiment.tags[self.claim] == SINGLE_RUNS)

    def open(self, study: str, run_ids: Collection[str], studies: Collection[str]) -> Experiment | None:
        """Return the study's experiment, which a user may have deleted. It is made if there are `run_ids`."""
        found = self._of(study) or self._released(study, run_ids, studies)
        name, model = study, None
        for experiment in sorted(found, key=lambda x: (tags.RETIRED in x.tags, not _is_active(x))):
            if tags.RETIRED not in experiment.tags:
                if not _is_active(experiment):
                    return experiment
                if not self._claim(experiment, study):
                    continue
                if self._is_at_home(experiment):
                    return experiment
                self._retire(experiment)
            if not model:
                name, model = experiment.tags[tags.RETIRED], experiment
        notes = {key: x for key, x in model.tags.items() if not key.startswith(tags.HIDDEN)} if model else {}
        return self._create(study, name, notes) if run_ids else None

    def _of(self, study: str) -> list[Experiment]:
        return [experiment for experiment in self.claimed if experiment.tags[self.claim] == study]

    def _having(self, tag: str) -> list[Experiment]:
        """Return the experiments that have this tag, the newest first."""
        found, token = list[Experiment](), None
        while True:
            page = self.store.client.search_experiments(
                ViewType.ALL, filter_string=f"tags.`{tag}` LIKE '%'", page_token=token
            )
            found += page
            if not (token := page.token):
                return found

    @cached_property
    def _unclaimed(self) -> list[Experiment]:
        return [x for x in self._having(SAVED_VIEW) if self.claim not in x.tags]

    def _released(self, study: str, run_ids: Collection[str], studies: Collection[str]) -> list[Experiment]:
        """Find the experiment that version 0.1.0 made and did not tag: by its name, or else by its runs."""
        for experiment in sorted(self._unclaimed, key=lambda x: x.name != study):
            if experiment.name == study or (
                experiment.name not in studies and self.claim not in experiment.tags
            ):
                view = ViewType.ALL if experiment.name == study else ViewType.ACTIVE_ONLY
                runs = self.store.client.search_runs(
                    [experiment.experiment_id], self.store.own_runs, view, 20
                )
                if runs and (experiment.name == study or all(id_of(run) in run_ids for run in runs)):
                    return [experiment]
        return []

    def _claim(self, experiment: Experiment, study: str) -> bool:
        """Tag the experiment as the study's, and return False if this login may not write to it."""
        if self.store.is_server or self.claim not in experiment.tags:
            try:
                self.store.client.set_experiment_tag(experiment.experiment_id, self.claim, study)
            except MlflowException as error:
                if error.error_code != "PERMISSION_DENIED":
                    raise
                return False
        experiment.tags[self.claim] = study
        if experiment.experiment_id not in [x.experiment_id for x in self.claimed]:
            self.claimed.append(experiment)
        return True

    def _is_at_home(self, experiment: Experiment) -> bool:
        return self.store.artifacts in (None, experiment.artifact_location)

    def _retire(self, experiment: Experiment) -> None:
        """Give up an experiment of a moved workspace, since MLflow cannot change where artifacts go."""
        client, number = self.store.client, experiment.experiment_id
        client.set_experiment_tag(number, tags.RETIRED, experiment.name)
        experiment.tags[tags.RETIRED] = experiment.name
        client.rename_experiment(number, f"{experiment.name} ({number}, before the workspace moved)")

    def _create(self, study: str, wanted: str, notes: dict[str, str]) -> Experiment:
        """Make an experiment, or join a colleague's of that name where that is allowed."""
        client = self.store.client
        for name in self._names(wanted):
            try:
                client.create_experiment(name, self.store.artifacts, _KIND | notes | {self.claim: study})
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
            found = self._named(name)
            is_free = found and found.tags.get(self.claim, study) == study and tags.RETIRED not in found.tags
            if (
                found
                and is_free
                and _is_active(found)
                and self._is_at_home(found)
                and self._claim(found, study)
            ):
                return found
        raise WorkFailed(
            f"MLflow does not let {self.store.user} write to any experiment named like '{wanted}'."
        )

    def _names(self, wanted: str) -> Iterator[str]:
        yield wanted
        yield f"{wanted} ({self.store.user})"
        yield from (f"{wanted} ({self.store.user}, {number})" for number in range(2, 20))

    def _named(self, name: str) -> Experiment | None:
        try:
            return self.store.client.get_experiment_by_name(name)
        except MlflowException as error:
            if error.error_code != "PERMISSION_DENIED":
                raise
            return None


def _is_active(experiment: Experiment) -> bool:
    return experiment.lifecycle_stage == "active"
