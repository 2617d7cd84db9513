"""Far strays of a scan, which would shrink and shift it."""

import numpy as np

from ssl3d.data.shapes.shape import Shape

_FEWEST_POINTS = 20
_LARGEST_SHARE = 0.02
_BLOCK = 2**20


def find_strays(shape: Shape) -> np.ndarray:
    """Return a mask (N,) of a cloud's points that lie beyond twice its radius, in small detached groups.

    The radius holds nine tenths of the points. A group is detached if no chain of steps of about 1.5 radii
    leads from it to the rest, so an antenna or a cable stays.
    """
    points, strays = shape.points, np.zeros(len(shape.points), bool)
    stride = 1 + len(points) // 100_000
    if shape.triangles is not None or len(sample := _distinct(points[::stride])) < _FEWEST_POINTS:
        return strays
    centre = np.median(sample, 0)
    radius = max(np.sort(np.linalg.norm(sample - centre, axis=1))[int(0.9 * len(sample))], 1e-30)
    blocks = np.split(points, range(_BLOCK, len(points), _BLOCK))
    reach = np.concatenate(
        [(np.linalg.norm(block - centre, axis=1) / radius).clip(max=9).astype("f2") for block in blocks]
    )
    if reach.max() <= 2:
        return strays
    from scipy.sparse import coo_array, csgraph
    from scipy.spatial import KDTree

    outer = np.flatnonzero(reach > 1.25)
    corners = np.floor((points[outer] - centre) / (radius / 2))
    _, first, cells = np.unique(_keys(corners), return_index=True, return_inverse=True)
    links = KDTree(corners[first]).query_pairs(3, output_type="ndarray")
    graph = coo_array((np.ones(len(links)), links.T), (len(first),) * 2)
    groups = csgraph.connected_components(graph)[1][cells]
    # A marker that a scanner repeats, such as -9999, counts as one point.
    distinct = np.unique(_keys(points[outer]), return_index=True)[1]
    sizes = np.bincount(groups[distinct], minlength=groups.max() + 1)
    attached = np.bincount(groups, reach[outer] <= 2) > 0
    strays[outer] = (~attached & (sizes <= max(1, _LARGEST_SHARE * len(sample) * stride)))[groups]
    return strays


def _keys(points: np.ndarray) -> np.ndarray:
    """Return a number (N,) that equal points share. Sorting these is far quicker than sorting rows."""
    return points[:, 0] + points[:, 1] * np.pi + points[:, 2] * np.e


def _distinct(points: np.ndarray) -> np.ndarray:
    return points[np.unique(_keys(points), return_index=True)[1]]
