import numpy as np
import pytest
import trimesh

from ssl3d.data.readers import Shape
from ssl3d.inference.scans import scan_pieces

ROOM = np.random.default_rng(0).random((3000, 3)) * [6.02, 3.9, 1] + 5e6
BOX = trimesh.creation.box([5.9, 3.9, 1]).subdivide().subdivide()


@pytest.mark.parametrize("scan", [Shape(np.append(ROOM, [[0, 0, 0]], 0)), Shape(BOX.vertices, BOX.faces)])
def test_each_point_is_answered_once_by_a_cube_near_it(scan):
    pieces = list(scan_pieces(scan, 2.0))
    assert len(pieces) == 6
    assert sorted(np.concatenate([rows for _, rows in pieces])) == list(range(len(scan.points)))
    for piece, rows in pieces:
        assert np.ptp(piece.points, axis=0).max() <= 2
        assert abs(scan.points[rows[rows < 3000]] - piece.points.mean(0)).max() < 1.5


@pytest.mark.parametrize("edge", [None, 0.01])
def test_without_cubes_the_scan_is_the_one_piece(edge):
    [(piece, rows)] = scan_pieces(scan := Shape(ROOM), edge)
    assert (piece is scan, rows) == (True, slice(None))
