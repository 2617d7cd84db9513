"""What the methods that predict hidden patches from visible ones have in common."""

from typing import ClassVar, Literal, NamedTuple, Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

from ssl3d.data import Batch
from ssl3d.encoders import Encoder, EncoderSettings, Encoding
from ssl3d.geometry import Patches, make_patches, xyz
from ssl3d.layers import Linear, TransformerStack, initialise, small_normal
from ssl3d.pretexts.augment import rotate, scale, shift
from ssl3d.pretexts.base import Illustration, Pretext, PretextSettings
from ssl3d.pretexts.masks import split_patches
from ssl3d.pretexts.views import UprightSettings


class MaskedSettings(PretextSettings, UprightSettings):
    masking: Literal["random", "block"] = "random"
    """Hide `random` patches, or one `block` of adjacent ones."""
    mask_ratio: float = Field(0.6, gt=0, lt=1)
    """The share of the patches that is hidden."""
    width: PositiveInt = 384
    """The decoder's width."""
    depth: PositiveInt = 4
    """The number of the decoder's blocks."""
    heads: PositiveInt = 6
    """The number of the decoder's attention heads."""

    presets: ClassVar = {
        "tiny": {"width": 32, "depth": 1, "heads": 2},
        "small": {"width": 96, "depth": 2, "heads": 3},
    }

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"pretext.heads={self.heads} must divide pretext.width={self.width}")
        return self

    @property
    def trains_pooled(self) -> bool:
        return False

    def check(self, encoder: EncoderSettings, points: int) -> None:
        super().check(encoder, points)
        self.check_patches(encoder, points, self.mask_ratio)


class MaskedPatches(NamedTuple):
    visible: Patches
    hidden: Patches


class Masked(Pretext):
    """The encoder gets the visible patches alone. The decoder also gets the centres of the hidden ones."""

    settings: MaskedSettings

    def __init__(self, settings: MaskedSettings, encoder: Encoder, points: int, out_width: int) -> None:
        super().__init__(settings, encoder, points)
        width = settings.width
        self.bridge = nn.Identity() if encoder.token_width == width else Linear(encoder.token_width, width)
        self.mask_token = nn.Parameter(small_normal(torch.empty(width)))
        self.decoder = TransformerStack(width, settings.depth, settings.heads, drop_path=0.1)
        initialise(self.decoder.blocks, nn.init.xavier_uniform_)
        self.head = Linear(width, out_width)

    def prepare(self, batch: Batch) -> MaskedPatches:
        channels = self.encoder.channels
        clouds = rotate(scale(self.clouds(batch), channels=channels), self.settings.rotate, channels=channels)
        clouds = shift(clouds, channels=channels)
        patches = make_patches(clouds, self.encoder.settings.patches, self.encoder.settings.patch_size)
        return MaskedPatches(
            *split_patches(patches, self.settings.mask_ratio, block=self.settings.masking == "block")
        )

    def predict(self, visible: Patches, hidden_centres: Tensor) -> tuple[Tensor, Encoding]:
        """Return a guess (B, hidden, out_width) for each hidden patch, and the encoding that it rests on."""
        encoding = self.encoder.encode_patches(visible)
        seen = self.bridge(self.encoder.tokens(encoding, visible.centres))
        tokens = torch.cat([seen, self.mask_token.expand(*hidden_centres.shape[:2], -1)], 1)
        decoded = self.decoder(tokens, torch.cat([visible.centres, hidden_centres], 1))
        return self.head(decoded[:, seen.shape[1] :]).float(), encoding

    def illustrate(self, batch: Batch) -> Illustration:
        split = self.prepare(batch)
        visible, hidden = (xyz(patches.cloud()) for patches in split)
        return {"input": (torch.cat([visible, hidden], 1),), "visible": (visible,)} | self.illustrate_hidden(
            split
        )

    def illustrate_hidden(self, split: MaskedPatches) -> Illustration:
        return {"hidden": (xyz(split.hidden.cloud()),)}
