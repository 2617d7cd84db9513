"""Two ways to hold fewer activations at a time. Neither changes a result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

_CHUNK_VALUES = 2**20

_recomputing_everywhere = False


def eager_on_cpu(values: Tensor) -> bool:
    """Return whether operations run one by one on a CPU, where other kernels are best than when compiled."""
    return values.is_cpu and not torch.compiler.is_compiling()


def rows_in_cache(values_each: int) -> int:
    """Return how many rows of that many values fit the caches of the threads at work."""
    return max(1, _CHUNK_VALUES * torch.get_num_threads() // values_each)


def in_chunks(function: Callable[..., Tensor], *inputs: Tensor, values_each: int) -> Tensor:
    """Return `function(*inputs)`, computed a few clouds at a time where that keeps it in a CPU's cache.

    The function must treat clouds apart. `values_each` is its largest intermediate result for one.
    """
    if torch.is_grad_enabled() or not eager_on_cpu(inputs[0]):
        return function(*inputs)
    size = rows_in_cache(values_each)
    return torch.cat([function(*piece) for piece in zip(*(x.split(size) for x in inputs), strict=True)])


def recompute_activations(enabled: bool) -> None:
    """Make every network of this process recompute activations, whatever its settings say."""
    global _recomputing_everywhere
    _recomputing_everywhere = enabled


def recomputed(module: nn.Module, *inputs: Any, enabled: bool = False) -> Any:
    """Return `module(*inputs)`, with activation checkpointing if `enabled` or `recompute_activations` asks.

    The module must draw no random numbers.
    """
    wanted = (enabled or _recomputing_everywhere) and torch.is_grad_enabled()
    if not wanted or isinstance(module.forward, Recomputing):
        return module(*inputs)
    return _checkpointed(module, module, inputs, {"preserve_rng_state": False})


class Recomputing(nn.Module):
    """Stands in for the `forward` of `module`, and keeps nothing but its inputs for the backward pass."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._original = module.forward, module  # A tuple keeps the module from becoming a child.

    def forward(self, *inputs: Any, **options: Any) -> Any:
        forward, module = self._original
        if not torch.is_grad_enabled():
            return forward(*inputs, **options)
        return _checkpointed(forward, module, inputs, options)


def _checkpointed(forward: Callable, module: nn.Module, inputs: tuple, options: dict[str, Any]) -> Any:
    if not torch.compiler.is_compiling():  # A traced graph updates each running statistic once anyway.
        options = options | {"context_fn": lambda: (nullcontext(), _statistics_held(module))}
    return checkpoint(forward, *inputs, use_reentrant=False, **options)


@contextmanager
def _statistics_held(module: nn.Module) -> Iterator[None]:
    """Put the buffers back afterwards, so that a recomputed pass does not count twice in BatchNorm."""
    before = {buffer: buffer.clone() for buffer in module.buffers()}
    try:
        yield
    finally:
        for buffer, values in before.items():
            buffer.data.copy_(values)
