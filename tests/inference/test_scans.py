import numpy as np
import pytest
import trimesh

from ssl3d import evaluation, training
from ssl3d.cli.main import main
from ssl3d.data.packing import PackSettings, pack
from ssl3d.data.readers import Shape
from ssl3d.inference import predict
from ssl3d.inference.scans import scan_pieces
from ssl3d.runs import Folder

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


def test_a_segmenter_of_cubes_labels_a_whole_scan_in_its_own_coordinates(workspace, tmp_path, capfd):
    def room(seed, cubes):
        """Its parts are the two halves of each cube, which a network that saw it whole could not tell."""
        points = np.random.default_rng(seed).random((400 * cubes, 3)) * [2 * cubes - 0.1, 1.9, 0.5]
        return np.column_stack([points + 5e6, points[:, 0] % 2 > 1])

    (tmp_path / "rooms").mkdir()
    for seed in range(5):
        np.save(tmp_path / f"rooms/{seed}.npy", room(seed, 4))
    pack(workspace, tmp_path / "rooms", "rooms", PackSettings(cube=2, columns="x,y,z,label", up="z"))
    encoder = {"name": "pointnet-plain", "preset": "tiny"}
    run = training.plan_run(workspace, {"encoder": encoder, "pretext": "none", "points": 128})
    training.pretrain(workspace, run)
    task = {"task": "partseg", "dataset": "rooms", "train": {"steps": 60, "batch_size": 8, "lr": 0.01}}
    evaluation.evaluate(workspace, record := evaluation.plan_evaluation(workspace, run, task))
    scan = room(9, 7)
    [prediction] = predict(Folder.of(workspace, record).path, scan[:, :3], workspace=workspace)
    assert np.array_equal(prediction.shape.points, scan[:, :3])
    assert (prediction.shape.parts == scan[:, 3]).mean() > 0.8
    np.save(tmp_path / "new.npy", scan[:, :3])
    words = [Folder.of(workspace, record).path, tmp_path / "new.npy", "--out", tmp_path / "labelled.ply"]
    with pytest.raises(SystemExit):
        main(["predict", *map(str, words), "--workspace", str(workspace.root)])
    printed = capfd.readouterr().out
    assert "Wrote" in printed and "confidence" not in printed  # Its one category is no choice.
