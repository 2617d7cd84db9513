"""From a shape to the cloud that networks see."""

import numpy as np
import torch

from ssl3d.core.errors import BadInput, unknown
from ssl3d.core.settings import derive_seed
from ssl3d.data.readers.shape import Shape
from ssl3d.geometry import normalise

Cloud = dict[str, np.ndarray]
"""`points` (N, 3) float16, `centre` (3,) and `scale` () float64; maybe `colors` (N, 3) and `parts` (N,)."""

MOST_POINTS = 8192
# Rotations, as columns and signs. A bare swap of two axes would mirror the shape.
_TO_Y_UP = {"x": ([1, 0, 2], [-1, 1, 1]), "y": ([0, 1, 2], [1, 1, 1]), "z": ([0, 2, 1], [1, 1, -1])}
_PER_POINT = ("points", "colors", "parts")


def check_up(up: str) -> None:
    if up not in _TO_Y_UP:
        raise unknown("up axis", up, _TO_Y_UP)


def sample_cloud(shape: Shape, points: int, up: str = "y", seed: int = 0) -> Cloud:
    """`points` points of `shape`, turned to Y up and normalised. A cloud with fewer repeats its own."""
    return resized(draw(shape, up, seed, most=max(points, MOST_POINTS)), points)


def draw(shape: Shape, up: str, seed: int, most: int = MOST_POINTS, keep_order: bool = False) -> Cloud:
    """Up to `most` points without repeats, of which any prefix is a fair sample.

    Centre and scale come from this whole draw, so they do not depend on how many points are used later.
    """
    random = np.random.default_rng(derive_seed("sample", seed))
    count = min(most, len(shape.points))
    if shape.triangles is not None:
        sample = _sample_surface(shape, shape.triangles, most, random)
    elif keep_order:
        sample = shape.select(np.arange(count))
    else:
        sample = shape.select(random.choice(len(shape.points), count, replace=False))
    points, centre, scale = normalise(torch.from_numpy(_turned(sample.points, up)))
    cloud = {"points": points.half().numpy(), "centre": centre.numpy(), "scale": scale.numpy()}
    extras = {"colors": sample.colors, "parts": sample.parts}
    return cloud | {field: values for field, values in extras.items() if values is not None}


def resized(cloud: Cloud, points: int) -> Cloud:
    """The first `points` points of `cloud`, which starts over when it runs out."""
    held = len(cloud["points"])
    rows = slice(points) if points <= held else np.arange(points) % held
    return {field: values[rows] if field in _PER_POINT else values for field, values in cloud.items()}


def into_frame(points: np.ndarray, cloud: Cloud, up: str = "y") -> np.ndarray:
    """Points (N, 3) in a file's own coordinates, as float32 in the frame of that file's `cloud`."""
    return ((_turned(points, up) - cloud["centre"]) / cloud["scale"]).astype(np.float32)


def _turned(points: np.ndarray, up: str) -> np.ndarray:
    check_up(up)
    columns, signs = _TO_Y_UP[up]
    return points[:, columns] * signs


def _sample_surface(shape: Shape, triangles: np.ndarray, count: int, random: np.random.Generator) -> Shape:
    """Points spread evenly by area. Colours are blended, and parts come from the nearest corner."""
    blocks = np.array_split(triangles, 1 + len(triangles) // 100_000)
    areas = np.concatenate([_areas(shape.points[block]) for block in blocks]).cumsum()
    if not areas[-1] > 0:
        raise BadInput("its faces have no area")
    place, u, v = random.random((count, 3)).T
    corners = triangles[areas.searchsorted(place * areas[-1], side="right")]
    root = np.sqrt(u)
    weights = np.stack([1 - root, root * (1 - v), root * v], 1)

    def blend(values: np.ndarray) -> np.ndarray:
        return np.einsum("nc,ncd->nd", weights, values[corners])

    return Shape(
        blend(shape.points),
        colors=None if shape.colors is None else blend(shape.colors).round().astype(np.uint8),
        parts=None if shape.parts is None else shape.parts[corners[np.arange(count), weights.argmax(1)]],
    )


def _areas(corners: np.ndarray) -> np.ndarray:
    return np.linalg.norm(np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0]), axis=1) / 2
