"""Batch normalisation, also of values that are never formed because their moments are known."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssl3d.layers.products import full_precision, linear, widened


class Moments(NamedTuple):
    mean: Tensor
    variance: Tensor
    """Biased."""
    samples: int

    def pooled(self, axis: int) -> "Moments":
        """The moments of the union of the sets along `axis`."""
        mean = self.mean.mean(axis, keepdim=True)
        variance = (self.variance + (self.mean - mean).square()).mean(axis)
        return Moments(mean.squeeze(axis), variance, self.samples * self.mean.shape[axis])


class BatchNorm(nn.BatchNorm1d):
    """BN of (..., C) over all leading axes. The momentum is fixed, so batches are not counted."""

    momentum: float
    running_mean: Tensor
    running_var: Tensor

    def forward(self, input: Tensor) -> Tensor:
        rows = input if input.dim() == 2 else input.reshape(-1, self.num_features)
        running = self.running_mean, self.running_var
        rows = F.batch_norm(rows, *running, self.weight, self.bias, self.training, self.momentum, self.eps)
        return rows if input.dim() == 2 else rows.view(input.shape)

    def as_affine(self, measure: Callable[[], Moments]) -> tuple[Tensor, Tensor]:
        """The scale and shift (C) that this layer applies. Only training calls `measure`, for the input's moments."""
        mean, variance = self.running_mean, self.running_var
        if self.training:
            mean, variance, samples = measure()
            variance = variance.clamp_min(0)
            self.running_mean.lerp_(mean.detach(), self.momentum)
            self.running_var.lerp_(variance.detach() * (samples / max(samples - 1, 1)), self.momentum)
        scale = self.weight * (variance + self.eps).rsqrt()
        return scale, self.bias - mean * scale


def mapped_moments(x: Tensor, weight: Tensor, bias: Tensor | None) -> Moments:
    """The moments of `linear(x, weight, bias)` over the leading axes, from the covariance of `x`."""
    mean, covariance = _Covariance.apply(x)
    with full_precision(x):
        variance = (linear(weight, covariance) * weight).sum(1)
        return Moments(F.linear(mean, weight, bias), variance, x.numel() // x.shape[-1])


class _Covariance(torch.autograd.Function):
    """(..., C) -> mean (C) and covariance (C, C). Its backward pass is one product, where autograd's is two."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        # Centred and in fp32: a variance along a narrow direction is a small difference of large entries.
        with full_precision(x):
            clouds = widened(x).reshape(len(x) if x.dim() > 2 else 1, -1, x.shape[-1])
            mean = clouds.mean((0, 1))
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
