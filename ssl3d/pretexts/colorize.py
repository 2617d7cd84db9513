"""Colorization with a conditional GAN (Ilas, 2021, after Cao and Nagao, 2019)."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from ssl3d.data import Batch
from ssl3d.encoders import Encoder, Encoding, PointDecoder
from ssl3d.encoders.channels import signed_colors
from ssl3d.geometry import xyz
from ssl3d.layers import Linear, LinearNormAct, mlp
from ssl3d.pretexts.augment import rotate, sample
from ssl3d.pretexts.base import Illustration, Pretext, PretextSettings, scalars_of
from ssl3d.pretexts.losses import discriminator_loss, generator_loss
from ssl3d.pretexts.objective import Group, Scalars
from ssl3d.pretexts.views import UprightSettings


class ColorizeSettings(PretextSettings, UprightSettings):
    adversarial: bool = True
    """Train against a discriminator. False trains on the L1 distance alone."""
    l1_weight: PositiveFloat = 10.0
    """The weight λ in GAN + λ·L1."""
    decoder_width: PositiveInt = 128
    """The width of the per-point decoder."""
    discriminator_width: PositiveInt = 64
    """The width of the discriminator's first layer."""
    discriminator_lr_scale: PositiveFloat = 0.1
    """The discriminator's learning rate, as a share of the generator's."""

    presets: ClassVar = {
        "tiny": {"decoder_width": 16, "discriminator_width": 4},
        "small": {"decoder_width": 48, "discriminator_width": 16},
    }

    @property
    def recipe(self) -> Mapping[str, Any]:
        """The recipe is plain Adam, halved every 10 of 200 epochs."""
        schedule = {"schedule": "step", "halve_every": 0.05, "warmup": 0, "final_lr": 0}
        return {"epochs": 200, "batch_size": 16, "weight_decay": 0, **schedule}

    @property
    def default_points(self) -> int:
        return 4096

    @property
    def fields(self) -> frozenset[str]:
        return frozenset({"points", "colors"})

    @property
    def keeps_head(self) -> bool:
        return True

    def build(self, encoder: Encoder, points: int) -> "Colorize":
        return Colorize(self, encoder, points)


class Discriminator(nn.Module):
    """A PointNet on xyz ‖ rgb, with one logit a cloud."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.local = mlp(6, width, 2 * width)
        self.pool = LinearNormAct(2 * width, 16 * width)
        self.judge = nn.Sequential(*mlp(16 * width, 8 * width, 4 * width), Linear(4 * width, 1))

    def forward(self, points: Tensor, real: Tensor, fake: Tensor) -> tuple[Tensor, ...]:
        """Return logits (B, 1) for the real and for the fake colours (B, N, 3).

        They share a batch, because in separate ones BatchNorm would hide a shift in colour.
        """
        clouds = torch.cat([torch.cat([points, colors], -1) for colors in (real, fake)])
        return self.judge(self.pool.max(self.local(clouds))).float().chunk(2)


class Colorize(Pretext):
    """Both players learn from one loss: each one's term sees the other as a constant."""

    settings: ColorizeSettings

    def __init__(self, settings: ColorizeSettings, encoder: Encoder, points: int) -> None:
        super().__init__(settings, encoder, points)
        self.decoder = PointDecoder(encoder, settings.decoder_width)  # its dropout is the generator's noise
        self.head = Linear(self.decoder.width, 3)
        self.discriminator = Discriminator(settings.discriminator_width) if settings.adversarial else None

    def prepare(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the clouds (B, N, C), whose colours are withheld, and those colours (B, N, 3)."""
        batch, channels = sample(batch, self.points), self.encoder.channels
        clouds = rotate(channels.join(batch, withheld={"colors"}), self.settings.rotate, channels=channels)
        return clouds, signed_colors(batch["colors"])

    def generate(self, clouds: Tensor) -> tuple[Tensor, Encoding]:
        encoding = self.encoder(clouds)
        return self.head(self.decoder(clouds, encoding)).float().tanh(), encoding

    def forward(self, coloured: tuple[Tensor, Tensor]) -> Scalars:
        clouds, real = coloured
        points, (fake, encoding) = xyz(clouds), self.generate(clouds)
        l1 = F.l1_loss(fake, real)
        if self.discriminator is None:
            return scalars_of(self.settings.l1_weight * l1, encoding, l1=l1)

        real_logits, fake_logits = self.discriminator(points, real, fake.detach())
        judging = discriminator_loss(real_logits, fake_logits)

        frozen = {name: parameter.detach() for name, parameter in self.discriminator.named_parameters()}
        _, fake_logits = torch.func.functional_call(self.discriminator, frozen, (points, real, fake))
        fooling = generator_loss(fake_logits)

        loss = fooling + self.settings.l1_weight * l1 + judging
        return scalars_of(loss, encoding, l1=l1, generator_loss=fooling, discriminator_loss=judging)

    def groups(self) -> list[Group]:
        if self.discriminator is None:
            return []
        return [Group("discriminator", self.discriminator, self.settings.discriminator_lr_scale)]

    def illustrate(self, batch: Batch) -> Illustration:
        clouds, real = self.prepare(batch)
        points, (fake, _) = xyz(clouds), self.generate(clouds)
        return {"true colours": (points, (real + 1) / 2), "predicted": (points, (fake + 1) / 2)}

    def kept_modules(self) -> dict[str, nn.Module]:
        return {"encoder": self.encoder, "decoder": self.decoder, "head": self.head}

    def head_card(self) -> dict[str, Any]:
        return super().head_card() | {"kind": "colorizer", "decoder_width": self.decoder.width}
