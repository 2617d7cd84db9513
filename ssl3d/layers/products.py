"""Matrix products and maxima, each by the fastest kernel that the device has."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssl3d.geometry import take
from ssl3d.layers import cpu
from ssl3d.layers.memory import eager_on_cpu


def full_precision(values: Tensor) -> torch.autocast:
    """Return a context without autocast, for coordinates and statistics."""
    return torch.autocast("cpu" if values.is_meta else values.device.type, enabled=False)


def widened(values: Tensor) -> Tensor:
    """Return `values` in at least 32 bits."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, relu: bool = False) -> Tensor:
    """Map `x` (..., I) by `weight` (O, I) to (..., O), and then apply a ReLU if asked for."""
    if cpu.pays_off(x, len(weight)):
        rows = cpu.Linear.apply(x.reshape(-1, x.shape[-1]), weight, bias, relu)
        return rows.view(*x.shape[:-1], -1)
    mapped = F.linear(x, weight, bias)
    return mapped.relu() if relu else mapped


class Linear(nn.Linear):
    """An `nn.Linear` that uses the fastest kernel that the device has."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def max_over(x: Tensor) -> Tensor:
    """Return the maximum (..., C) over the n points of `x` (..., n, C)."""
    if x.requires_grad and eager_on_cpu(x):
        # The backward pass of pooling would transpose `x` twice.
        return x.gather(-2, winners_over(x).unsqueeze(-2)).squeeze(-2)
    return _max_and_winners(x)[0]


def winners_over(x: Tensor) -> Tensor:
    """Return the index (..., C) of each maximum over the n points of `x` (..., n, C)."""
    return _max_and_winners(x.detach())[1]


def linear_max(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Map `x` (..., n, I) by `weight` (O, I) and `bias` (O), and return the maximum (..., O) over points."""
    count, width = x.shape[-2:]
    groups = x.reshape(-1, count, width)
    if cpu.pays_off(x, len(weight)):
        best = cpu.LinearMax.apply(groups, weight)
    elif torch.is_grad_enabled() and width <= count:
        # Only the winning points have a gradient, and there is less of them than of the product.
        winners = winners_over(linear(groups.detach(), weight.detach()))
        best = (take(widened(groups), winners) * weight).sum(-1)
    else:
        best = max_over(linear(groups, weight))
    return (best + bias).view(*x.shape[:-2], -1)


def _max_and_winners(x: Tensor) -> tuple[Tensor, Tensor]:
    groups, shape = x.reshape(-1, *x.shape[-2:]), (*x.shape[:-2], x.shape[-1])
    # max, never amax: compiled for a GPU, amax gives NaN gradients.
    best, winners = cpu.max_and_winners(groups) if eager_on_cpu(x) else groups.max(1)
    return best.view(shape), winners.view(shape)
