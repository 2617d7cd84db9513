"""The parts of composite shapes. Each is a cross-section swept along Y, so one sampler serves them all."""

import math
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from ssl3d.data.generators.base import RandomTensors, choose, unit_normals
from ssl3d.data.generators.curves import Curves

_AROUND, _ALONG = 48, 9


class Section(IntEnum):
    SQUARE, ROUND, CURVE = range(3)


class Profile(IntEnum):
    STRAIGHT, TAPERED, BALL, TURNED = range(4)


class Build(IntEnum):
    BLOCK, FLAT, LONG = range(3)


class Form(NamedTuple):
    section: Section
    profile: Profile
    build: Build
    colour: tuple[int, int, int]


FORMS = {
    "box": Form(Section.SQUARE, Profile.STRAIGHT, Build.BLOCK, (200, 60, 50)),
    "board": Form(Section.SQUARE, Profile.STRAIGHT, Build.FLAT, (190, 130, 70)),
    "bar": Form(Section.SQUARE, Profile.STRAIGHT, Build.LONG, (110, 70, 40)),
    "cylinder": Form(Section.ROUND, Profile.STRAIGHT, Build.BLOCK, (50, 100, 200)),
    "disc": Form(Section.ROUND, Profile.STRAIGHT, Build.FLAT, (60, 180, 190)),
    "rod": Form(Section.ROUND, Profile.STRAIGHT, Build.LONG, (130, 135, 145)),
    "cone": Form(Section.ROUND, Profile.TAPERED, Build.BLOCK, (210, 190, 50)),
    "ball": Form(Section.ROUND, Profile.BALL, Build.BLOCK, (70, 170, 70)),
    "vase": Form(Section.ROUND, Profile.TURNED, Build.BLOCK, (140, 80, 190)),
    "extrusion": Form(Section.CURVE, Profile.STRAIGHT, Build.BLOCK, (210, 110, 170)),
}


class Cavity(NamedTuple):
    """The hollow of each part (...), which is open at the top."""

    width: Tensor
    """As a share of the part's. It is 0 for a solid part."""
    is_through: Tensor
    """Whether it is open at the bottom too."""


def sweep(
    section: Tensor, profile: Tensor, capped: Tensor, rng: RandomTensors, cavity: Cavity | None = None
) -> Tensor:
    """Meshes that fill the cube from -1 to 1, as grids of vertices (..., 3, rings, around).

    `section` and `profile` are (...). `capped` (..., 2) closes the bottom and the top.
    """
    outline = radius, height = _profiles(profile, rng)
    rims = torch.where(capped, 0, radius[..., :: _ALONG - 1])
    radius = torch.cat([rims[..., :1], radius, rims[..., 1:]], -1)
    height = torch.cat([height[..., :1], height, height[..., -1:]], -1)
    if cavity:
        hollowed = _hollowed(*outline, profile == Profile.BALL, cavity)
        radius, height = torch.where(cavity.width[..., None] > 0, hollowed, torch.stack([radius, height]))
    x, z = (_sections(section, rng)[..., None, :] * radius[..., None, :, None]).unbind(-3)
    return torch.stack([x, height[..., None].expand_as(x), z], -3)


def _hollowed(radius: Tensor, height: Tensor, is_ball: Tensor, cavity: Cavity) -> Tensor:
    """Return radii and heights (2, ..., rings) that go up the outside and down again inside."""
    is_ball, width, is_through = is_ball[..., None], cavity.width[..., None], cavity.is_through[..., None]
    # A ball becomes a bowl, since its top has no room for a mouth.
    lower_half = slice(_ALONG // 2 + 1)
    radius = torch.where(is_ball, radius[..., lower_half], radius[..., ::2])
    height = torch.where(is_ball, 2 * height[..., lower_half] + 1, height[..., ::2])
    inner, floor = width * radius.flip(-1), torch.where(is_through, -1, 1 - 2 * width)
    depth, axis = height.flip(-1).maximum(floor), inner[..., -1:] * is_through
    return torch.stack(
        [
            torch.cat([axis, radius, inner[..., :3], inner[..., -1:], axis], -1),
            torch.cat([height[..., :1], height, depth[..., :3], floor, floor], -1),
        ]
    )


def _sections(section: Tensor, rng: RandomTensors) -> Tensor:
    turn = torch.linspace(-1, 1, _AROUND + 1, device=rng.device)
    circle = torch.stack([(math.pi * turn).cos(), (math.pi * turn).sin()])
    curve = Curves.draw(rng).at(turn)
    square = circle / circle.abs().amax(0)
    return choose(section[..., None, None], square, circle, curve / curve.abs().amax(-1, keepdim=True))


def _profiles(profile: Tensor, rng: RandomTensors) -> tuple[Tensor, Tensor]:
    """The radius and the height (..., along) of each ring."""
    t, profile = torch.linspace(-1, 1, _ALONG, device=rng.device), profile[..., None]
    tapered = 1 - rng.uniform(0.4, 1, 1) * (1 + t * rng.sign(1)) / 2
    turned = 0.65 + 0.35 * (rng.uniform(2, 4, 1) * t + rng.uniform(0, 2 * math.pi, 1)).sin()
    latitude = t * math.pi / 2
    radius = choose(profile, torch.ones_like(t), tapered, latitude.cos(), turned)
    return radius / radius.amax(-1, keepdim=True), torch.where(profile == Profile.BALL, latitude.sin(), t)


def sample_by_area(
    grids: Tensor, copies: Tensor, points: int, rng: RandomTensors
) -> tuple[Tensor, Tensor, Callable[[], Tensor]]:
    """Return points (B, 3, N) on meshes (B, P, 3, rings, around), their meshes (B, N), and their normals.

    A mesh's area counts `copies` (B, P) times. The normals (B, 3, N) are computed when called for.
    """
    rings, around = grids.shape[-2:]
    vertices = grids.transpose(1, 2)
    # A cell has two triangles, each with a corner of its own and the diagonal that they share.
    right, above = vertices[..., :-1, 1:], vertices[..., 1:, :-1]
    corners = (vertices[..., :-1, :-1], vertices[..., 1:, 1:])
    areas = torch.stack([_area(right - corner, above - corner) for corner in corners], -1)
    total = (areas * copies[:, :, None, None, None]).flatten(1).cumsum(1)
    triangle = torch.searchsorted(total, (1 - rng.uniform(0, 1, points)) * total[:, -1:])

    cell, upper = triangle // 2, triangle % 2
    row, column = cell // (around - 1), cell % (around - 1)
    mesh = row // (rings - 1)
    origin = ((row + mesh) * around + column)[:, None].expand(-1, 3, -1)
    vertices = vertices.flatten(2)
    own, first, second = (
        vertices.gather(2, origin + offset) for offset in (upper[:, None] * (around + 1), 1, around)
    )
    across = first.lerp(second, rng.uniform(0, 1, 1, points))

    def normals() -> Tensor:
        return unit_normals(second - own, first - own) * (1 - 2 * upper[:, None])

    return own.lerp(across, rng.uniform(0, 1, 1, points).sqrt()), mesh, normals


def _area(first: Tensor, second: Tensor) -> Tensor:
    """Return the areas of the parallelograms between edges (B, 3, ...), faster than `torch.cross` does."""
    (a, b, c), (d, e, f) = first.unbind(1), second.unbind(1)
    return ((b * f - c * e) ** 2 + (c * d - a * f) ** 2 + (a * e - b * d) ** 2).sqrt()
