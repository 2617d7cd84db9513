"""From what the user wrote to a run: every value resolved and checked, and the id that they hash to."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveInt

from ssl3d.core.allocator import returning_freed_memory
from ssl3d.core.errors import BadInput
from ssl3d.core.notation import flatten, merge, nest
from ssl3d.core.settings import Settings, Unhashed, digest
from ssl3d.core.workspace import Workspace
from ssl3d.data import DatasetInfo, NotPacked, describe
from ssl3d.encoders import ENCODERS, EncoderSettings, build_encoder
from ssl3d.models import Model
from ssl3d.pretexts import Pretext, PretextSettings, resolve_pretext
from ssl3d.runs import Record
from ssl3d.runs.lineage import GIVEN
from ssl3d.training.monitor import MonitorSettings
from ssl3d.training.settings import TrainSettings
from ssl3d.training.start import InitSettings, Start, open_start, starting_from
from ssl3d.training.strategy import EngineSettings

CONTROL = "none"


class NotApplicable(BadInput):
    """The dataset lacks what the pretext or task needs. A grid leaves such a combination out."""


class RunSettings(Settings):
    encoder: EncoderSettings
    """The network. `encoder.preset=small` suits a CPU and `tiny` a test; single values override a preset."""
    pretext: PretextSettings
    """The self-supervised method, or a sum like `mae+simclr:0.5`. It takes `pretext.preset` too."""
    dataset: Annotated[str, Unhashed]
    """A packed or generated dataset, or a mixture. Only its train split is read."""
    seed: int = Field(0, ge=0, lt=2**32)
    """The seed of the weights, the order of the data and the augmentation."""
    points: PositiveInt | None = None
    """The number of points that each step draws from a cloud.

    By default it is 1,024, or 4,096 for `colorize`, capped at what is stored.
    """
    init: Annotated[InitSettings | None, Unhashed] = None
    """A model to start from. Its weights are hashed instead of its name."""
    train: TrainSettings
    """The optimisation."""
    monitor: Annotated[MonitorSettings, Unhashed] = MonitorSettings()
    """The periodic probe."""
    engine: Annotated[EngineSettings, Unhashed] = EngineSettings()
    """How the ranks share a step."""

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> "RunSettings":
        """Parse nested or dotted values over the pretext's recipe. It needs no dataset."""
        values = nest(values)
        cls.check_keys(values)
        if "inputs" in values:  # The encoder's settings hold it, and so it travels with the model.
            values = merge(values, {"encoder.inputs": values["inputs"]})
            del values["inputs"]
        encoder = ENCODERS.resolve(values.get("encoder", {}))
        if values.get("init") and flatten(values).get("pretext") in (CONTROL, GIVEN):
            pretext = resolve_pretext(CONTROL).replace(name=GIVEN)
        else:
            pretext = resolve_pretext(values.get("pretext", {} if encoder.trainable else CONTROL))
        encoder = encoder.trained_through(pooled=pretext.trains_pooled)
        train = TrainSettings.from_recipe(pretext.recipe, values.get("train", {}))
        if pretext.name in (CONTROL, GIVEN):
            values["dataset"] = CONTROL
        return cls.parse({**values, "encoder": encoder, "pretext": pretext, "train": train})

    @classmethod
    def check_keys(cls, values: Mapping[str, Any]) -> None:
        super().check_keys({key: value for key, value in values.items() if key != "inputs"})

    @classmethod
    def dotted_keys(cls) -> list[str]:
        return [*super().dotted_keys(), "inputs"]

    @property
    def cloud_points(self) -> int:
        return self.points or self.pretext.default_points

    @property
    def takes_steps(self) -> bool:
        return self.pretext.name not in (CONTROL, GIVEN)

    def build(self, start: Model | None = None) -> Pretext:
        """Return the pretext with its starting weights: those of `start`, or else the seed's."""
        torch.manual_seed(self.seed)
        with returning_freed_memory():  # ZeRO frees these weights again, and must leave no gaps.
            encoder = build_encoder(self.encoder)
            if start:  # This comes first, since a teacher copies the encoder.
                start.load("encoder", encoder)
            return self.pretext.over(encoder, self.cloud_points)

    def identity(self) -> dict[str, Any]:
        # In the first revision, a teacher kept the encoder's stochastic depth.
        revised = self.pretext.has_teacher and getattr(self.encoder, "drop_path", 0) > 0
        identity = super().identity() | ({"revision": 2} if revised else {})
        return identity | ({"init": self.init.weights} if self.init else {})


def plan_run(
    workspace: Workspace,
    values: Mapping[str, Any],
    describe: Callable[[Workspace, str], DatasetInfo] = describe,
) -> Record:
    """Check a run's settings, and return its record."""
    return resolve_run(workspace, values, describe)[1]


def plan_given(workspace: Workspace, model: Model) -> Record:
    """Return the run that holds a copy of `model`, so that the model is evaluated and shown like any run."""
    return _given(Start.of(workspace, model), 0)[1]


def _given(start: Start, seed: Any) -> tuple[RunSettings, Record]:
    asked = {"pretext": GIVEN, "points": start.model.card.points, "seed": seed}
    return _stepless(RunSettings.read(starting_from(start, asked)))


def resolve_run(
    workspace: Workspace,
    values: Mapping[str, Any],
    describe: Callable[[Workspace, str], DatasetInfo] = describe,
) -> tuple[RunSettings, Record]:
    """Return a run's settings with nothing left open, both typed and as the record that is stored.

    It raises `NotApplicable`, and `NotPacked` once all that can be checked without the data is sound.
    A grid passes a `describe` that remembers its answers.
    """
    flat = flatten(values)
    if flat.get("init") and "init.weights" not in flat:
        start = open_start(workspace, str(flat["init"]))
        if flat.get("pretext") in (CONTROL, GIVEN):
            return _given(start, flat.get("seed", 0))
        values = starting_from(start, values)
    run = RunSettings.read(values)
    if run.pretext.name == GIVEN:
        return _stepless(run)
    run.pretext.check(run.encoder, run.cloud_points)
    if run.pretext.name == CONTROL:
        return control_of(run)
    if not run.encoder.trainable:
        raise NotApplicable(f"The encoder {run.encoder.name} has nothing to learn. Use pretext={CONTROL}.")
    try:
        data = describe(workspace, run.dataset)
    except NotPacked as missing:
        _check_fields(run, missing.fields)
        raise
    _check_fields(run, data.fields)
    if run.points and run.points > data.points:
        raise BadInput(f"points={run.points}, but '{data.name}' stores {data.points} a cloud. Ask for fewer.")
    if data.splits and "train" not in data.splits:
        raise BadInput(f"'{data.name}' has no train split, and pretraining reads no other.")
    train = run.train.resolved(data.splits.get("train"))
    run = run.replace(points=min(run.cloud_points, data.points), train=train)
    run.pretext.check(run.encoder, run.cloud_points)
    run.monitor.check(workspace, describe)
    return run, _record(run, data.fingerprint, data.splits.get("train"))


def control_of(run: RunSettings) -> tuple[RunSettings, Record]:
    """Return a run's from-scratch control, which has the same network, pooling, points and seed."""
    return _stepless(run.replace(pretext=resolve_pretext(CONTROL), init=None))


def _stepless(run: RunSettings) -> tuple[RunSettings, Record]:
    # Its weights owe nothing to data or budget, so all grids share it.
    idle = {"dataset": CONTROL, "train": TrainSettings(steps=1), "monitor": MonitorSettings()}
    run = run.replace(**idle, points=run.cloud_points)
    return run, _record(run, CONTROL, None)


def _check_fields(run: RunSettings, fields: frozenset[str]) -> None:
    if absent := run.encoder.channels.lacking(fields):
        raise NotApplicable(
            f"'{run.dataset}' has no {absent}, which inputs={run.encoder.inputs} needs. "
            "Take that out of inputs, or make the dataset again from a source that has it, with --replace."
        )
    if lacking := run.pretext.fields - fields:
        raise NotApplicable(
            f"{run.pretext.name} needs {' and '.join(sorted(lacking))}, which '{run.dataset}' does not have. "
            "Use a dataset that does, such as composite-10k."
        )


def _record(run: RunSettings, fingerprint: str, shapes: int | None) -> Record:
    source = run.init.label if run.init and not run.takes_steps else run.dataset
    name = f"{run.encoder.name}/{run.pretext.name}/{source}/{run.seed}"
    identity = run.identity() | {"data": {"fingerprint": fingerprint, "shapes": shapes}}
    return Record(digest(identity), name, run.dump(), identity=identity)
