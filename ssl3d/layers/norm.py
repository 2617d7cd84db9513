"""Batch normalisation, also of values that are never formed because their moments are known."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssl3d.layers import cpu
from ssl3d.layers.products import full_precision, linear, widened

_MANY_ROWS = 4096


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
        if self.training and len(input) >= _MANY_ROWS and cpu.pays_off(input, self.num_features):
            stripes = cpu.striped_moments(input.detach())
            moments = Moments(*stripes, len(input) // len(stripes[0])).pooled(0)
            return cpu.Normalise.apply(input, self.weight, self.bias, *self._track(moments), self.eps)
        running = self.running_mean, self.running_var
        return F.batch_norm(input, *running, self.weight, self.bias, self.training, self.momentum, self.eps)

    def as_affine(self, measure: Callable[[], Moments]) -> tuple[Tensor, Tensor]:
        """Return this layer's scale and shift (C). In training, `measure` gives the input's moments."""
        mean, variance = self._track(measure()) if self.training else (self.running_mean, self.running_var)
        scale = self.weight * (variance + self.eps).rsqrt()
        return scale, self.bias - mean * scale

    def _track(self, moments: Moments) -> tuple[Tensor, Tensor]:
        mean, variance, samples = moments.mean, moments.variance.clamp_min(0), moments.samples
        unbiased = variance * (samples / max(samples - 1, 1))
        for running, latest in ((self.running_mean, mean), (self.running_var, unbiased)):
            # Unseen by autograd, like the update in `F.batch_norm`, which may have saved these buffers.
            target = running if torch.compiler.is_compiling() else running.data
            target.lerp_(latest.detach(), self.momentum)
        return mean, variance


def batch_norms(module: nn.Module) -> list[Any]:
    """Return the layers of `module` that keep running statistics, be they ours or torch's."""
    return [layer for layer in module.modules() if getattr(layer, "running_mean", None) is not None]


def mapped_moments(x: Tensor, weight: Tensor, bias: Tensor | None) -> Moments:
    """Return the moments (O) of `linear(x, weight, bias)`, from the covariance of `x` (..., I)."""
    mean, covariance = _Covariance.apply(x)
    with full_precision(x):
        variance = (linear(weight, covariance) * weight).sum(1)
        return Moments(F.linear(mean, weight, bias), variance, x.numel() // x.shape[-1])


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
