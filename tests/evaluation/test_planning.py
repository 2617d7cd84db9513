import subprocess
import sys

import pytest

from ssl3d.core.errors import BadInput
from ssl3d.data import NotPacked
from ssl3d.evaluation import TASKS, evaluate, plan_evaluation, task_settings, trains
from ssl3d.training import NotApplicable, plan_run


@pytest.fixture
def plan(workspace):
    def plan(values, **run):
        record = plan_run(workspace, {"encoder": "transformer", "pretext": "none", **run})
        return plan_evaluation(workspace, record, {"task": "probe", "dataset": "composite-1k", **values})

    return plan


@pytest.mark.parametrize(
    ("values", "name"),
    [
        ({}, "probe"),
        ({"split": "validation", "limit": "64"}, "probe-limit64-validation"),
        ({"task": "fewshot"}, "fewshot-5w10s"),
        ({"task": "fewshot", "ways": 10, "shots": 20, "folds": 3}, "fewshot-10w20s-folds3"),
        (
            {"task": "partseg", "labels": "0.07", "limit": 9, "multitask": True},
            "partseg-7pct-limit9-multitask",
        ),
        ({"task": "finetune", "train.epochs": 10, "train.lr": "1e-5"}, "finetune-epochs10-lr1e-05"),
        ({"task": "finetune", "train.lr": "5e-4", "engine": "ddp", "train.log_every": 1}, "finetune"),
    ],
)
def test_a_name_tells_each_departure_from_the_protocol(plan, values, name):
    assert plan(values).name == plan(values, seed=3, points=512).name == f"composite-1k/{name}"


def test_a_setting_that_is_a_list_enters_the_name(plan, monkeypatch):
    class Votes(TASKS.entries()["probe"][0]):
        voters: tuple[int, ...] = (1,)

    monkeypatch.setitem(TASKS.entries(), "votes", (Votes, {}))
    assert plan({"task": "votes", "voters": ["3", "5"]}).name == "composite-1k/votes-voters_3_5"


def test_the_id_follows_what_changes_the_result(plan):
    usual = {"task": "finetune"}
    changes = [{}, {"seed": 1}, {"labels": 0.5}, {"train.epochs": 2}, {"dataset": "composite-2k"}]
    assert len({plan(usual | change).id for change in changes} | {plan(usual, seed=1).id}) == 6
    assert plan(usual | {"engine": "deepspeed", "train.graph": False}).id == plan(usual).id


def test_seed_and_points_default_to_the_runs(plan):
    settings = plan({"task": "partseg"}, seed=4).settings
    assert [settings[key] for key in ("task", "seed", "points", "labels")] == ["partseg", 4, 2048, 1]
    assert plan({}, points=2048).settings["points"] == 1024
    assert plan({"task": "partseg"}, points=256).settings["points"] == 256


def test_a_protocol_comes_from_the_manifest_or_a_setting_and_never_from_the_name(plan, make_dataset):
    one_each = {"train": (1,), "test": (1,)}
    make_dataset("coloured", one_each, points=8192, origin={"distribution": "DensePoint"})
    make_dataset("densepoint-own", one_each, points=8192)

    def planned(dataset, **values):
        record = plan({"task": "partseg", "dataset": dataset, **values})
        return record.name, record.settings["points"], record.settings["train"]["schedule"]

    assert (
        planned("coloured")
        == planned("coloured", protocol="densepoint")
        == ("coloured/partseg", 4096, "step")
    )
    assert planned("coloured", protocol="standard") == ("coloured/partseg-standard", 2048, "cosine")
    assert planned("densepoint-own") == ("densepoint-own/partseg", 2048, "cosine")
    assert planned("densepoint-own", protocol="densepoint") == (
        "densepoint-own/partseg-densepoint",
        4096,
        "step",
    )


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        ({"task": "prob"}, BadInput, "Did you mean 'probe'"),
        ({"task": None}, BadInput, "task=NAME"),
        ({"limt": 3}, BadInput, "Did you mean 'limit'"),
        ({"train.steps": 3}, BadInput, "Unknown setting 'train'"),
        ({"task": "finetune", "train.step": 3}, BadInput, "Did you mean 'train.steps'"),
        ({"task": "finetune", "labels": 10}, BadInput, "'labels'"),
        ({"task": "finetune", "labels": 10, "dataset": "modelnet40"}, BadInput, "'labels'"),
        ({"points": 4096}, BadInput, "stores 2048"),
        ({"points": 8}, BadInput, "needs 64 points"),
        ({"dataset": "simpleshape-endless"}, BadInput, "endless or mixed"),
        ({"dataset": "composite-1k+simpleshape-1k"}, BadInput, "endless or mixed"),
        ({"dataset": "modelnet40"}, NotPacked, "data pack"),
        ({"task": "partseg", "dataset": "modelnet40"}, NotApplicable, "parts"),
        ({"task": "partseg", "dataset": "simpleshape-1k"}, NotApplicable, "parts"),
        ({"task": "fewshot", "ways": 11}, NotApplicable, "Lower ways"),
    ],
)
def test_bad_input_is_refused_before_any_work(plan, workspace, values, error, message):
    with pytest.raises(BadInput, match=message) as caught:
        plan(values)
    assert type(caught.value) is error and not workspace.root.exists()


def test_a_grid_can_ask_about_tasks(plan):
    training = {name for name in TASKS if "after" not in task_settings(name) and trains(plan({"task": name}))}
    assert training == {"finetune", "fewshot", "partseg"}
    assert training == {name for name in TASKS if "train.steps" in task_settings(name)}
    assert all("limit" in task_settings(name) for name in TASKS)


def test_a_dataset_that_changed_since_planning_is_refused(workspace, run, make_dataset):
    make_dataset()
    record = plan_evaluation(workspace, run, {"task": "probe", "dataset": "rods"})
    make_dataset(points=80, replace=True)
    with pytest.raises(BadInput, match="changed since"):
        evaluate(workspace, record)


def test_planning_imports_no_slow_library():
    script = "import sys, ssl3d.evaluation; print({'sklearn', 'matplotlib', 'umap'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
