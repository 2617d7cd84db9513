"""What a released version stored must open whole in every later one. Never rewrite these workspaces."""

import csv
import html
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import ssl3d
from ssl3d.core.workspace import Workspace
from ssl3d.runs import Folder
from ssl3d.training.engine import Engine

STOPPED_RUN = "encoder=pointnet-plain pretext=simsiam dataset=packed train.steps=4 train.batch_size=4"


@pytest.fixture(params=sorted(Path(__file__).parent.glob("released/*/")), ids=lambda path: path.name)
def workspace(request, tmp_path):
    return Workspace.at(shutil.copytree(request.param, tmp_path / "moved"))


def test_the_shards_are_whole(cli):
    for name in ("packed", "generated"):
        cli("data", "verify", name)
    assert {row["name"] for row in cli("data", "list")["datasets"]} == {"packed", "generated"}


def test_the_grid_is_still_done_and_can_be_compared(cli, workspace):
    plan = cli("grid", "--ablation", workspace.root / "trial.yaml", "--launcher", "local", "--dry-run")
    assert (plan["jobs"], [run["state"] for run in plan["runs"]]) == (0, ["done", "done"])
    assert all("packed/probe/svm_accuracy" in run["metrics"] for run in plan["runs"])
    assert "packed/probe" in Path(cli("report", "--ablation", "trial")["path"]).read_text()
    synced = cli("sync")
    assert (synced["updated"], synced["problems"]) == (3, [])


def test_a_gain_that_lacks_its_twin_is_left_out_until_the_named_command_adds_it(cli):
    def report():
        path = Path(cli("report", "--ablation", "trial")["path"])
        with path.with_name("scores.csv").open(encoding="utf-8-sig") as file:
            rows = [row for row in csv.DictReader(file) if row["pretext"] == "byol"]
        return html.unescape(path.read_text()), {row["metric"]: (row["mean"], row["gain"]) for row in rows}

    page, before = report()
    assert before["svm_accuracy"][1] == "" != before["accuracy"][1]
    _, *words = shlex.split(re.search("<code>(ssl3d .*?)</code>", page)[1])
    assert len(cli(*words)["rescored"]) == 4
    page, after = report()
    assert after["svm_accuracy"][1] != "" and "ssl3d rescore" not in page and "surfels" in page
    assert {metric: mean for metric, (mean, _) in after.items()} == {
        x: mean for x, (mean, _) in before.items()
    }
    assert cli(*words)["rescored"] == []


def test_rescoring_never_trains_and_gives_no_gain_to_a_score_that_came_out_otherwise(cli, workspace):
    (run,) = (run for run in cli("status")["runs"] if run["pretext"] == "byol")
    folders = {
        x["name"].split("/")[1][:5]: Folder(Path(run["path"], "evaluations", x["id"]))
        for x in run["evaluations"]
    }
    shutil.rmtree(folders["finet"].model)
    stored = folders["probe"].result()
    folders["probe"].write("result", stored | {"metrics": stored["metrics"] | {"knn_accuracy": 0.123}})
    problems = " ".join(cli("rescore")["problems"])
    assert "is missing" in problems and "knn_accuracy no longer" in problems
    result = folders["probe"].result()
    assert result["metrics"]["knn_accuracy"] == 0.123 and "knn_accuracy" not in result["baselines"]["twin"]


def test_the_models_give_the_same_answers(cli, workspace):
    (run,) = (run for run in cli("status")["runs"] if run["pretext"] == "byol")
    stored = np.load(workspace.root / "features.npz")
    for model in (run["path"], workspace.root / "exported"):
        features = ssl3d.load_encoder(model)(torch.from_numpy(stored["points"])).pooled
        torch.testing.assert_close(features, torch.from_numpy(stored["features"]))
    (classifier,) = Path(run["path"]).glob("evaluations/*/model")
    assert {answer.label for answer in ssl3d.predict(classifier, stored["points"])} <= {"rod", "slab"}


@pytest.mark.parametrize("engine", ["engine.step=flat", "engine.step=module", "engine.zero=3"])
def test_the_checkpoint_resumes(cli, monkeypatch, engine):
    steps, step = [], Engine.step
    monkeypatch.setattr(Engine, "step", lambda self, at, batches: steps.append(at) or step(self, at, batches))
    cli("pretrain", *STOPPED_RUN.split(), "encoder.preset=tiny", "pretext.preset=tiny", engine)
    assert steps == [2, 3]
