"""Steps with every input and any orientation, on a fake CUDA device."""

import pretend_gpu
import pytest
import torch
from tiny import POINTS, boxes

from ssl3d.training import RunSettings


@pytest.mark.parametrize(
    ("encoder", "pretext"), [("pointnet", "colorize"), ("transformer", "mae"), ("dgcnn", "byol")]
)
def test_all_inputs_stay_on_the_device(encoder, pretext):
    values = {"encoder": encoder, "encoder.preset": "tiny", "pretext": pretext, "pretext.preset": "tiny"}
    values |= {"inputs": "xyz+rgb+normals+intensity+size", "pretext.rotate": "any"}
    objective, batch = RunSettings.read(values | {"dataset": "any", "points": POINTS}).build(), boxes(4)
    batch |= {"normals": batch["points"], "intensity": torch.ones(4, POINTS), "scale": torch.ones(4).double()}
    step = pretend_gpu.step(objective, batch)
    assert not step.faults and step.loss.is_cuda
