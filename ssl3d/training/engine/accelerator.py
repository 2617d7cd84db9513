"""Accelerate, with or without DeepSpeed, set up and checked to be the engine that was asked for."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs, PartialState
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ssl3d.core.errors import WorkFailed
from ssl3d.core.internals import deepspeed_plugin, reset_accelerate, skip_deepspeed_operators
from ssl3d.training.deepspeed_config import full_config
from ssl3d.training.ranks import World, connect
from ssl3d.training.strategy import Strategy

BUCKET_MB = 8


@dataclass(frozen=True)
class Prepared:
    """A model and its optimiser in the hands of Accelerate."""

    accelerator: Accelerator
    model: nn.Module
    optimiser: Optimizer
    reducer: DistributedDataParallel | None
    """What averages whole gradients, unless DeepSpeed does."""

    def exchanging(self, wanted: bool) -> AbstractContextManager:
        """Wrap a forward and backward pass. Only the last of a step exchanges its gradients."""
        self.accelerator.sync_gradients = wanted
        return self.reducer.no_sync() if self.reducer and not wanted else nullcontext()

    def backward(self, loss: Tensor) -> None:
        if self.reducer:
            loss = _Reaching.apply(loss, *self.reducer.parameters())
        self.accelerator.backward(loss)

    def finish_step(self) -> None:
        """Apply the gradients, unless DeepSpeed has done so in the last backward pass."""
        self.optimiser.step()
        self.optimiser.zero_grad()


class _Reaching(torch.autograd.Function):
    """A function whose backward pass visits every parameter, so that no bucket waits for an unused one.

    DDP's own search for those would wait for the GPU, and warns when it finds none.
    """

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *parameters: Tensor) -> Tensor:
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * (len(ctx.needs_input_grad) - 1)


@contextmanager
def accelerated(
    model: nn.Module, optimiser: Optimizer, strategy: Strategy, world: World, passes: int
) -> Iterator[Prepared]:
    """Prepare `model` and `optimiser` for steps of that many backward `passes`."""
    environment = dict(os.environ)
    try:
        if strategy.zero is not None or world.size > 1:
            if not dist.is_initialized():
                connect(world, dist.HashStore())  # A lone rank needs no port.
            local_rank = world.device.index or 0
            os.environ.update(RANK=str(world.rank), WORLD_SIZE=str(world.size), LOCAL_RANK=str(local_rank))
            os.environ.setdefault("MASTER_ADDR", "localhost")  # It is required, but never used.
        # Left to choose, DeepSpeed would move the weights to Apple's MPS, and leave the batches behind.
        os.environ["DS_ACCELERATOR"] = world.device.type
        prepared = _prepare(model, optimiser, strategy, world, passes)
        _check(prepared, strategy, world)
        try:
            yield prepared
        finally:
            prepared.accelerator.sync_gradients = True  # All of a process's accelerators share this flag.
        prepared.accelerator.free_memory()
    finally:
        # The next run in this process must not find this one's choices.
        reset_accelerate()
        os.environ.clear()
        os.environ.update(environment)


def _prepare(
    model: nn.Module, optimiser: Optimizer, strategy: Strategy, world: World, passes: int
) -> Prepared:
    flat, plugin = strategy.step == "flat", None
    if strategy.zero is not None:
        _import_deepspeed()
        config = full_config(
            strategy.config or {},
            zero=strategy.zero,
            flat=flat,
            exchange=strategy.exchange,
            offload=strategy.offload,
            passes=passes,
            gathered=_own_size(model) + 2 * max(map(_own_size, model.children()), default=0),
        )
        plugin = deepspeed_plugin(config)
    if world.device.type == "cpu":
        # Accelerator(cpu=True) would drop DeepSpeed, and without this each rank would think itself alone.
        PartialState(cpu=True)
    buckets = DistributedDataParallelKwargs(bucket_cap_mb=BUCKET_MB, gradient_as_bucket_view=True)
    accelerator = Accelerator(
        mixed_precision="no",
        deepspeed_plugin=plugin,
        gradient_accumulation_steps=passes,
        kwargs_handlers=[buckets],
    )
    # DeepSpeed's stage 0 exchanges only after the backward pass, so torch's buckets do that work for it.
    lends_buckets = strategy.zero == 0 and not flat and world.size > 1
    if lends_buckets:
        model = DistributedDataParallel(model, **buckets.to_kwargs())
    if strategy.zero == 3:
        import deepspeed

        # This moves each parameter to the device and shards it there, so the device never holds them all.
        deepspeed.zero.Init(model, config_dict_or_path=config, dtype=torch.float32)
    engine, prepared_optimiser = accelerator.prepare(model, optimiser)
    if lends_buckets:
        engine.enable_backward_allreduce = False
    reducer = next((x for x in (model, engine) if isinstance(x, DistributedDataParallel)), None)
    if reducer and strategy.exchange == "bf16":
        reducer.register_comm_hook(world.size, average_in_bf16)
    return Prepared(accelerator, engine, prepared_optimiser, reducer)


def _own_size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters(recurse=False))


def average_in_bf16(ranks: int, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Exchange a bucket at half its size. torch's own hook for this refuses CPUs."""
    gradients = bucket.buffer()
    sent = dist.all_reduce(gradients.bfloat16().div_(ranks), async_op=True)
    return sent.get_future().then(lambda done: gradients.copy_(done.value()[0]))


def _import_deepspeed() -> None:
    logging.disable(logging.WARNING)  # DeepSpeed announces on import that it has found no GPU.
    # Its autotuner would import MLflow, which takes longer than all the rest, unless this entry forbids it.
    mlflow = sys.modules.setdefault("mlflow", None)  # type: ignore[arg-type]
    try:
        skip_deepspeed_operators()
    finally:
        if not mlflow:
            del sys.modules["mlflow"]
        logging.disable(logging.NOTSET)
    # Neither its doubts about our optimiser nor its use of deprecated calls is the user's concern.
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", ".*(all_gather_into|reduce_scatter)_tensor", FutureWarning)


def _check(prepared: Prepared, strategy: Strategy, world: World) -> None:
    """Refuse an engine other than the one asked for, which Accelerate would make in silence."""
    engine: Any = prepared.model
    kind, ranks = type(engine).__name__, prepared.accelerator.num_processes
    stage = engine.zero_optimization_stage() if kind == "DeepSpeedEngine" else None
    exchanges = world.size == 1 or kind in ("DeepSpeedEngine", "DistributedDataParallel")
    if (stage, ranks) != (strategy.zero, world.size) or not exchanges:
        raise WorkFailed(
            f"Accelerate made the wrong engine: a {kind} on {ranks} of {world.size} "
            "ranks. Unset ACCELERATE_* variables, and install the versions that ssl3d requires."
        )
