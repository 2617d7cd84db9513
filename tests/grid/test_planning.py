"""Ablation files and the command line, through dry runs."""

import codecs

import numpy as np
import pytest

from ssl3d.data.writing import write_dataset
from ssl3d.grid.plan import listing
from ssl3d.grid.plan.ablation import Ablation
from ssl3d.grid.plan.plan import Plan
from ssl3d.grid.plan.remaining import datasets_to_generate
from ssl3d.runs.ablations import read_listing

BASE = {
    "name": "trial",
    "encoder": "dgcnn",
    "pretext": "byol",
    "dataset": "simpleshape-1k",
    "train": {"steps": "5"},
}
PROBE = {"task": "probe", "dataset": "composite-1k"}


def planned(workspace, overrides=None, only=None, **changes):
    return Plan(workspace, Ablation.parse(BASE | changes, overrides or {}, only or {}))


def names(plan):
    return [run.name for run in plan.runs.values()]


def test_any_list_is_an_axis_and_shows_in_the_names(workspace):
    plan = planned(workspace, seed=["0", "1"], train={"steps": "5", "lr": ["1e-3", "1e-2"]})
    assert sorted(names(plan)) == [
        f"dgcnn/byol/simpleshape-1k/{seed} train.lr={lr}" for seed in (0, 1) for lr in (0.001, 0.01)
    ]


def test_published_few_shot_folds_need_no_modelnet40_beside_them(workspace):
    cloud = {"name": "a", "label": 0, "points": np.zeros((1024, 3)), "centre": [0, 0, 0], "scale": 1}
    folds = {f"5w10s-{fold}-{split}": [cloud] for fold in range(10) for split in ("train", "test")}
    write_dataset(workspace, "modelnet40-fewshot", folds, classes=list("abcde"))
    plan = planned(workspace, evaluate=[{"task": "fewshot", "dataset": "modelnet40"}])
    assert any(record.run for record in plan.records.values())
    assert datasets_to_generate(plan, plan.records.values()) == ["simpleshape-1k"]


def test_a_list_within_one_option_is_an_axis_of_that_option(workspace):
    plan = planned(workspace, pretext=[{"name": "mae", "mask_ratio": ["0.3", "0.8"]}, "none"])
    swept = [f"dgcnn/mae/simpleshape-1k/0 pretext.mask_ratio={ratio}" for ratio in (0.3, 0.8)]
    assert sorted(names(plan)) == [*swept, "dgcnn/none/none/0"]


@pytest.mark.parametrize(
    ("changes", "labels"),
    [
        (
            {"encoder": {"name": "dgcnn", "preset": ["tiny", "small"]}},
            ["encoder.preset=tiny", "encoder.preset=small"],
        ),
        ({"train": {"epochs": ["1", "2"]}}, ["train.epochs=1", "train.epochs=2"]),
        ({"train": {"steps": "5", "batch_size": ["8", "16"]}}, ["train.batch_size=8", "train.batch_size=16"]),
    ],
)
def test_a_name_leaves_out_what_merely_follows_from_an_axis(workspace, changes, labels):
    assert [name.partition(" ")[2] for name in names(planned(workspace, **changes))] == labels


def test_an_empty_name_is_the_files(cli, tmp_path):
    (tmp_path / "rates.yaml").write_text(TEXT + "name:")
    launch = "grid", "--ablation", tmp_path / "rates.yaml", "--launcher", "local", "--dry-run"
    assert cli(*launch)["ablation"] == "rates"
    assert "must be one word" in cli(*launch, "name=", status=2)


def evaluations(plan):
    return {
        run.name.split("/")[1]: sorted(x.name.split("/")[1] for x in run.evaluations)
        for run in plan.runs.values()
    }


def test_a_sweep_is_also_evaluated_on_validation_shapes_and_nothing_else_is(workspace):
    pretexts = [{"name": "mae", "mask_ratio": "0.3"}, {"name": "mae", "mask_ratio": "0.8"}, "byol", "none"]
    sweep = {"pretext": pretexts, "seed": ["0", "1"], "evaluate": [PROBE | {"task": ["probe", "projection"]}]}
    plain, validated = ["probe", "projection"], ["probe", "probe-validation", "projection"]
    assert evaluations(planned(workspace, **sweep)) == {"mae": validated, "byol": plain, "none": plain}
    assert evaluations(planned(workspace, only={"pretext.mask_ratio": "0.3"}, **sweep))["mae"] == validated
    widths = planned(
        workspace, **sweep | {"pretext": "none", "encoder": {"name": "dgcnn", "width": ["8", "16"]}}
    )
    assert evaluations(widths) == {"none": validated}


@pytest.mark.parametrize("seed", ["0", "1"])
def test_the_default_setting_of_a_sweep_is_validated_too(workspace, seed):
    grids = [{"seed": "0"}, {"seed": seed, "pretext.mask_ratio": "0.3"}]
    plan = planned(workspace, pretext="mae", grids=grids, evaluate=[PROBE])
    assert [len(run.evaluations) for run in plan.runs.values()] == [2, 2]


def test_a_sweep_of_a_tasks_recipe_is_validated_but_its_label_fractions_are_not(workspace):
    finetune = PROBE | {"task": "finetune"}
    entries = [finetune | {"labels": ["0.1", "0.5"]}, finetune | {"train": {"lr": ["0.1", "0.2"]}}]
    (planned_names,) = evaluations(planned(workspace, evaluate=entries)).values()
    assert [x for x in planned_names if "validation" in x] == [f"finetune-validation-lr0.{x}" for x in (1, 2)]


def test_surfels_take_no_pretext(workspace):
    plan = planned(workspace, encoder=["dgcnn", "surfels"], pretext=["byol", "mae"])
    assert [name for name in names(plan) if "surfels" in name] == ["surfels/none/none/0"]


def test_grids_join_and_cells_are_left_out(workspace):
    grids = [
        {"encoder": ["pointnet", {"name": "dgcnn", "neighbours": "40"}], "pretext": ["byol", "mae"]},
        {"encoder": "transformer", "train": {"micro_batch_size": "32"}},
    ]
    plan = planned(workspace, grids=grids, exclude=[{"encoder": "pointnet", "pretext": "mae"}])
    runs = {
        run.name.removesuffix("/simpleshape-1k/0"): plan.records[run.id].settings
        for run in plan.runs.values()
    }
    assert list(runs) == ["pointnet/byol", "dgcnn/byol", "dgcnn/mae", "transformer/byol"]
    assert runs["dgcnn/mae"]["encoder"]["neighbours"] == 40
    assert runs["transformer/byol"]["train"]["micro_batch_size"] == 32


def test_the_command_line_wins_and_its_budget_replaces_the_files(workspace):
    overrides = {"encoder.neighbours": "8", "train.epochs": "2", "train.batch_size": "100"}
    (run,) = planned(workspace, overrides, encoder=[{"name": "dgcnn", "neighbours": "40"}]).settings.values()
    assert (run.encoder.neighbours, run.train.steps) == (8, 20)


def test_settings_for_all_evaluations_go_to_the_tasks_that_have_them(workspace):
    entries = [PROBE, PROBE | {"task": "finetune", "labels": ["0.1", "1"], "train": {"epochs": "9"}}]
    overrides = {"evaluate.limit": "64", "evaluate.train.steps": "2"}
    (run,) = planned(workspace, overrides, evaluate=entries).runs.values()
    assert [evaluation.name.removeprefix("composite-1k/") for evaluation in run.evaluations] == [
        "probe-limit64",
        "finetune-10pct-limit64-steps2",
        "finetune-limit64-steps2",
    ]


def test_each_run_has_a_control_that_pools_alike(workspace):
    datasets = ["simpleshape-1k", "composite-1k"]
    plan = planned(
        workspace, encoder="transformer", pretext=["mae", "byol", "none"], dataset=datasets, evaluate=PROBE
    )
    controls = [run for run in plan.runs.values() if run.is_control]
    assert len({control.name for control in controls}) == len(controls) == 2
    assert all(len(run.evaluations) == 1 for run in plan.runs.values())
    for run in plan.runs.values():
        if not run.is_control:
            assert plan.settings[run.control].encoder == plan.settings[run.id].encoder
    assert names(planned(workspace, pretext="none", dataset=datasets)) == ["dgcnn/none/none/0"]


def test_parts_of_a_grid_add_up(workspace):
    def launched(overrides=None, **only):
        grid = {"encoder": "transformer", "pretext": ["mae", "byol", "none"]}
        evaluate = [PROBE | {"task": ["probe", "retrieval"]}, PROBE | {"dataset": "modelnet40"}]
        listing.store(planned(workspace, overrides, only, **grid, evaluate=evaluate))
        return read_listing(workspace, "trial")

    launched(pretext="mae", task="probe")
    launched(pretext="byol")
    stored = launched(pretext="mae", task="retrieval")
    assert [len(run.evaluations) for run in stored.runs] == [2] * 4
    assert len({run.name for run in stored.runs}) == 4
    assert [entry.name for entry in stored.waiting] == ["modelnet40/probe"]
    assert len(launched({"seed": "1"}).runs) == 8
    assert len(launched({"train.steps": "6"}, pretext="mae").runs) == 9


@pytest.mark.parametrize("name", ["quick", "full", "oyarzun", "ilas", "scaling", "large"])
def test_built_in_ablations_plan_without_writing(cli, workspace, name):
    # With generated shapes in place of the downloads, every setting in the file is checked.
    stand_ins = "dataset=composite-10k", "evaluate.dataset=composite-10k"
    reply = cli("grid", "--ablation", name, "--launcher", "local", "--dry-run", *stand_ins)
    assert reply["runs"]
    assert all(run["state"] == "planned" and run["evaluations"] for run in reply["runs"])
    assert reply["gpu_hours"] > 0
    assert reply["waiting"] == reply["not_applicable"] == []
    assert not workspace.root.exists()


def test_full_says_what_waits_and_what_is_not_applicable(cli):
    reply = cli("grid", "--ablation", "full", "--launcher", "local", "--dry-run")
    planned = {run["name"] for run in reply["runs"]}
    assert {"dgcnn/byol/simpleshape-10k/0", "dgcnn/colorize/composite-1m/0"} <= planned
    waiting = {entry["name"]: entry["reason"] for entry in reply["waiting"]}
    assert "ssl3d data pack FOLDER --name densepoint" in waiting["dgcnn/colorize/densepoint/0"]
    assert "modelnet40/probe" in waiting
    not_applicable = {entry["name"] for entry in reply["not_applicable"]}
    assert "dgcnn/colorize/simpleshape-10k/0" in not_applicable
    assert planned.isdisjoint(not_applicable | waiting.keys())
    assert all("needs colors" in entry["reason"] for entry in reply["not_applicable"])


def test_without_slurm_a_large_grid_must_be_asked_for(cli, workspace, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "--launcher local" in cli("grid", "--ablation", "full", status=2)
    assert "SLURM does not answer" in cli("grid", "--ablation", "quick", "--launcher", "slurm", status=2)
    assert not workspace.root.exists()


TEXT = "encoder: [dgcnn, pointnet]\npretext: byol\ndataset: simpleshape-1k\ntrain: {steps: 5, lr: 1e-3}\n"


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.encode("utf-16"),
        f"---\n# año\n{TEXT.replace('1e-3', '0.001')}\n\n".encode(),
        TEXT.replace("train: {steps: 5, lr: 1e-3}\n", "train.steps: '5'").encode(),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(cli, tmp_path, saved):
    def ids(name, content):
        (tmp_path / name).write_bytes(content)
        reply = cli("grid", "--ablation", tmp_path / name, "--launcher", "local", "--dry-run")
        return [run["id"] for run in reply["runs"]]

    assert ids("my study (2).YML", saved) == ids("clean.yaml", TEXT.encode())


MANY = str(list(range(200))).replace(" ", "")


@pytest.mark.parametrize(
    ("more", "words", "message"),
    [
        ("seed: []", [], "The axis 'seed' is empty"),
        ("seed:", [], "The axis 'seed' is empty"),
        ("pretext: mae", [], "duplicate key"),
        ("train.steps: 6", [], "given twice"),
        (f"seed: {MANY}\npoints: {MANY}", [f"train.clip={MANY}"], "16,000,000 runs"),
        (f"evaluate: {{task: fewshot, ways: {MANY}, shots: {MANY}}}", [], "40,000 evaluations"),
        ("name: [a, b]", [], "must be one word"),
        ("", [f"pretext=[{{name: mae, depth: {MANY}, heads: {MANY}}}]"], "40,000 runs"),
        ("name: ../outside", [], "cannot name an ablation"),
        ("", ["dataset=../outside"], "../outside"),
        ("", ["encoder=[dgcn]"], "Did you mean 'dgcnn'"),
        ("", ["encoder=[[dgcnn]]"], "Choose one encoder"),
        ("", ["train.setps=4"], "Did you mean 'train.steps'"),
        ("", ["evaluate.limt=4"], "Did you mean 'evaluate.limit'"),
        ("evaluate: [probe]", [], "list of entries"),
        ("evaluate: [{task: prob, dataset: modelnet40}]", [], "Did you mean 'probe'"),
        ("exclude: [{encoder: dgcn}]", [], "Did you mean 'dgcnn'"),
        ("exclude: [{pretext: byol}]", [], "No run is left"),
        ("", ["--only", "encodr=dgcnn"], "Did you mean 'encoder'"),
        ("", ["--only", "encoder=dgcnn,pointnt"], "Did you mean 'pointnet'"),
        ("", ["pretext=simclr", "train.micro_batch_size=32"], "cannot accumulate"),
        ("", ["--cluster", "defualt"], "Did you mean 'default'"),
        ("", ["--cluster", "mine.yaml"], "There is no cluster file"),
    ],
)
def test_bad_input_is_refused_before_any_work(cli, workspace, tmp_path, more, words, message):
    (tmp_path / "a.yaml").write_text(TEXT + more)
    assert message in cli("grid", "--ablation", tmp_path / "a.yaml", "--launcher", "local", *words, status=2)
    assert not workspace.root.exists()
