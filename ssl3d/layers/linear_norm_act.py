"""The unit of every point network: a linear map shared over points, BN, an activation."""

from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from ssl3d.layers.norm import BatchNorm, mapped_moments
from ssl3d.layers.products import Linear, linear, linear_max


class LinearNormAct(nn.Module):
    """A linear map, BatchNorm and an activation, from (..., in_width) to (..., out_width).

    `slope` is that of the activation below zero: 0 for ReLU, 0.2 for LeakyReLU, 1 for no activation.
    """

    def __init__(self, in_width: int, out_width: int, *, bias: bool = True, slope: float = 0.0) -> None:
        super().__init__()
        self.linear = Linear(in_width, out_width, bias)
        self.norm = BatchNorm(out_width)
        self.slope = slope

    def forward(self, x: Tensor) -> Tensor:
        out_width, in_width = self.linear.weight.shape
        # A narrow input's covariance costs less than BN's passes over the wide output.
        narrow = 4 * in_width <= out_width and in_width**2 <= x[0].numel()
        if self.norm.training and not narrow:
            rows = self.norm(self.linear(x).view(-1, out_width))
            return self.activate(rows).view(*x.shape[:-1], out_width)
        if self.slope == 0:
            return linear(x, *self._folded(x), relu=True)
        return self.activate(linear(x, *self._folded(x)))

    def max(self, x: Tensor) -> Tensor:
        """Return the maximum (..., out) of `forward` over the points of `x` (..., n, in), in less memory."""
        return self.activate(linear_max(x, *self._folded(x)))

    def activate(self, x: Tensor) -> Tensor:
        """Apply the activation alone. It may overwrite `x`."""
        if self.slope == 1:
            return x
        return F.leaky_relu_(x, self.slope) if self.slope else x.relu_()

    def _folded(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weight and bias of the one linear map that includes BatchNorm."""
        weight, bias = self.linear.weight, self.linear.bias
        scale, shift = self.norm.as_affine(lambda: mapped_moments(x, weight, bias))
        return weight * scale[:, None], shift if bias is None else shift + bias * scale


def mlp(*widths: int, bias: bool = True, slope: float = 0.0, dropout: float = 0.0) -> nn.Sequential:
    """Chain a `LinearNormAct` from each width to the next, each followed by dropout if asked for."""
    layers = nn.Sequential()
    for in_width, out_width in pairwise(widths):
        layers.append(LinearNormAct(in_width, out_width, bias=bias, slope=slope))
        if dropout:
            layers.append(nn.Dropout(dropout))
    return layers
