"""Full-size trainings, by the pretend GPU's count."""

import pytest
from count_memory import USABLE_SHARE, Training, peak_gib, trainings

from ssl3d.layers import recompute_activations
from ssl3d.training import RunSettings

FULL = trainings("full")


def count(encoder, method, clouds):
    run = RunSettings.read({"encoder": encoder, "pretext": method, "dataset": "any"})
    return peak_gib(Training(encoder, method, clouds, 1024), run)


@pytest.mark.parametrize("encoder", sorted({training.encoder for training in FULL}))
def test_every_training_of_full_fits_a_card_of_40_gib(encoder):
    peaks = {key: peak_gib(key, run) for key, run in FULL.items() if key.encoder == encoder}
    assert {"swav", "finetune", "partseg"} <= {training.method for training in peaks}
    assert not {training: gib for training, gib in peaks.items() if gib > USABLE_SHARE * 40}


def test_half_the_batch_takes_about_half_the_memory():
    assert count("pointmlp", "byol", 64) < 0.6 * count("pointmlp", "byol", 128)


@pytest.mark.parametrize("encoder", ["pointnet", "pointnet2", "dgcnn", "transformer", "pointmlp"])
def test_recomputing_lowers_the_peak(encoder):
    usual = count(encoder, "simclr", 128)
    recompute_activations(True)
    assert count(encoder, "simclr", 128) < 0.8 * usual
