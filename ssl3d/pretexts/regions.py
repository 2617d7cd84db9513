"""The loss on matching regions that Oyarzun proposes for segmentation.

A cloud is divided into cells before it is augmented. A cell's pooled features in one view then
predict the same cell's in the other, as whole clouds do in SimSiam.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssl3d.encoders import Encoder, Encoding
from ssl3d.geometry import nearest_neighbours, random_indices, take
from ssl3d.layers import Linear, micro_batch_sum
from ssl3d.pretexts.masks import cells
from ssl3d.pretexts.views import View

SAMPLES_PER_CELL = 8
WIDTH = 256


class Regions(NamedTuple):
    points: Tensor
    """(B, S, 3): visible points of a view, at which its features are read."""
    members: Tensor
    """(B, cells, S): 1 where a point lies in a cell."""


class RegionAgreement(nn.Module):
    def __init__(self, encoder: Encoder, count: int) -> None:
        super().__init__()
        self.count = count
        self.projector = Linear(sum(encoder.level_widths), WIDTH, bias=False)
        # No BatchNorm: the cells that a view does not show would enter its statistics.
        self.predictor = nn.Sequential(
            Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.ReLU(), Linear(WIDTH, WIDTH)
        )

    def locate(self, source: Tensor, views: list[View]) -> list[Regions]:
        cell = cells(source, self.count)
        every_cell = torch.arange(self.count, device=source.device)[:, None]
        regions = []
        for view in views:
            visible = view.points()
            points = take(
                visible, random_indices(visible, min(SAMPLES_PER_CELL * self.count, visible.shape[1]))
            )
            origin = nearest_neighbours(points, view.whole, 1).squeeze(-1)
            origin = origin if view.origins is None else view.origins.gather(1, origin)
            regions.append(Regions(points, (cell.gather(1, origin)[:, None] == every_cell).float()))
        return regions

    def forward(self, encodings: list[Encoding], regions: list[Regions]) -> Tensor:
        """Return minus the mean cosine over the cells that both views show."""
        shared = (regions[0].members.any(-1) & regions[1].members.any(-1)).float()
        weights = (shared / micro_batch_sum(shared.sum()).clamp(min=1)).unsqueeze(-1)
        pooled = torch.stack([self._project(*pair) for pair in zip(encodings, regions, strict=True)]).float()
        # Centred, so that one answer for all cells earns nothing.
        projections = pooled - micro_batch_sum((pooled * weights).sum((1, 2), keepdim=True))
        cosine = F.cosine_similarity(self.predictor(projections).float(), projections.flip(0).detach(), -1)
        return -micro_batch_sum((cosine.mean(0) * weights.squeeze(-1)).sum())

    def _project(self, encoding: Encoding, regions: Regions) -> Tensor:
        features = encoding.at(regions.points)
        return self.projector(regions.members / regions.members.sum(-1, keepdim=True).clamp(min=1) @ features)
