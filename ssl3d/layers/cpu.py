"""Operations for eager mode on a CPU, where torch's usual kernels are slow."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ssl3d.core.internals import onednn_linear
from ssl3d.layers.memory import eager_on_cpu, rows_in_cache
from ssl3d.layers.sharing import has_peers

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability()
_FEWEST_PRODUCTS = 2**21
_ROWS_PER_SUM = 2048


def pays_off(x: Tensor, out_width: int) -> bool:
    """Return whether this module maps `x` (..., C) to that width faster than torch does."""
    return (
        eager_on_cpu(x)
        and _HAS_ONEDNN
        and x.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        # Ranks with unequal shares must take the same path, since ZeRO relies on the order of the gradients.
        and (has_peers() or x.numel() * out_width >= _FEWEST_PRODUCTS)
    )


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "none") -> Tensor:
    """Return `F.linear` of `x` (..., I) and `weight` (O, I), and its activation, by oneDNN."""
    # A slice of columns would fall to oneDNN's reference code.
    packed = weight if weight.T.is_contiguous() else weight.contiguous()
    return onednn_linear(x, packed, bias, activation)


def _transposed_product(left: Tensor, right: Tensor) -> Tensor:
    """Return `left.T @ right` in pieces, since oneDNN's copy of `left` is quick only in the cache."""
    if min(left.shape[1], right.shape[1]) <= 32:
        return left.T @ right
    pieces = zip(left.split(_ROWS_PER_SUM), right.split(_ROWS_PER_SUM), strict=True)
    products = (_product(one.T, other.T) for one, other in pieces)
    total = next(products)
    for product in products:
        total += product
    return total


def covariance(rows: Tensor, mean: Tensor) -> Tensor:
    """Return the biased covariance (C, C) of `rows` (R, C) about their `mean` (C)."""
    centred = (piece - mean for piece in rows.split(_ROWS_PER_SUM))
    return torch.stack([_transposed_product(piece, piece) for piece in centred]).sum(0) / len(rows)


def max_and_winners(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Return `max(1)` of `groups` (G, n, C). It pools, which unlike `max` is vectorised over channels."""
    images = groups.unsqueeze(2).permute(0, 3, 1, 2)
    best, winners = F.max_pool2d(images, (groups.shape[1], 1), return_indices=True)
    return best.flatten(1), winners.flatten(1)


class Linear(torch.autograd.Function):
    """A linear map of rows (R, I) to (R, O), with an optional ReLU, whose products go through oneDNN."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
        y = _product(x, weight, bias, "relu" if relu else "none")
        ctx.save_for_backward(x, weight, y if relu else None)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, rectified = ctx.saved_tensors
        if rectified is not None:
            dy = torch.ops.aten.threshold_backward(dy, rectified, 0)
        return (
            _product(dy, weight.T) if ctx.needs_input_grad[0] else None,
            _transposed_product(dy, x) if ctx.needs_input_grad[1] else None,
            dy.sum(0) if ctx.needs_input_grad[2] else None,
            None,
        )


class LinearMax(torch.autograd.Function):
    """The maximum (G, O) of a linear map (O, I) over each of the groups (G, n, I).

    The product never leaves the cache, and only the winning points have a gradient.
    """

    @staticmethod
    def forward(ctx: Any, groups: Tensor, weight: Tensor) -> Tensor:
        count = groups.shape[1]
        pieces = groups.split(rows_in_cache(count * len(weight)))
        best, winners = zip(*(max_and_winners(_product(piece, weight)) for piece in pieces), strict=True)
        rows = torch.cat(winners) + count * torch.arange(len(groups)).unsqueeze(1)
        ctx.save_for_backward(groups, weight, rows.int())
        return torch.cat(best)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        groups, weight, rows = ctx.saved_tensors
        points = groups.flatten(0, 1)
        # Both gradients are weighted sums of rows: over a channel's winners, and over a point's won channels.
        dweight = F.embedding_bag(rows.T, points, per_sample_weights=dy.T, mode="sum")
        order = rows.flatten().argsort(stable=True)
        wins = rows.flatten().bincount(minlength=len(points))
        starts, shares = wins.cumsum(0) - wins, dy.flatten()[order]
        dpoints = F.embedding_bag(order % len(weight), weight, starts, per_sample_weights=shares, mode="sum")
        return dpoints.view(groups.shape), dweight


def striped_moments(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the means and variances (S, C) of S equal shares of the `rows` (R, C).

    torch adds all rows into one fp32 sum, which loses two or three digits over 100,000 of them.
    """
    stripes = math.gcd(len(rows), 64)
    mean, variance = torch.batch_norm_update_stats(rows.reshape(len(rows) // stripes, -1), None, None, 0)
    return mean.view(stripes, -1), variance.view(stripes, -1)


class Normalise(torch.autograd.Function):
    """BatchNorm in training mode, for rows (R, C) whose mean and variance are already known."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float
    ) -> Tensor:
        ctx.save_for_backward(rows, weight, mean, (variance + eps).rsqrt())
        return F.batch_norm(rows, mean, variance, weight, bias, training=False, eps=eps)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, mean, inverse_deviation = ctx.saved_tensors
        gradients = torch.ops.aten.native_batch_norm_backward(
            dy.contiguous(), rows, weight, None, None, mean, inverse_deviation, True, 0.0, [True] * 3
        )
        return *gradients, None, None, None
