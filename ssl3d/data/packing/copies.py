"""Which shapes are copies of each other, in whatever units, position, orientation or format."""

from collections.abc import Iterator, Sequence

import numpy as np

from ssl3d.data.shapes.sampling import triangle_areas
from ssl3d.data.shapes.shape import Shape

_BLOCK = 2**15
# Dunavant's six points integrate polynomials up to the fourth degree exactly over a triangle.
_NODES = np.concatenate([a + (1 - 3 * a) * np.eye(3) for a in (0.445948490915965, 0.091576213509771)])
_WEIGHTS = np.repeat([0.223381589678011, 0.109951743655322], 3)
_MESH_TOLERANCE = 2e-4
_LONGEST_CHAIN = 8


def signature(shape: Shape) -> list[float]:
    """Return numbers in which two copies of `shape` differ by less than 1.

    They are invariants of the moments of the whole shape, up to the fourth. So they depend neither on the
    order of points or faces nor on a sample, and the rounding of text formats averages out.
    """
    mass, centre = 0.0, np.zeros(3)
    for points, weights in _masses(shape):
        mass, centre = mass + weights.sum(), centre + weights @ points
    moments = np.zeros((12, 12))
    for points, weights in _masses(shape):
        offsets = points - centre / mass
        terms = np.hstack([offsets, (offsets[:, :, None] * offsets[:, None]).reshape(-1, 9)])
        moments += (terms.T * (weights / mass)) @ terms
    spread = np.trace(moments[:3, :3]) or 1.0
    even = [np.linalg.eigvalsh(moments[:3, :3] / spread), np.linalg.eigvalsh(moments[3:, 3:] / spread**2)[3:]]
    odd = np.linalg.svd(moments[:3, 3:] / spread**1.5, compute_uv=False)
    # The root tells thin shapes apart, and the floor keeps it from blowing up the rounding of flat ones.
    invariants = np.append(np.sqrt(np.concatenate(even) + 1e-3), odd)
    if shape.triangles is not None:
        return [0, *(invariants / _MESH_TOLERANCE).round(2).tolist()]
    tolerance = np.clip(0.03 / np.sqrt(mass), _MESH_TOLERANCE, 3e-3)
    return [2 * len(shape.points), *(invariants / tolerance).round(2).tolist()]


def _masses(shape: Shape) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield blocks of points (n, 3), measured from the shape's first point, with their weights (n,)."""
    if shape.triangles is None:
        for first in range(0, len(shape.points), _BLOCK):
            points = shape.points[first : first + _BLOCK]
            yield points - shape.points[0], np.ones(len(points))
        return
    areas = triangle_areas(shape)
    for first in range(0, len(areas), _BLOCK):
        corners = shape.points[shape.triangles[first : first + _BLOCK]] - shape.points[0]
        yield (_NODES @ corners).reshape(-1, 3), np.outer(areas[first : first + _BLOCK], _WEIGHTS).ravel()


def find_copies(signatures: Sequence[Sequence[float]]) -> list[int]:
    """Return a group number for each signature. Copies of one shape get the same number."""
    from scipy.sparse import coo_array, csgraph
    from scipy.spatial import KDTree

    if not signatures:
        return []
    # Equal ones are joined first, so that many copies of one shape do not make a pair of every two.
    distinct, owners = np.unique(((values := np.array(signatures)) * 4).round(), axis=0, return_inverse=True)
    near = KDTree(distinct).query_ball_point(distinct, 4, p=np.inf)  # query_pairs is far slower here.
    pairs = np.repeat(np.arange(len(near)), list(map(len, near))), np.concatenate(near)
    links = coo_array((np.ones(len(pairs[0])), pairs), (len(distinct),) * 2)
    groups = csgraph.connected_components(links)[1][owners]
    rows = np.split(groups.argsort(kind="stable"), np.bincount(groups).cumsum()[:-1])
    for members in rows:
        for piece in _unchained(values, members) if len(members) > 2 else [members]:
            groups[piece] = piece.min()
    return groups.tolist()


def _unchained(values: np.ndarray, rows: np.ndarray) -> list[np.ndarray]:
    """Cut a chain of near copies at its widest gaps, or bolts of all lengths would be one shape."""
    if (extents := np.ptp(values[rows], axis=0)).max() <= _LONGEST_CHAIN:
        return [rows]
    along = values[rows := rows[values[rows, extents.argmax()].argsort(kind="stable")], extents.argmax()]
    # The cut reaches into the middle half, so that both pieces are shorter.
    middle = (along[1:] >= along[0] + extents.max() / 4) & (along[:-1] <= along[-1] - extents.max() / 4)
    cut = 1 + (np.diff(along) * middle).argmax()
    return _unchained(values, rows[:cut]) + _unchained(values, rows[cut:])


def nearest_copies(
    signatures: Sequence[Sequence[float]], among: Sequence[Sequence[float]]
) -> list[int | None]:
    """Return the index in `among` of each signature's closest copy, or None where it has no copy."""
    from scipy.spatial import KDTree

    if not (signatures and among):
        return [None] * len(signatures)
    _, places = KDTree(among).query(signatures, p=np.inf, distance_upper_bound=1.25)
    return [place if place < len(among) else None for place in places.tolist()]
