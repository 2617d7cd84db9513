"""The encoders compute what the official code does: see tests/parity/README.md."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from parity.make_checkpoint import make_checkpoint

import ssl3d
from ssl3d.models.official import encoder_keys

PARITY = Path(__file__).parents[1] / "parity"
FIXTURES = sorted(path.stem for path in PARITY.glob("*.json"))


def error(ours, stored):
    return np.linalg.norm(ours.detach().numpy() - stored) / np.linalg.norm(stored)


def test_every_fixture_is_there():
    assert len(FIXTURES) == 8


@pytest.mark.parametrize("fixture", FIXTURES)
def test_features_gradients_and_running_statistics(fixture, cli, tmp_path):
    spec = json.loads((PARITY / f"{fixture}.json").read_text())
    stored, tolerance = np.load(PARITY / f"{fixture}.npz"), spec["tolerance"]
    torch.save(make_checkpoint(PARITY / f"{fixture}.json"), tmp_path / "official.pth")
    settings = [f"encoder={fixture}"]
    if fixture in ("transformer", "point-mae"):
        settings = ["encoder=transformer", "encoder.drop_path=0"]
    folder = cli("import", tmp_path / "official.pth", *settings, "--out", tmp_path / "model")["path"]
    encoder = ssl3d.load_encoder(folder)
    points = torch.from_numpy(stored["points"])

    with torch.no_grad():
        assert error(encoder(points).pooled, stored["eval_features"]) <= tolerance["eval_features"]

    features = encoder.train()(points).pooled
    assert error(features, stored["train_features"]) <= tolerance["train_features"]

    (features * torch.from_numpy(stored["probe"])).sum().backward()
    keys, used = encoder_keys(encoder), ~np.isnan(stored["train_grad_norms"])
    names = [entry["key"].partition(".")[2] for entry in np.array(spec["state_dict"])[used]]
    ours = np.array([encoder.get_parameter(keys[name]).grad.norm().item() for name in names])
    norms = stored["train_grad_norms"][used]
    assert (abs(ours - norms) / (norms + 0.01 * np.median(norms))).max() <= tolerance["train_grad_norms"]

    updated = encoder.eval()(points[:1]).pooled
    assert error(updated, stored["updated_features"]) <= tolerance["updated_features"]
