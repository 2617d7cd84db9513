"""What each loss rewards, and the teacher that gives some of them their targets."""

import json
import math
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from parity.make_checkpoint import make_checkpoint
from tiny import boxes, pretext_over, started
from torch import nn

from ssl3d.encoders import ENCODERS
from ssl3d.geometry import Patches, interpolate, make_patches
from ssl3d.models.official import encoder_keys, stack_pairs, tensor_keys
from ssl3d.pretexts import Teacher, resolve_pretext
from ssl3d.pretexts.base import spread
from ssl3d.pretexts.losses import (
    crossed_cosine_loss,
    discriminator_loss,
    generator_loss,
    info_nce_loss,
    swapped_assignment_loss,
)
from ssl3d.pretexts.masked import MaskedPatches
from ssl3d.training import TrainSettings

PARITY = Path(__file__).parents[1] / "parity"


def cosine(a, b):
    return (a * b).sum(-1) / a.norm(dim=-1) / b.norm(dim=-1)


def test_the_cosine_loss_crosses_the_views_and_stops_the_targets_gradient():
    a, b = torch.eye(2).unsqueeze(1).requires_grad_().unbind()
    assert crossed_cosine_loss([b, a], [a, b]) == -1 and crossed_cosine_loss([a, b], [a, b]) == 0
    assert not crossed_cosine_loss([a.detach(), b.detach()], [a, b]).requires_grad


def test_info_nce_rewards_partners_and_is_chance_under_collapse():
    distinct, collapsed = torch.eye(4), F.normalize(torch.ones(4, 4))
    assert info_nce_loss(distinct, distinct, 0.05) == pytest.approx(0, abs=1e-6)
    assert info_nce_loss(collapsed, collapsed, 0.05) == pytest.approx(math.log(7), abs=1e-5)
    assert info_nce_loss(distinct, distinct.roll(1, 0), 0.05) > 19


def test_swav_rewards_agreement_but_not_one_prototype_for_all():
    distinct, collapsed = torch.eye(4), torch.eye(4)[[0, 0, 0, 0]]
    agreeing, swapped, alike = (
        swapped_assignment_loss(scores, 0.1, 0.05)
        for scores in ([distinct] * 3, [distinct, distinct.roll(1, 0)], [collapsed] * 2)
    )
    assert agreeing < 0.001 and swapped > 9 and alike > math.log(4)


def test_the_players_of_the_gan_want_opposite_things():
    sure = torch.full((3, 1), 20.0)
    assert discriminator_loss(sure, -sure) < 1e-6 < 19 < generator_loss(-sure)
    assert generator_loss(sure) < 1e-6 < 19 < discriminator_loss(sure, sure)


def test_byol_predicts_the_target_network():
    objective = pretext_over("pointnet-plain", "byol")
    views = objective.prepare(boxes(4))
    before = objective(views)["loss"]
    for parameter in objective.target.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    assert objective(views)["loss"] != before
    assert [objective.target.momentum(x) for x in (0, 0.5, 1)] == pytest.approx([0.996, 0.998, 1])


def test_jepas_targets_belong_to_the_hidden_patches_and_are_no_draw():
    objective = pretext_over("transformer", "jepa", {"depth": 3, "drop_path": 0.5}).train()
    split = objective.prepare(boxes())
    target = objective.target(split)
    assert torch.equal(objective.target(split), target)
    assert not torch.equal(*(objective.encoder.encode_patches(split.visible).pooled for _ in range(2)))
    backwards = split._replace(hidden=Patches(*(part.flip(1) for part in split.hidden)))
    torch.testing.assert_close(objective.target(backwards), target.flip(1), atol=1e-4, rtol=0)


def test_any_teacher_uses_batch_statistics_without_dropout_and_follows_its_student():
    student = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))
    teacher, rows = Teacher(student, lambda progress: progress).train(), torch.randn(16, 3) + 100
    assert torch.equal(teacher.network(rows), teacher.network(rows))
    assert teacher.network(rows).mean(0).abs().max() < 1e-3
    assert teacher.eval().network(rows).mean(0).abs().max() > 1

    nn.init.constant_(student[1].weight, 5)
    teacher.update(0.75, applied=torch.tensor(False))
    teacher.update(0.75)
    assert teacher.network[1].weight.tolist() == [2] * 8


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
    split = MaskedPatches(patches.select(order[:, :26]), patches.select(order[:, 26:]))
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


def test_every_term_of_a_sum_hears_of_each_step(monkeypatch):
    objective, heard = pretext_over("pointnet-plain", "mae+byol"), []
    monkeypatch.setattr(objective.terms["byol"], "after_step", heard.append)
    with started(objective, TrainSettings(steps=2, batch_size=8)) as engine:
        for step in range(2):
            engine.step(step, [boxes()])
    assert heard == [0.5, 1]
