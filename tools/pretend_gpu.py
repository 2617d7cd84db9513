"""A training step on a CUDA device that does not exist: a GPU's branches, types and sizes, but no values.

It needs a CUDA build of torch, and no driver.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ssl3d.data import Batch
from ssl3d.pretexts import Objective

GPU, META = torch.device("cuda", 0), torch.device("meta")
_ONE_TYPE = {"mm", "bmm", "addmm", "baddbmm_", "mv", "addmv", "lerp_", "index_add", "index_add_"}
"""Operators whose GPU kernels refuse a mixture of floating-point types, which fake tensors let pass."""


class Operators(TorchDispatchMode):
    """Sees every operator. It counts the bytes that are alive, and notes what a CUDA graph cannot record."""

    def __init__(self) -> None:
        super().__init__()
        self.alive = self.peak = 0
        self.faults: set[str] = set()
        self.arguments: list[Tensor] = []
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Autograd would ask the driver for the streams of CUDA tensors, so it is told that they are on
        # "meta". Autocast asks about a call's own arguments, and gets the truth.
        if operator is torch.ops.prim.device.default:
            is_argument = any(args[0] is argument for argument in self.arguments)
            return args[0].fake_device if is_argument or args[0].fake_device != GPU else META
        if kwargs and kwargs.get("device") == META:
            kwargs = kwargs | {"device": GPU}
        result = operator(*args, **(kwargs or {}))

        tensors = _tensors(args, kwargs, result)
        if any(tensor.is_cpu for tensor in tensors):
            self.faults.add(f"{operator} touches the host")
        types = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
        if operator.overloadpacket.__name__ in _ONE_TYPE and len(types) > 1:
            self.faults.add(f"{operator} mixes types")
        for tensor in tensors:
            self._count(tensor.untyped_storage())
        return result

    def _count(self, storage: torch.UntypedStorage) -> None:
        if storage not in self._storages:
            self._storages.add(storage)
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())

    def _add(self, size: int) -> None:
        self.alive += size
        self.peak = max(self.peak, self.alive)


class _Calls(TorchFunctionMode):
    """Tells `Operators` the arguments of the call that is under way."""

    def __init__(self, operators: Operators) -> None:
        super().__init__()
        self.operators = operators

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = _tensors(args, kwargs)
        for argument in arguments:
            _ = argument.grad_fn  # A view makes its autograd node when it is first asked for it.
        name = function.__name__
        overwrites = name.startswith(("__i", "__setitem")) or (name.endswith("_") and not name.endswith("__"))
        self.operators.arguments = [] if overwrites else arguments
        try:
            return function(*args, **(kwargs or {}))
        finally:
            self.operators.arguments = []


def _tensors(*values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


@contextmanager
def pretending() -> Iterator[Operators]:
    """Inside, tensors that are made on `GPU` are fake, and can be differentiated."""
    operators = Operators()
    with (
        patch("torch.cuda.amp.common.amp_definitely_not_available", lambda: False),
        patch("torch.cuda.is_bf16_supported", lambda *_, **__: True),
        # `_Calls` must stay active in the backward pass, where activations are recomputed.
        patch("torch.autograd.has_torch_function", lambda _: False),
        patch("torch.utils.checkpoint._infer_device_type", lambda *_: "cuda"),
        torch.autograd.set_multithreading_enabled(False),
        FakeTensorMode(),
        operators,
        _Calls(operators),
    ):
        yield operators


class Step(NamedTuple):
    peak_bytes: int
    """Of all tensors, the objective's own included."""
    faults: set[str]
    views: Any
    loss: Tensor


def step(objective: Objective, batch: Batch, *, bf16: bool = True) -> Step:
    """Prepare `batch`, and go forward and backward.

    Only the shapes and types of the arguments matter. The objective is left with fake tensors.
    """
    like = {name: (values.shape, values.dtype) for name, values in batch.items()}
    slots = [
        (module, name, tensor, tensor.shape, tensor.dtype, tensor.requires_grad)
        for module in objective.modules()
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    ]
    with pretending() as operators:
        learning = []
        for module, name, old, shape, dtype, learns in slots:
            tensor = torch.empty(shape, dtype=dtype, device=GPU)
            setattr(module, name, nn.Parameter(tensor, learns) if isinstance(old, nn.Parameter) else tensor)
            learning += [getattr(module, name)] * learns
        # Their autograd nodes are made now, while no call shows them to be on the GPU.
        with torch._C.DisableTorchFunction():
            edges = [torch.autograd.graph.get_gradient_edge(parameter) for parameter in learning]
        batch = {name: torch.empty(shape, dtype=dtype, device=GPU) for name, (shape, dtype) in like.items()}
        with torch.no_grad():
            views = objective.prepare(batch)
        with torch.autocast("cuda", torch.bfloat16, enabled=bf16, cache_enabled=False):
            loss = objective(views)["loss"]
        torch.autograd.grad(loss, edges, allow_unused=True)
    return Step(operators.peak, operators.faults, views, loss)
