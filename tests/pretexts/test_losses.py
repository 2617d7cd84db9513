"""Each loss against its paper's formula, written out."""

import json
import math
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from parity.make_checkpoint import make_checkpoint
from tiny import boxes, pretext_over

from ssl3d.encoders import ENCODERS
from ssl3d.geometry import Patches, interpolate, make_patches
from ssl3d.models.official import encoder_keys, stack_pairs, tensor_keys
from ssl3d.pretexts import resolve_pretext
from ssl3d.pretexts.base import spread
from ssl3d.pretexts.masked import Split

PARITY = Path(__file__).parents[1] / "parity"


def projections_of(objective):
    prepared = objective.prepare(boxes(4))
    projections = [objective.projector(view.encode(objective.encoder).pooled) for view in prepared.views]
    return prepared, projections


def cosine(a, b):
    return (a * b).sum(-1) / a.norm(dim=-1) / b.norm(dim=-1)


def test_simsiam_stops_the_gradient_of_the_target():
    objective = pretext_over("pointnet-plain", "simsiam")
    prepared, (z1, z2) = projections_of(objective)
    p1, p2 = objective.predictor(z1), objective.predictor(z2)
    expected = -(cosine(p1, z2.detach()).mean() + cosine(p2, z1.detach()).mean()) / 2
    loss = objective(prepared)["loss"]
    torch.testing.assert_close(loss, expected)
    weight = next(objective.encoder.parameters())
    gradients = [torch.autograd.grad(value, weight)[0] for value in (loss, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


def test_byol_predicts_the_target_network():
    objective = pretext_over("pointnet-plain", "byol")
    for parameter in objective.target.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    prepared, (z1, z2) = projections_of(objective)
    encoder, projector = objective.target.network
    t1, t2 = (projector(view.encode(encoder).pooled) for view in prepared.views)
    expected = -(cosine(objective.predictor(z1), t2).mean() + cosine(objective.predictor(z2), t1).mean()) / 2
    torch.testing.assert_close(objective(prepared)["loss"], expected)
    assert [objective.target.momentum(x) for x in (0, 0.5, 1)] == pytest.approx([0.996, 0.998, 1])


def test_simclr_is_info_nce():
    objective = pretext_over("pointnet-plain", "simclr")
    prepared, projections = projections_of(objective)
    z = torch.cat(projections).detach()
    likeness = [[math.exp(cosine(a, b) / 0.1) for b in z] for a in z]
    terms = [-math.log(row[(i + 4) % 8] / (sum(row) - row[i])) for i, row in enumerate(likeness)]
    assert objective(prepared)["loss"].item() == pytest.approx(np.mean(terms), rel=1e-4)


def test_swav_swaps_balanced_assignments():
    objective = pretext_over("pointnet-plain", "swav")
    prepared, projections = projections_of(objective)
    assert [view.seen.shape[1] for view in prepared.views] == [26, 26, 16, 16]
    scores = [cosine(z[:, None], objective.prototypes[None]).double() for z in projections]
    terms = []
    for large in (0, 1):
        codes = (scores[large] / 0.05).exp()
        for _ in range(3):
            codes = codes / codes.sum(0)
            codes = codes / codes.sum(1, keepdim=True)
        others = scores[:large] + scores[large + 1 :]
        terms += [-(codes * (other / 0.1).softmax(1).log()).sum(1).mean().item() for other in others]
    assert objective(prepared)["loss"].item() == pytest.approx(np.mean(terms), rel=1e-4)


def test_jepa_regresses_the_teachers_normalised_layers():
    objective = pretext_over("transformer", "jepa", {"depth": 3}, target_layers=2).eval()
    visible, hidden = split = objective.prepare(boxes(4))
    whole = Patches(*(torch.cat(parts, 1) for parts in zip(visible, hidden, strict=True)))

    def standard(x):
        return (x - x.mean(-1, keepdim=True)) / (x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt()

    _, second, third = objective.teacher.network.token_layers(whole)
    target = standard((standard(second) + standard(third)) / 2)[:, visible.centres.shape[1] :]
    error = (objective.predict(visible, hidden.centres)[0] - target).abs()
    expected = torch.where(error < 2, error**2 / 4, error - 1).mean()
    torch.testing.assert_close(objective(split)["loss"], expected)


def test_the_region_term_compares_the_same_cell_across_views():
    objective = pretext_over("pointnet-plain", "simsiam", region_weight=0.5, regions=4)
    prepared = objective.prepare(boxes(4))
    term, cells = objective.region_agreement, []
    for view, regions in zip(prepared.views, prepared.regions, strict=True):
        levels = view.encode(objective.encoder).levels
        features = torch.cat([interpolate(regions.points, *level) for level in levels], -1)
        shown = regions.members.any(-1).nonzero().tolist()
        cells.append(
            {(b, c): term.projector(features[b, regions.members[b, c] > 0].mean(0)) for b, c in shown}
        )
    shared = sorted(cells[0].keys() & cells[1].keys())
    assert 0 < len(shared) < 16
    first, second = (torch.stack([pooled[key] for key in shared]) for pooled in cells)
    first, second = first - first.mean(0), second - second.mean(0)
    expected = -(cosine(term.predictor(first), second) + cosine(term.predictor(second), first)).mean() / 2
    scalars = objective(prepared)
    torch.testing.assert_close(scalars["region_loss"], expected)
    objective.region_agreement = None
    torch.testing.assert_close(scalars["loss"], objective(prepared)["loss"] + 0.5 * expected)


def test_a_sum_weighs_its_terms_over_one_encoder():
    objective = pretext_over("pointnet-plain", "mae+simclr:0.25", mae={"mask_ratio": 0.5}).eval()
    views = objective.prepare(boxes(4))
    mae, simclr = objective.terms.values()
    assert mae.encoder is simclr.encoder
    assert views["mae"].hidden.centres.shape[1] == 4
    expected = mae(views["mae"])["loss"] + 0.25 * simclr(views["simclr"])["loss"]
    torch.testing.assert_close(objective(views)["loss"], expected)
    assert resolve_pretext(objective.settings.dump()) == objective.settings


def test_mae_is_the_official_point_mae():
    encoder = ENCODERS.resolve("transformer").trained_through(pooled=False).build()
    mae = resolve_pretext("mae").build(encoder, 1024).eval()
    assert sum(parameter.numel() for parameter in mae.parameters()) == 29_006_432
    decoder = stack_pairs(
        "decoder", 4, blocks="MAE_decoder.blocks", position="decoder_pos_embed", norm="MAE_decoder.norm"
    )
    keys = tensor_keys(mae, chain(decoder, [("mask_token", "mask_token"), ("increase_dim.0", "head")]))
    keys |= {f"MAE_encoder.{theirs}": f"encoder.{ours}" for theirs, ours in encoder_keys(encoder).items()}
    official, own = make_checkpoint(PARITY / "point-mae.json")["base_model"], mae.state_dict()
    mae.load_state_dict({ours: official[theirs].reshape(own[ours].shape) for theirs, ours in keys.items()})

    stored = np.load(PARITY / "point-mae.npz")
    patches = make_patches(torch.from_numpy(stored["points"]), 64, 32)
    order = torch.from_numpy(stored["mask"]).byte().argsort(dim=1, stable=True)
    split = Split(patches.select(order[:, :26]), patches.select(order[:, 26:]))
    with torch.no_grad():
        ours = {"loss": mae(split)["loss"], "prediction": mae.predict(split.visible, split.hidden.centres)[0]}
    tolerance = json.loads((PARITY / "point-mae.json").read_text())["tolerance"]
    for name, value in ours.items():
        error = np.linalg.norm(value.numpy().ravel() - stored[name].ravel()) / np.linalg.norm(stored[name])
        assert error <= tolerance[name]


def test_spread_tells_collapse_from_variety():
    torch.manual_seed(0)
    assert spread(torch.randn(512, 64)) == pytest.approx(1, abs=0.02)
    assert spread(F.normalize(torch.randn(1, 64)) * torch.rand(512, 1)) < 1e-6
