"""The views that Siamese methods compare."""

from typing import Literal, NamedTuple

from pydantic import Field
from torch import Tensor

from ssl3d.core.settings import Settings
from ssl3d.encoders import Encoder, Encoding
from ssl3d.geometry import Patches, make_patches, normalise, take
from ssl3d.pretexts import masks
from ssl3d.pretexts.augment import jitter, rotate, scale, shift


class View(NamedTuple):
    whole: Tensor
    """The source cloud (B, N, 3), point for point, as this view has moved it."""
    seen: Tensor | Patches
    """What the encoder gets."""

    def encode(self, encoder: Encoder) -> Encoding:
        if isinstance(self.seen, Patches):
            return encoder.encode_patches(self.seen)
        return encoder(encoder.fill(self.seen))

    def cloud(self) -> Tensor:
        return self.seen.cloud() if isinstance(self.seen, Patches) else self.seen


class ViewSettings(Settings):
    mask: Literal["patch", "dropout", "token", "off"] = "patch"
    """`patch` removes regions, `dropout` random points, and `token` some of the encoder's patches."""
    mask_ratio: float = Field(0.6, gt=0, lt=1)
    crop: float = Field(1.0, gt=0, le=1)
    """The share of the cloud that a view is cut from, before masking."""
    rotate: bool = True

    def view(self, points: Tensor, encoder: Encoder) -> View:
        """Apply Oyarzun's chain of augmentations, and then the mask."""
        points = scale(points)
        points = jitter(shift(rotate(points) if self.rotate else points))
        if self.crop == 1:
            points = shift(scale(points))
            return View(points, self._masked(points, encoder))
        # A crop fills the unit sphere, or its size and place would tell where it was cut.
        kept = masks.around_a_point(points, self.crop)
        _, centre, radius = normalise(take(points, kept))
        points = shift(scale((points - centre[:, None]) / radius[:, None, None]))
        return View(points, self._masked(take(points, kept), encoder))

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
