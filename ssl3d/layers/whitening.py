"""Evening out the directions in which features vary most, as image retrieval does."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssl3d.layers.products import full_precision, widened

_SPARE_DIRECTIONS, _ITERATIONS = 32, 3


class Whitening(nn.Module):
    """It centres features (B, D), shrinks their strongest directions, and scales them to a mean square of 1.

    A few directions, such as a shape's overall proportions, would otherwise decide every distance.
    Each is shrunk to the spread of the strongest one that is left, so nothing is lost and no noise grows.
    Until it is fitted, it only scales.
    """

    mean: Tensor
    excess: Tensor

    def __init__(self, width: int, directions: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("excess", torch.zeros(directions, width))

    def forward(self, features: Tensor) -> Tensor:
        with full_precision(features):
            centred = widened(features) - self.mean
            evened = centred - centred @ self.excess.T @ self.excess
            return F.normalize(evened, dim=-1) * len(self.mean) ** 0.5

    @torch.no_grad()
    def fit(self, features: Tensor) -> None:
        """Adapt to a sample of `features` (n, D)."""
        self.mean.copy_(features.mean(0))
        count = min(len(self.excess), min(features.shape) - 1)
        sought = min(count + _SPARE_DIRECTIONS, *features.shape)
        _, spreads, axes = torch.svd_lowrank(features - self.mean, sought, _ITERATIONS)
        kept = (spreads[count] / spreads[:count]).nan_to_num(1)
        self.excess.zero_()[:count] = (1 - kept).sqrt().unsqueeze(1) * axes.T[:count]
