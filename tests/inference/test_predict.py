import csv

import numpy as np
import pytest
import trimesh

import ssl3d
from ssl3d.data.readers import read_shape


def test_a_classifier_writes_labels_that_stay_text(cli, models, folder):
    for _ in range(2):  # the table is no input of the second call
        answer = cli("predict", models.classifier, folder, "--out", folder / "labels.csv")
    assert [row["label"] for row in answer["predictions"]] == ["=1+1", "<script>", "=1+1"]
    with (folder / "labels.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [row["label"] for row in rows] == ["'=1+1", "<script>", "'=1+1"]
    assert rows[0]["name"] == str(folder / "a.npy") and 0.5 < float(rows[0]["confidence"]) <= 1


def test_the_up_axis_reaches_the_classifier(models, folder):
    lying = np.loadtxt(folder / "b.xyz")[:, [0, 2, 1]]
    assert ssl3d.predict(models.classifier, lying, up="z")[0].label == "<script>"


def test_a_segmenter_labels_every_point_where_it_lies(cli, models, folder):
    for _ in range(2):
        answer = cli("predict", models.segmenter, folder, "--out", folder / "parts")
    assert [row["label"] for row in answer["predictions"]] == ["=1+1", "<script>", "=1+1"]
    points, written = np.load(folder / "a.npy"), read_shape(folder / "parts/a.npy.ply")
    assert (written.points == points).all() and (written.parts == (points[:, 0] > 4e6)).mean() > 0.85
    mesh = trimesh.load(folder / "parts/sub/c.ply", process=False)
    assert (mesh.faces == read_shape(folder / "sub/c.ply").triangles).all()


def test_a_segmenter_labels_strays_and_only_a_classifier_says_that_it_dropped_them(models, folder, caplog):
    np.save(path := folder / "a.npy", np.append(np.load(folder / "a.npy"), [[9e9, 0, 0]], 0))
    (prediction,) = ssl3d.predict(models.segmenter, path)
    assert len(prediction.shape.parts) == 301 and "stray" not in caplog.text
    ssl3d.predict(models.classifier, path)
    assert "Dropped 1 stray point" in caplog.text


def test_a_category_restricts_the_parts(models, folder):
    (prediction,) = ssl3d.predict(models.segmenter, folder / "a.npy", category="<script>")
    assert set(prediction.shape.parts) <= {2, 3} and prediction.confidence < 0.5


def test_a_colorizer_paints(cli, models, folder, tmp_path):
    cli("predict", models.colorizer, folder / "b.xyz", "--out", tmp_path / "painted.ply")
    painted = read_shape(tmp_path / "painted.ply")
    height = painted.points[:, 1]
    assert painted.colors[height > 0.4].mean(0) == pytest.approx([230, 20, 20], abs=40)
    assert painted.colors[height < -0.4].mean(0) == pytest.approx([20, 20, 230], abs=40)


def test_bad_requests_are_refused_and_nothing_is_lost(cli, models, folder, tmp_path):
    def refusal(model, *words):
        return cli("predict", model, folder, *words, status=2)

    mesh, out = (folder / "sub/c.ply").read_bytes(), tmp_path / "out"
    assert "task=finetune" in refusal(models.encoder)
    assert "Unknown category" in refusal(models.segmenter, "--category", "chair")
    assert "only a segmenter" in refusal(models.classifier, "--category", "chair")
    assert "one file" in refusal(models.segmenter, "--out", tmp_path / "all.ply")
    assert "did not write it" in refusal(models.segmenter, "--out", folder)
    (folder / "z.obj").touch()
    assert "z.obj" in refusal(models.segmenter, "--out", out)
    assert (folder / "sub/c.ply").read_bytes() == mesh and not out.exists()
