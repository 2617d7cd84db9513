"""The views that Siamese methods compare."""

from functools import reduce
from operator import or_
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BeforeValidator, Field, NonNegativeFloat, TypeAdapter, ValidationError
from torch import Tensor

from ssl3d.core.settings import Settings
from ssl3d.encoders import Channels, Encoder, Encoding
from ssl3d.geometry import Patches, Rotation, make_patches, normalise, take, xyz
from ssl3d.pretexts import masks
from ssl3d.pretexts.augment import clutter, jitter, relight, rotate, scale, shift, stretch, warp
from ssl3d.pretexts.scanning import beyond_a_plane, draw_from_rest, in_holes, out_of_sight

_SWITCH = TypeAdapter(bool)
_AS_IN_0_1_0 = {"stretch": None, "noise": 0.01} | dict.fromkeys(
    ["mirror", "warp", "cut", "one_side", "holes", "clutter"], 0
)


class View(NamedTuple):
    whole: Tensor
    """The source cloud (B, N, 3), point for point, as this view has moved it."""
    seen: Tensor | Patches
    """What the encoder gets."""
    origins: Tensor | None = None
    """Where a view draws its own points, the index (B, N) in the source of each point of `whole`."""

    def encode(self, encoder: Encoder) -> Encoding:
        if isinstance(self.seen, Patches):
            return encoder.encode_patches(self.seen)
        return encoder(encoder.fill(self.seen))

    def cloud(self) -> Tensor:
        """Return the points (B, n, C) that the encoder gets."""
        return self.seen.cloud() if isinstance(self.seen, Patches) else self.seen

    def points(self) -> Tensor:
        """Return their coordinates (B, n, 3)."""
        return xyz(self.cloud())


def _from_switch(value: Any) -> Any:
    try:
        return "up" if _SWITCH.validate_python(value) else "none"
    except ValidationError:
        return value


ViewRotation = Annotated[Rotation, BeforeValidator(_from_switch)]
"""How views are turned. `true` stands for `up`, and `false` for `none`."""


class UprightSettings(Settings):
    """The views of a method whose paper does not turn them."""

    rotate: ViewRotation = "none"
    """Turn each cloud at random: not at all, about the `up` axis, or to `any` orientation."""

    as_before: ClassVar = {"rotate": "none"}


class CropSettings(Settings):
    """How a view is cut from a cloud and changed."""

    crop: float = Field(1.0, gt=0, le=1)
    """The share of the cloud that a view is cut from before masking: the points nearest to a random one."""
    rotate: ViewRotation = "up"
    """Turn each view at random: not at all, about the `up` axis, or to `any` orientation."""
    stretch: float | None = Field(None, ge=1)
    """Stretch each axis by up to this factor and normalise again, in place of Oyarzun's scales and shifts."""
    mirror: bool = False
    """Reverse X and Z at random."""
    warp: float = Field(0.0, ge=0, lt=1)
    """Change the proportions along each axis, by slopes within 1 ± this."""
    cut: float = Field(0.0, ge=0, lt=1)
    """Slice up to this share of the extent off a random side."""
    one_side: float = Field(0.0, ge=0, le=1)
    """The share of views that keep only what a scanner sees from one direction."""
    holes: float = Field(0.0, ge=0, le=1)
    """The share of views that get up to four holes."""
    clutter: float = Field(0.0, ge=0, lt=1)
    """In half of the views, up to this share of the points comes from another shape."""
    noise: NonNegativeFloat = 0.01
    """The standard deviation of each point's jitter."""

    def identity(self) -> dict[str, Any]:
        # The runs of 0.1.0 keep their ids: it lacked those settings, and `rotate` was a switch.
        identity = {key: x for key, x in super().identity().items() if (key, x) not in _AS_IN_0_1_0.items()}
        return identity | {"rotate": {"up": True, "none": False}.get(self.rotate, self.rotate)}

    @property
    def draws_points(self) -> bool:
        """Whether each view draws its own points, from those that remain of a larger source."""
        return bool(self.cut or self.one_side or self.holes)

    def view(self, source: Tensor, encoder: Encoder, points: int | None = None) -> View:
        """Return a changed view of `source` (B, N, C), which has `points` before any crop."""
        channels = encoder.channels
        origins = self._remaining(xyz(source), points or source.shape[1]) if self.draws_points else None
        clouds = self._moved(source if origins is None else take(source, origins), channels)
        kept = None if self.crop == 1 else masks.around_a_point(clouds, self.crop)
        if kept is not None:
            # A crop fills the unit sphere, or its size and place would tell where it was cut.
            _, centre, radius = normalise(take(xyz(clouds), kept))
            clouds = channels.changed(
                clouds, position=lambda x: (x - centre[:, None]) / radius[:, None, None]
            )
        elif self.stretch:
            clouds = channels.changed(clouds, position=lambda x: normalise(x)[0])
        if not self.stretch:
            clouds = shift(scale(clouds, channels=channels), channels=channels)
        return View(xyz(clouds), clouds if kept is None else take(clouds, kept), origins)

    def _remaining(self, points: Tensor, count: int) -> Tensor:
        losses = (beyond_a_plane, self.cut), (out_of_sight, self.one_side), (in_holes, self.holes)
        return draw_from_rest(reduce(or_, (lose(points, amount) for lose, amount in losses if amount)), count)

    def _moved(self, clouds: Tensor, channels: Channels) -> Tensor:
        if self.clutter:
            clouds = clutter(clouds, self.clutter, channels=channels)
        if self.warp:
            clouds = warp(clouds, self.warp, channels=channels)
        if self.stretch or self.mirror:
            clouds = stretch(clouds, self.stretch or 1, mirror=self.mirror, channels=channels)
        if self.stretch:
            clouds = rotate(clouds, self.rotate, channels=channels)
        else:
            clouds = rotate(scale(clouds, channels=channels), self.rotate, channels=channels)
            clouds = shift(clouds, channels=channels)
        if self.noise:
            clouds = jitter(clouds, self.noise, 5 * self.noise, channels=channels)
        return relight(clouds, channels)


class ViewSettings(CropSettings):
    """A crop, of which a part is then masked."""

    mask: Literal["patch", "dropout", "token", "off"] = "patch"
    """`patch` removes regions, `dropout` random points, and `token` some of the encoder's patches."""
    mask_ratio: float = Field(0.6, gt=0, lt=1)
    """The share of a view that the mask removes."""

    def view(self, source: Tensor, encoder: Encoder, points: int | None = None) -> View:
        crop = super().view(source, encoder, points)
        return crop._replace(seen=self._masked(crop.cloud(), encoder))

    def _masked(self, points: Tensor, encoder: Encoder) -> Tensor | Patches:
        match self.mask:
            case "patch":
                return masks.without_regions(points, self.mask_ratio)
            case "dropout":
                return masks.with_dropout(points, self.mask_ratio)
            case "token":
                patches = make_patches(points, encoder.settings.patches, encoder.settings.patch_size)
                return masks.split_patches(patches, self.mask_ratio)[0]
        return points
