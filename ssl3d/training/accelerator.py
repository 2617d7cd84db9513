"""Accelerate, with or without DeepSpeed, set up so that it does what it seems to do, on CPUs too."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, PartialState
from torch import nn
from torch.optim import Optimizer

from ssl3d.core.errors import WorkFailed
from ssl3d.core.internals import deepspeed_plugin, reset_accelerate, skip_deepspeed_operators
from ssl3d.training.ranks import World, connect


@contextmanager
def accelerated(
    model: nn.Module, optimiser: Optimizer, zero_stage: int | None, world: World
) -> Iterator[tuple[Accelerator, nn.Module, Optimizer]]:
    """Yield the accelerator, and `model` and `optimiser` as it has prepared them.

    A `zero_stage` of None stands for plain Accelerate.
    """
    environment = dict(os.environ)
    try:
        if zero_stage is not None or world.size > 1:
            if not dist.is_initialized():
                connect(world, dist.HashStore())  # A lone rank needs no port.
            local_rank = world.device.index or 0
            os.environ.update(RANK=str(world.rank), WORLD_SIZE=str(world.size), LOCAL_RANK=str(local_rank))
            os.environ.setdefault("MASTER_ADDR", "localhost")  # It is required, but never used.
        # Left to choose, DeepSpeed would move the weights to Apple's MPS, and leave the batches behind.
        os.environ["DS_ACCELERATOR"] = world.device.type
        plugin = None if zero_stage is None else _configure_deepspeed(zero_stage)
        if world.device.type == "cpu":
            # Accelerator(cpu=True) would drop DeepSpeed, and without this each rank would think itself alone.
            PartialState(cpu=True)
        accelerator = Accelerator(mixed_precision="no", deepspeed_plugin=plugin)
        prepared, prepared_optimiser = accelerator.prepare(model, optimiser)
        _check(accelerator, prepared, zero_stage, world)
        yield accelerator, prepared, prepared_optimiser
        accelerator.free_memory()
    finally:
        # The next run in this process must not find this one's choices.
        reset_accelerate()
        os.environ.clear()
        os.environ.update(environment)


def _configure_deepspeed(stage: int) -> DeepSpeedPlugin:
    logging.disable(logging.WARNING)  # DeepSpeed announces on import that it has found no GPU.
    try:
        skip_deepspeed_operators()
    finally:
        logging.disable(logging.NOTSET)
    # Neither its doubts about our optimiser nor its use of deprecated calls is the user's concern.
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", ".*all_gather_into_tensor", FutureWarning)

    zero: dict[str, Any] = {"stage": stage}
    if stage:
        # The norm would synchronise with the host, and a bucket would only copy the one gradient.
        zero |= {"compute_grad_norm": False, "contiguous_gradients": False}
    config = {
        # To DeepSpeed a step is one finished gradient. It is accumulated before, and clipped after.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 0.0,
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "timers": {"throughput": {"enabled": False}},  # It would wait for the GPU twice a step.
    }
    return deepspeed_plugin(config)


def _check(accelerator: Accelerator, prepared: Any, zero_stage: int | None, world: World) -> None:
    """Refuse an engine other than the one asked for, which Accelerate would make in silence."""
    kind = type(prepared).__name__
    stage = prepared.zero_optimization_stage() if kind == "DeepSpeedEngine" else None
    exchanges = world.size == 1 or kind in ("DeepSpeedEngine", "DistributedDataParallel")
    if (stage, accelerator.num_processes) != (zero_stage, world.size) or not exchanges:
        raise WorkFailed(
            f"Accelerate made the wrong engine: a {kind} on {accelerator.num_processes} of {world.size} "
            "ranks. Unset ACCELERATE_* variables, and install the versions that ssl3d requires."
        )
