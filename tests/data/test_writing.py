import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ssl3d.core.errors import BadInput, Damaged
from ssl3d.core.workspace import Workspace
from ssl3d.data import NotPacked, describe, open_dataset, stored_names, write_dataset

CLASSES = ["silla", "lámpara"]


def clouds(count, seed=0):
    random = np.random.default_rng(seed)
    return [
        {
            "name": f"año 1/chair.{number:03d}#",
            "points": random.uniform(-0.5, 0.5, (8, 3)).astype(np.float16),
            "centre": random.random(3) + 6e6,
            "scale": random.random(),
            "colors": random.integers(256, size=(8, 3)),
            "parts": random.integers(300, size=8),
            "label": number % 2,
        }
        for number in range(count)
    ]


def write(workspace, train, name="mine", **options):
    return write_dataset(workspace, name, {"train": train}, classes=CLASSES, **options)


def test_clouds_come_back_as_written_from_a_moved_workspace(workspace, tmp_path):
    written = clouds(70)
    splits = {"train": iter(written), "val": [], "5w10s-3-train": clouds(1)}
    info = write_dataset(workspace, "mine", splits, classes=CLASSES, class_parts=[range(2), np.arange(2, 5)])
    dataset = open_dataset(Workspace.at(workspace.root.rename(tmp_path / "moved")), "mine")
    assert dataset.info == info
    assert (info.splits, info.class_parts) == ({"train": 70, "5w10s-3-train": 1}, [[0, 1], [2, 3, 4]])
    assert dataset.names("train") == [cloud["name"] for cloud in written]
    assert dataset.labels("train").tolist() == [0, 1] * 35
    chosen = [69, 0, 33, 0]
    for field in info.fields:
        expected = np.array([cloud[field] for cloud in written])
        assert np.array_equal(dataset.read("train", [field], chosen)[field], expected[chosen])
        assert np.array_equal(np.concatenate([b[field] for b in dataset.blocks("train", [field])]), expected)
    assert dataset.read("train", ["points"], [])["points"].shape == (0, 8, 3)
    with pytest.raises(IndexError):
        dataset.read("train", ["points"], [-1])
    with pytest.raises(BadInput, match="Unknown mine split 'val'"):
        dataset.labels("val")


def test_the_same_content_changes_nothing_and_other_content_needs_replace(workspace):
    first = write(workspace, clouds(3))
    inode = (workspace.datasets / "mine").stat().st_ino
    assert write(workspace, clouds(3), origin={"source": "elsewhere"}) == first
    with pytest.raises(BadInput, match="--replace"):
        write(workspace, clouds(3, seed=1))
    assert (workspace.datasets / "mine").stat().st_ino == inode
    assert write(workspace, clouds(3), name="copy").fingerprint == first.fingerprint
    second = write(workspace, clouds(3, seed=1), replace=True)
    assert second == describe(workspace, "mine") and second.fingerprint != first.fingerprint


def test_the_same_content_repairs_a_damaged_copy(workspace):
    write(workspace, clouds(3), command=["data", "pack", "my files"])
    (workspace.datasets / "mine/train-000000.tar").unlink()
    with pytest.raises(Damaged, match=r"000000.tar is missing.*ssl3d data pack 'my files' --name mine"):
        open_dataset(workspace, "mine")
    write(workspace, clouds(3))
    assert len(open_dataset(workspace, "mine").names("train")) == 3


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"points": np.full((8, 3), np.nan)}, "NaN"),
        ({"points": np.zeros((9, 3))}, "all must have"),
        ({"label": 2}, "there are 2 classes"),
    ],
)
def test_a_bad_cloud_is_named_and_the_old_dataset_stays(workspace, fault, message):
    old = write(workspace, clouds(3))
    *good, last = clouds(40)
    with pytest.raises(BadInput, match=f"chair.039.*{message}"):
        write(workspace, [*good, last | fault], replace=True)
    assert open_dataset(workspace, "mine").info == old
    assert len(list(workspace.root.rglob("*.tar"))) == 1


@pytest.mark.parametrize("name", ["../out", ".drafts", "a+b", "", "simpleshape-10k", "composite-endless"])
def test_unsafe_and_reserved_names_are_refused(workspace, name):
    with pytest.raises(BadInput, match="name"):
        write(workspace, clouds(1), name=name)
    assert not workspace.root.exists()


def test_no_clouds_make_no_dataset(workspace):
    with pytest.raises(BadInput, match="no clouds"):
        write(workspace, [])
    assert stored_names(workspace) == []


def test_replace_never_deletes_a_users_own_files(workspace):
    download = workspace.datasets / "mine/chair.off"
    download.parent.mkdir(parents=True)
    download.write_text("OFF")
    with pytest.raises(BadInput, match="no part of a dataset"):
        write(workspace, clouds(1), replace=True)
    assert download.exists()


def test_of_writers_at_once_one_content_wins(workspace):
    with ThreadPoolExecutor(4) as pool:
        writers = [pool.submit(write, workspace, clouds(70, seed % 2)) for seed in range(4)]
    winners = [writer.result() for writer in writers if not isinstance(writer.exception(), BadInput)]
    assert winners == [open_dataset(workspace, "mine").info] * 2


def test_a_renamed_folder_is_the_same_dataset(workspace):
    info = write(workspace, clouds(3))
    shutil.move(workspace.datasets / "mine", workspace.datasets / "ours")
    assert open_dataset(workspace, "ours").info.fingerprint == info.fingerprint


def test_unknown_names_get_the_command_or_the_nearest_name(workspace):
    with pytest.raises(NotPacked) as refusal:
        describe(workspace, "simpleshape-1k+densepoint")
    assert refusal.value.command.startswith("ssl3d data pack FOLDER --name densepoint")
    assert "colors" in refusal.value.fields
    with pytest.raises(BadInput, match="Did you mean 'simpleshape-10k'"):
        describe(workspace, "simpleshapes-10k")
    with pytest.raises(BadInput, match="cannot name a dataset"):
        describe(workspace, "../runs")
