import json
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from plugin_files import PluginFiles
from ruamel.yaml import YAML

from ssl3d.data import describe
from ssl3d.data.terms import PUBLISHED, source_and_terms
from ssl3d.encoders import ENCODERS
from ssl3d.models import ModelCard, open_model, save_model
from ssl3d.models.readme import _text
from ssl3d.runs import Folder

ROOT = Path(__file__).parents[2]


def card_of(cli, model, out, *words):
    cli("export", model, "--out", out, *words)
    return (out / "README.md").read_text()


def test_a_card_has_the_data_the_scores_and_code_that_runs(cli, models, tmp_path, monkeypatch):
    card = card_of(cli, models.classifier, tmp_path / "out")
    _, front, body = card.split("---\n", 2)
    (result,) = YAML().load(front)["model-index"][0]["results"]
    scores = Folder(models.classifier).result()["metrics"]
    assert {x["type"]: x["value"] for x in result["metrics"]} == pytest.approx(scores, abs=1e-4)
    assert re.findall(r"\| (\w+ by \w+) \| rods \| Files", body) == [
        "Pretraining by colorize",
        "Training by finetune",
    ]
    assert "=1+1, &#60;script&#62;." in body and str(models.classifier.parents[3]) not in card
    assert card_of(cli, tmp_path / "out", tmp_path / "copy") == card

    monkeypatch.chdir(tmp_path / "out")
    header = "ply\nformat ascii 1.0\nelement vertex 3\n" + "".join(f"property float {x}\n" for x in "xyz")
    np.savetxt("shape.ply", np.eye(3), header=f"{header}end_header", comments="")
    exec(re.search(r"```python\n(.*?)```", card, re.S)[1], names := {})
    assert names["prediction"].label in ("=1+1", "<script>")


def test_a_run_of_the_released_version_has_its_scores(cli, tmp_path):
    runs = shutil.copytree(ROOT / "tests/released/0.1.0/runs", tmp_path / "old/runs")
    card = card_of(cli, runs / "25c2ba670aff", tmp_path / "untrained")
    assert "from no data" in card and "| packed | test | probe | svm_accuracy 1," in card
    assert "Removed or changed since" in card_of(cli, runs / "0fe9e82ef892", tmp_path / "trained")


def test_a_readme_by_hand_is_kept_and_a_folder_holds_one_model(cli, models, tmp_path):
    settings, out = (
        ENCODERS.resolve({"name": "transformer", "preset": "tiny", "embedding_width": 128}),
        tmp_path / "out",
    )
    save_model(tmp_path / "model", ModelCard(settings, 64), {"encoder": settings.build()})
    assert "without a record" in card_of(cli, tmp_path / "model", out, "--format", "point-mae")
    assert "holds other weights" in cli("export", models.encoder, "--out", out, status=2)
    card = card_of(cli, tmp_path / "model", out)
    assert re.findall("### (.*)", card) == ["point-mae", "safetensors"]
    for own in (card.replace("---\n", "---\nlicense: mit\n", 1), card + "Cite us.", "# Mine\n"):
        (out / "README.md").write_text(own)
        assert card_of(cli, tmp_path / "model", out) == own


def test_text_stays_text():
    assert _text("night_stand, 10.5 cm: (a)") == "night_stand, 10.5 cm: (a)"
    assert _text("_a_\n|[b](http://c)") == "&#95;a&#95; &#124;&#91;b&#93;(http&#58;//c)"


def test_the_terms_are_those_in_the_manual(workspace):
    manual, data = (ROOT / "docs/data.md").read_text(), describe(workspace, "simpleshape-100")
    assert all(credit in manual and terms in manual for credit, terms in PUBLISHED.values())
    assert source_and_terms(data) == ("Shapes from the generator simpleshape", "No third party's data")
    packed = replace(data, origin={"distribution": "ShapeNetPart (HDF5)"})
    assert "Yi et al." in source_and_terms(packed)[0] and "non-commercial" in source_and_terms(packed)[1]


def test_a_plugins_model_names_its_plugin_and_does_not_import_it(cli, tmp_path, monkeypatch):
    files = PluginFiles(tmp_path / "plugins", monkeypatch)
    try:
        settings = ENCODERS.resolve("net")
        save_model(tmp_path / "model", ModelCard(settings, 64), {"encoder": settings.build()})
        assert "SSL3D_PLUGINS=users_net" in card_of(cli, tmp_path / "model", tmp_path / "out")
    finally:
        files.unload()
    monkeypatch.delenv("SSL3D_PLUGINS")
    with pytest.raises(ValueError, match="SSL3D_PLUGINS=users_net"):
        open_model(tmp_path / "out")
    assert "users_net" not in sys.modules
    assert json.loads((tmp_path / "out/model.json").read_text())["plugin"] == "users_net"


def test_a_snapshot_of_a_later_stage_has_every_stages_data_and_its_own_scores(cli, tmp_path):
    words = "pretext=mae", "pretext.preset=tiny", "points=64", "train.batch_size=8", "train.steps=2"
    first = cli("pretrain", *words, "encoder=pointnet-plain", "encoder.preset=tiny", "dataset=simpleshape-20")
    second = cli(
        "pretrain", *words, f"init={first['id']}", "dataset=simpleshape-endless", "train.snapshots=2"
    )
    cli("evaluate", f"{second['id']}@1", "task=retrieval", "dataset=simpleshape-20")
    card = card_of(cli, f"{second['id']}@1", tmp_path / "snapshot")
    assert re.findall(r"by mae \| (\S+) \| Shapes from", card) == ["simpleshape-20", "simpleshape-endless"]
    assert "| simpleshape-20 | test | retrieval" in card
    assert "None are on record" in card_of(cli, second["id"], tmp_path / "last")
