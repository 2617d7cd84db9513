"""The twin and the floor. Where `SSL3D_TEST_DATA` is set, they are scored on real shapes."""

import json
import os
import shutil
import subprocess
import sys
from itertools import product
from types import SimpleNamespace

import pytest
import torch
from tiny import LEARNING

from ssl3d.core.workspace import Workspace
from ssl3d.data.packing import PackSettings, pack
from ssl3d.models import open_model
from ssl3d.runs import Folder

FAMILIES = [name for name in LEARNING if "-" not in name]
FROZEN = {"train.lr": 1e-30, "train.batch_size": 8, "pretext.preset": "tiny", "monitor.every": 0}
BRIEF = {"pretext": "byol", "pretext.preset": "tiny", "train.steps": 3, "train.batch_size": 8}


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    if not (real := os.environ.get("SSL3D_TEST_DATA")):
        return None
    workspace = Workspace.at(tmp_path_factory.mktemp("packed"))
    pack(workspace, Workspace.at(real).root / "modelnet40", "modelnet40", PackSettings(up="z"))
    return workspace.datasets / "modelnet40"


@pytest.fixture
def shapes(workspace, packed):
    """The name of a labelled dataset."""
    if not packed:
        return "composite-1k"
    workspace.datasets.mkdir(parents=True, exist_ok=True)
    (workspace.datasets / packed.name).symlink_to(packed)
    return packed.name


# The twin repeats all of a short run, and only the end of a long one.
@pytest.mark.parametrize(
    ("encoder", "pretext", "steps"),
    [*product(FAMILIES, ["byol", "mae"], [20]), ("pointnet-plain", "mae", 160)],
)
def test_a_run_that_learnt_nothing_gains_nothing(score, make_run, shapes, encoder, pretext, steps):
    values = {"encoder": encoder, "pretext": pretext, "dataset": "simpleshape-100", "train.steps": steps}
    run = make_run(FROZEN | values)
    for task in ("probe", "retrieval"):
        result = score(task, shapes, of=run, limit=160, floor=False)
        assert result["metrics"] == pytest.approx(result["baselines"]["twin"], abs=0.03)


def test_the_untrained_network_would_show_gains_where_the_twin_shows_none(score, make_run, shapes):
    values = {"encoder": "dgcnn", "pretext": "byol", "dataset": "simpleshape-100", "train.steps": 30}
    runs = make_run(FROZEN | values), make_run({"encoder": "dgcnn"})
    idle, untrained = (score("probe", shapes, of=run, limit=160, floor=False) for run in runs)
    assert idle["metrics"] == idle["baselines"]["twin"] != pytest.approx(untrained["metrics"], abs=0.03)
    assert untrained["baselines"] == {}


@pytest.mark.parametrize(
    "values",
    [
        {"pretext": "mae+simsiam", "train.micro_batch_size": 4, "train.steps": 80},
        {"pretext": "colorize", "dataset": "composite-endless", "encoder.checkpointing": True},
        {"pretext": "jepa", "encoder": "transformer"},
        {"pretext": "swav", "dataset": "composite-100+simpleshape-100"},
    ],
    ids=lambda values: values["pretext"],
)
def test_the_twin_has_an_idle_runs_weights_and_statistics(workspace, make_run, values):
    run = make_run(FROZEN | {"dataset": "simpleshape-100", "train.steps": 4} | values)
    model, twin = open_model(run.id, workspace), open_model(Folder.of(workspace, run).twin)
    for name, tensor in twin.weights.items():
        torch.testing.assert_close(tensor, model.weights[name], rtol=1e-4, atol=1e-5)


def test_a_run_that_learns_leaves_its_twin_at_the_start(workspace, make_run):
    run, control = make_run(BRIEF | {"dataset": "simpleshape-100"}), make_run()
    folders = (
        Folder.of(workspace, run).model,
        Folder.of(workspace, run).twin,
        Folder.of(workspace, control).model,
    )
    learnt, twin, start = (next(open_model(x).encoder().parameters()) for x in folders)
    assert torch.equal(twin, start) and not torch.equal(learnt, start)


def test_a_twin_outlives_its_data_and_is_never_made_from_other_data(workspace, score, make_run, make_dataset):
    make_dataset()
    make_dataset("pretraining", points=80)
    run = make_run(BRIEF | {"dataset": "pretraining"})
    make_dataset("pretraining", points=72, replace=True)
    assert "twin" in score("probe", of=run)["baselines"]
    shutil.rmtree(Folder.of(workspace, run).twin)
    result = score("retrieval", of=run)
    assert "twin" not in result["baselines"] and "no longer holds" in result["notes"][0]


def test_a_twin_that_is_evaluated_does_not_pass_for_its_run(workspace, make_run, make_dataset, cli):
    make_dataset()
    run = make_run(BRIEF | {"dataset": "rods", "train.lr": 0.1})
    twin, own = (
        cli("evaluate", model, "task=probe", "dataset=rods", "--no-floor")
        for model in (Folder.of(workspace, run).twin, run.id)
    )
    assert twin["id"] != own["id"] and twin["metrics"] == own["baselines"]["twin"]


@pytest.mark.parametrize("file", ["model.json", "model.safetensors"])
def test_a_damaged_twin_is_made_again(workspace, score, make_run, make_dataset, file):
    make_dataset()
    run = make_run(BRIEF | {"dataset": "rods"})
    path = Folder.of(workspace, run).twin / file
    intact = path.read_bytes()
    path.write_text("{")
    assert "twin" in score("probe", of=run, floor=False)["baselines"] and path.read_bytes() == intact


def test_each_pass_of_the_twin_is_progress(make_run, monkeypatch):
    """Its ranks mostly wait for each other, which alone would be taken for a stall."""
    passes = []
    monkeypatch.setattr("ssl3d.training.twin.heartbeat", SimpleNamespace(progress=lambda: passes.append(1)))
    make_run(BRIEF | {"dataset": "simpleshape-endless"})
    assert len(passes) == BRIEF["train.steps"]


def test_a_score_outlives_baselines_that_cannot_be_stored(workspace, score, make_run, make_dataset):
    make_dataset()
    run = make_run(BRIEF | {"dataset": "rods"})
    shutil.rmtree(twin := Folder.of(workspace, run).twin)
    workspace.cache.mkdir(exist_ok=True)
    for folder in (twin, workspace.cache / "floors", workspace.cache / "shape-keys"):
        folder.touch()  # Unlike a folder's mode, a file in its place stops root too.
    result = score("probe", of=run)
    assert result["metrics"]["svm_accuracy"] == 1 and not result["baselines"] and len(result["notes"]) == 3


def test_all_runs_share_one_floor_at_the_protocols_points(score, make_run, make_dataset, cli):
    make_dataset()
    surfels = cli("evaluate", cli("pretrain", "encoder=surfels")["id"], "task=retrieval", "dataset=rods")
    for seed in (0, 1):
        result = score("retrieval", of=make_run({"seed": seed}))
        assert (result["baselines"]["surfels"], result["floor_points"]) == (surfels["metrics"], 96)
    assert len(list(result["folder"].path.parents[3].glob("cache/floors/*"))) == 1
    assert score("retrieval", points=48)["floor_points"] == 48
    assert "nothing to learn" in cli("pretrain", "encoder=surfels", "pretext=mae", "dataset=rods", status=2)


def test_surfels_do_well_on_real_shapes(real_data, cli, shapes):
    run = cli("pretrain", "encoder=surfels")["id"]
    assert cli("evaluate", run, "task=retrieval", f"dataset={shapes}", "--no-floor")["metrics"]["nn"] > 0.7


@pytest.mark.parametrize("cloud", [torch.zeros(2, 40, 3), torch.ones(1, 1, 3), torch.rand(2, 5, 3) * 1e3])
def test_surfels_of_odd_clouds_are_finite(workspace, make_run, cloud):
    encoder = open_model(make_run({"encoder": "surfels"}).id, workspace).encoder()
    assert encoder(cloud).pooled.isfinite().all() and not list(encoder.parameters())


def test_two_ranks_make_the_twin_of_a_loss_that_spans_them(workspace):
    settings = FROZEN | {
        "encoder": "pointnet-plain",
        "encoder.preset": "tiny",
        "pretext": "simclr",
        "points": 64,
    }
    settings |= {"dataset": "simpleshape-100", "train.steps": 3}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    words = ["-m", "ssl3d", "pretrain", *(f"{key}={x}" for key, x in settings.items()), "--json"]
    answer = subprocess.check_output([*torchrun, *words, "--workspace", workspace.root], timeout=300)
    folder = Folder(workspace.runs / json.loads(answer)["id"])
    torch.testing.assert_close(open_model(folder.twin).weights, open_model(folder.model).weights)
