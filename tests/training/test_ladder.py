"""Each rung is broken in turn, in real processes, and the run ends on the next with the same weights."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tiny import RUN

from ssl3d.core.notation import read_assignments
from ssl3d.runs import Folder
from ssl3d.training import TrainSettings, plan_run
from ssl3d.training.ladder import rungs
from ssl3d.training.strategy import Strategy

WORDS = [
    *("encoder=transformer", "pretext=simclr", *RUN[:2], "dataset=simpleshape-endless", *RUN[3:]),
    *("train.steps=4", "train.compile_from=1", "train.checkpoint_every=1"),
]
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]


@pytest.fixture
def broken(workspace):
    """Run a command on a pretend GPU with those faults, and give the ended process."""

    def run(faults, *words, launcher=(), status=0, **environment):
        paths = os.pathsep.join(map(str, (Path(__file__).parent, Path(__file__).parents[2])))
        environment |= {"PYTHONPATH": paths, "SSL3D_PLUGINS": "faulty_gpu", "BROKEN": faults}
        line = [sys.executable, *launcher, "-m", "ssl3d", *words, "--workspace", workspace.root, "--json"]
        ended = subprocess.run(
            line, env=os.environ | environment, capture_output=True, text=True, timeout=600
        )
        assert ended.returncode == status, ended.stderr
        return ended

    return run


def weights_of(workspace, *words):
    folder = Folder.of(workspace, plan_run(workspace, read_assignments(words)))
    return (folder.model / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ({}, "compiled+graphed graphed eager"),
        ({"steps": 1999}, "graphed eager"),
        ({"compile": True}, "compiled+graphed compiled"),
        ({"graph": True}, "compiled+graphed graphed"),
        ({"graph": False}, "eager"),
        ({"graph": False, "compile": True}, "compiled"),
    ],
)
def test_what_the_user_asks_for_is_on_every_rung(settings, names):
    train = TrainSettings(**{"steps": 2000} | settings)
    assert [rung.name for rung in rungs(train, torch.device("cuda"), Strategy())] == names.split()
    assert [rung.name for rung in rungs(train, torch.device("cpu"), Strategy())] == [
        "compiled" if train.compile else "eager"
    ]


@pytest.mark.parametrize(("zero", "names"), [(0, "compiled eager"), (2, "compiled eager"), (3, "eager")])
def test_the_real_module_is_never_graphed(zero, names):
    on_gpu = rungs(TrainSettings(steps=2000), torch.device("cuda"), Strategy("module", zero))
    assert [rung.name for rung in on_gpu] == names.split()


@pytest.mark.parametrize(
    ("faults", "rung", "left"),
    [
        ("compile", "graphed", {"compiled+graphed": "no compiler"}),
        ("gradient", "graphed", {"compiled+graphed": "compiled step's"}),
        ("capture", "eager", {"compiled+graphed": "is capturing", "graphed": "is capturing"}),
        (
            "triton memory",
            "compiled+graphed",
            {"triton": "C compiler", "keeping activations": "Out of memory"},
        ),
    ],
)
def test_a_broken_rung_is_left_for_the_next(broken, cli, workspace, faults, rung, left):
    environment = json.loads(broken(faults, "pretrain", *WORDS, "--rerun").stdout)["environment"]
    (row,) = cli("status")["runs"]
    for told in (environment, row):
        assert (told["rung"], told["fallbacks"].keys()) == (rung, left.keys())
        assert all(reason in told["fallbacks"][what] for what, reason in left.items())
    assert not (workspace.root / "replaced").exists()

    reached = weights_of(workspace, *WORDS)
    assert cli("pretrain", *WORDS, "--rerun")["environment"]["rung"] == "eager"
    assert weights_of(workspace, *WORDS) == reached


@pytest.mark.parametrize(
    ("fault", "sign", "paying"),
    [
        ("compile", "Starting again without", [1, 0, 0]),
        ("crash", "died while trying compiled+graphed", [1, 1, 0]),
        ("disk", "Starting again without", [1, 1]),
    ],
)
def test_a_grid_learns_from_the_failures_that_are_the_networks(broken, cli, tmp_path, fault, sign, paying):
    (tmp_path / "a.yaml").write_text(json.dumps(read_assignments(WORDS) | {"seed": list(range(len(paying)))}))
    launch = "grid", "--ablation", tmp_path / "a.yaml", "--launcher", "local", "cluster.parallel=1"
    runs = json.loads(broken(fault, *launch).stdout)["runs"]
    assert {run["rung"] for run in runs} == {"graphed"}
    assert [cli("logs", run["id"], "--lines", 1000)["logs"][0]["text"].count(sign) for run in runs] == paying


def test_on_a_gpu_doctor_climbs_the_ladder_with_the_ablations_own_networks(broken, tmp_path):
    (tmp_path / "a.yaml").write_text(
        json.dumps(read_assignments(WORDS[:-3]) | {"encoder": ["dgcnn", "pointnet"]})
    )
    words = "doctor", "--ablation", tmp_path / "a.yaml", "--launcher", "local", "cluster.parallel=1"
    findings = json.loads(broken("compile", *words, "encoder.width=8").stdout)
    assert [(run["encoder"], run["rung"]) for run in findings["runs"]] == [
        ("dgcnn", "graphed"),
        ("pointnet", "graphed"),
    ]
    assert "no compiler" in Path(findings["report"]).read_text()


def test_all_ranks_leave_a_rung_that_fails_on_one(broken):
    ended = broken("compile memory", "pretrain", *WORDS, launcher=TORCHRUN, BROKEN_RANK="1")
    environment = json.loads(ended.stdout)["environment"]
    assert (environment["rung"], environment["ranks"]) == ("graphed", 2)
    assert environment["fallbacks"].keys() == {"compiled+graphed", "keeping activations"}


def test_weights_that_do_not_fit_whole_are_sharded_from_the_last_checkpoint_on(broken):
    words = "pretrain", *WORDS, "train.graph=false", "train.compile=false"
    ended = broken("whole-memory", *words, launcher=TORCHRUN, BROKEN_RANK="0 1")
    environment = json.loads(ended.stdout)["environment"]
    assert environment["fallbacks"].keys() == {"keeping activations", "whole weights"}
    assert environment["engine"]["zero"] == 3 and "Resuming at step" in ended.stderr


@pytest.mark.parametrize(
    ("faults", "asked", "message"),
    [
        ("compile", ["train.compile=true", "train.graph=true"], "no compiler Without train.compile=true"),
        ("triton", ["train.triton=true"], "Without train.triton=true"),
        ("all-memory", ["train.graph=false"], "even with recomputed activations. This loss compares"),
    ],
)
def test_the_last_rung_fails_the_run_with_a_fitting_remedy(broken, cli, faults, asked, message):
    assert message in broken(faults, "pretrain", *WORDS, *asked, status=1).stderr
    assert message in cli("status")["runs"][0]["cause"]
