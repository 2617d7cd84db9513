"""What every encoder is to the pretexts and tasks, none of which knows a concrete one."""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import torch
from pydantic import PositiveInt, model_validator
from torch import Tensor, nn

from ssl3d.core.errors import BadInput
from ssl3d.core.registry import Component
from ssl3d.core.settings import Unhashed
from ssl3d.encoders.channels import XYZ, Channels, InputNames
from ssl3d.geometry import Patches, interpolate, xyz

TINY_PATCHES = {"patches": 8, "patch_size": 8}
SMALL_PATCHES = {"patches": 32, "patch_size": 16}


class Level(NamedTuple):
    points: Tensor
    """The positions (B, n, 3)."""
    features: Tensor
    """The features (B, n, C) at those positions."""


class Encoding(NamedTuple):
    pooled: Tensor
    """One feature vector (B, D) for each cloud."""
    levels: tuple[Level, ...]
    """The per-point features, from fine to coarse."""
    penalty: Tensor | float = 0.0
    """A regulariser that whoever trains the encoder adds to the loss."""

    def at(self, points: Tensor) -> Tensor:
        """Return the features (B, Q, sum of the level widths) of all levels at `points` (B, Q, C)."""
        points = xyz(points)
        return torch.cat([interpolate(points, *level) for level in self.levels], -1)


class EncoderSettings(Component):
    inputs: InputNames = "xyz"
    """What the network is given: `xyz`, and any of `rgb`, `normals`, `intensity` and `size`, joined by `+`.

    `inputs=` is the same setting.
    """
    patches: PositiveInt = 64
    """The number of patches that a cloud is cut into, by masked pretexts and by the Transformer itself."""
    patch_size: PositiveInt = 32
    """The number of points in a patch."""
    checkpointing: Annotated[bool, Unhashed] = False
    """Recompute activations in the backward pass, which trades time for memory. The result is the same."""

    trainable: ClassVar[bool] = True
    """False for an encoder that has nothing to learn, and so needs no pretext."""
    takes_channels: ClassVar[bool] = False
    """Whether the network takes `channels.width` values a point, and not just its coordinates."""

    @model_validator(mode="after")
    def _takes_its_inputs(self) -> Self:
        if self.channels.per_point != XYZ and not self.takes_channels:
            raise ValueError(
                f"The encoder {self.name} takes only xyz and size, not inputs={self.inputs}. "
                "docs/encoders.md says how to let it take more"
            )
        return self

    def identity(self) -> dict[str, Any]:
        # Not through `as_before`, which a subclass may replace.
        return {key: value for key, value in super().identity().items() if (key, value) != ("inputs", "xyz")}

    @abstractmethod
    def build(self) -> "Encoder":
        """Return the network for the per-point inputs. `build_encoder` adds the size to any network."""

    @property
    def channels(self) -> Channels:
        return Channels.of(self.inputs)

    @property
    def fewest_points(self) -> int:
        """The smallest cloud that the encoder accepts."""
        return 1

    @property
    def is_whitened(self) -> bool:
        """Whether the network ends in a `Whitening`, which a run fits once it has trained."""
        return False

    def trained_through(self, *, pooled: bool) -> Self:
        """Return these settings for training that does, or does not, reach the `pooled` features.

        It settles what was left to `auto`: a class token is of use only where it is trained.
        """
        return self


class Encoder(nn.Module):
    """A network from clouds (B, N, C) to an `Encoding`. A subclass needs only `forward`."""

    def __init__(self, settings: EncoderSettings, pooled_width: int, level_widths: tuple[int, ...]) -> None:
        super().__init__()
        self.settings = settings
        self.channels = settings.channels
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

    def keep_to_learnt_features(self) -> None:
        """Leave out of `pooled` whatever is fixed or fitted, which pretraining has no use for."""

    def parameters_by_depth(self) -> list[list[nn.Parameter]]:
        """Return each layer's parameters, from the input on. Those left out learn at a head's rate.

        By default a layer is a child, or one member of a child that is a list or a sequence.
        """
        layers = [list(self.parameters(recurse=False))]
        for child in self.children():
            members = child if isinstance(child, nn.ModuleList | nn.Sequential) else [child]
            layers += [list(member.parameters()) for member in members]
        return [layer for layer in layers if layer]

    def check(self, points: Tensor) -> None:
        """Refuse what is not a batch of large enough clouds."""
        if not (torch.is_tensor(points) and points.is_floating_point()):
            raise BadInput("An encoder takes a tensor of floats. Use torch.as_tensor(points).float().")
        if points.dim() != 3 or points.shape[2] != self.channels.width:
            raise BadInput(
                f"An encoder with inputs={self.settings.inputs} takes clouds of shape "
                f"(B, N, {self.channels.width}), not {tuple(points.shape)}. "
                "`encoder.channels.join` makes them of a batch's fields."
            )
        if points.shape[1] < self.settings.fewest_points:
            raise BadInput(
                f"The encoder {self.settings.name} needs clouds of at least {self.settings.fewest_points} "
                f"points, and these have {points.shape[1]}. Sample more points."
            )

    def fill(self, points: Tensor) -> Tensor:
        """Repeat points until a masked or cropped view is large enough."""
        fewest, count = self.settings.fewest_points, points.shape[1]
        return points if count >= fewest else points.repeat(1, -(-fewest // count), 1)[:, :fewest]
