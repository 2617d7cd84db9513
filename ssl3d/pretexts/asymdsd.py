"""Self-distillation over several crops with masked patches.

It follows AsymDSD (Leijenaar and Kasaei, 2025) and DINO (Caron et al., 2021).
"""

from typing import ClassVar, NamedTuple, Self

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from ssl3d.data import Batch
from ssl3d.encoders import Encoder, EncoderSettings
from ssl3d.geometry import Patches, make_patches, take, xyz
from ssl3d.layers import CrossAttentionBlock, Linear, full_precision, linear, position_embedding
from ssl3d.pretexts.base import Illustration, Pretext, PretextSettings, scalars_of, spread
from ssl3d.pretexts.losses import centred_targets, distillation_loss
from ssl3d.pretexts.masks import blocks_first
from ssl3d.pretexts.objective import Scalars
from ssl3d.pretexts.siamese import head
from ssl3d.pretexts.teacher import Teacher, rising_to_one
from ssl3d.pretexts.views import CropSettings

_PATCHES_PER_BLOCK = 6
_WARMING = 0.3
"""The share of the training in which the teacher's temperature rises."""


class AsymDsdSettings(PretextSettings, CropSettings):
    stretch: float | None = Field(1.5, ge=1)
    """Stretch each axis by up to this factor and normalise again. `null` is Oyarzun's scales and shifts."""
    cut: float = Field(0.25, ge=0, lt=1)
    """Slice up to this share of the extent off a random side."""
    small_views: NonNegativeInt = 2
    """The number of small crops beside the two large ones. Only the student sees them."""
    small_crop: float = Field(0.25, gt=0, le=1)
    """The share of the cloud that a small crop is cut from."""
    mask_ratio: float = Field(0.7, gt=0, lt=1)
    """The share of a large crop's patches that is hidden from the student."""
    hidden_width: PositiveInt = 1024
    """The hidden width of both heads."""
    width: PositiveInt = 256
    """The width of a projection."""
    prototypes: PositiveInt = 4096
    """The number of prototypes in each head."""
    predictor_width: PositiveInt = 192
    """The width of the predictor, which guesses the hidden patches' tokens."""
    depth: PositiveInt = 6
    """The number of the predictor's blocks."""
    heads: PositiveInt = 3
    """The number of the predictor's attention heads."""
    temperature: PositiveFloat = 0.1
    """The student's temperature."""
    teacher_temperature: PositiveFloat = 0.04
    """The teacher's temperature in the first step."""
    final_teacher_temperature: PositiveFloat = 0.07
    """The teacher's temperature once 30% of the training is done."""
    momentum: float = Field(0.995, ge=0, le=1)
    """The share of itself that the teacher keeps in the first step. It rises to 1 along a cosine."""

    presets: ClassVar = {
        "tiny": {"hidden_width": 32, "width": 16, "prototypes": 16, "predictor_width": 12, "depth": 1}
        | {"small_views": 1},
        "small": {"hidden_width": 256, "width": 64, "prototypes": 256, "predictor_width": 48, "depth": 1}
        | {"momentum": 0.97},
    }

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.predictor_width % self.heads:
            raise ValueError(
                f"pretext.heads={self.heads} must divide pretext.predictor_width={self.predictor_width}"
            )
        return self

    @property
    def has_teacher(self) -> bool:
        return True

    def check(self, encoder: EncoderSettings, points: int) -> None:
        super().check(encoder, points)
        self.check_patches(encoder, round(self.crop * points), self.mask_ratio)

    def build(self, encoder: Encoder, points: int) -> "AsymDsd":
        return AsymDsd(self, encoder, points)

    def momentum_at(self, progress: float) -> float:
        return rising_to_one(self.momentum, progress)


class LargeCrop(NamedTuple):
    patches: Patches
    visible: Patches
    hidden: Tensor
    """The indices (B, H) of the other patches."""


class Crops(NamedTuple):
    large: list[LargeCrop]
    small: list[Patches]


class PrototypeHead(nn.Module):
    """A projection of features (..., in_width), and its cosines (..., K) with K learnt prototypes."""

    def __init__(self, in_width: int, settings: AsymDsdSettings) -> None:
        super().__init__()
        self.projector = head(in_width, settings.hidden_width, settings.width)
        self.prototypes = nn.Parameter(F.normalize(torch.randn(settings.prototypes, settings.width)))

    def forward(self, features: Tensor) -> Tensor:
        projections = self.projector(features).float()
        with full_precision(projections):
            return linear(F.normalize(projections, dim=-1), F.normalize(self.prototypes))


class Predictor(nn.Module):
    """It guesses each hidden patch's token from the visible ones.

    A hidden patch never learns where the others are, since their centres would give the shape away.
    """

    def __init__(self, token_width: int, settings: AsymDsdSettings) -> None:
        super().__init__()
        width = settings.predictor_width
        self.narrow, self.position = Linear(token_width, width), position_embedding(width)
        self.blocks = nn.ModuleList(CrossAttentionBlock(width, settings.heads) for _ in range(settings.depth))
        self.widen = nn.Sequential(nn.LayerNorm(width), Linear(width, token_width))

    def forward(self, tokens: Tensor, centres: Tensor, hidden_centres: Tensor) -> Tensor:
        """Map `tokens` (B, V, C) at `centres` (B, V, 3) to tokens (B, H, C) at `hidden_centres` (B, H, 3)."""
        context, queries = self.narrow(tokens) + self.position(centres), self.position(hidden_centres)
        for block in self.blocks:
            queries = block(queries, context)
        return self.widen(queries)


class AsymDsd(Pretext):
    """A student that sees small or masked crops predicts what a teacher makes of the large ones, whole.

    It predicts the teacher's prototypes twice: those of another crop of the cloud, and of each hidden patch.
    """

    settings: AsymDsdSettings
    teacher_temperature: Tensor

    def __init__(self, settings: AsymDsdSettings, encoder: Encoder, points: int) -> None:
        super().__init__(settings, encoder, points)
        self.cloud_head = PrototypeHead(encoder.pooled_width, settings)
        self.patch_head = PrototypeHead(encoder.token_width, settings)
        self.predictor = Predictor(encoder.token_width, settings)
        student = nn.ModuleList([encoder, self.cloud_head, self.patch_head])
        self.teacher = Teacher(student, settings.momentum_at)
        self.register_buffer("teacher_temperature", torch.tensor(settings.teacher_temperature))

    def prepare(self, batch: Batch) -> Crops:
        settings = self.settings
        source = self.clouds(batch, spare=settings.draws_points)
        large = [self._masked(self._patches(source, settings.crop, 1)) for _ in range(2)]
        small = [
            self._patches(source, settings.small_crop, settings.small_crop)
            for _ in range(settings.small_views)
        ]
        return Crops(large, small)

    def forward(self, crops: Crops) -> Scalars:
        temperature = self.settings.temperature
        cloud_targets, patch_targets = zip(*(self._targets(crop) for crop in crops.large), strict=True)
        seen = [crop.visible for crop in crops.large] + crops.small
        encodings = [self.encoder.encode_patches(patches) for patches in seen]
        scores = [self.cloud_head(encoding.pooled) for encoding in encodings]
        cloud_losses = [
            distillation_loss(score, target, temperature)
            for taught, target in enumerate(cloud_targets)
            for predicting, score in enumerate(scores)
            if predicting != taught
        ]
        patch_losses = []
        for crop, encoding, target in zip(crops.large, encodings, patch_targets, strict=False):
            tokens = self.encoder.tokens(encoding, crop.visible.centres)
            guess = self.predictor(tokens, crop.visible.centres, take(crop.patches.centres, crop.hidden))
            patch_losses.append(distillation_loss(self.patch_head(guess), target, temperature))

        cloud_loss, patch_loss = torch.stack(cloud_losses).mean(), torch.stack(patch_losses).mean()
        penalty = sum(encoding.penalty for encoding in encodings) / len(encodings)
        return scalars_of(
            cloud_loss + patch_loss,
            encodings[0]._replace(penalty=penalty),
            cloud_loss=cloud_loss,
            patch_loss=patch_loss,
            target_spread=spread(cloud_targets[0]),
        )

    def after_step(self, progress: float) -> None:
        first, last = self.settings.teacher_temperature, self.settings.final_teacher_temperature
        self.teacher_temperature.fill_(first + (last - first) * min(1, progress / _WARMING))

    def illustrate(self, batch: Batch) -> Illustration:
        (large, _), small = self.prepare(batch)
        shown = {"teacher": large.patches, "student": large.visible}
        shown |= {f"small crop {number}": patches for number, patches in enumerate(small[:2], 1)}
        return super().illustrate(batch) | {title: (xyz(x.cloud()),) for title, x in shown.items()}

    def _patches(self, source: Tensor, crop: float, share: float) -> Patches:
        """Cut a new view of that `crop` into that `share` of the encoder's patches."""
        cloud = self.settings.replace(crop=crop).view(source, self.encoder, self.points).cloud()
        count, size = self.encoder.settings.patches, self.encoder.settings.patch_size
        return make_patches(cloud, min(max(1, int(share * count)), cloud.shape[1]), min(size, cloud.shape[1]))

    def _masked(self, patches: Patches) -> LargeCrop:
        count = patches.centres.shape[1]
        visible = count - int(self.settings.mask_ratio * count)
        order = blocks_first(patches.centres, -(-visible // _PATCHES_PER_BLOCK))
        return LargeCrop(patches, patches.select(order[:, :visible]), order[:, visible:])

    @torch.no_grad()
    def _targets(self, crop: LargeCrop) -> tuple[Tensor, Tensor]:
        """Return the teacher's distributions for the crop (B, K), and for its hidden patches (B, H, K)."""
        encoder, cloud_head, patch_head = self.teacher.network
        encoding = encoder.encode_patches(crop.patches)
        tokens = take(encoder.tokens(encoding, crop.patches.centres), crop.hidden)
        return (
            centred_targets(cloud_head(encoding.pooled), self.teacher_temperature),
            centred_targets(patch_head(tokens), self.teacher_temperature),
        )
