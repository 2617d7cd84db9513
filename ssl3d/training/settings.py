"""How an objective is optimised."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from ssl3d.core.errors import BadInput
from ssl3d.core.settings import Settings, Unhashed
from ssl3d.layers.sharing import BatchDivision


class TrainSettings(Settings):
    """How AdamW optimises. The defaults are Oyarzun's pretraining recipe; `colorize` and tasks bring their
    own.
    """

    steps: PositiveInt | None = None
    """The budget in optimiser steps. Give this or `epochs`."""
    epochs: Annotated[PositiveFloat | None, Unhashed] = None
    """The budget in passes over the data, by default 300 in pretraining. Batches may span epochs."""
    batch_size: int = Field(128, ge=2)
    """The number of clouds in one optimiser step, over all ranks."""
    micro_batch_size: int | None = Field(None, ge=2)
    """The number of clouds in one forward pass, which BatchNorm sees. By default it is the whole batch."""
    lr: PositiveFloat = 1e-3
    """The peak learning rate."""
    final_lr: NonNegativeFloat = 1e-6
    """The rate at which the warm-up starts, and below which the schedule does not fall."""
    warmup: float = Field(1 / 30, ge=0, le=1)
    """The length of the warm-up, as a fraction of the budget."""
    schedule: Literal["cosine", "step", "hold"] = "cosine"
    """The rate falls along a `cosine`, by halving at each `step`, or linearly after a `hold`.

    Only a run under `hold` can be continued to another budget.
    """
    halve_every: float = Field(0.05, gt=0, le=1)
    """The fraction of the budget after which the schedule `step` halves the rate."""
    warmup_steps: NonNegativeInt = 200
    """The length of the warm-up under the schedule `hold`, in place of `warmup`."""
    decay: float = Field(0.2, gt=0, le=1)
    """The last fraction of the budget, in which the schedule `hold` lowers the rate."""
    weight_decay: NonNegativeFloat = 0.05
    """AdamW's weight decay. Vectors and tokens have none."""
    clip: NonNegativeFloat = 0.0
    """The largest gradient norm, or 0 for no clipping. A discriminator is clipped on its own."""
    precision: Literal["mixed", "bf16", "fp32"] = "mixed"
    """`mixed` is bf16 on a GPU that has it, and else fp32. Weights and coordinates are always fp32."""

    snapshots: Annotated[int, Unhashed] = Field(0, ge=0, le=100)
    """Keep a run's encoder at this many even steps, up to 100, as `RUN@STEP`. The last is the end."""
    graph: Annotated[bool | None, Unhashed] = None
    """Replay a flat step's forward and backward as one CUDA graph. By default a GPU does, unless it fails."""
    compile: Annotated[bool | None, Unhashed] = None
    """Use `torch.compile`. By default a GPU does, unless it fails.

    An ungraphed flat step and ZeRO-3 are not compiled by default.
    """
    compile_from: Annotated[PositiveInt, Unhashed] = 2000
    """The fewest steps that are compiled by default. Shorter runs would not win the time back."""
    triton: Annotated[bool | None, Unhashed] = None
    """Do the geometry with Triton's kernels. By default a GPU does, unless they fail."""
    checkpoint_every: Annotated[PositiveInt | None, Unhashed] = None
    """The steps between checkpoints. By default two minutes pass, or more where saving is slow."""
    log_every: Annotated[PositiveInt | None, Unhashed] = None
    """The steps between logged lines. By default it is a hundredth of the run, and at most 50."""

    as_before: ClassVar = {"warmup_steps": 200, "decay": 0.2}

    @classmethod
    def from_recipe(cls, recipe: Mapping[str, Any], values: Any) -> Self:
        """Return the user's `train.*` values over a recipe. The user's budget replaces the recipe's."""
        if not isinstance(values, Mapping):
            return cls.parse(values, "train")
        if values.get("steps") is not None or values.get("epochs") is not None:
            recipe = {**recipe, "steps": None, "epochs": None}
        return cls.parse({**recipe, **values}, "train")._without_idle(
            cls.parse({**recipe, "steps": 1, "epochs": None})
        )

    def _without_idle(self, usual: Self) -> Self:
        """Refuse a value that the schedule would silently ignore."""
        if self.schedule == "hold" and self.warmup != usual.warmup:
            raise BadInput(
                "train.warmup depends on the budget. Give train.schedule=hold train.warmup_steps=N."
            )
        if self.schedule != "hold" and (self.warmup_steps, self.decay) != (usual.warmup_steps, usual.decay):
            raise BadInput("train.warmup_steps and train.decay need train.schedule=hold.")
        return self

    @field_validator("steps", mode="before")
    @classmethod
    def _allow_an_exponent(cls, steps: Any) -> Any:
        return float(steps) if re.fullmatch(r"[\d.]+e\d", str(steps)) else steps

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("Give one of train.steps and train.epochs, and set the other to null")
        if self.batch_size % self.micro_batch:
            raise ValueError(
                f"train.micro_batch_size={self.micro_batch_size} does not divide "
                f"train.batch_size={self.batch_size}. Choose one that does"
            )
        return self

    def resolved(self, shapes: int | None) -> Self:
        """Return these settings with the micro-batch spelt out, and epochs of `shapes` turned into steps."""
        steps = self.steps
        if self.epochs is not None:
            if shapes is None:
                raise BadInput("An endless dataset has no epochs. Give the budget as train.steps=N.")
            steps = math.ceil(self.epochs * shapes / self.batch_size)
        resolved = self.replace(steps=steps, epochs=None, micro_batch_size=self.micro_batch)
        if self.schedule == "hold" and self.warmup_steps > resolved.decay_start:
            raise BadInput(
                f"The decay begins after step {resolved.decay_start}, within the {self.warmup_steps} "
                "steps of warm-up. Lower train.warmup_steps, or raise the budget."
            )
        return resolved

    @property
    def budget(self) -> int:
        """The steps, once `resolved`."""
        assert self.steps is not None
        return self.steps

    @property
    def decay_start(self) -> int:
        """The number of steps that do not depend on the budget."""
        return self.budget - max(1, round(self.decay * self.budget)) if self.schedule == "hold" else 0

    @property
    def nominal_steps(self) -> int:
        """The length by which logging and probing are paced, so that curves can be continued too."""
        return 30 * max(1, self.warmup_steps) if self.schedule == "hold" else self.budget

    @property
    def snapshot_steps(self) -> list[int]:
        """The steps after which a snapshot is kept. The model itself is the one at the end."""
        return sorted({self.budget * part // self.snapshots for part in range(self.snapshots)} - {0})

    def progress(self, steps: int) -> float:
        """Return how far schedules, such as a teacher's momentum, have come after that many `steps`."""
        return max(0, steps - self.decay_start) / (self.budget - self.decay_start)

    @property
    def micro_batch(self) -> int:
        return min(self.micro_batch_size or self.batch_size, self.batch_size)

    @property
    def micro_batches(self) -> int:
        """The number of micro-batches in a step."""
        return self.batch_size // self.micro_batch

    def division(self, rank: int, ranks: int, *, whole_batch: bool = False) -> BatchDivision:
        """Return that rank's part of a step. A loss over the `whole_batch` needs all clouds at once."""
        division = BatchDivision(self.micro_batch, self.micro_batches, rank, ranks)
        if whole_batch and division.teams < self.micro_batches:
            raise BadInput(
                "This loss compares the whole batch, so it cannot accumulate gradients. Leave out "
                f"train.micro_batch_size, or use a multiple of {self.micro_batches} ranks."
            )
        if division.team_size > self.micro_batch:
            raise BadInput(
                f"{division.team_size} of {ranks} ranks would share a micro-batch of {self.micro_batch}, "
                "and each needs a cloud. Use fewer ranks, or larger batches."
            )
        return division

    def check_ranks(self, ranks: int, *, whole_batch: bool = False) -> None:
        self.division(0, ranks, whole_batch=whole_batch)

    def uses_bf16(self, device: torch.device) -> bool:
        has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return self.precision == "bf16" or (self.precision == "mixed" and has_bf16)

    def learning_rate(self, step: int) -> float:
        """Return the rate of `step`, counted from 0."""
        warm = self.warmup_steps if self.schedule == "hold" else self.warmup * self.budget
        floor = min(self.final_lr, self.lr)
        if step + 1 < warm:
            return floor + (self.lr - floor) * (step + 1) / warm
        if self.schedule == "hold":
            return self.lr - (self.lr - floor) * self.progress(step)
        if self.schedule == "step":
            return max(floor, self.lr * 0.5 ** int(step / (self.halve_every * self.budget) + 1e-9))
        progress = max(0, step - warm) / max(1, self.budget - warm)
        return floor + (self.lr - floor) * (1 + math.cos(math.pi * progress)) / 2
