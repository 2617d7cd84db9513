"""Who exchanges and applies the gradients, and how. Every choice reaches the same weights."""

from typing import Any, Literal, NamedTuple, Self

import psutil
import torch
from pydantic import Field, field_validator, model_validator
from torch import nn

from ssl3d.core.settings import Settings
from ssl3d.training.deepspeed_config import choices_in, read_config
from ssl3d.training.ranks import World

_STATE_SHARE = 0.5
"""The share of a device's memory that weights, gradients and moments may take. Activations need the rest."""
_FLAT_BELOW_IN_A_NODE, _FLAT_BELOW_ACROSS_NODES = 250e6, 50e6
"""Below this many parameters a step is bound by the host, so a graph saves more than overlap would."""


class EngineSettings(Settings):
    """How the ranks share a step. It changes neither the experiment nor its id."""

    name: Literal["auto", "deepspeed", "ddp"] = "auto"
    """`ddp` is plain Accelerate. `auto` is `deepspeed` on GPUs and `ddp` on CPUs, though both run on both."""
    zero: int | None = Field(None, ge=0, le=3)
    """The ZeRO stage: 1 shards the moments, 2 also the gradients, and 3 also the weights.

    By default it is the lowest whose state takes at most half of a rank's memory.
    """
    step: Literal["auto", "flat", "module"] = "auto"
    """`flat` can be graphed, and exchanges gradients after the backward pass. `module` does so during it.

    `auto` is `module` from 250 million parameters, or 50 million across nodes, under ZeRO 2 and 3, and
    on several ranks without a graph.
    """
    exchange: Literal["auto", "fp32", "bf16"] = "auto"
    """The type in which gradients travel. `auto` is that in which the step computes."""
    offload: bool | None = None
    """Keep the optimiser's state in the host's memory. By default that is done only where no stage fits."""
    config: dict[str, Any] | None = None
    """A DeepSpeed JSON file. Its content is stored with the run, so a queued job does not need the file."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @field_validator("config", mode="before")
    @classmethod
    def _read(cls, config: Any) -> Any:
        return None if config is None else read_config(config)

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key, value in choices_in(self.config or {}).items():
            if getattr(self, key) not in (value, None, "auto"):
                raise ValueError(f"engine.{key} contradicts engine.config, which has {value}. Give only one")
        asked = self.with_config()
        if self.name == "ddp" and asked.needs_deepspeed:
            raise ValueError("ZeRO, offload and engine.config need engine=deepspeed")
        if asked.offload and asked.zero == 0:
            raise ValueError("Offload needs engine.zero=1, 2 or 3")
        if self.step == "flat" and ((asked.zero or 0) > 1 or asked.offload):
            raise ValueError(
                "A flat step has whole gradients. ZeRO 2 and 3 and offload need engine.step=module"
            )
        return self

    @property
    def needs_deepspeed(self) -> bool:
        return self.zero is not None or bool(self.offload) or self.config is not None

    def with_config(self) -> Self:
        """Return these settings with what the user's file says of them."""
        return self.replace(**choices_in(self.config or {}))

    @property
    def may_shard_weights(self) -> bool:
        """Whether the user has left it open to fall back to stage 3."""
        return self.name != "ddp" and self.step != "flat" and self.with_config().zero is None


class Strategy(NamedTuple):
    """`EngineSettings` with nothing left open."""

    step: Literal["flat", "module"] = "flat"
    zero: int | None = None
    """The ZeRO stage, or None for plain Accelerate."""
    exchange: Literal["fp32", "bf16"] = "fp32"
    offload: bool = False
    config: dict[str, Any] | None = None

    def report(self) -> dict[str, Any]:
        shown = {key: value for key, value in self._asdict().items() if key != "config"}
        return {"name": "ddp" if self.zero is None else "deepspeed", **shown}


class Machine(NamedTuple):
    """What the choice depends on besides the network."""

    gpu: bool
    memory: int
    """The bytes that one rank has."""
    ranks: int = 1
    nodes: int = 1

    @classmethod
    def of(cls, world: World) -> "Machine":
        """Return the machine that the ranks run on. Every rank calls this, and all get the same answer."""
        nodes, gpu = world.count_nodes(), world.device.type == "cuda"
        if gpu:
            memory = torch.cuda.get_device_properties(world.device).total_memory
        else:
            memory = psutil.virtual_memory().total * nodes // world.size
        return cls(gpu, -world.highest(-memory)[0], world.size, nodes)


def state_bytes(objective: nn.Module, zero: int, ranks: int, *, offload: bool = False) -> float:
    """Return the bytes that a rank's device needs for weights, gradients and the optimiser."""
    weights = sum(parameter.nbytes for parameter in objective.parameters())
    gradients = sum(parameter.nbytes for parameter in objective.parameters() if parameter.requires_grad)
    # ZeRO keeps its own copy of its shard of the gradients, and below stage 3 of the weights.
    optimiser = 0 if offload else gradients * (2, 4, 4, 3)[zero]
    parts = (optimiser, 1), (gradients, 2), (weights, 3)
    return sum(size / (ranks if zero >= sharded_from else 1) for size, sharded_from in parts)


def choose_strategy(
    settings: EngineSettings, objective: nn.Module, machine: Machine, *, bf16: bool, graph: bool
) -> Strategy:
    """Return the fastest strategy that fits. `graph` tells whether a flat step would be a CUDA graph."""
    settings = settings.with_config()
    room = _STATE_SHARE * machine.memory
    stages = range(bool(settings.offload), 2 if settings.step == "flat" else 4)
    # On one rank only offload saves memory, and on a CPU offload saves none.
    offloads = [False, True][: 1 + (machine.gpu and settings.step != "flat")]
    candidates = [
        (zero, offload)
        for offload in (offloads if settings.offload is None else [settings.offload])
        for zero in (stages if settings.zero is None else [settings.zero])
        if zero or not offload
    ]
    needs = {pair: state_bytes(objective, pair[0], machine.ranks, offload=pair[1]) for pair in candidates}
    zero, offload = min(candidates, key=lambda pair: max(needs[pair], room))
    if settings.name == "ddp":
        zero, offload = 0, False
    deepspeed = settings.name == "deepspeed" or (
        settings.name == "auto" and (machine.gpu or zero or settings.needs_deepspeed)
    )

    step = settings.step
    if step == "auto":
        size = sum(parameter.numel() for parameter in objective.parameters() if parameter.requires_grad)
        is_small = size < (_FLAT_BELOW_IN_A_NODE if machine.nodes == 1 else _FLAT_BELOW_ACROSS_NODES)
        # Without a graph, a flat step still spares a lone rank DeepSpeed's work for each parameter.
        step = "flat" if is_small and (graph or machine.ranks == 1) and zero < 2 and not offload else "module"
    exchange = settings.exchange
    if exchange == "auto" or machine.ranks == 1:
        exchange = "bf16" if bf16 and machine.ranks > 1 else "fp32"
    return Strategy(step, zero if deepspeed else None, exchange, offload, settings.config)
