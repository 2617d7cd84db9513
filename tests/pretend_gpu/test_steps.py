"""Whole steps on a fake CUDA device, which has a GPU's branches and autocast rules but no values."""

import pretend_gpu
import pytest
import torch
from tiny import TRAINED, boxes, pretext_over
from torch.utils._pytree import tree_leaves

from ssl3d.geometry import plain

FAMILIES = ["pointnet", "pointnet2", "dgcnn", "transformer", "pointmlp"]
CASES = [
    *(("transformer", pretext, {}) for pretext in TRAINED),
    ("surfelnet", "asymdsd", {"mirror": True, "warp": 0.3, "one_side": 0.5, "holes": 0.5, "clutter": 0.2}),
    ("surfelnet", "colorize", {}),
    *((encoder, "jepa", {"masking": "block"}) for encoder in FAMILIES),
    ("transformer", "byol", {"mask": "token"}),
    ("dgcnn", "simsiam", {"mask": "dropout", "crop": 0.8, "region_weight": 1, "regions": 4}),
    ("pointnet2", "colorize", {}),
]


@pytest.mark.parametrize(("encoder", "pretext", "values"), CASES)
def test_forward_and_backward_stay_on_the_device(encoder, pretext, values):
    step = pretend_gpu.step(pretext_over(encoder, pretext, **values), boxes(4))
    assert not step.faults
    assert {x.dtype for x in tree_leaves(step.views) if x is not None} <= {torch.float32, torch.int64}
    assert step.loss.is_cuda and step.loss.dtype == torch.float32


def test_a_backward_pass_that_touches_the_host_is_noticed():
    def through_the_host(gradient):
        return gradient.cpu().to(pretend_gpu.GPU)

    objective = pretext_over("pointnet-plain", "mae")
    objective.head.register_forward_hook(
        lambda _, __, output: output.register_hook(through_the_host) and None
    )
    assert any("touches the host" in fault for fault in pretend_gpu.step(objective, boxes(4)).faults)


def test_autocast_follows_a_gpus_rules():
    with pretend_gpu.pretending(), torch.autocast("cuda", torch.bfloat16):
        x = torch.empty(4, 4, device=pretend_gpu.GPU)
        assert ((x @ x).dtype, (x @ x).sum().dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize(("width", "dtype"), [(3, torch.float32), (64, torch.bfloat16)])
def test_the_plain_searches_can_be_captured_and_hold_few_distances(width, dtype):
    with pretend_gpu.pretending() as operators, pretend_gpu.GPU:
        points = torch.empty(4, 4096, width, dtype=dtype)
        index, distances = torch.empty(4, 4096, 20, dtype=torch.int64), torch.empty(4, 4096, 20)
        plain.nearest(points, points, 0.0, index, distances)
        plain.farthest(torch.empty(4, 4096, 3), torch.empty(4, 8, dtype=torch.int64))
    assert not operators.faults
    assert plain.DISTANCES_LIMIT * 4 < operators.peak < 2**28
