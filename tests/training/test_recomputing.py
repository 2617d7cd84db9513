"""The switch that makes a whole process recompute activations."""

import pytest
import torch
from tiny import boxes, pretext_over

from ssl3d.layers import recompute_activations


@pytest.fixture(autouse=True)
def switched_off_afterwards():
    yield
    recompute_activations(False)


def step(encoder, pretext, *, recomputing, bf16=False, **values):
    """Return a step's loss, gradients and statistics, and how many values it kept for the backward pass."""
    recompute_activations(recomputing)
    objective, kept = pretext_over(encoder, pretext, **values), []
    views = objective.prepare(boxes())
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x),
        torch.autocast("cpu", torch.bfloat16, enabled=bf16, cache_enabled=False),
    ):
        loss = objective(views)["loss"]
    gradients = torch.autograd.grad(loss, [p for p in objective.parameters() if p.requires_grad])
    return [loss, *gradients, *objective.buffers()], sum(kept)


@pytest.mark.parametrize("encoder", ["pointnet", "pointnet2", "dgcnn", "transformer", "pointmlp"])
@pytest.mark.parametrize(("pretext", "bf16"), [("byol", True), ("mae", False), ("colorize", False)])
def test_recomputing_keeps_less_and_changes_no_result(encoder, pretext, bf16):
    usual, usually_kept = step(encoder, pretext, recomputing=False, bf16=bf16)
    recomputed, kept = step(encoder, pretext, recomputing=True, bf16=bf16)
    assert all(torch.equal(*pair) for pair in zip(recomputed, usual, strict=True))
    assert kept < 0.7 * usually_kept
