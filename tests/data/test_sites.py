"""Shared datasets, staging, and the load that reading puts on a file system."""

import os
import shutil
import subprocess
import sys
from contextlib import closing
from itertools import islice

import pytest
import torch

from ssl3d.core.workspace import Workspace
from ssl3d.data import RankSlice, describe, open_dataset

SLICE = RankSlice(seed=0, micro_batch_size=32)


def points_of(stream, steps):
    return torch.cat([batch["points"] for (batch,) in islice(stream, steps)])


def test_shared_datasets_are_read_and_never_written(cli, workspace, tmp_path, monkeypatch):
    theirs = Workspace.at(tmp_path / "theirs")
    expected = open_dataset(theirs, "simpleshape-40").read("train", ["points"])["points"]
    shutil.copytree(theirs.datasets / "simpleshape-40", theirs.datasets / "parts")
    (tmp_path / "raw" / "parts").mkdir(parents=True)  # A download of that name is no dataset.
    monkeypatch.setenv("SSL3D_DATASETS", f"{tmp_path}/raw:{tmp_path}/absent:{theirs.datasets}")

    assert [row["name"] for row in cli("data", "list")["datasets"]] == ["parts", "simpleshape-40"]
    for name in ("parts", "simpleshape-40"):
        assert torch.equal(open_dataset(workspace, name).read("train", ["points"])["points"], expected)
    assert not workspace.root.exists()

    (theirs.datasets / "parts" / "test-000000.tar").write_bytes(b"")
    assert "tell its owner" in cli("data", "verify", "parts", status=1)
    cli("data", "generate", "composite", "--count", 8, "--name", "parts")
    assert describe(workspace, "parts").splits["train"] == 8
    assert describe(theirs, "parts").splits["train"] == 40


def test_reading_blocks_opens_each_shard_once(workspace, monkeypatch):
    dataset = open_dataset(workspace, "simpleshape-640")
    calls, stat = [], os.stat
    sys.addaudithook(lambda event, arguments: event == "open" and calls.append(str(arguments[0])))
    monkeypatch.setattr(os, "stat", lambda path, **options: calls.append(str(path)) or stat(path, **options))
    assert len(list(dataset.blocks("train", ["points", "label"]))) == 20
    touched = [os.path.basename(path) for path in calls if "simpleshape-640" in path]  # noqa: PTH119
    assert sorted(touched) == ["train-000000.json", "train-000000.tar"]


def test_staged_shards_give_the_same_batches_and_go_with_their_last_reader(workspace, tmp_path, monkeypatch):
    with closing(open_dataset(workspace, "simpleshape-64").batches(SLICE, ["points"])) as stream:
        expected = points_of(stream, 40)
    monkeypatch.setenv("LOCAL", str(tmp_path))
    monkeypatch.setenv("SSL3D_SCRATCH", "$LOCAL")
    first, second = (open_dataset(workspace, "simpleshape-64") for _ in range(2))
    with closing(first.batches(SLICE, ["points"])) as stream:
        assert torch.equal(points_of(stream, 40), expected)
        while not any(tmp_path.glob("ssl3d-shards-*/*/*.tar")):
            next(stream)
        (workspace.datasets / "simpleshape-64" / "train-000000.tar").unlink()
        with closing(second.batches(SLICE, ["points"])) as from_the_copy:
            assert torch.equal(points_of(from_the_copy, 40), expected)
        assert any(tmp_path.glob("ssl3d-shards-*/*/*.tar"))
    assert not any(tmp_path.glob("ssl3d-shards-*/*/"))


@pytest.mark.parametrize("scratch", ["$UNSET/x", "full"])
def test_a_useless_scratch_folder_costs_no_run(workspace, tmp_path, monkeypatch, scratch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "full").mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", "full"], capture_output=True
    ).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the right to mount a tmpfs")
    try:
        monkeypatch.setenv("SSL3D_SCRATCH", scratch)
        with closing(open_dataset(workspace, "simpleshape-64").batches(SLICE, ["points"])) as stream:
            assert len(points_of(stream, 10)) == 320
            assert not any(tmp_path.glob("full/**/*.tar"))
    finally:
        subprocess.run(["umount", "--lazy", "full"], check=True)
