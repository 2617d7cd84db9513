"""Polygons, cut into triangles that cover their true surface."""

from dataclasses import replace

import mapbox_earcut
import numpy as np

from ssl3d.core.errors import BadInput
from ssl3d.data.shapes.shape import Shape


def with_polygons(shape: Shape, corners: np.ndarray, sizes: np.ndarray | None = None) -> Shape:
    """Return `shape` as a mesh. A polygon is a row of the indices `corners`, or their next `sizes[i]`."""
    sizes = np.full(*corners.shape) if sizes is None else sizes
    given, corners = corners.ravel(), corners.astype(np.int64).ravel()
    if ((corners != given) | (corners < 0) | (corners >= len(shape.points))).any():
        raise BadInput("a face names a vertex that does not exist")
    starts, triangles = sizes.cumsum() - sizes, [np.empty((0, 3), np.int64)]
    for size in np.unique(sizes[sizes >= 3]):
        polygons = corners[starts[sizes == size, None] + np.arange(size)]
        triangles += [polygons] if size == 3 else _triangulate(polygons, shape.points[polygons].astype(float))
    return replace(shape, triangles=np.concatenate(triangles))


def with_strips(shape: Shape, corners: np.ndarray, sizes: np.ndarray) -> Shape:
    """Return `shape` as a mesh of triangle strips, each of the next `sizes[i]` indices in `corners`.

    An index of -1 also ends a strip. Every second triangle of a strip is wound the other way.
    """
    indices = np.insert(corners.astype(float), [0, 0, *sizes.cumsum()], -1)
    places = np.arange(len(indices))
    even = ((places - np.maximum.accumulate(np.where(indices < 0, places, 0))) % 2 == 0)[:-2, None]
    triangles = np.lib.stride_tricks.sliding_window_view(indices, 3)
    real = ~(triangles < 0).any(1) & (triangles != np.roll(triangles, 1, 1)).all(1)
    return with_polygons(shape, np.where(even, triangles[:, ::-1], triangles)[real])


def _triangulate(polygons: np.ndarray, outlines: np.ndarray) -> list[np.ndarray]:
    """Return the triangles of polygons (P, C), whose corners lie at `outlines` (P, C, 3).

    A fan from the first corner covers a polygon, unless one of its triangles faces the other way; then
    earcut cuts it. A polygon that is far from flat has no true surface, and keeps the fan.
    """
    outlines = outlines - outlines[:, :1]
    blades = np.cross(outlines[:, 1:-1], outlines[:, 2:])
    normals = blades.sum(1)
    heights = abs(outlines @ normals[..., None]).max((1, 2))
    is_flat = heights < 0.1 * np.linalg.norm(normals, axis=1) * np.linalg.norm(outlines, axis=2).max(1)
    folded = is_flat & (blades @ normals[..., None] < 0).any((1, 2))
    fan = [(0, corner, corner + 1) for corner in range(1, polygons.shape[1] - 1)]
    triangles = [polygons[~folded][:, fan].reshape(-1, 3)]
    if len(fan) == 2:  # Quads are cut in trimesh's order, on which the samples of stored datasets depend.
        triangles = [polygons[~folded][:, half] for half in ([0, 1, 2], [2, 3, 0])]
    for polygon, outline, normal in zip(polygons[folded], outlines[folded], normals[folded], strict=True):
        flat = np.ascontiguousarray(np.delete(outline, abs(normal).argmax(), 1))
        ears = mapbox_earcut.triangulate_float64(flat, np.array([len(flat)], np.uint32)).reshape(-1, 3)
        first, second, third = outline[ears.T]
        facing = np.cross(second - first, third - first).sum(0) @ normal > 0
        triangles.append(polygon[ears if facing else ears[:, ::-1]])
    return triangles
