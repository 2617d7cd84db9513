"""Matrix products and maxima, each by the fastest kernel that the device has."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssl3d.geometry import take
from ssl3d.layers.memory import eager_on_cpu, in_chunks

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability()
_FEWEST_PRODUCTS_FOR_ONEDNN = 2**21


def full_precision(values: Tensor) -> torch.autocast:
    """A context without autocast, for coordinates and statistics."""
    return torch.autocast(values.device.type, enabled=False)


def widened(values: Tensor) -> Tensor:
    """`values` in at least 32 bits."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, relu: bool = False) -> Tensor:
    """`F.linear`, then a ReLU if asked for."""
    if _suits_onednn(x, len(weight)):
        rows = _OneDnnLinear.apply(x.reshape(-1, x.shape[-1]), weight, bias, relu)
        return rows.view(*x.shape[:-1], -1)
    mapped = F.linear(x, weight, bias)
    return mapped.relu() if relu else mapped


class Linear(nn.Linear):
    """`nn.Linear` through `linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def max_over(x: Tensor) -> Tensor:
    """(..., n, C) -> (..., C)."""
    return _max_and_winners(x)[0]


def winners_over(x: Tensor) -> Tensor:
    """(..., n, C) -> (..., C): the index of each maximum."""
    return _max_and_winners(x)[1]


def linear_max(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """The maximum over n points of their linear map: (..., n, I), (O, I), (O) -> (..., O)."""
    count, width = x.shape[-2:]
    groups, values_each = x.reshape(-1, count, width), count * len(weight)
    if torch.is_grad_enabled() and width <= count:
        # Only the winning points have a gradient, and there is less of them than of the product.
        with torch.no_grad():
            winners = in_chunks(lambda x: winners_over(linear(x, weight)), groups, values_each=values_each)
        best = (take(groups, winners) * weight).sum(-1)
    else:
        best = in_chunks(lambda x: max_over(linear(x, weight)), groups, values_each=values_each)
    return (best + bias).view(*x.shape[:-2], -1)


def _max_and_winners(x: Tensor) -> tuple[Tensor, Tensor]:
    if not eager_on_cpu(x):
        # max, never amax: compiled for a GPU, amax gives NaN gradients.
        best, winners = x.max(-2)
        return best, winners
    # Pooling is vectorised over channels and `max` is not, which makes it ten times faster.
    count, width = x.shape[-2:]
    images = x.reshape(-1, count, 1, width).permute(0, 3, 1, 2)
    best, winners = F.max_pool2d(images, (count, 1), return_indices=True)
    return best.reshape(*x.shape[:-2], width), winners.reshape(*x.shape[:-2], width)


def _suits_onednn(x: Tensor, out_width: int) -> bool:
    """torch multiplies fp32 with MKL, which on AMD processors has half the speed of oneDNN."""
    return (
        eager_on_cpu(x)
        and _HAS_ONEDNN
        and x.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and x.numel() * out_width >= _FEWEST_PRODUCTS_FOR_ONEDNN
    )


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "none") -> Tensor:
    # A slice of columns would fall to oneDNN's reference code.
    packed = weight if weight.T.is_contiguous() else weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x, packed, bias, activation, [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
        y = _onednn(x, weight, bias, "relu" if relu else "none")
        ctx.save_for_backward(x, weight, y if relu else None)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, rectified = ctx.saved_tensors
        if rectified is not None:
            dy = torch.ops.aten.threshold_backward(dy, rectified, 0)
        dx = dweight = dbias = None
        if ctx.needs_input_grad[0]:
            dx = _onednn(dy, weight.T)
        if ctx.needs_input_grad[1]:
            # The first factor is copied to be transposed, so it should be the narrower one.
            dweight = _onednn(dy.T, x.T) if dy.shape[1] <= x.shape[1] else _onednn(x.T, dy.T).T
        if ctx.needs_input_grad[2]:
            dbias = dy.sum(0)
        return dx, dweight, dbias, None
