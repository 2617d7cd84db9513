"""Pretraining learns on real shapes."""

from ssl3d.data import open_dataset
from ssl3d.pretexts.colorize import signed_colors

SMALL = ["encoder=pointnet-plain", "encoder.preset=small", "pretext.preset=small", "points=256"]


def test_colorization_beats_the_mean_colour(cli, workspace, real_data):
    cli("data", "pack", real_data / "colored", "--name", "densepoint")
    recipe = "train.steps=1000", "train.batch_size=4", "train.lr=3e-3", "train.halve_every=0.3"
    error = cli("pretrain", *SMALL, "pretext=colorize", "dataset=densepoint", *recipe)["metrics"]["l1"]
    colours = signed_colors(open_dataset(workspace, "densepoint").read("train", ["colors"])["colors"])
    assert error < 0.75 * (colours - colours.mean((0, 1))).abs().mean()
    assert error < (colours - colours.mean(1, keepdim=True)).abs().mean()  # each shape's own mean


def test_pretraining_on_generated_shapes_beats_the_control_on_modelnet40(cli, real_data):
    cli("data", "pack", real_data / "modelnet40", "--name", "modelnet40", "--up", "z")
    scores = {}
    for pretext in ("none", "simclr"):
        budget = "dataset=composite-2k", "train.steps=500", "train.batch_size=32", "monitor.every=0"
        run = cli("pretrain", *SMALL, f"pretext={pretext}", *budget)
        scores[pretext] = cli("evaluate", run["id"], "task=probe", "dataset=modelnet40", "split=validation")[
            "metrics"
        ]
    assert scores["simclr"]["svm_accuracy"] > scores["none"]["svm_accuracy"]
    assert scores["simclr"]["knn_accuracy"] > scores["none"]["knn_accuracy"] + 0.02
