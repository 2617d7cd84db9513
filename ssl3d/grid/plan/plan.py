"""From the combinations of an ablation to checked runs and evaluations, with their controls."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from ssl3d.core.errors import BadInput
from ssl3d.core.settings import NotAList, Settings, digest
from ssl3d.core.workspace import Workspace
from ssl3d.data import DatasetInfo, NotPacked, describe
from ssl3d.evaluation import plan_evaluation, training_of
from ssl3d.grid.plan.ablation import Ablation, Combination
from ssl3d.runs import Record
from ssl3d.runs.ablations import ListedEvaluation, ListedRun, Listing
from ssl3d.runs.naming import Values, name_of
from ssl3d.runs.shape_scores import SURFELS
from ssl3d.training import NotApplicable
from ssl3d.training.run_settings import CONTROL, RunSettings, control_of, resolve_run
from ssl3d.training.start import following

log = logging.getLogger(__name__)


class _Located(BadInput):
    """Bad input whose message already names the run or evaluation."""


class Plan:
    """The runs and evaluations of an ablation. Making a plan checks every setting, and writes nothing."""

    def __init__(self, workspace: Workspace, ablation: Ablation) -> None:
        self.workspace, self.ablation = workspace, ablation
        self.runs: dict[str, ListedRun] = {}
        self.records: dict[str, Record] = {}
        """The records of the runs and of their evaluations, by id."""
        self.settings: dict[str, RunSettings] = {}
        """The typed settings of each run, by id."""
        self.waiting: dict[str, str] = {}
        self.not_applicable: dict[str, str] = {}
        """Like `waiting`: the reason, for each name of a run or `dataset/task` that is left out."""
        self.considered: set[str] = set()
        self._datasets: dict[str, DatasetInfo | NotPacked] = {}

        trained = [x for x in ablation.combinations if not is_control(x)]
        paired = {combination.network for combination in trained}
        alone = [combination for combination in ablation.combinations if combination.network not in paired]
        for combination in trained + alone:
            self._add_combination(combination)
        Listing(name=ablation.name, runs=list(self.runs.values())).rename_runs(workspace, self.records)

    def describe(self, workspace: Workspace, name: str) -> DatasetInfo:
        if name not in self._datasets:
            try:
                self._datasets[name] = describe(workspace, name)
            except NotPacked as missing:
                self._datasets[name] = missing
        if isinstance(known := self._datasets[name], NotPacked):
            raise known.with_traceback(None)
        return known

    def dataset(self, name: str) -> DatasetInfo:
        return self.describe(self.workspace, name)

    def records_of(self, run: ListedRun) -> list[Record]:
        """Return the record of the run, and then those of its evaluations."""
        return [self.records[id] for id in run.ids]

    def add_evaluation(self, evaluation: Record) -> None:
        if evaluation.id not in self.records:
            run = self.records[str(evaluation.run)]
            if training := training_of(self.workspace, run, evaluation, self.describe):
                self.add_evaluation(training)
            self.records[evaluation.id] = evaluation
            listed = ListedEvaluation(id=evaluation.id, name=evaluation.name)
            self.runs[str(evaluation.run)].evaluations.append(listed)

    def _add_combination(self, combination: Combination, after: Record | None = None) -> None:
        values, untrained = combination.own_values, is_control(combination)
        if "model" in values:
            values["init"] = values.pop("model")
        if untrained:
            values = {key: value for key, value in values.items() if not key.startswith("pretext.")}
            values["pretext"] = CONTROL
        name = combination.values.get("model") or "/".join(combination.main_axes)
        with self._leaving_out(name_of(name, combination.other_axes)):
            values = following(after, values) if after else values
            settings, record = resolve_run(self.workspace, values, self.describe)
            run = self._add_run(settings, record, combination)
            if settings.takes_steps and combination.main_axes[0] in self.ablation.controlled:
                run.control = self._add_run(*control_of(settings), combination).id
            if settings.takes_steps and (stage := combination.next_stage()):
                self._add_combination(stage, record)

    def _add_run(self, settings: RunSettings, record: Record, combination: Combination) -> ListedRun:
        listed = ListedRun.of(record, combination.other_axes)
        run, first = self.runs.setdefault(record.id, listed), self.records.setdefault(record.id, record)
        self.settings.setdefault(record.id, settings)
        if not run.is_control and first.settings != record.settings:
            log.warning("%s is the run %s: what differs does not change the result.", listed.name, run.name)
        for values in _with_validation(combination, run):
            with self._leaving_out(f"{values.get('dataset')}/{values.get('task')}"):
                asked = {key: value for key, value in values.items() if key != "snapshots"}
                for step in [None, *_snapshots(values, settings)]:
                    self.add_evaluation(plan_evaluation(self.workspace, record, asked, self.describe, step))
        return run

    @contextmanager
    def _leaving_out(self, name: str) -> Iterator[None]:
        self.considered.add(name)
        try:
            yield
        except NotPacked as reason:
            self.waiting[name] = str(reason)
        except NotApplicable as reason:
            self.not_applicable[name] = str(reason)
        except _Located:
            raise
        except BadInput as error:
            hint = " In an ablation a list is an axis, so write one list as [[1, 2]]."
            hint *= isinstance(error, NotAList)
            raise _Located(f"{error}{hint} (In {name.removeprefix('None/')}.)") from None


def is_control(combination: Combination) -> bool:
    """Tell whether it has no pretext, or an encoder that has nothing to learn from one."""
    return combination.values.get("pretext") == CONTROL or combination.values.get("encoder") == SURFELS


class _Scope(Settings):
    snapshots: bool = False


def _snapshots(evaluation: Values, run: RunSettings) -> list[int]:
    """Return the steps at which the evaluation is made, besides the end."""
    if not (_Scope.parse({"snapshots": evaluation.get("snapshots") or False}).snapshots and run.takes_steps):
        return []
    if not run.train.snapshots:
        raise BadInput("An evaluation asks for snapshots, and the run keeps none. Set train.snapshots=N.")
    return run.train.snapshot_steps


def _with_validation(combination: Combination, run: ListedRun) -> list[Values]:
    """Return the evaluations, and each on validation shapes too where there are settings to choose among."""

    def task(values: Values) -> str:
        return digest({key: value for key, value in values.items() if not key.startswith("train.")})

    swept = [key for key in combination.swept if not key.startswith("then")]
    if run.is_control:  # It is chosen with its run, or else by the settings that an untrained encoder has.
        swept = [key for key in swept if is_control(combination) and key.startswith(("encoder.", "points"))]
    tested = [
        x for x in combination.evaluations if x.get("split", "test") == "test" and x["task"] != "projection"
    ]
    recipes = Counter(map(task, tested))
    validated = [
        values | {"split": "validation", "snapshots": False}
        for values in tested
        if swept or recipes[task(values)] > 1
    ]
    return combination.evaluations + validated
