from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.spatial import KDTree

import ssl3d
from ssl3d.core.errors import BadInput
from ssl3d.data import open_dataset
from ssl3d.encoders import ENCODERS


def test_files_get_the_features_of_their_packed_clouds(cli, workspace, models, folder, tmp_path):
    cli("embed", models.encoder, folder, "--out", tmp_path / "f.npz", "--up", "z")
    cli("data", "pack", folder, "--no-classes", "--test-fraction", 0, "--name", "own", "--up", "z")
    dataset = open_dataset(workspace, "own")
    packed = dataset.read("train", ["points"], np.argsort(dataset.names("train")))["points"]
    expected = ssl3d.load_encoder(models.encoder)(packed[:, :64].float()).pooled.detach()
    with np.load(tmp_path / "f.npz") as arrays:
        assert [Path(name).name for name in arrays["names"]] == ["a.npy", "b.xyz", "c.ply"]
        assert arrays["features"] == pytest.approx(expected.numpy(), abs=1e-5)


def test_arrays_read_like_files_whatever_their_units(models, folder):
    points = np.load(folder / "a.npy")
    expected = ssl3d.embed(models.encoder, folder / "a.npy").features
    for given in (points, [points], torch.from_numpy(points[None] - 4e6) / 1000):
        assert ssl3d.embed(models.encoder, given).features == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("up", "xyz")
def test_per_point_features_stand_in_the_files_own_coordinates(cli, models, folder, tmp_path, up):
    cli("embed", models.classifier, folder, "--out", tmp_path / "f.npz", "--per-point", "--up", up)
    with np.load(tmp_path / "f.npz") as arrays:
        assert arrays["point_features"].shape[:2] == (3, 64) and arrays["point_features"][0].std(0).any()
        assert KDTree(np.load(folder / "a.npy")).query(arrays["points"][0])[0].max() < 1
        assert arrays["features"] == pytest.approx(
            ssl3d.embed(models.classifier, folder, up=up).features, abs=1e-5
        )


@pytest.mark.parametrize("encoder", list(ENCODERS))
def test_every_encoder_gives_a_feature_for_each_point(cli, folder, encoder):
    run = cli("pretrain", f"encoder={encoder}", "encoder.preset=tiny", "pretext=none", "points=64")["path"]
    features = ssl3d.embed(run, folder, per_point=True).point_features
    assert features.shape == (3, 64, sum(ssl3d.load_encoder(run).level_widths))
    assert features[0].std(0).any()


def test_bad_files_are_named_together_or_skipped(cli, models, folder):
    (folder / "empty.obj").touch()
    np.save(folder / "point.npy", np.ones((5, 3)))
    words = "embed", models.encoder, folder, "--out", folder / "f.npz"
    message = cli(*words, status=2)
    assert "empty.obj" in message and "point.npy" in message and not (folder / "f.npz").exists()
    assert cli(*words, "--skip-bad")["shapes"] == 3


def test_only_an_earlier_answer_is_replaced(cli, models, folder):
    for _ in range(2):
        assert cli("embed", models.encoder, folder, "--out", folder / "f.npz")["shapes"] == 3
    np.savez(folder / "scan.npz", points=np.eye(3))
    assert "did not write it" in cli("embed", models.encoder, folder, "--out", folder / "scan.npz", status=2)
    assert ".npz" in cli("embed", models.encoder, folder, "--out", folder, status=2)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([], "no shapes"),
        (np.ones((9, 2)), r"\(N, 3\)"),
        (np.full((9, 3), np.nan), "NaN"),
        ("absent", "no file"),
    ],
)
def test_bad_shapes_are_refused(models, given, message):
    with pytest.raises(BadInput, match=message):
        ssl3d.embed(models.encoder, given)
