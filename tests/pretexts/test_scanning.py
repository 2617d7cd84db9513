"""The views that imitate scans, and those that change a shape's proportions."""

import pytest
import torch
import torch.nn.functional as F
from tiny import boxes, pretext_over

from ssl3d.core.settings import digest
from ssl3d.encoders import Channels
from ssl3d.pretexts import augment, masks, resolve_pretext, scanning

WITH_NORMALS = Channels.of("xyz+normals")


@pytest.fixture
def spheres():
    torch.manual_seed(0)
    return F.normalize(torch.randn(32, 2048, 3), dim=-1)


def middles(spheres, is_gone):
    return (spheres * is_gone[..., None]).sum(1) / is_gone.sum(1, keepdim=True).clamp(min=1)


def test_a_cut_takes_a_cap_of_up_to_that_height(spheres):
    is_gone = scanning.beyond_a_plane(spheres, 0.3)
    shares = is_gone.float().mean(1)  # On a sphere, a cap's share of the height is that of the area.
    assert shares.min() < 0.05 and 0.25 < shares.max() < 0.33
    torch.testing.assert_close(middles(spheres, is_gone).norm(dim=-1), 1 - shares, atol=0.03, rtol=0)


def test_a_scanner_sees_the_near_half_of_a_sphere(spheres):
    is_gone = scanning.out_of_sight(spheres, 0.5)
    is_scanned = is_gone.any(1)
    assert 8 < is_scanned.sum() < 24
    assert ((is_gone[is_scanned].float().mean(1) - 0.6).abs() < 0.1).all()  # The rim is lost.
    assert (middles(spheres, is_gone)[is_scanned].norm(dim=-1) > 0.3).all()


def test_holes_are_balls(spheres):
    is_gone = scanning.in_holes(spheres, 1)
    assert 0.01 < is_gone.float().mean() < 0.06
    for sphere, gone in zip(spheres, is_gone, strict=True):
        assert torch.cdist(sphere[gone], sphere[gone]).fill_diagonal_(9).amin(1).median() < 0.06
    assert not scanning.in_holes(spheres, 0).any()


def test_points_repeat_only_where_too_few_remain():
    is_gone = torch.arange(100) < torch.tensor([[0], [50], [90], [100]])
    drawn = scanning.draw_from_rest(is_gone, 40)
    assert [len(row.unique()) for row in drawn] == [40, 40, 10, 40]
    assert not is_gone[:3].gather(1, drawn[:3]).any()


@pytest.mark.parametrize(
    "change",
    [
        lambda x: augment.warp(x, 0.6, channels=WITH_NORMALS),
        lambda x: augment.stretch(x, 2, mirror=True, channels=WITH_NORMALS),
    ],
)
def test_normals_stay_at_right_angles_to_the_changed_surface(spheres, change):
    points = F.normalize(spheres[:, :50].double(), dim=-1)
    nearby = F.normalize(points + 1e-5 * torch.randn_like(points), dim=-1)
    changed = change(torch.cat([points, nearby], 1).repeat(1, 1, 2))
    tangents = F.normalize(changed[:, 50:, :3] - changed[:, :50, :3], dim=-1)
    assert (tangents * changed[:, :50, 3:]).sum(-1).abs().max() < 1e-3
    assert (tangents * points).sum(-1).abs().max() > 0.3


def test_a_mirror_never_turns_a_shape_upside_down(spheres):
    signs = (augment.stretch(spheres, 1.5, mirror=True) / spheres)[:, 0].sign()
    assert signs.amin(0).tolist() == [-1, 1, -1] and signs.amax(0).tolist() == [1, 1, 1]


def test_clutter_replaces_a_bounded_share_in_some_clouds(spheres):
    shares = (augment.clutter(spheres, 0.2) != spheres).any(-1).float().mean(1)
    assert 0.15 < shares.max() <= 0.201 and 8 < (shares == 0).sum() < 24


def test_views_draw_their_own_points_and_fill_the_unit_sphere():
    objective = pretext_over("surfelnet", "simclr", mask="off", stretch=1.5, cut=0.2, region_weight=1)
    batch = boxes(points=128)
    prepared = objective.prepare(batch)
    first, second = prepared.views
    assert first.seen.shape == (8, 64, 3) and not torch.equal(first.origins, second.origins)
    torch.testing.assert_close(first.seen.norm(dim=-1).amax(1), torch.ones(8))
    nearest = torch.cdist(prepared.regions[0].points, first.whole).argmin(-1)
    cells = masks.cells(batch["points"].float(), 16).gather(1, first.origins).gather(1, nearest)
    assert torch.equal(prepared.regions[0].members.argmax(1), cells)


@pytest.mark.parametrize("key", ["mirror", "warp", "cut", "one_side", "holes", "clutter", "noise", "stretch"])
def test_a_switch_enters_the_id_only_when_it_is_used(key):
    usual = resolve_pretext("byol")
    assert key not in usual.identity()
    assert digest(usual.replace(**{key: 1})) != digest(usual)
