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
from ssl3d.core.internals import compiling_backward_without_autocast
from ssl3d.data import Batch
from ssl3d.geometry import KernelFailed
from ssl3d.layers.forwards import forward_replaced
from ssl3d.pretexts import Objective, Scalars
from ssl3d.training.blocks import regions
from ssl3d.training.check import DropoutSwitch, Reference, StepOutput, rounded_otherwise, well_conditioned
from ssl3d.training.parameters import Learners, Statistics

Compute = Callable[[Batch], StepOutput]


class FastPathFailed(WorkFailed):
    """The step could not be compiled or captured, or then disagreed with the eager step."""


class Gradients:
    """An objective's forward and backward pass, whether eager, compiled or graphed.

    Call it with a batch and a seed for the flat gradient, which is valid until the next call.
    `in_regions` compiles the network part by part, so that an engine can work between the parts.
    """

    def __init__(
        self,
        objective: Objective,
        learners: Learners,
        statistics: Statistics,
        device: torch.device,
        *,
        bf16: bool,
        loss_weight: float,
        in_regions: bool,
    ) -> None:
        self.objective, self.learners, self.statistics, self.device = objective, learners, statistics, device
        self.bf16, self.loss_weight, self.in_regions = bf16, loss_weight, in_regions
        self.on_gpu = device.type == "cuda"
        self.generator = (
            torch.cuda.default_generators[device.index] if self.on_gpu else torch.default_generator
        )
        self.forward: Callable[[Any], Scalars] = self._forward
        self.compute: Compute = self._differentiate
        self._fast_path = ExitStack()

    def __call__(self, batch: Batch, seed: int) -> StepOutput:
        self.generator.manual_seed(seed)  # A graph reads the generator anew at each replay.
        return self.compute(batch)

    def loss(self, batch: Batch, seed: int) -> tuple[Tensor, Scalars]:
        """Do the forward pass alone, for an engine that does the backward pass itself."""
        self.generator.manual_seed(seed)
        loss, scalars, is_finite = self._go_forward(batch)
        return loss * torch.where(is_finite, 1, torch.nan), scalars

    def _forward(self, views: Any) -> Scalars:
        # Autocast is entered inside the compiled function. Around it, it would also reach the backward pass.
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16, cache_enabled=False):
            return self.objective(views)

    def _go_forward(self, batch: Batch) -> tuple[Tensor, Scalars, Tensor]:
        """Return the loss, the scalars for the log, and whether the loss and all statistics are finite.

        If they are not, the caller spoils the gradient, which carries the news to all ranks.
        """
        with torch.no_grad():
            views = self.objective.prepare(batch)
        scalars = self.forward(views)
        if self.loss_weight != 1:
            scalars = {name: self.loss_weight * value.float() for name, value in scalars.items()}
        logged = {name: value.detach().float() for name, value in scalars.items()}
        return scalars["loss"], logged, self.statistics.are_finite_with(logged["loss"])

    def _differentiate(self, batch: Batch) -> StepOutput:
        loss, scalars, is_finite = self._go_forward(batch)
        members = list(self.learners.named.values())
        gradient = self.learners.concatenate(torch.autograd.grad(loss, members, materialize_grads=True))
        gradient[0].masked_fill_(~is_finite, torch.nan)
        return StepOutput(scalars, gradient)

    def speed_up(self, batch: Batch, *, compile: bool, graph: bool) -> None:
        """Switch to the fast path, and check on `batch` that it gives the eager step's loss and gradient.

        It raises `FastPathFailed` if not. After any error, neither this object nor its weights can be used.
        """
        dropout = DropoutSwitch(self.objective, self.device)
        self._fast_path.callback(dropout.remove)
        undo = partial(self.statistics.restore, self.statistics.copy())

        def step() -> StepOutput:
            output = self(batch, seed=0)
            undo()
            return output

        stream = _capture_stream() if graph and self.on_gpu else nullcontext()
        self.generator.manual_seed(0)  # Every rank and every attempt checks the same weights.
        with stream, dropout.off(), well_conditioned(self.objective):
            undo()
            eager = step()
            with rounded_otherwise(self.learners.named.values(), bf16=self.bf16):
                reference = Reference(self.learners, eager, step())
            faults = {}
            if compile:
                with _failing_as("Compiling the step"):
                    self._compile()
                    faults["compiled"] = reference.disagreement(step())
                    if self.in_regions:  # Shapes that change with the data would compile anew at every step.
                        with torch.compiler.set_stance("fail_on_recompile"):
                            self(batch, seed=1)
                        undo()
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

    def _compile(self) -> None:
        torch.compiler.reset()
        # With torch's own random operators, compiling does not change what a seed draws.
        compile = partial(torch.compile, dynamic=False, options={"fallback_random": True})
        if not self.in_regions:
            self.forward = compile(self._forward, fullgraph=True)
            return
        self._fast_path.enter_context(compiling_backward_without_autocast())
        # One class may serve a student and a teacher, at several widths and sizes of view.
        self._fast_path.enter_context(torch.compiler.config.patch(recompile_limit=64))  # type: ignore[attr-defined]
        for region in dict.fromkeys(regions(self.objective)):
            self._fast_path.enter_context(forward_replaced(region, compile(region.forward)))

    def close(self) -> None:
        """End the fast path. A graph that holds collectives must end before their process group."""
        if isinstance(self.compute, Replay):
            self.compute.graph.reset()  # Dropping it would not do, since a traceback may refer to it.
        del self.compute, self.forward
        self._fast_path.close()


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
