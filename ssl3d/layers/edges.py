"""Layers over the edges of a neighbourhood graph, computed on its points.

A linear map of an edge from centre i to neighbour j is `values[j] + offsets[i]`. Throughout, `values` is
(B, N, C), `offsets` (B, S, C), and `index` (B, S, k) holds each centre's neighbours.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssl3d.geometry import take
from ssl3d.layers.linear_norm_act import LinearNormAct
from ssl3d.layers.memory import eager_on_cpu, in_chunks
from ssl3d.layers.norm import Moments
from ssl3d.layers.products import max_over, widened, winners_over


class EdgeLinearNormAct(LinearNormAct):
    """A `LinearNormAct` over edges, whose caller applies the linear map to the points."""

    def edges(self, values: Tensor, offsets: Tensor, index: Tensor) -> Tensor:
        """Return the output (B, S, k, C) for every edge."""
        dtype = values.dtype
        values, offsets = self._normalised(values, offsets, index)
        # Rounded first, so that the activation keeps no fp32 copy of the edges for the backward pass.
        return self.activate((take(values, index) + offsets.unsqueeze(2)).to(dtype))

    def best_edges(self, values: Tensor, offsets: Tensor, index: Tensor) -> Tensor:
        """Return the maximum (B, S, C) of `edges` over the neighbours, taken before the activation."""
        dtype = values.dtype
        values, offsets = self._normalised(values, offsets, index)
        return self.activate(neighbour_max(values, index) + offsets).to(dtype)

    def _normalised(self, values: Tensor, offsets: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        scale, shift = self.norm.as_affine(lambda: edge_moments(values, offsets, index).pooled(0))
        return values * scale, torch.addcmul(shift, offsets, scale)


def edge_moments(values: Tensor, offsets: Tensor, index: Tensor) -> Moments:
    """Return each cloud's moments (B, C) over its edges, from those within and between neighbourhoods."""
    values = widened(values)
    # Centred, since the variance within neighbourhoods is a difference of squares.
    origin = values.detach().mean(1, keepdim=True)
    values = values - origin
    local = _neighbour_mean(values, index)

    ends = index.flatten(1)
    degrees = values.new_zeros(values.shape[:2]).scatter_add_(1, ends, values.new_ones(ends.shape))
    within = (values.square() * degrees.unsqueeze(2)).sum(1) / ends.shape[1] - local.square().mean(1)

    centres = local + offsets
    mean = centres.mean(1, keepdim=True)
    between = (centres - mean).square().mean(1)
    return Moments((mean + origin).squeeze(1), within + between, ends.shape[1])


def neighbour_max(values: Tensor, index: Tensor) -> Tensor:
    """Return the maximum (B, S, C) over each centre's neighbours. Backward needs only the winners."""
    values_each = index[0].numel() * values.shape[-1]
    if not values.requires_grad:
        return in_chunks(lambda *pair: max_over(take(*pair)), values, index, values_each=values_each)
    with torch.no_grad():
        places = in_chunks(lambda *pair: winners_over(take(*pair)), values, index, values_each=values_each)
    return values.gather(1, index.gather(2, places))


def _neighbour_mean(values: Tensor, index: Tensor) -> Tensor:
    """Return the mean (B, S, C) over each centre's neighbours."""
    if not eager_on_cpu(values):
        return take(values, index).mean(2)
    # A bag's mean is summed in place, as a compiler would do it.
    clouds, count, width = values.shape
    rows = index + count * torch.arange(clouds).view(-1, 1, 1)
    sums = F.embedding_bag(rows.flatten(0, 1), values.flatten(0, 1), mode="sum")
    return sums.view(clouds, -1, width) / index.shape[2]
