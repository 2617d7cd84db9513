"""Which trainings are timed, and with what settings."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ssl3d.core.errors import BadInput
from ssl3d.core.notation import flatten, merge
from ssl3d.core.workspace import Workspace
from ssl3d.evaluation import plan_evaluation
from ssl3d.pretexts import resolve_pretext
from ssl3d.runs import Record
from ssl3d.training import TrainSettings, plan_run

Values = Mapping[str, Any]
"""Settings under dotted keys."""

FAMILIES = ["transformer", "pointnet", "pointnet-plain", "dgcnn", "pointmlp", "pointmlp-elite"]
_FEWEST_STEPS = 2
_TASK_GROUPS = ("train", "engine", "dataset")


@dataclass(frozen=True)
class Case:
    """A pretraining run, or a `task` that trains that run's encoder."""

    run: Values
    task: Values | None = None

    def records(self, workspace: Workspace) -> tuple[Record, Record]:
        """Return the run's record, and that of what is timed: the run again, or its evaluation."""
        run = plan_run(workspace, self.run)
        return run, plan_evaluation(workspace, run, self.task) if self.task else run

    def train(self, workspace: Workspace) -> TrainSettings:
        return TrainSettings.parse(self.records(workspace)[1].settings["train"])

    def with_train(self, **changes: Any) -> "Case":
        if self.task:
            return replace(self, task=merge(self.task, {"train": changes}))
        return replace(self, run=merge(self.run, {"train": changes}))


def _encoders(given: Values, gpu: bool) -> list[str]:
    """Return the encoders that the user named, or else the usual ones. Point-MLP would take a CPU minutes."""
    return _named(given, "encoder") or [name for name in FAMILIES if gpu or name != "pointmlp"]


def pretraining_cases(part: str, given: Values, gpu: bool) -> list[Case]:
    """Return a part's runs. Those of `training` have views of all 1,024 points, as the baselines do."""
    chosen = "encoder" in given or any(key.startswith("pretext") for key in given)
    pairs: list[tuple[str, str, str]]
    if chosen or part in ("training", "views"):
        mask = "patch" if part == "views" else "dropout"
        pretexts = _named(given, "pretext") or ["byol"]
        pairs = [(encoder, pretext, mask) for encoder in _encoders(given, gpu) for pretext in pretexts]
        if part == "training" and not chosen:
            pairs = [("transformer", "mae", mask), pairs[0], ("transformer", "byol", "token"), *pairs[1:]]
    elif part == "methods":
        others = [("transformer", "simsiam"), ("pointnet2", "byol"), ("pointnet", "colorize")]
        pairs = [(encoder, pretext, "dropout") for encoder, pretext in others]
    else:
        pairs = [("transformer", "mae", "dropout")]
    return [_pretraining(*pair, given, gpu) for pair in pairs]


def task_cases(task: str, given: Values, gpu: bool) -> list[Case]:
    """Return the task on each untrained encoder. A GPU gets the protocol's batch size."""
    for_task = {key: value for key, value in given.items() if key.startswith(_TASK_GROUPS)}
    for_run = {key: value for key, value in given.items() if not key.startswith((*_TASK_GROUPS, "pretext"))}
    usual = {"task": task, "dataset": "composite-512", "limit": 512 if gpu else 32}
    usual |= _budget(given, gpu) | ({"votes": 0} if task == "finetune" else {})
    return [
        Case(for_run | {"encoder": encoder, "pretext": "none"}, usual | for_task)
        for encoder in _encoders(given, gpu)
    ]


def _pretraining(encoder: str, pretext: str, mask: str, given: Values, gpu: bool) -> Case:
    method = resolve_pretext(pretext)
    if pretext == "none":
        raise BadInput("pretext=none trains nothing, so there is no step to time. Choose another pretext.")
    shapes = "simpleshape" if method.fields == {"points"} else "composite"
    usual = {"dataset": f"{shapes}-{'10k' if gpu else 512}", "monitor.every": 0, "train.batch_size": 128}
    usual |= _budget(given, gpu) | ({"pretext.mask": mask} if hasattr(method, "mask") else {})
    return Case(flatten({**usual, **given, "encoder": encoder, "pretext": pretext}))


def _budget(given: Values, gpu: bool) -> dict[str, Any]:
    """Return the settings of a short run that otherwise goes as a long one would, so on a GPU it compiles."""
    steps = TrainSettings.parse({"steps": given.get("train.steps") or (150 if gpu else 12)}, "train").budget
    if steps < _FEWEST_STEPS or "train.epochs" in given:
        raise BadInput(
            f"The first steps only warm up. Give the budget as train.steps, {_FEWEST_STEPS} or more."
        )
    budget = {"train.steps": steps, "train.log_every": max(1, steps // 10)}
    return budget | ({"train.compile": True} if gpu else {"train.batch_size": 8})


def _named(given: Values, key: str) -> list[str]:
    names = given.get(key) or []
    return names if isinstance(names, list) else [names]
