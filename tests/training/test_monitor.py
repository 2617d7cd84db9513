import pytest
import torch
from tiny import RUN

from ssl3d.training import monitor
from ssl3d.training.monitor import Monitor


def probe(monkeypatch, features, labels):
    monkeypatch.setattr(monitor, "pooled_features", lambda encoder, points: features)
    return list(Monitor(None, None, labels, 1, 1).probe().values())


@pytest.mark.parametrize("width", [16, 512])
def test_no_shape_is_scored_by_its_own_label(monkeypatch, width):
    torch.manual_seed(0)
    labels, noise = torch.arange(256) % 4, torch.randn(256, width)
    assert probe(monkeypatch, noise, labels) == pytest.approx([0.25, 0.25], abs=0.09)
    assert probe(monkeypatch, noise + 2 * torch.randn(4, width)[labels], labels) == [1, 1]


def test_a_short_run_probes_enough_shapes_or_none(cli, monkeypatch):
    counts, real = [], monitor.pooled_features
    monkeypatch.setattr(monitor, "pooled_features", lambda net, x: counts.append(len(x)) or real(net, x))
    run = (
        "pretrain",
        "encoder=pointnet-plain",
        "pretext=mae",
        *(x for x in RUN if "dataset" not in x),
        "train.steps=2",
    )
    assert "probe/knn_accuracy" in cli(*run, "dataset=simpleshape-300")["metrics"]
    assert "probe/knn_accuracy" not in cli(*run, "dataset=simpleshape-20")["metrics"]
    assert counts == [256]
    assert "64 shapes" in cli(*run, "dataset=simpleshape-300", "monitor.dataset=simpleshape-20", status=2)


def test_a_probe_that_fails_costs_no_training(cli, monkeypatch):
    monkeypatch.setattr(torch.linalg, "cholesky", lambda _: 1 / 0)
    run = (
        "encoder=pointnet-plain",
        "pretext=mae",
        *RUN[:2],
        "dataset=simpleshape-300",
        *RUN[3:],
        "train.steps=2",
    )
    assert cli("pretrain", *run)["metrics"].keys() & {"loss", "probe/knn_accuracy"} == {"loss"}
