import numpy as np
import pytest
import torch
from tiny import RUN, ending, folder_of

from ssl3d.data import open_dataset
from ssl3d.encoders.features import pooled_features
from ssl3d.layers import Whitening
from ssl3d.models import open_model

SURFELNET = ["encoder=surfelnet", *RUN, "train.steps=4"]


def whitening_of(folder):
    return next(x for x in open_model(folder).encoder().modules() if isinstance(x, Whitening))


def test_the_strongest_directions_shrink_to_the_next_one_and_the_rest_stay():
    torch.manual_seed(0)
    spreads = torch.tensor([50, 20, 5, 2] + [1.0] * 60)
    axes = torch.linalg.qr(torch.randn(64, 64)).Q
    features = 7 + torch.randn(20_000, 64) * spreads @ axes.T
    layer = Whitening(64, 3)
    layer.fit(features)
    evened = layer(features)
    torch.testing.assert_close(evened.square().mean(1), torch.ones(20_000))
    along = (evened @ axes).std(0)
    torch.testing.assert_close(along / along[4:].mean(), spreads.clamp(max=2), rtol=0.07, atol=0)


@pytest.mark.parametrize("features", [torch.ones(30, 8), torch.randn(1, 8), torch.randn(3, 8)])
def test_too_few_or_equal_features_give_finite_weights(features):
    layer = Whitening(8, 20)
    layer.fit(features)
    assert layer(torch.randn(4, 8)).isfinite().all()


def test_the_model_its_snapshots_and_its_twin_are_each_fitted(cli, workspace):
    words = [*SURFELNET, "pretext=simclr", "inputs=xyz+size"]
    cli("pretrain", *words)
    run = folder_of(workspace, words)
    plain = ending(run)
    cli("pretrain", *words, "train.snapshots=2", "--rerun")
    assert ending(run) == plain
    fitted = [whitening_of(folder).excess for folder in (run.model, run.snapshot(2), run.twin)]
    assert all(excess.norm(dim=1).min() > 0 for excess in fitted)
    assert len({excess.sum().item() for excess in fitted}) == 3
    assert pooled_features(open_model(run.model).encoder(), torch.rand(2, 64, 4)).shape == (2, 128 + 32 + 32)


def test_a_checkpoint_and_its_twin_both_go_without_a_fit(cli, workspace):
    words = [*SURFELNET, "pretext=simclr", "train.schedule=hold", "train.warmup_steps=1"]
    run = cli("pretrain", *words)["id"]
    cli("evaluate", f"{run}@3", "task=retrieval", "dataset=simpleshape-100", "--no-floor")
    folder = folder_of(workspace, words)
    assert not any(whitening_of(model).mean.any() for model in (folder.snapshot(3), folder.twin_at(3)))


def test_generated_shapes_stand_in_for_too_few_and_a_kept_head_keeps_its_features(cli, workspace):
    common = [word for word in SURFELNET if not word.startswith("dataset=")]
    few = [*common, "pretext=mae+simclr", "dataset=composite-2"]
    colorizer = [*common, "pretext=colorize", "dataset=composite-20"]
    for words in (few, colorizer):
        cli("pretrain", *words)
    assert not whitening_of(folder_of(workspace, colorizer).model).mean.any()
    # Fitted to the two shapes, it would centre them on opposite sides.
    model = open_model(folder_of(workspace, few).model)
    clouds = open_dataset(workspace, "composite-2").read("train", {"points"}, np.arange(2))["points"]
    assert torch.cosine_similarity(*pooled_features(model.encoder(), clouds[:, :64]), 0) > -0.5
    assert whitening_of(model.folder).excess.norm(dim=1).min() > 0
