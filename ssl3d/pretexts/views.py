"""The views that Siamese methods compare."""

from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError
from torch import Tensor

from ssl3d.core.settings import Settings
from ssl3d.encoders import Encoder, Encoding
from ssl3d.geometry import Patches, Rotation, make_patches, normalise, take, xyz
from ssl3d.pretexts import masks
from ssl3d.pretexts.augment import jitter, relight, rotate, scale, shift

_SWITCH = TypeAdapter(bool)


class View(NamedTuple):
    whole: Tensor
    """The source cloud (B, N, 3), point for point, as this view has moved it."""
    seen: Tensor | Patches
    """What the encoder gets."""

    def encode(self, encoder: Encoder) -> Encoding:
        if isinstance(self.seen, Patches):
            return encoder.encode_patches(self.seen)
        return encoder(encoder.fill(self.seen))

    def points(self) -> Tensor:
        """Return the coordinates (B, n, 3) of what the encoder gets."""
        return xyz(self.seen.cloud() if isinstance(self.seen, Patches) else self.seen)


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


class ViewSettings(Settings):
    mask: Literal["patch", "dropout", "token", "off"] = "patch"
    """`patch` removes regions, `dropout` random points, and `token` some of the encoder's patches."""
    mask_ratio: float = Field(0.6, gt=0, lt=1)
    """The share of a view that the mask removes."""
    crop: float = Field(1.0, gt=0, le=1)
    """The share of the cloud that a view is cut from before masking: the points nearest to a random one."""
    rotate: ViewRotation = "up"
    """Turn each view at random: not at all, about the `up` axis, or to `any` orientation."""

    def identity(self) -> dict[str, Any]:
        # It was a switch in 0.1.0, whose runs keep their ids.
        return super().identity() | {"rotate": {"up": True, "none": False}.get(self.rotate, self.rotate)}

    def view(self, clouds: Tensor, encoder: Encoder) -> View:
        """Apply Oyarzun's chain of augmentations to `clouds` (B, N, C), and then the mask."""
        channels = encoder.channels
        clouds = rotate(scale(clouds, channels=channels), self.rotate, channels=channels)
        clouds = relight(jitter(shift(clouds, channels=channels), channels=channels), channels)
        kept = None if self.crop == 1 else masks.around_a_point(clouds, self.crop)
        if kept is not None:
            # A crop fills the unit sphere, or its size and place would tell where it was cut.
            _, centre, radius = normalise(take(xyz(clouds), kept))
            clouds = channels.changed(
                clouds, position=lambda x: (x - centre[:, None]) / radius[:, None, None]
            )
        clouds = shift(scale(clouds, channels=channels), channels=channels)
        return View(xyz(clouds), self._masked(clouds if kept is None else take(clouds, kept), encoder))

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
