"""A plugin whose shapes depend on the data, and which reads them back to the host, as sparse networks do."""

import torch
from torch import nn

from ssl3d.encoders import ENCODERS, Encoder, EncoderSettings, Encoding, Level


class VoxelSettings(EncoderSettings):
    def build(self):
        return VoxelNet(self)


class VoxelNet(Encoder):
    def __init__(self, settings):
        super().__init__(settings, pooled_width=16, level_widths=(16,))
        self.layers = nn.Sequential(nn.Linear(3, 16), nn.BatchNorm1d(16), nn.ReLU())

    def forward(self, points):
        cloud = torch.arange(len(points), device=points.device).view(-1, 1, 1).expand(-1, points.shape[1], 1)
        voxels, of_point = (
            torch.cat([cloud, (4 * points).floor()], -1).flatten(0, 1).unique(dim=0, return_inverse=True)
        )
        features = self.layers(voxels[:, 1:] / 4)[of_point].view(*points.shape[:2], -1)
        return Encoding(features.max(1).values, (Level(points, features),))


ENCODERS.add("voxelnet", VoxelSettings)
