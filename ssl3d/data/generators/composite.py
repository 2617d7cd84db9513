"""Shapes of several parts, arranged like made objects: a body, and parts that stand on faces of others."""

import math
from functools import cache
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import one_hot

from ssl3d.core.fields import GEOMETRY
from ssl3d.data.generators.base import Drawn, RandomTensors, ShapeGenerator, rotation
from ssl3d.data.generators.repeats import Repeats
from ssl3d.data.generators.sweeps import FORMS, Build, Cavity, Profile, Section, sample_by_area, sweep

ROLES = ("body", "above", "below", "beside")


class Composite(ShapeGenerator):
    """Everything to be learnt follows from the geometry.

    The class is the body's form. A part's label is its role, which is where it lies from the body, and
    its colour is that of its form, shaded by its role.
    """

    max_parts: int = Field(8, ge=1, le=16)
    """A shape has from one to this many parts, not counting mirror images."""
    curves: bool = True
    """Add extrusions of SimpleShape's curves."""
    profiles: bool = True
    """Add cones, balls and vases."""
    thin: bool = True
    """Add boards, bars, discs and rods."""
    stretch: bool = True
    """Give parts an unequal width, length and depth."""
    open_ends: bool = True
    """Leave out some caps."""
    bend: bool = True
    """Bow some parts."""
    sideways: bool = True
    """Lay some parts along X or Z."""
    tilt: bool = True
    """Let some parts lean."""
    symmetry: bool = True
    """Add mirror images, left to right and front to back."""
    tint: bool = True
    """Shift each part's colour a little, at random."""
    repeats: bool = False
    """Repeat some parts: in a row, like shelves, or in a ring about the up axis."""
    shells: bool = False
    """Hollow out some parts to thin walls, like cups, bowls and trays."""
    openings: bool = False
    """Give some parts a hole all the way through, like frames, tubes and washers."""

    fields: ClassVar[frozenset[str]] = GEOMETRY | {"label", "parts", "colors"}
    redrawn: ClassVar = frozenset({"normals"})
    as_before: ClassVar = {"repeats": False, "shells": False, "openings": False}

    @property
    def classes(self) -> list[str]:
        return [
            name
            for name, form in FORMS.items()
            if (self.curves or form.section != Section.CURVE)
            and (self.profiles or form.profile == Profile.STRAIGHT)
            and (self.thin or form.build == Build.BLOCK)
        ]

    @property
    def class_parts(self) -> list[list[int]]:
        return torch.arange(len(self.classes) * len(ROLES)).view(-1, len(ROLES)).tolist()

    def draw(self, rng: RandomTensors) -> Drawn:
        part_rng = rng.each(self.max_parts)
        form = part_rng.integer(0, len(self.classes) - 1)
        traits = _traits(tuple(self.classes), rng.device)[form]
        section, profile, build = traits[..., :3].unbind(-1)
        capped = ~part_rng.chance(0.15 * self.open_ends, 2) | (build == Build.FLAT)[..., None]
        size = self._sizes(section, build, part_rng)
        cavity = self._cavities(part_rng) if self.shells or self.openings else None
        grids = self._posed(sweep(section, profile, capped, part_rng, cavity), size, part_rng)

        extent = grids.flatten(3).abs().amax(3)
        seat = torch.where(profile == Profile.STRAIGHT, torch.where(section == Section.SQUARE, 1, 0.65), 0)
        centre, mirrored = self._arrange(extent, seat, rng)
        present = torch.arange(self.max_parts, device=rng.device) < rng.integer(1, self.max_parts, 1)
        repeats = Repeats.draw(centre, extent, part_rng) if self.repeats else None
        if repeats:
            mirrored = mirrored & ~repeats.axes
        copies = present * 2 ** mirrored.sum(-1) * (repeats.count if repeats else 1)
        points, part, normals = sample_by_area(grids + centre[..., None, None], copies, self.points, rng)
        if repeats:
            points, normals = repeats.spread(points, normals, part, rng)
        flipped = _at_points(mirrored, part) & rng.chance(0.5, 3, self.points)

        role, label = _roles(centre, extent), form[:, 0]
        shade = 1 + 0.2 * (role == 1) - 0.45 * (role == 2) - 0.2 * (role == 3)
        colour = traits[..., 3:] * shade[..., None] + part_rng.uniform(-12, 12, 3) * self.tint
        return {
            "points": torch.where(flipped, -points, points).mT,
            "normals": lambda: (normals() * torch.where(flipped, -1, 1)).mT,
            "label": label,
            "parts": label[:, None] * len(ROLES) + role.gather(1, part),
            "colors": _at_points(colour.clamp(0, 255).to(torch.uint8), part).mT,
        }

    def _sizes(self, section: Tensor, build: Tensor, rng: RandomTensors) -> Tensor:
        """Half the width, length and depth (B, P, 3). The body, first, is longest and has most area."""
        width, length, depth = (rng.uniform(math.log(0.45), 0, 3) * self.stretch).exp().unbind(-1)
        depth = torch.where((section == Section.ROUND) & rng.chance(0.75), width, depth)
        thin = rng.uniform(0.04, 0.16)
        girth = torch.where(build == Build.LONG, thin, 1)
        size = torch.stack([width * girth, length * torch.where(build == Build.FLAT, thin, 1), depth * girth])
        size = size / size.amax(0)
        area = (size * size.roll(1, 0)).sum(0)
        scale = (rng.uniform(0.04, 0.4) * area[:, :1] / area).sqrt().minimum(rng.uniform(0.5, 0.9))
        scale[:, 0].fill_(1)
        return (size * scale).movedim(0, -1)

    def _cavities(self, rng: RandomTensors) -> Cavity:
        is_shell, is_through = rng.chance(0.2 * self.shells), rng.chance(0.15 * self.openings)
        width = torch.where(is_through, rng.uniform(0.3, 0.9), is_shell * rng.uniform(0.8, 0.97))
        return Cavity(width, is_through)

    def _posed(self, grids: Tensor, size: Tensor, rng: RandomTensors) -> Tensor:
        """Scale the parts, and bend, lay down or tilt some of them. The body is never tilted."""
        bow = rng.chance(0.15 * self.bend) * rng.uniform(-0.5, 0.5) * size[..., 1]
        offset = bow[..., None, None] * grids[:, :, 1] ** 2
        grids = grids * size[..., None, None]
        grids[:, :, 0] += offset
        lying, about_x = rng.chance(0.4 * self.sideways) * (math.pi / 2), rng.chance(0.5)
        tilt = rng.chance(0.2 * self.tilt) * rng.uniform(-0.7, 0.7)
        tilt[:, 0].fill_(0)
        turn = rotation(0, tilt + lying * about_x) @ rotation(2, lying * ~about_x)
        return (turn @ grids.flatten(3)).view_as(grids)

    def _arrange(self, extent: Tensor, seat: Tensor, rng: RandomTensors) -> tuple[Tensor, Tensor]:
        """Set each part against a face of an earlier one: centred, flush with an edge, or anywhere.

        `extent` (B, P, 3) is half of each bounding box, and `seat` (B, P) how much of a face can carry
        parts. Returns the centres (B, P, 3), and the axes (B, P, 3) along which a part has a twin.
        """
        shapes, parts = torch.arange(len(extent), device=rng.device), rng.each(self.max_parts)
        parents = (parts.uniform(0, 1) ** 2 * torch.arange(self.max_parts, device=rng.device)).long()
        face = one_hot(torch.where(parts.chance(0.55), 1, 2 * parts.integer(0, 1)), 3).bool()
        slide = torch.where(parts.chance(0.6, 3), parts.sign(3), parts.uniform(-1, 1, 3))
        slide = slide * parts.chance(0.7, 3) * seat.gather(1, parents)[..., None]
        base = extent[shapes[:, None], parents]
        side, reach, shift = parts.sign(1), base + 0.85 * extent, slide * (base - extent).abs()
        # Most shapes mirror left to right, and some parts front to back too, as legs do.
        left_right, front_back = rng.chance(0.8, 1).expand_as(seat), parts.chance(0.4)
        paired = torch.stack([left_right, torch.zeros_like(front_back), front_back], -1) & self.symmetry

        centre, mirrored = torch.zeros_like(extent), torch.zeros_like(paired)
        for part in range(1, self.max_parts):
            anchor, twinned = centre[shapes, parents[:, part]], mirrored[shapes, parents[:, part]]
            outwards = torch.where(anchor == 0, side[:, part], anchor.sign())
            centre[:, part] = anchor + torch.where(face[:, part], outwards * reach[:, part], shift[:, part])
            # Off the middle, a part has a twin only if its parent has one to carry it.
            mirrored[:, part] = torch.where(anchor == 0, paired[:, part], twinned) & (centre[:, part] != 0)
        return centre, mirrored


def _roles(centre: Tensor, extent: Tensor) -> Tensor:
    """Each part's index (B, P) in `ROLES`: the side of the body from which its centre lies farthest."""
    x, y, z = (centre.abs() - extent[:, :1]).unbind(-1)
    role = torch.where(y < torch.maximum(x, z), 3, torch.where(centre[..., 1] > 0, 1, 2))
    role[:, 0].fill_(0)
    return role


def _at_points(values: Tensor, part: Tensor) -> Tensor:
    """From values of parts (B, P, 3) to those of points (B, 3, N)."""
    return values.mT.gather(2, part[:, None].expand(-1, 3, -1))


@cache
def _traits(names: tuple[str, ...], device: torch.device) -> Tensor:
    """The section, profile, build and RGB of each form. Cached, since a copy to a GPU waits for it."""
    forms = [FORMS[name] for name in names]
    return torch.tensor([[form.section, form.profile, form.build, *form.colour] for form in forms]).to(device)
