import json
import subprocess
import sys

import pytest
import torch
from torch import nn

from ssl3d.core.errors import BadInput, Damaged
from ssl3d.encoders import ENCODERS
from ssl3d.models import ModelCard, load_encoder, open_model, save_model

SETTINGS = ENCODERS.resolve({"name": "pointnet-plain", "preset": "tiny"})
CARD = ModelCard(SETTINGS, 64, {"kind": "classifier"})


def save(folder):
    modules = {"encoder": SETTINGS.build(), "head": nn.Linear(4, 2)}
    save_model(folder, CARD, modules)
    return modules


@pytest.fixture
def folder(workspace):
    save(workspace.runs / "abc123" / "model")
    return workspace.runs / "abc123" / "model"


def test_a_model_comes_back_by_id_prefix_or_folder(workspace, folder):
    saved = save(folder)  # over the first, as a resumed run does
    points = torch.randn(2, 64, 3)
    for name in ("abc123", "abc", folder.parent, str(folder)):
        state = torch.get_rng_state()
        encoder = load_encoder(name, workspace.root)
        assert torch.equal(torch.get_rng_state(), state)
        assert torch.equal(encoder(points).pooled, saved["encoder"].eval()(points).pooled)
    model, head = open_model("abc", workspace), nn.Linear(4, 2)
    model.load("head", head)
    assert torch.equal(head.weight, saved["head"].weight)
    assert (model.card, model.has("head"), model.has("decoder")) == (CARD, True, False)


def test_views_of_one_flat_tensor_are_saved(tmp_path):
    head, flat = nn.Linear(2, 2), torch.arange(6.0)
    head.weight.data, head.bias.data = flat[:4].view(2, 2), flat[4:]
    save_model(tmp_path / "model", CARD, {"encoder": SETTINGS.build(), "head": head})
    assert open_model(tmp_path / "model").weights["head.bias"].tolist() == [4, 5]


def test_loading_names_what_does_not_fit(folder):
    model = open_model(folder)
    with pytest.raises(BadInput, match=r"head.weight is \(2, 4\), not \(2, 5\)"):
        model.load("head", nn.Linear(5, 2))
    with pytest.raises(BadInput, match=r"Unexpected: head\.bias"):
        model.load("head", nn.Linear(4, 2, bias=False))
    with pytest.raises(BadInput, match=r"Missing: decoder\.weight"):
        model.load("decoder", nn.Linear(4, 2))


def test_what_is_no_model_is_refused(workspace, folder):
    (workspace.runs / "unfinished").mkdir()
    cases = {"unfin": "holds no model", "abc124": "abc123", folder / "model.json": "ssl3d import"}
    for name, message in cases.items():
        with pytest.raises(BadInput, match=message):
            open_model(name, workspace)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model.safetensors", lambda content: content[:-1] + bytes([content[-1] ^ 1])),
        ("model.safetensors", lambda content: content[:100]),
        ("model.json", lambda content: content[:40]),
        ("model.json", lambda content: content.replace(b"sha256", b"sha")),
    ],
)
def test_damage_is_noticed(folder, name, damage):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(Damaged, match=name):
        load_encoder(folder)


def test_a_newer_format_is_refused(folder):
    card = folder / "model.json"
    card.write_text(json.dumps(json.loads(card.read_text()) | {"format": 99}))
    with pytest.raises(BadInput, match="Upgrade"):
        open_model(folder)


def test_a_failed_save_leaves_nothing(tmp_path, monkeypatch):
    def full_disk(*arguments, **options):
        raise OSError("No space left on device")

    monkeypatch.setattr("ssl3d.models.store.write_document", full_disk)
    with pytest.raises(OSError):
        save(tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_an_export_is_the_same_model_and_replaces_no_other(cli, folder, tmp_path):
    out = tmp_path / "exportación 1"
    for _ in range(2):
        assert cli("export", "abc", "--out", out) == {"path": str(out)}
    fingerprint = open_model(folder).fingerprint
    save(folder)
    assert "holds other weights" in cli("export", "abc", "--out", out, status=2)
    assert "is a file" in cli("export", "abc", "--out", out / "model.json", status=2)
    assert open_model(out).fingerprint == fingerprint != open_model(folder).fingerprint


def test_loading_imports_no_training_library(folder):
    script = (
        "import sys, torch, ssl3d; ssl3d.load_encoder(sys.argv[1])(torch.rand(1, 9, 3));"
        "assert not {'deepspeed', 'accelerate', 'mlflow'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, folder], check=True)
