"""From a shape to the cloud that networks see."""

from functools import partial

import numpy as np
import torch

from ssl3d.core.errors import BadInput, unknown
from ssl3d.core.fields import PER_POINT
from ssl3d.core.settings import derive_seed
from ssl3d.data.shapes.shape import Shape
from ssl3d.data.shapes.strays import find_strays
from ssl3d.geometry import normalise

Cloud = dict[str, np.ndarray]
"""A cloud is the arrays that `core.fields` describes, by their names."""

MOST_POINTS = 8192
# Rotations, as columns and signs. A bare swap of two axes would mirror the shape.
_TO_Y_UP = {"x": ([1, 0, 2], [-1, 1, 1]), "y": ([0, 1, 2], [1, 1, 1]), "z": ([0, 2, 1], [1, 1, -1])}


def check_up(up: str) -> None:
    if up not in _TO_Y_UP:
        raise unknown("up axis", up, _TO_Y_UP)


def without_strays(shape: Shape) -> Shape:
    return shape.select(~strays) if (strays := find_strays(shape)).any() else shape


def sample_cloud(shape: Shape, points: int, up: str = "y", seed: int = 0, as_is: int | None = None) -> Cloud:
    """Return `points` points of `shape`, turned to Y up and normalised. A sparser cloud repeats its own."""
    return sample_clean(without_strays(shape), points, up, seed, as_is)


def sample_clean(shape: Shape, points: int, up: str, seed: int, as_is: int | None) -> Cloud:
    """Sample a shape without strays. A cloud of exactly `as_is` points is neither shuffled nor rounded."""
    is_sample = shape.triangles is None and len(shape.points) == as_is
    cloud = draw(shape, up, seed, max(points, MOST_POINTS), keep_order=is_sample)
    if is_sample:
        cloud["points"] = into_frame(shape.points, cloud, up)
    return resized(cloud, points)


def draw(shape: Shape, up: str, seed: int, most: int = MOST_POINTS, keep_order: bool = False) -> Cloud:
    """Return up to `most` points without repeats, of which any prefix is a fair sample.

    Centre and scale come from this whole draw, so they do not depend on how many points are used later.
    """
    random, count = np.random.default_rng(derive_seed("sample", seed)), min(most, len(shape.points))
    if shape.triangles is not None:
        sample = sample_surface(shape, most, random)
    else:
        rows = np.arange(count) if keep_order else random.choice(len(shape.points), count, replace=False)
        sample = shape.select(rows)
    points, centre, scale = normalise(torch.from_numpy(_turned(sample.points, up)))
    cloud = sample.fields() | {"points": points.half().numpy()}
    with np.errstate(all="ignore"):  # A value that a point lacks becomes 0.
        if sample.normals is not None:
            normals = _turned(sample.normals.astype(float), up)
            normals /= np.linalg.norm(normals, axis=1, keepdims=True)
            cloud["normals"] = np.nan_to_num(normals, posinf=0, neginf=0).astype(np.float16)
        if sample.intensity is not None:
            cloud["intensity"] = np.nan_to_num(sample.intensity.astype(np.float32), posinf=0, neginf=0)
    return cloud | {"centre": centre.numpy(), "scale": scale.numpy()}


def resized(cloud: Cloud, points: int) -> Cloud:
    """Return the first `points` points of `cloud`, which starts over when it runs out."""
    held = len(cloud["points"])
    rows = slice(points) if points <= held else np.arange(points) % held
    return {field: values[rows] if field in PER_POINT else values for field, values in cloud.items()}


def into_frame(points: np.ndarray, cloud: Cloud, up: str = "y") -> np.ndarray:
    """Return points (N, 3) of a file's own coordinates as float32, in the frame of that file's `cloud`."""
    return ((_turned(points, up) - cloud["centre"]) / cloud["scale"]).astype(np.float32)


def _turned(points: np.ndarray, up: str) -> np.ndarray:
    check_up(up)
    columns, signs = _TO_Y_UP[up]
    return points[:, columns] * signs


def sample_surface(mesh: Shape, count: int, random: np.random.Generator) -> Shape:
    """Spread points evenly by area. They get their face's normal, and their nearest corner's part."""
    assert mesh.triangles is not None
    if not (areas := triangle_areas(mesh).cumsum())[-1:].sum() > 0:
        raise BadInput("its faces have no area")
    place, u, v = random.random((count, 3)).T
    corners, root = mesh.triangles[areas.searchsorted(place * areas[-1], side="right")], np.sqrt(u)
    weights = np.stack([1 - root, root * (1 - v), root * v], 1)
    blend = partial(np.einsum, "nc,nc...->n...", weights)
    fields: dict = {name: blend(values[corners]) for name, values in mesh.fields().items()}
    if mesh.colors is not None:
        colors = mesh.texture(corners, weights) if mesh.texture else fields["colors"].round()
        fields["colors"] = colors.astype(np.uint8)
    if mesh.parts is not None:
        fields["parts"] = mesh.parts[corners[np.arange(count), weights.argmax(1)]]
    fields["normals"] = _face_vectors(mesh.points[corners])
    return Shape(**fields)


def triangle_areas(mesh: Shape) -> np.ndarray:
    assert mesh.triangles is not None
    blocks = np.array_split(mesh.triangles, 1 + len(mesh.triangles) // 100_000)
    return np.concatenate([np.linalg.norm(_face_vectors(mesh.points[block]), axis=1) / 2 for block in blocks])


def _face_vectors(corners: np.ndarray) -> np.ndarray:
    return np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
