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
from ssl3d.core.notation import flatten
from ssl3d.core.workspace import Workspace
from ssl3d.data import open_dataset
from ssl3d.data.packing.splits import earlier_placements
from ssl3d.grid.jobs.submissions import Submission
from ssl3d.runs import Folder, all_runs
from ssl3d.runs.ablations import read_listing
from ssl3d.runs.device_time import device_seconds
from ssl3d.runs.rates import site_rates
from ssl3d.runs.shape_scores import ShapeFile
from ssl3d.training.engine import Engine

STOPPED_RUN = "encoder=pointnet-plain pretext=simsiam dataset=packed train.steps=4 train.batch_size=4"


RELEASED = Path(__file__).with_name("released")


def stored_by(*versions):
    return pytest.mark.parametrize("workspace", versions, indirect=True)


@pytest.fixture(params=sorted(path.name for path in RELEASED.glob("*/")))
def workspace(request, tmp_path):
    return Workspace.at(shutil.copytree(RELEASED / request.param, tmp_path / "moved"))


def first_stage(cli):
    (run,) = (x for x in cli("status")["runs"] if x["pretext"] == "byol" and "init=" not in x["name"])
    return run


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
    assert (synced["updated"], synced["problems"]) == (len(cli("status")["runs"]), [])


@stored_by("0.1.0")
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


@stored_by("0.1.0")
def test_rescoring_never_trains_and_gives_no_gain_to_a_score_that_came_out_otherwise(cli, workspace):
    run = first_stage(cli)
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
    run = first_stage(cli)
    stored = np.load(workspace.root / "features.npz")
    for model in (run["path"], workspace.root / "exported"):
        features = ssl3d.load_encoder(model)(torch.from_numpy(stored["points"])).pooled
        torch.testing.assert_close(features, torch.from_numpy(stored["features"]))
    (classifier,) = Path(run["path"]).glob("evaluations/*/model")
    clouds = stored["points"][..., :10]  # A file has no column for the size.
    assert {answer.label for answer in ssl3d.predict(classifier, clouds)} <= {"rod", "slab"}


@pytest.fixture
def steps(monkeypatch):
    """The steps that are taken, counted from 0."""
    taken, step = [], Engine.step
    monkeypatch.setattr(Engine, "step", lambda self, at, batches: taken.append(at) or step(self, at, batches))
    return taken


@pytest.mark.parametrize("engine", ["engine.step=flat", "engine.step=module", "engine.zero=3"])
def test_the_checkpoint_resumes(cli, steps, engine):
    cli("pretrain", *STOPPED_RUN.split(), "encoder.preset=tiny", "pretext.preset=tiny", engine)
    assert steps == [2, 3]


@stored_by("0.2.0")
def test_a_longer_budget_continues_from_the_held_checkpoint(cli, steps):
    settings = flatten(Folder(Path(first_stage(cli)["path"])).record().settings)
    settings |= {"train.steps": 6, "train.snapshots": 0}
    cli("pretrain", *(f"{key}={value}" for key, value in settings.items() if value is not None))
    assert steps == [3, 4, 5]


@stored_by("0.2.0")
def test_every_model_and_every_packed_evaluation_opens(cli, workspace):
    cards = sorted(workspace.root.rglob("model.json"))
    assert {"init", "twin", "model"} <= {card.parent.name for card in cards}
    assert {"snapshots", "twins"} <= {card.parents[1].name for card in cards}
    for card in cards:
        ssl3d.load_encoder(card.parent)
    ssl3d.load_encoder(f"{first_stage(cli)['id']}@2", workspace)

    evaluations = [part for run in all_runs(workspace) for part in run.evaluations()]
    assert {part.record().settings["task"] for part in evaluations} == {
        "probe",
        "finetune",
        "fewshot",
        "retrieval",
    }
    for part in evaluations:
        assert ShapeFile.read(part.path / "shapes.safetensors").scores["model"] and part.result()["metrics"]
        assert bool(part.log.read()) == (part.record().settings["task"] == "finetune")
    assert cli("rescore")["rescored"] == []


@stored_by("0.2.0")
def test_a_given_model_keeps_its_score(cli, workspace):
    (given,) = (run for run in cli("status")["runs"] if run["pretext"] == "given")
    again = cli("evaluate", workspace.root / "exported", "task=retrieval", "dataset=packed")
    assert [again["id"]] == [part["id"] for part in given["evaluations"]]


@stored_by("0.2.0")
def test_what_lies_beside_the_runs_is_read(cli, workspace):
    packed = open_dataset(workspace, "packed")
    normals = packed.read("train", ["normals", "intensity", "colors"])["normals"].float()
    torch.testing.assert_close(normals.norm(dim=-1), torch.ones(12, 32), atol=0.01, rtol=0)
    held_out = set(packed.names("test"))
    shutil.rmtree(workspace.dataset("packed"))
    assert {each.name for each in earlier_placements(workspace, "packed") if each.split == "test"} == held_out

    assert [rate.clouds_per_second for rate in site_rates(workspace) if rate.source == "bench"] == [1000]
    (stopped,) = (run for run in all_runs(workspace) if run.state() == "stopped")
    assert sum(device_seconds(stopped, {}).values()) > 0
    (control,) = (run for run in cli("status")["runs"] if run["pretext"] == "none")
    (probe,) = Folder(Path(control["path"])).evaluations()
    assert probe.record().identity["revisions"] == ["few-classes"]
    assert [part["name"] for part in control["evaluations"]] == [probe.record().name]  # It is not outdated.
    (submission,) = Submission.all(workspace)
    assert {keys[0] for keys in submission.keys} == {run.id for run in read_listing(workspace, "trial").runs}
