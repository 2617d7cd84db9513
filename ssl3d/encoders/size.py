"""`inputs=…+size`: a fixed code of the shape's size, joined to any encoder's pooled features."""

import math

import torch
from torch import Tensor, nn

from ssl3d.encoders.base import Encoder, EncoderSettings, Encoding
from ssl3d.geometry import Patches

# The longest wave spans 27 powers of ten, and the shortest a factor of 2.2.
_WAVES, _LOWEST_FREQUENCY, _HIGHEST_FREQUENCY = 16, 0.1, 8.0
_LENGTH = 0.5
"""The code's length, as a share of that of the other features."""


def build_encoder(settings: EncoderSettings) -> Encoder:
    """Return the untrained encoder for all of `settings.inputs`."""
    per_point = settings.channels.per_point
    if per_point == settings.channels:
        return settings.build()
    return SizedEncoder(settings, settings.replace(inputs=str(per_point)).build())


def size_code(log_size: Tensor) -> Tensor:
    """Map (B,) to unit vectors (B, 32), whose products depend on the ratio of two sizes alone."""
    ends = math.log10(_LOWEST_FREQUENCY), math.log10(_HIGHEST_FREQUENCY)
    angles = log_size[:, None] * torch.logspace(*ends, _WAVES, device=log_size.device)
    return torch.cat([angles.sin(), angles.cos()], -1) / math.sqrt(_WAVES)


class SizedEncoder(Encoder):
    """The `network` sees the normalised shape, and the size goes round it.

    So no training can teach the features to ignore the size, and it works alike in every unit.
    """

    def __init__(self, settings: EncoderSettings, network: Encoder) -> None:
        super().__init__(settings, network.pooled_width + 2 * _WAVES, network.level_widths)
        self.network = network

    def forward(self, clouds: Tensor) -> Encoding:
        self.check(clouds)
        return _sized(self.network(clouds[..., :-1].contiguous()), clouds[:, 0, -1])

    def encode_patches(self, patches: Patches) -> Encoding:
        return _sized(self.network.encode_patches(_unsized(patches)), patches.points[:, 0, 0, -1])

    @property
    def token_width(self) -> int:
        return self.network.token_width

    def tokens(self, encoding: Encoding, centres: Tensor) -> Tensor:
        return self.network.tokens(encoding._replace(pooled=encoding.pooled[:, : -2 * _WAVES]), centres)

    def keep_to_learnt_features(self) -> None:
        self.network.keep_to_learnt_features()
        self.pooled_width = self.network.pooled_width + 2 * _WAVES

    def parameters_by_depth(self) -> list[list[nn.Parameter]]:
        return self.network.parameters_by_depth()

    def token_layers(self, patches: Patches) -> list[Tensor]:
        return self.network.token_layers(_unsized(patches))


def _unsized(patches: Patches) -> Patches:
    return Patches(patches.centres, patches.points[..., :-1].contiguous())


def _sized(encoding: Encoding, log_size: Tensor) -> Encoding:
    pooled = encoding.pooled
    code = _LENGTH * pooled.detach().float().norm(dim=-1, keepdim=True) * size_code(log_size)
    return encoding._replace(pooled=torch.cat([pooled, code.to(pooled.dtype)], -1))
