"""The encoder that ships, with no training and no download."""

import numpy as np
import trimesh
from trimesh.creation import annulus, box, cone

import ssl3d
from ssl3d.grid.plan.ablation import Ablation
from ssl3d.models import open_model
from ssl3d.models.store import PRETRAINED
from ssl3d.runs import Folder
from ssl3d.training import RunSettings


def table(height):
    legs = [box([0.2, 0.2, height]).apply_translation([x, y, -height / 2]) for x in (-2, 2) for y in (-1, 1)]
    return trimesh.util.concatenate([box([4.4, 2.4, 0.2]), *legs])


def test_it_is_small_and_is_what_its_ablation_makes():
    model = open_model("pretrained")
    model.verify()
    assert sum(path.stat().st_size for path in PRETRAINED.iterdir()) < 10e6
    run = RunSettings.read(Ablation.read("pretrained", {}, {}).combinations[0].values)
    assert (model.card.encoder, model.card.points) == (run.encoder, run.cloud_points)
    assert "No third party's data" in (PRETRAINED / "README.md").read_text()


def test_a_search_finds_the_querys_kind_in_other_proportions(cli, tmp_path):
    kinds = {"table": table, "cone": lambda x: cone(2, x), "pipe": lambda x: annulus(1.6, 2, x)}
    (folder := tmp_path / "my_meshes").mkdir()
    for kind, make in kinds.items():
        make(2.5).export(tmp_path / f"{kind}.stl")
        for height in (1.5, 2, 3.5):
            make(height).export(folder / f"{kind}-{height}.stl")
    for kind in kinds:
        matches = cli("search", "pretrained", tmp_path / f"{kind}.stl", "--in", folder, "--top", 3)["matches"]
        assert [kind in match["name"].rpartition("/")[2] for match in matches] == [True] * 3


def test_a_run_continues_from_it(cli, workspace):
    words = "pretext=simclr pretext.preset=tiny dataset=composite-20 train.steps=1 train.batch_size=4"
    run = Folder(
        workspace.runs
        / cli("pretrain", "init=pretrained", "points=32", "train.lr=1e-9", *words.split())["id"]
    )
    key = "encoder.last.linear.weight"
    assert np.allclose(open_model(run.model).weights[key], open_model("pretrained").weights[key], atol=1e-6)


def test_a_users_own_folder_of_that_name_comes_first(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pretrained").mkdir()
    assert open_model("pretrained").folder == PRETRAINED
    (tmp_path / "own.yaml").write_text("model: pretrained")
    assert cli("grid", "--ablation", "own.yaml", "--launcher", "local", "--dry-run")["runs"]
    run = cli("pretrain", "encoder=pointnet-plain", "encoder.preset=tiny", "pretext=none")["id"]
    cli("export", run, "--out", "pretrained")
    assert ssl3d.load_encoder("pretrained").settings.name == "pointnet-plain"


def test_it_clears_the_floor_on_validation_shapes(cli, real_data):
    cli("data", "pack", real_data / "modelnet40", "--name", "modelnet40", "--up", "z")
    result = cli(
        "evaluate", "pretrained", "task=retrieval", "dataset=modelnet40", "split=validation", "limit=2000"
    )
    assert result["metrics"]["map"] > result["baselines"]["surfels"]["map"] + 0.03
