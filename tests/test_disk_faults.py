"""Each command on a real file system that is full, or read-only."""

import os
import shutil
import subprocess

import numpy as np
import pytest
from tiny import RUN

from ssl3d.core.workspace import Workspace

PRETRAIN = [
    "pretrain",
    "encoder=pointnet-plain",
    "pretext=byol",
    *RUN,
    "train.steps=4",
    "train.checkpoint_every=2",
]
PROBE = ["task=probe", "dataset=simpleshape-100"]


@pytest.fixture
def workspace(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", disk], capture_output=True
    ).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the right to mount a tmpfs")
    yield Workspace.at(disk)
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.fixture
def scans(tmp_path):
    (tmp_path / "scans").mkdir()
    for number in range(40):
        np.save(tmp_path / "scans" / f"{number}.npy", np.random.default_rng(number).normal(size=(256, 3)))
    return tmp_path / "scans"


def test_on_a_full_disk_each_command_says_so_and_then_recovers(cli, workspace, scans):
    def through_a_full_disk(*words):
        filler = workspace.root / "filler"
        for room in (0, 20_000):
            filler.unlink(missing_ok=True)
            filler.write_bytes(bytes(shutil.disk_usage(workspace.root).free - room))
            message = cli(*words, status=1)
            assert any(word in message for word in ("space", "is full", "Make room")), message
        filler.unlink()
        return cli(*words)

    assert through_a_full_disk("data", "pack", scans, "--name", "scans")["splits"] == {"train": 32, "test": 8}
    through_a_full_disk("data", "generate", "simpleshape", "--count", 100, "--name", "simpleshape-100")
    run = through_a_full_disk(*PRETRAIN)
    scores = through_a_full_disk("evaluate", run["id"], *PROBE)["metrics"]
    through_a_full_disk("report")
    assert through_a_full_disk("sync")["updated"] == 1

    assert cli(*PRETRAIN, "--rerun")["loss"] == run["loss"]
    assert cli("evaluate", run["id"], *PROBE)["metrics"] == scores


def test_a_read_only_workspace_can_be_read_and_refuses_new_work(cli, workspace, scans, tmp_path):
    run = cli(*PRETRAIN)
    scores = cli("evaluate", run["id"], *PROBE)["metrics"]
    subprocess.run(["mount", "-o", "remount,ro", workspace.root], check=True)

    assert cli(*PRETRAIN) == run
    assert cli("evaluate", run["id"], *PROBE)["metrics"] == scores
    assert [row["state"] for row in cli("status")["runs"]] == ["done"]
    cli("data", "verify", "simpleshape-100")
    cli("export", run["id"], "--out", tmp_path / "exported")
    cli("embed", run["id"], scans, "--out", tmp_path / "features.npz")
    cli("report", "--out", tmp_path / "report")
    for words in ([*PRETRAIN, "seed=1"], ["data", "pack", scans, "--name", "scans"], ["sync"]):
        assert "Read-only" in cli(*words, status=1)
