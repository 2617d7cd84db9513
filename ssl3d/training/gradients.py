"""Forward and backward of one micro-batch: eager, compiled, or replayed as a CUDA graph."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._functorch import config as tracing

from ssl3d.core.errors import WorkFailed
from ssl3d.data import Batch
from ssl3d.pretexts import Objective, Scalars
from ssl3d.training.flat import FlatModel


class StepOutput(NamedTuple):
    scalars: Scalars
    gradient: Tensor


class Gradients:
    """Call it with a batch and a seed. What it returns is valid until the next call."""

    def __init__(self, objective: Objective, model: FlatModel, *, bf16: bool) -> None:
        self.objective, self.model, self.bf16 = objective, model, bf16
        self.device = model.weights.device
        on_gpu = self.device.type == "cuda"
        self.generator = (
            torch.cuda.default_generators[self.device.index] if on_gpu else torch.default_generator
        )
        self.compute: Callable[[Batch], StepOutput] = lambda batch: self._differentiate(objective, batch)

    def __call__(self, batch: Batch, seed: int) -> StepOutput:
        self.generator.manual_seed(seed)  # a graph reads the generator anew at each replay
        return self.compute(batch)

    def _differentiate(self, forward: Callable[[Any], Scalars], batch: Batch) -> StepOutput:
        with torch.no_grad():
            views = self.objective.prepare(batch)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16, cache_enabled=False):
            scalars = forward(views)
        members = list(self.model.members.values())
        gradient = self.model.concatenate(
            torch.autograd.grad(scalars["loss"], members, materialize_grads=True)
        )
        scalars = {name: value.detach().float() for name, value in scalars.items()}
        # A loss or statistic that is not finite spoils the gradient, which carries the news to all ranks.
        gradient[0] += 0 * sum((buffers.sum() for buffers in self.model.statistics), scalars["loss"])
        return StepOutput(scalars, gradient)

    def speed_up(self, batch: Batch, *, compile: bool, graph: bool) -> None:
        """Switch to the fast path, and check on `batch` that each part of it keeps the gradient."""
        statistics = [buffers.clone() for buffers in self.model.statistics]
        with _capture_stream() if graph else nullcontext():
            self._switch(batch, compile=compile, graph=graph)
        for buffers, before in zip(self.model.statistics, statistics, strict=True):
            buffers.copy_(before)

    def _switch(self, batch: Batch, *, compile: bool, graph: bool) -> None:
        eager = self(batch, seed=0)
        rounding = _distance(self._disturbed(batch, redraw=False), eager)
        if compile:
            # The compiler may draw the dropout masks in another order.
            redrawing = _distance(self._disturbed(batch, redraw=True), eager)
            torch.compiler.reset()
            options: dict[str, Any] = {"fallback_random": True}
            forward = torch.compile(self.objective.forward, fullgraph=True, dynamic=False, options=options)
            self.compute = lambda batch: self._differentiate(forward, batch)
            # By default the backward pass is traced under autocast, even that of the fp32 parts.
            with tracing.patch(backward_pass_autocast="off"):
                _check("compiled", self(batch, seed=0), eager, max(2 * redrawing, 3 * rounding))
        if graph:
            launched = self(batch, seed=0)
            self.compute = _record(self.compute, batch)
            _check("graphed", self(batch, seed=0), launched, 3 * rounding)

    def _disturbed(self, batch: Batch, *, redraw: bool) -> StepOutput:
        """The eager step on the same views, with weights that are off by a rounding error.

        It shows how much a right answer may differ. An untrained Siamese network magnifies rounding so
        much that no fixed tolerance would do.
        """

        def forward(views: Any) -> Scalars:
            if redraw:
                self.generator.manual_seed(1)
            return self.objective(views)

        weights = self.model.weights.data
        exact = weights.clone()
        weights.mul_(1 + torch.randn_like(weights) * (2**-8 if self.bf16 else 2**-20))
        self.generator.manual_seed(0)
        output = self._differentiate(forward, batch)
        weights.copy_(exact)
        return output


def _check(kind: str, output: StepOutput, expected: StepOutput, allowed: float) -> None:
    error = _distance(output, expected)
    # Where the eager step is not finite, the data is at fault, and the loop will count that.
    if expected.gradient.isfinite().all() and not error <= max(0.05, allowed):
        raise WorkFailed(
            f"The {kind} step's gradient is {error:.0%} away from the eager step's. "
            "Run with train.graph=false and without train.compile, and please report this."
        )


def _distance(output: StepOutput, expected: StepOutput) -> float:
    return float((output.gradient - expected.gradient).norm() / expected.gradient.norm().clamp(min=1e-12))


@contextmanager
def _capture_stream() -> Iterator[None]:
    """One stream for the checks, the compiling and the capture.

    Autograd's node for a parameter keeps the stream on which it was made. If one from the default
    stream is still alive, even as garbage, the capture fails.
    """
    gc.collect()  # also earlier runs' graphs, which must not be destroyed during a capture
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        yield
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # no other stream could use what the checks have freed
    torch.cuda.reset_peak_memory_stats()


def _record(compute: Callable[[Batch], StepOutput], example: Batch) -> Callable[[Batch], StepOutput]:
    """`compute` as one CUDA graph, captured on the current stream."""
    inputs = {name: values.clone() for name, values in example.items()}
    for _ in range(3):  # compiling and tuning must be over before the capture
        compute(inputs)
    graph = torch.cuda.CUDAGraph()
    # Thread-local, since the loader's thread keeps working.
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream(), capture_error_mode="thread_local"):
        output = compute(inputs)

    def replay(batch: Batch) -> StepOutput:
        for name, values in batch.items():
            inputs[name].copy_(values, non_blocking=True)
        graph.replay()
        return output

    return replay
