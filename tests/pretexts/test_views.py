import pytest
import torch
from tiny import boxes, pretext_over

from ssl3d.geometry import make_patches
from ssl3d.pretexts import augment, masks


@pytest.fixture
def clouds():
    torch.manual_seed(0)
    return torch.nn.functional.normalize(torch.randn(8, 1024, 3), dim=-1)


def gaps(clouds, kept):
    """For each point, how far the nearest kept one is."""
    return torch.cdist(clouds, kept, compute_mode="donot_use_mm_for_euclid_dist").amin(-1)


def test_the_patch_mask_removes_regions_and_dropout_does_not(clouds):
    regions, dropout = masks.without_regions(clouds, 0.6), masks.with_dropout(clouds, 0.6)
    assert regions.shape == (8, 410, 3)
    assert dropout.shape == clouds.shape
    assert (gaps(clouds, regions) == 0).sum(1).tolist() == [410] * 8
    assert (gaps(clouds, dropout) == 0).sum(1).tolist() == [416] * 8
    assert (gaps(clouds, regions) > 0.25).float().mean() > 0.15
    assert (gaps(clouds, dropout) > 0.25).float().mean() < 0.01


def test_a_crop_is_a_ball(clouds):
    kept = masks.take(clouds, masks.around_a_point(clouds, 0.25))
    assert kept.shape == (8, 256, 3)
    assert (kept.mean(1).norm(dim=-1) > 0.65).all()  # a quarter of a sphere has its centroid at 0.75


@pytest.mark.parametrize("block", [False, True])
def test_patches_split_into_26_visible_and_38_hidden(clouds, block):
    patches = make_patches(clouds, 64, 32)
    visible, hidden = masks.split_patches(patches, 0.6, block=block)
    assert (visible.points.shape[1], hidden.points.shape[1]) == (26, 38)
    assert (gaps(patches.centres, torch.cat([visible.centres, hidden.centres], 1)) == 0).all()
    assert ((visible.centres.mean(1).norm(dim=-1) > 0.5) == block).all()


def test_augmentations_keep_to_their_ranges(clouds):
    factors = augment.scale(clouds) / clouds
    assert 2 / 3 - 1e-5 <= factors.min() < factors.max() <= 3 / 2 + 1e-5
    assert 0.1 < (augment.shift(clouds) - clouds).abs().max() <= 0.2 + 1e-6
    assert 0.03 < (augment.jitter(clouds) - clouds).abs().max() <= 0.05 + 1e-6
    turned = augment.rotate(clouds)
    assert torch.equal(turned[..., 1], clouds[..., 1])
    torch.testing.assert_close(torch.linalg.lstsq(clouds, turned).solution.det(), torch.ones(8))
    torch.testing.assert_close(turned.norm(dim=-1), clouds.norm(dim=-1))


def test_sampling_keeps_points_and_colours_together():
    batch = augment.sample(boxes(points=256), 64)
    assert batch["points"].shape == (8, 64, 3)
    assert ((batch["points"] + 1) * 127 - batch["colors"]).abs().max() < 1.1


@pytest.mark.parametrize("values", [{}, {"crop": 0.5}, {"mask": "token"}])
def test_a_views_cells_are_those_of_the_source_cloud(values):
    objective = pretext_over("pointnet-plain", "byol", region_weight=1, regions=4, **values)
    source = boxes()["points"].float()
    views = objective.make_views(source)
    assert not torch.equal(views[0].whole, views[1].whole)
    for view, regions in zip(views, objective.region_agreement.locate(source, views), strict=True):
        distances = (regions.points[:, :, None] - view.whole[:, None]).norm(dim=-1)
        assert distances.amin(-1).max() < 1e-5
        assert torch.equal(regions.members.argmax(1), masks.cells(source, 4).gather(1, distances.argmin(-1)))
