"""Batch normalisation, also of values that are never formed because their moments are known."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssl3d.layers import cpu
from ssl3d.layers.forwards import forward_replaced
from ssl3d.layers.products import full_precision, linear, widened
from ssl3d.layers.sharing import BatchDivision, is_shared, micro_batch_sum, shared

_MANY_ROWS = 4096
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class Moments(NamedTuple):
    mean: Tensor
    variance: Tensor
    """The biased variance, which divides by the number of samples."""
    samples: int

    def pooled(self, axis: int) -> "Moments":
        """Return the moments of the union of the equally large sets along `axis`."""
        mean = self.mean.mean(axis, keepdim=True)
        variance = (self.variance + (self.mean - mean).square()).mean(axis)
        return Moments(mean.squeeze(axis), variance, self.samples * self.mean.shape[axis])


class BatchNorm(nn.BatchNorm1d):
    """BatchNorm of (..., C) over all leading axes. The momentum is fixed, so batches are not counted."""

    momentum: float
    running_mean: Tensor
    running_var: Tensor

    def forward(self, input: Tensor) -> Tensor:
        # Rows are returned as they are, since an activation in place on a view would cost copies.
        if input.dim() > 2:
            return self.forward(input.flatten(0, -2)).view(input.shape)
        if self.training and is_shared():
            return _normalised_with_team(self, input)
        if self.training and len(input) >= _MANY_ROWS and cpu.pays_off(input, self.num_features):
            moments = _tracked(self, _striped_moments(input.detach()))
            return cpu.Normalise.apply(input, self.weight, self.bias, *moments, self.eps)
        running = self.running_mean, self.running_var
        return F.batch_norm(input, *running, self.weight, self.bias, self.training, self.momentum, self.eps)

    def as_affine(self, measure: Callable[[], Moments]) -> tuple[Tensor, Tensor]:
        """Return this layer's scale and shift (C). In training, `measure` gives the input's moments."""
        running = self.running_mean, self.running_var
        return _affine(self, *(_tracked(self, measure()) if self.training else running))


def _affine(norm: Any, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    inverse_deviation = (variance + norm.eps).rsqrt()
    scale = inverse_deviation if norm.weight is None else norm.weight * inverse_deviation
    return scale, -mean * scale if norm.bias is None else norm.bias - mean * scale


def _tracked(norm: Any, moments: Moments) -> tuple[Tensor, Tensor]:
    """Return the micro-batch's mean and variance (C), and move the layer's running ones towards them."""
    mean, variance = moments.mean, moments.variance.clamp_min(0)
    correction: Tensor | float = moments.samples / max(moments.samples - 1, 1)
    if is_shared():
        mean, variance, correction = _pooled_over_team(mean, variance, moments.samples)
    if norm.training and norm.running_mean is not None:
        momentum = 1 / norm.num_batches_tracked.add_(1) if norm.momentum is None else norm.momentum
        for running, latest in ((norm.running_mean, mean), (norm.running_var, variance * correction)):
            # Unseen by autograd, like the update in `F.batch_norm`, which may have saved these buffers.
            target = running if torch.compiler.is_compiling() else running.data
            target.lerp_(latest.detach(), momentum)
    return mean, variance


def _pooled_over_team(mean: Tensor, variance: Tensor, samples: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the team's mean, its variance, and the factor that makes that unbiased, from one exchange."""
    # In 64 bits, since the variance becomes a difference of squares.
    first = mean.double()
    sums = micro_batch_sum(samples * torch.stack([torch.ones_like(first), first, variance + first.square()]))
    count = sums[0].detach()
    first, second = sums[1:] / count
    pooled = first, (second - first.square()).clamp_min(0), count / (count - 1).clamp_min(1)
    return tuple(x.to(mean.dtype) for x in pooled)  # type: ignore[return-value]


def micro_batch_variance(rows: Tensor) -> Tensor:
    """Return the unbiased variance (C) of the micro-batch's rows, given this rank's `rows` (R, C)."""
    if not is_shared():
        return rows.var(0)
    _, variance, correction = _pooled_over_team(rows.mean(0), rows.var(0, correction=0), len(rows))
    return variance * correction


def _normalised_with_team(norm: Any, rows: Tensor) -> Tensor:
    """Apply a BatchNorm to this rank's `rows` (R, C), with the statistics of all rows of the micro-batch."""
    mean, variance = _RowMoments.apply(rows)
    scale, shift = _affine(norm, *_tracked(norm, Moments(mean, variance, len(rows))))
    # With statistics that change nothing, this is one kernel for the affine map, and one for its gradients.
    neutral = torch.zeros_like(scale), torch.full_like(scale, 1 - norm.eps)
    return F.batch_norm(rows, *neutral, scale, shift, training=False, eps=norm.eps)


@contextmanager
def sharing_statistics(network: nn.Module, division: BatchDivision) -> Iterator[None]:
    """Put `division` in force, also for torch's own BatchNorm layers in `network`, as plugins have them."""

    def forward(norm: Any, x: Tensor) -> Tensor:
        if not norm.training:
            return type(norm).forward(norm, x)
        last = x.movedim(1, -1)
        return _normalised_with_team(norm, last.flatten(0, -2)).view(last.shape).movedim(-1, 1).contiguous()

    with shared(division), ExitStack() as replacements:
        for layer in network.modules() if is_shared() else ():
            if isinstance(layer, _BATCH_NORMS) and not isinstance(layer, BatchNorm):
                replacements.enter_context(forward_replaced(layer, MethodType(forward, layer)))
        yield


def batch_norms(module: nn.Module) -> list[Any]:
    """Return the layers of `module` that keep running statistics, be they ours or torch's."""
    return [layer for layer in module.modules() if getattr(layer, "running_mean", None) is not None]


def mapped_moments(x: Tensor, weight: Tensor, bias: Tensor | None) -> Moments:
    """Return the moments (O) of `linear(x, weight, bias)`, from the covariance of `x` (..., I)."""
    mean, covariance = _Covariance.apply(x)
    with full_precision(x):
        variance = (linear(weight, covariance) * weight).sum(1)
        return Moments(F.linear(mean, weight, bias), variance, x.numel() // x.shape[-1])


def _striped_moments(rows: Tensor) -> Moments:
    stripes = cpu.striped_moments(rows)
    return Moments(*stripes, len(rows) // len(stripes[0])).pooled(0)


class _RowMoments(torch.autograd.Function):
    """The mean and biased variance (C) of rows (R, C), in fp32. It keeps no copy of the rows."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> tuple[Tensor, Tensor]:
        if len(rows) >= _MANY_ROWS and cpu.pays_off(rows, rows.shape[1]):
            mean, variance, _ = _striped_moments(rows)
        else:
            variance, mean = torch.var_mean(widened(rows), 0, correction=0)
        ctx.save_for_backward(rows, mean)
        return mean, variance

    @staticmethod
    def backward(ctx: Any, dmean: Tensor, dvariance: Tensor) -> Tensor:
        rows, mean = ctx.saved_tensors
        slope = 2 * dvariance / len(rows)
        return torch.addcmul(dmean / len(rows) - mean * slope, rows, slope).to(rows.dtype)


class _Covariance(torch.autograd.Function):
    """The mean (C) and covariance (C, C) of `x` (..., C). Its backward pass takes one product, not two."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        # Centred and in fp32: a variance along a narrow direction is a small difference of large entries.
        with full_precision(x):
            clouds = widened(x).reshape(len(x) if x.dim() > 2 else 1, -1, x.shape[-1])
            mean = clouds.mean((0, 1))
            if cpu.pays_off(clouds, x.shape[-1]):
                covariance = cpu.covariance(clouds.flatten(0, 1), mean)
            else:
                centred = clouds - mean
                covariance = (centred.mT @ centred).mean(0) / clouds.shape[1]
        ctx.save_for_backward(x, mean)
        return mean, covariance

    @staticmethod
    def backward(ctx: Any, dmean: Tensor, dcovariance: Tensor) -> Tensor:
        x, mean = ctx.saved_tensors
        samples = x.numel() // x.shape[-1]
        with full_precision(x):
            slope = ((dcovariance + dcovariance.T) / samples).to(x.dtype)
            offset = dmean / samples - F.linear(mean, slope.to(mean.dtype))
            return linear(x, slope, offset.to(x.dtype))
