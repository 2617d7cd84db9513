"""Forward and backward of one micro-batch: eager, compiled, or replayed as a CUDA graph."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ssl3d.core.devices import is_out_of_memory
from ssl3d.core.errors import WorkFailed, chain_of
from ssl3d.data import Batch
from ssl3d.geometry import KernelFailed
from ssl3d.pretexts import Objective, Scalars
from ssl3d.training.check import DropoutSwitch, Reference, StepOutput, rounded_otherwise, well_conditioned
from ssl3d.training.flat import FlatModel

Compute = Callable[[Batch], StepOutput]


class FastPathFailed(WorkFailed):
    """The step could not be compiled or captured, or then disagreed with the eager step."""


class Gradients:
    """Call it with a batch and a seed. What it returns is valid until the next call."""

    def __init__(self, objective: Objective, model: FlatModel, *, bf16: bool) -> None:
        self.objective, self.model, self.bf16 = objective, model, bf16
        self.device = model.weights.device
        self.on_gpu = self.device.type == "cuda"
        self.generator = (
            torch.cuda.default_generators[self.device.index] if self.on_gpu else torch.default_generator
        )
        self.compute: Compute = partial(self._differentiate, self._forward)
        self._fast_path = ExitStack()
        # A buffer may hold infinities by design, as an attention mask does.
        self._may_be_infinite = [~buffers.isfinite() for buffers in model.statistics]

    def __call__(self, batch: Batch, seed: int) -> StepOutput:
        self.generator.manual_seed(seed)  # A graph reads the generator anew at each replay.
        return self.compute(batch)

    def _forward(self, views: Any) -> Scalars:
        # Autocast is entered inside the compiled function. Around it, it would also reach the backward pass.
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16, cache_enabled=False):
            return self.objective(views)

    def _differentiate(self, forward: Callable[[Any], Scalars], batch: Batch) -> StepOutput:
        with torch.no_grad():
            views = self.objective.prepare(batch)
        scalars = forward(views)
        members = list(self.model.members.values())
        gradient = self.model.concatenate(
            torch.autograd.grad(scalars["loss"], members, materialize_grads=True)
        )
        scalars = {name: value.detach().float() for name, value in scalars.items()}
        # A loss or statistic that is not finite spoils the gradient, which carries the news to all ranks.
        gradient[0].masked_fill_(~self._is_finite(scalars["loss"]), torch.nan)
        return StepOutput(scalars, gradient)

    def _is_finite(self, loss: Tensor) -> Tensor:
        is_finite = loss.isfinite().all()
        for buffers, excused in zip(self.model.statistics, self._may_be_infinite, strict=True):
            is_finite &= (buffers.isfinite() | excused).all()
        return is_finite

    def speed_up(self, batch: Batch, *, compile: bool, graph: bool) -> None:
        """Switch to the fast path, and check on `batch` that it gives the eager step's loss and gradient.

        It raises `FastPathFailed` if not. After any error, neither this object nor its weights can be used.
        """
        dropout = DropoutSwitch(self.objective, self.device)
        self._fast_path.callback(dropout.remove)
        statistics = [buffers.clone() for buffers in self.model.statistics]

        def undo() -> None:
            for buffers, before in zip(self.model.statistics, statistics, strict=True):
                buffers.copy_(before)

        def step() -> StepOutput:
            output = self(batch, seed=0)
            undo()
            return output

        stream = _capture_stream() if graph and self.on_gpu else nullcontext()
        self.generator.manual_seed(0)  # Every rank and every attempt checks the same weights.
        with stream, dropout.off(), well_conditioned(self.objective):
            undo()
            eager = step()
            with rounded_otherwise(self.model.weights.data, bf16=self.bf16):
                reference = Reference(self.model, eager, step())
            faults = {}
            if compile:
                with _failing_as("Compiling the step"):
                    self.compute = partial(self._differentiate, _compile(self._forward))
                    faults["compiled"] = reference.disagreement(step())
            if graph:
                with _failing_as("Capturing the step as a CUDA graph"):
                    # The example differs from the batch, so that a graph which ignores its input is caught.
                    self.compute = capture(self.compute, {name: x.roll(1, 0) for name, x in batch.items()})
                    undo()
                    faults["graphed"] = reference.disagreement(step())
        # The verdict comes last, since a loss over the whole batch needs every rank in every pass.
        for kind, fault in faults.items():
            if fault:
                raise FastPathFailed(f"The {kind} step's {fault}.")

    def close(self) -> None:
        """End the fast path. A graph that holds collectives must end before their process group."""
        if isinstance(self.compute, Replay):
            self.compute.graph.reset()  # Dropping it would not do, since a traceback may refer to it.
        del self.compute
        self._fast_path.close()


def _compile(forward: Callable[[Any], Scalars]) -> Callable[[Any], Scalars]:
    torch.compiler.reset()
    # With torch's own random operators, compiling does not change what a seed draws.
    return torch.compile(forward, fullgraph=True, dynamic=False, options={"fallback_random": True})


@contextmanager
def _failing_as(action: str) -> Iterator[None]:
    """Turn an error into `FastPathFailed`, unless a slower path would meet its cause too."""
    try:
        yield
    except Exception as error:
        # The compiler wraps errors, and a capture that an error interrupts ends with another one.
        for cause in chain_of(error):
            if is_out_of_memory(cause) or isinstance(cause, KernelFailed):
                raise cause from None
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        reason = " ".join(lines[: 2 if lines and lines[0].endswith(":") else 1])
        raise FastPathFailed(f"{action} failed with {type(error).__name__}: {reason}") from error


@contextmanager
def _capture_stream() -> Iterator[None]:
    """Use one side stream for the check, the compiling and the capture.

    Autograd's node for a parameter keeps the stream on which it was made. If one from the default
    stream is still alive, even as garbage, the capture fails.
    """
    gc.collect()  # This also ends earlier runs' graphs, which must not be destroyed during a capture.
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        yield
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # No other stream could use what the check has freed.
    torch.cuda.reset_peak_memory_stats()


class Replay:
    """A captured step. Each call copies the batch to the graph's inputs, and overwrites its output."""

    def __init__(self, graph: torch.cuda.CUDAGraph, inputs: Batch, output: StepOutput) -> None:
        self.graph, self.inputs, self.output = graph, inputs, output

    def __call__(self, batch: Batch) -> StepOutput:
        for name, values in batch.items():
            self.inputs[name].copy_(values, non_blocking=True)
        self.graph.replay()
        return self.output


def capture(compute: Compute, example: Batch) -> Compute:
    """Record `compute` as one CUDA graph, on the current stream, which must not be the default one."""
    inputs = {name: values.clone() for name, values in example.items()}
    for _ in range(3):  # Compiling and tuning must be over before the capture.
        compute(inputs)
    graph = torch.cuda.CUDAGraph()
    # Errors are thread-local, since the loader's thread keeps working.
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream(), capture_error_mode="thread_local"):
        output = compute(inputs)
    return Replay(graph, inputs, output)
