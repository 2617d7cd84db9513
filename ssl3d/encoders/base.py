"""What every encoder is to the pretexts and tasks, none of which knows a concrete one."""

from abc import abstractmethod
from typing import Annotated, ClassVar, NamedTuple, Self

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from ssl3d.core.errors import BadInput
from ssl3d.core.registry import Component
from ssl3d.core.settings import Unhashed
from ssl3d.geometry import Patches, interpolate

TINY_PATCHES = {"patches": 8, "patch_size": 8}
SMALL_PATCHES = {"patches": 32, "patch_size": 16}


class Level(NamedTuple):
    points: Tensor
    """(B, n, 3)"""
    features: Tensor
    """(B, n, C)"""


class Encoding(NamedTuple):
    pooled: Tensor
    """(B, D)"""
    levels: tuple[Level, ...]
    """From fine to coarse."""
    penalty: Tensor | float = 0.0
    """A regulariser that whoever trains the encoder adds to the loss."""

    def at(self, points: Tensor) -> Tensor:
        """Return the features (B, Q, sum of the level widths) of all levels at `points` (B, Q, 3)."""
        return torch.cat([interpolate(points, *level) for level in self.levels], -1)


class EncoderSettings(Component):
    patches: PositiveInt = 64
    """Patches that a cloud is cut into, by masked pretexts and by the Transformer itself."""
    patch_size: PositiveInt = 32
    checkpointing: Annotated[bool, Unhashed] = False
    """Recompute activations in the backward pass, which trades time for memory."""

    trainable: ClassVar[bool] = True
    """False for an encoder that has nothing to learn, and so needs no pretext."""

    @abstractmethod
    def build(self) -> "Encoder": ...

    @property
    def fewest_points(self) -> int:
        """The smallest cloud that the encoder accepts."""
        return 1

    def trained_through(self, *, pooled: bool) -> Self:
        """Return these settings for training that does, or does not, reach the `pooled` features.

        It settles what was left to `auto`: a class token is of use only where it is trained.
        """
        return self


class Encoder(nn.Module):
    """A network from clouds (B, N, 3) to an `Encoding`. A subclass needs only `forward`."""

    def __init__(self, settings: EncoderSettings, pooled_width: int, level_widths: tuple[int, ...]) -> None:
        super().__init__()
        self.settings = settings
        self.pooled_width = pooled_width
        self.level_widths = level_widths

    @abstractmethod
    def forward(self, points: Tensor) -> Encoding: ...

    def encode_patches(self, patches: Patches) -> Encoding:
        """Encode these patches and nothing else of their clouds."""
        return self(self.fill(patches.cloud()))

    @property
    def token_width(self) -> int:
        return sum(self.level_widths) + self.pooled_width

    def tokens(self, encoding: Encoding, centres: Tensor) -> Tensor:
        """Return one token (B, G, token_width) for each patch that `encode_patches` was given."""
        pooled = encoding.pooled.unsqueeze(1).expand(-1, centres.shape[1], -1)
        return torch.cat([encoding.at(centres), pooled], -1)

    def token_layers(self, patches: Patches) -> list[Tensor]:
        """Return the patches' tokens (B, G, C) after each layer that has them, as targets to predict."""
        return [self.tokens(self.encode_patches(patches), patches.centres)]

    def check(self, points: Tensor) -> None:
        """Refuse what is not a batch of large enough clouds."""
        if not (torch.is_tensor(points) and points.is_floating_point()):
            raise BadInput("An encoder takes a tensor of floats. Use torch.as_tensor(points).float().")
        if points.dim() != 3 or points.shape[2] != 3:
            raise BadInput(f"An encoder takes clouds of shape (B, N, 3), not {tuple(points.shape)}.")
        if points.shape[1] < self.settings.fewest_points:
            raise BadInput(
                f"The encoder {self.settings.name} needs clouds of at least {self.settings.fewest_points} "
                f"points, and these have {points.shape[1]}. Sample more points."
            )

    def fill(self, points: Tensor) -> Tensor:
        """Repeat points until a masked or cropped view is large enough."""
        fewest, count = self.settings.fewest_points, points.shape[1]
        return points if count >= fewest else points.repeat(1, -(-fewest // count), 1)[:, :fewest]
