"""From the combinations of an ablation to checked runs and evaluations, with their controls."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ssl3d.core.errors import BadInput
from ssl3d.core.notation import flatten
from ssl3d.core.settings import NotAList, digest
from ssl3d.core.workspace import Workspace
from ssl3d.data import DatasetInfo, NotPacked, describe
from ssl3d.evaluation import plan_evaluation
from ssl3d.grid.plan.ablation import Ablation, Combination, Values, varying_keys
from ssl3d.runs import Record
from ssl3d.runs.shape_scores import SURFELS
from ssl3d.training import NotApplicable, control_of, plan_run
from ssl3d.training.run_settings import CONTROL

log = logging.getLogger(__name__)


class _Located(BadInput):
    """Its message already names the run or evaluation."""


@dataclass
class PlannedRun:
    record: Record
    other_axes: Values
    evaluations: dict[str, Record] = field(default_factory=dict)
    control: str | None = None

    @property
    def name(self) -> str:
        return _name(self.record.name, self.other_axes)

    @property
    def is_control(self) -> bool:
        return self.record.settings["pretext"]["name"] == CONTROL

    @property
    def records(self) -> list[Record]:
        return [self.record, *self.evaluations.values()]


class Plan:
    """The runs and evaluations of an ablation. Making a plan checks every setting, and writes nothing."""

    def __init__(self, workspace: Workspace, ablation: Ablation) -> None:
        self.workspace, self.ablation = workspace, ablation
        self.runs: dict[str, PlannedRun] = {}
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
        tell_controls_apart(self.runs.values())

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

    def _add_combination(self, combination: Combination) -> None:
        values, untrained = combination.values, is_control(combination)
        if untrained:
            values = {key: value for key, value in values.items() if not key.startswith("pretext.")}
            values["pretext"] = CONTROL
        with self._leaving_out(_name("/".join(combination.main_axes), combination.other_axes)):
            run = self._add_run(plan_run(self.workspace, values, self.describe), combination)
            if values["encoder"] in self.ablation.controlled and not untrained:
                run.control = self._add_run(control_of(self.workspace, run.record), combination).record.id

    def _add_run(self, record: Record, combination: Combination) -> PlannedRun:
        resolved = flatten(record.settings) if combination.other_axes else {}
        axes = {
            key: text if resolved.get(key) is None else resolved[key]
            for key, text in combination.other_axes.items()
        }
        run = self.runs.setdefault(record.id, PlannedRun(record, axes))
        if not run.is_control and run.record.settings != record.settings:
            same = _name(record.name, axes)
            log.warning("%s is the run %s: what differs does not change the result.", same, run.name)
        for values in _with_validation(combination, run):
            with self._leaving_out(f"{values.get('dataset')}/{values.get('task')}"):
                evaluation = plan_evaluation(self.workspace, record, values, self.describe)
                run.evaluations[evaluation.id] = evaluation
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


def _with_validation(combination: Combination, run: PlannedRun) -> list[Values]:
    """Return the evaluations, and each on validation shapes too where there are settings to choose among."""

    def task(values: Values) -> str:
        return digest({key: value for key, value in values.items() if not key.startswith("train.")})

    swept = list(combination.swept)
    if run.is_control:  # It is chosen with its run, or else by the settings that an untrained encoder has.
        swept = [key for key in swept if is_control(combination) and key.startswith(("encoder.", "points"))]
    tested = [
        x for x in combination.evaluations if x.get("split", "test") == "test" and x["task"] != "projection"
    ]
    recipes = Counter(map(task, tested))
    validated = [values | {"split": "validation"} for values in tested if swept or recipes[task(values)] > 1]
    return combination.evaluations + validated


def tell_controls_apart(runs: Iterable[PlannedRun]) -> None:
    """Name an encoder's controls by what differs, which is their pooling or their number of points."""
    alike = defaultdict(list)
    for run in runs:
        if run.is_control:
            alike[run.record.name].append(run)
    for controls in alike.values():
        settings = [
            flatten({key: run.record.settings[key] for key in ("encoder", "points")}) for run in controls
        ]
        for run, values in zip(controls, settings, strict=True):
            run.other_axes = {key: values[key] for key in varying_keys(settings)}


def _name(main: str, other_axes: Values) -> str:
    return " ".join([main, *(f"{key}={value}".replace(" ", "") for key, value in other_axes.items())])
