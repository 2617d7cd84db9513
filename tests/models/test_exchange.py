"""Official checkpoints in and out, in the layouts that their repositories write."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from ssl3d.encoders import ENCODERS
from ssl3d.models import ModelCard, load_encoder, open_model, save_model
from ssl3d.models.official import encoder_keys

PARITY = Path(__file__).parents[1] / "parity"
HEAD = {"cls_head_finetune.0.weight": torch.ones(2, 2)}


def official(name, **values):
    """A tiny encoder, and its tensors under their official names."""
    encoder = ENCODERS.resolve({"name": name, "preset": "tiny", **values}).build()
    ours = encoder.state_dict()
    return encoder.eval(), {theirs: ours[key].clone() for theirs, key in encoder_keys(encoder).items()}


def under(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


@pytest.fixture
def imported(cli, tmp_path):
    """The model that a checkpoint becomes, or the message that refuses it."""

    def run(content, name, *settings, status=0, **options):
        torch.save(content, tmp_path / "checkpoint.pth", **options)
        words = f"encoder={name}", "encoder.preset=tiny", *settings, "--out", tmp_path / "model"
        answer = cli("import", tmp_path / "checkpoint.pth", *words, status=status)
        assert (tmp_path / "model").exists() == (status == 0)
        return answer if status else open_model(answer["path"])

    return run


def assert_same_features(model, encoder):
    points = torch.rand(2, 64, 3)
    assert torch.equal(model.encoder()(points).pooled, encoder(points).pooled)


def byol(state):
    target = {key: tensor + 1 for key, tensor in state.items()}
    return under("encoder.", state) | under("online_encoder.0.", state) | under("target_encoder.0.", target)


def token_masking(state):
    extras = {"mask_token": torch.ones(1, 1, 32), "decoder_pos_embed.0.weight": torch.ones(128, 3)}
    return byol(under("MaskTransformer.", state) | extras)


@pytest.mark.parametrize(
    ("pooling", "layout"),
    [
        ("mean", lambda state: under("module.MAE_encoder.", state) | {"module.mask_token": torch.ones(1)}),
        ("mean", token_masking),
        ("class", lambda state: under("module.", byol(state))),
        ("class", lambda state: under("encoder.", state) | HEAD),
        ("class", lambda state: state | HEAD),
    ],
    ids=["point-mae", "token masking", "byol", "siamese classifier", "point-mae classifier"],
)
def test_layouts_and_their_pooling(imported, pooling, layout):
    encoder, state = official("transformer", pooling=pooling)
    model = imported({"base_model": layout(state)}, "transformer")
    assert model.card.encoder.pooling == pooling
    assert_same_features(model, encoder)


@pytest.mark.parametrize("zipped", [True, False])
def test_optimiser_state_and_numpy_scores_are_passed_over(imported, zipped):
    encoder, state = official("dgcnn")
    optimiser = torch.optim.AdamW(encoder.parameters())
    content = {
        "base_model": under("encoder.", state),
        "optimizer": optimiser.state_dict(),
        "epoch": 300,
        "metrics": {"acc": np.float64(0.9), "per_class": np.ones(3, np.float32)},
    }
    model = imported(content, "dgcnn", "points=2048", _use_new_zipfile_serialization=zipped)
    assert model.card.points == 2048
    assert_same_features(model, encoder)


def test_multi_scale_pointnet2_is_recognised_and_its_xyz_columns_move(imported):
    encoder, state = official("pointnet2", multi_scale=True)
    for name in state:
        if "conv_blocks" in name and name.endswith(".0.weight"):
            state[name] = torch.cat([state[name][:, 3:], state[name][:, :3]], 1)[..., None, None]
    decoder = {"fp1.mlp_convs.0.weight": torch.ones(1), "conv2.weight": torch.ones(1)}
    assert_same_features(imported({"model_state_dict": state | decoder}, "pointnet2"), encoder)


@pytest.mark.parametrize(
    ("name", "key", "change", "message"),
    [
        ("transformer", "norm.bias", None, "Missing: encoder.norm.bias"),
        ("transformer", "cls_token", None, "Missing: encoder.cls_token"),
        ("pointnet", "conv2.weight", torch.t, "encoder.conv2.weight is (8, 16), not (16, 8)"),
        ("pointnet", "bn1.bias", lambda bias: bias / 0, "encoder.bn1.bias is not finite"),
        ("dgcnn", "bn1.bias", lambda bias: bias + 1, "encoder.bn1.bias differs"),
    ],
)
def test_a_faulty_tensor_is_named(imported, name, key, change, message):
    state = official(name)[1]
    tensor = state.pop(key)
    if change:
        state[key] = change(tensor)
    assert message in imported({"base_model": under("encoder.", state)}, name, status=2)


@pytest.mark.parametrize(
    ("stored", "asked", "message"),
    [
        ("pointnet", ["pointnet-plain"], "Unexpected: encoder.stn."),
        ("transformer", ["transformer", "encoder.depth=1"], "Unexpected: encoder.blocks.blocks.1."),
        ("pointmlp", ["transformer"], "Missing: "),
        ("pointnet", ["pointnet", "point=5"], "Did you mean 'points'"),
        ("dgcnn", ["dgcnn", "points=2"], "needs points=4"),
    ],
)
def test_the_wrong_network_or_setting_is_refused(imported, stored, asked, message):
    assert message in imported({"base_model": under("encoder.", official(stored)[1])}, *asked, status=2)


def test_no_checkpoint_runs_code(imported, tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    content = {"base_model": under("encoder.", official("pointnet")[1]), "metrics": Touch()}
    assert "would run code" in imported(content, "pointnet", status=2)
    assert not (tmp_path / "ran").exists()


def test_what_is_no_checkpoint_is_refused(cli, imported, tmp_path):
    assert "has no tensors" in imported([1, 2], "pointnet", status=2)
    path, out = tmp_path / "checkpoint.pth", ("--out", tmp_path / "model")
    for content in (path.read_bytes()[:200], b"", b"<html>"):
        path.write_bytes(content)
        assert "is damaged" in cli("import", path, "encoder=pointnet", *out, status=2)
    assert "encoder=NAME" in cli("import", path, *out, status=2)
    assert "no file" in cli("import", tmp_path / "absent.pth", "encoder=pointnet", *out, status=2)


def test_a_point_mae_export_has_the_official_keys_and_shapes(cli, tmp_path):
    settings = ENCODERS.resolve({"name": "transformer", "pooling": "mean", "depth": 1})
    save_model(tmp_path / "model", ModelCard(settings, 1024), {"encoder": settings.build()})
    path = cli("export", tmp_path / "model", "--format", "point-mae", "--out", tmp_path / "out")["path"]

    shapes = {key: list(tensor.shape) for key, tensor in torch.load(path)["base_model"].items()}
    assert shapes == {
        entry["key"]: entry["shape"]
        for entry in json.loads((PARITY / "point-mae.json").read_text())["state_dict"]
        if entry["key"].startswith("MAE_encoder.")
        and (".blocks." not in entry["key"] or ".blocks.0." in entry["key"])
    }
    back = cli("import", path, "encoder=transformer", "encoder.depth=1", "--out", tmp_path / "back")["path"]
    assert_same_features(open_model(back), load_encoder(tmp_path / "model"))


def test_point_mae_takes_only_its_transformer(cli, tmp_path):
    encoder = official("dgcnn")[0]
    save_model(tmp_path / "model", ModelCard(encoder.settings, 64), {"encoder": encoder})
    words = "--format", "point-mae", "--out", tmp_path / "out"
    assert "only a transformer" in cli("export", tmp_path / "model", *words, status=2)
