import os
import shlex
import shutil
import signal
import time
import tracemalloc
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import trimesh

from ssl3d.data import open_dataset
from ssl3d.data.packing import reading
from ssl3d.data.readers import load_clouds
from ssl3d.data.workers import most_workers


@pytest.fixture
def source(tmp_path):
    return tmp_path / "mis formas ñ"


def write(folder, names, count=40, columns=3):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(folder / name, np.random.default_rng(zlib.crc32(name.encode())).random((count, columns)))


def test_subfolders_are_classes_and_the_split_is_stratified(cli, source, stored):
    write(source, [f"unzipped/{kind}/{i}" for kind in ("car", "train") for i in range(10)])
    write(source, ["unzipped/unique/only"])
    (source / "README.txt").write_text("Shapes.")
    (source / "unzipped/car/._0.npy").write_text("metadata")
    answer = cli("data", "pack", source, "--name", "own")
    assert answer["splits"] == {"train": 17, "test": 4}
    assert answer["classes"] == ["car", "train", "unique"]
    assert sorted(cloud["class"] for cloud in stored("own", "test").values()) == ["car"] * 2 + ["train"] * 2
    train = stored("own", "train")
    assert all(name.split("/")[1] == cloud["class"] for name, cloud in train.items())
    assert list(train) != sorted(train)


@pytest.mark.parametrize("pattern", ["{split}/{kind}/a", "{kind}/{split}/a"])
def test_split_folders(cli, source, stored, pattern):
    write(source, [pattern.format(split=split, kind=kind) for split in ("Train", "test") for kind in "pq"])
    assert cli("data", "pack", source, "--name", "own")["classes"] == ["p", "q"]
    assert all("test/" in name for name in stored("own", "test"))
    assert len(stored("own", "train")) == 2


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["train/a", "test/b", "extra/c"], "extra/c.npy is in none"),
        (["car/a", "loose"], "--no-classes"),
    ],
)
def test_an_unclear_folder_is_refused(cli, source, names, cause):
    write(source, names)
    assert cause in cli("data", "pack", source, "--name", "own", status=2)


def test_files_beside_the_class_folders_are_listed_together_or_skipped(cli, source):
    write(source, ["car/a", "bus/b", "loose"])
    (source / "parts list.csv").write_text("name,price")
    message = cli("data", "pack", source, "--name", "own", status=2)
    assert "loose.npy" in message and "parts list.csv" in message
    answer = cli("data", "pack", source, "--name", "own", "--skip-bad")
    assert (answer["splits"], answer["classes"]) == ({"train": 2}, ["bus", "car"])


def test_folders_need_not_be_classes(cli, source):
    write(source, ["monday/a", "b"])
    answer = cli("data", "pack", source, "--name", "own", "--no-classes", "--test-fraction", 0)
    assert (answer["splits"], answer["classes"]) == ({"train": 2}, [])


def test_copies_and_other_formats_of_a_shape_stay_in_one_split(cli, source, stored):
    write(source, map(str, range(10)))
    for i in range(10):
        shutil.copy(source / f"{i}.npy", source / f"{i} copy.npy")
        np.savetxt(source / f"{i}.xyz", np.load(source / f"{i}.npy"), "%.3f")
    assert cli("data", "pack", source, "--name", "own")["splits"] == {"train": 24, "test": 6}
    assert len({name[0] for name in stored("own", "test")}) == 2


def test_stored_clouds_are_those_that_load_clouds_gives(cli, source, stored):
    write(source, ["a", "b"], count=500, columns=6)
    named = "x,y,z,r,g,b"
    write(source, ["sparse"], count=7, columns=6)
    answer = cli(
        "data", "pack", source, "--name", "own", "--up", "z", "--test-fraction", 0, "--columns", named
    )
    assert answer["points"] == 500
    assert any("sparse.npy has only 7" in note for note in answer["notes"])
    packed = stored("own", "train")
    for path, cloud in load_clouds([source], 100, up="z", columns=named):
        twin = packed[path.rpartition("/")[2]]
        assert np.array_equal(twin["points"][:100], cloud["points"])
        assert np.array_equal(twin["colors"][:100], cloud["colors"])
        assert np.array_equal(twin["centre"], cloud["centre"])


def test_part_labels_are_kept_and_missing_colours_reported(cli, source):
    for name, text in {
        "cup/a.csv": "x,y,z,label\n0,0,0,0\n1,1,1,1\nnan,nan,nan,0\n",
        "key/b.csv": "x,y,z,r,g,b,label\n0,0,0,9,9,9,5\n1,2,1,9,9,9,4\n",
    }.items():
        (source / name).parent.mkdir(parents=True)
        (source / name).write_text(text)
    answer = cli("data", "pack", source, "--name", "own")
    assert answer["class_parts"] == [[0, 1], [4, 5]]
    assert "colors" not in answer["fields"]
    assert "Stored no colours" in str(answer["notes"])
    assert "Dropped 1 point " in str(answer["notes"])


def test_poses_beside_scans_do_not_set_the_number_of_points(cli):
    folder = Path(__file__).parents[1] / "readers/files/side-files/in"
    answer = cli("data", "pack", folder, "--name", "own", "--test-fraction", 0)
    assert (answer["splits"], answer["points"]) == ({"train": 3}, 300)
    assert "Passed over 4 other files" in str(answer["notes"])


def test_a_folder_of_arrays_is_one_shape_with_all_its_fields(cli, source, stored):
    for room in ("hall", "lab"):
        write(source, [f"{room}/coord"])
        x = np.load(source / room / "coord.npy")[:, 0]
        fields = {"color": np.outer(x, [1, 1, 1]), "normal": [[0, 0, 5]] * 40, "strength": 900 * x}
        for name, values in (fields | {"segment": np.where(x > 0.5, 3, -1)[:, None]}).items():
            np.save(source / room / name, values)
    answer = cli("data", "pack", source, "--name", "own", "--up", "z", "--test-fraction", 0)
    assert (answer["classes"], answer["class_parts"]) == (["all"], [[3]])
    assert "Kept coordinates, colours, normals, intensity, part labels" in str(answer["notes"])
    x = (cloud := stored("own", "train")["lab"])["original"][:, 0]
    assert cloud["colors"][:, 0] == pytest.approx(255 * x, abs=1)
    assert cloud["intensity"] == pytest.approx(900 * x, abs=1)
    assert (cloud["normals"] == [0, 1, 0]).all()
    assert np.array_equal(cloud["parts"], np.where(x > 0.5, 3, -1))


def test_rooms_are_cut_into_cubes_that_stay_on_one_side(cli, source, stored, workspace):
    source.mkdir()
    for room in range(4):
        points = np.random.default_rng(room).random((1200, 3)) * [5.9, 3.9, 1] + 5e6
        np.save(source / f"{room}.npy", np.concatenate([points, [[0, 9, 9]]]))
    trimesh.creation.box([5.9, 3.9, 1]).export(source / "mesh.stl")
    answer = cli("data", "pack", source, "--name", "own", "--cube", 2)
    assert answer["splits"] == {"train": 24, "test": 6}
    assert len({name.partition("/")[0] for name in stored("own", "test")}) == 1
    assert all(np.ptp(cloud["original"], axis=0).max() < 2.01 for cloud in stored("own", "train").values())
    assert open_dataset(workspace, "own").info.origin["cube"] == 2
    (source / "mesh.stl").unlink()
    assert "Change --cube" in cli(
        "data", "pack", source, "--name", "fine", "--cube", 0.3, "--points", 8000, status=2
    )
    assert "too small" in cli("data", "pack", source, "--name", "fine", "--cube", 1e-9, status=2)


def test_bad_files_stop_the_pack_unless_skipped(cli, source, workspace):
    write(source, ["good"])
    (source / "empty.ply").touch()
    (source / "scan.fbx").write_text("Kaydara")
    message = cli("data", "pack", source, "--name", "own", status=2)
    assert "empty.ply: it is empty" in message
    assert "scan.fbx: its format" in message
    assert not list(workspace.datasets.glob("*"))
    answer = cli("data", "pack", source, "--name", "own", "--skip-bad")
    assert answer["splits"] == {"train": 1}
    assert sum(note.startswith("Skipped") for note in answer["notes"]) == 2


@pytest.mark.parametrize(
    "words",
    [["--up", "w"], ["--points", 10**6], ["--layout", "file"], ["--layout", "scannet"], ["--name", "../x"]],
)
def test_bad_options(cli, source, words):
    write(source, ["a"])
    assert str(words[1]) in cli("data", "pack", source, "--name", "own", *words, status=2)


def test_a_folder_without_shapes(cli, tmp_path):
    assert "not a folder" in cli("data", "pack", tmp_path / "absent", "--name", "own", status=2)
    assert "holds no shapes" in cli("data", "pack", tmp_path, "--name", "own", status=2)


def test_the_bytes_depend_on_neither_the_path_nor_the_workers(cli, source, tmp_path, monkeypatch):
    write(source, [f"{i % 3}/{i}" for i in range(40)])
    alone = cli("data", "pack", source, "--name", "own")
    source.rename(tmp_path / "moved")
    monkeypatch.setattr(reading, "count_workers", lambda paths: 2)
    assert cli("data", "pack", tmp_path / "moved", "--name", "again")["fingerprint"] == alone["fingerprint"]


def test_a_workspace_inside_the_source_is_not_packed(cli, tmp_path, workspace):
    write(tmp_path, ["a", "b"])
    write(workspace.cache, ["features"])
    assert sum(cli("data", "pack", tmp_path, "--name", "own")["splits"].values()) == 2


def test_another_dataset_is_replaced_only_on_request(cli, source):
    write(source, ["a", "b"])
    first = cli("data", "pack", source, "--name", "own")
    assert cli("data", "pack", source, "--name", "own")["fingerprint"] == first["fingerprint"]
    for change in (["--up", "z"], ["--seed", 1]):
        assert "--replace" in cli("data", "pack", source, "--name", "own", *change, status=2)
    assert cli("data", "pack", source, "--name", "own", "--up", "z", "--replace") != first


def test_the_quoted_command_repairs_a_damaged_shard(cli, source, workspace):
    write(source, ["a", "b"])
    first = cli("data", "pack", source, "--name", "own", "--up", "x", "--points", 16, "--skip-bad")
    next((workspace.datasets / "own").glob("*.tar")).write_bytes(b"")
    command = shlex.split(cli("data", "verify", "own", status=1).partition("Repair it with: ssl3d")[2])
    assert cli(*command)["fingerprint"] == first["fingerprint"]
    cli("data", "verify", "own")


def test_memory_does_not_hold_the_clouds(cli, source):
    def peak(name, files):
        write(source / name, map(str, range(files)), count=1024)
        tracemalloc.start()
        cli("data", "pack", source / name, "--name", name, "--test-fraction", 0)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    peak("warm", 2)
    assert peak("many", 500) - peak("few", 200) < 300 * 1024 * 6 / 2


@pytest.mark.skipif(most_workers() < 2, reason="needs two cores")
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_pack_leaves_no_process_and_no_dataset(cli, spawn, source, workspace, ending):
    source.mkdir()
    np.savetxt(source / "0.xyz", np.random.default_rng(0).random((20000, 3)))
    for i in range(1, 2000):
        (source / f"{i}.xyz").symlink_to("0.xyz")
    process = spawn("data", "pack", source, "--name", "own", start_new_session=True)
    clouds = workspace.cache / "packing/own/clouds"
    while not (clouds.exists() and clouds.stat().st_size):
        assert process.poll() is None
        time.sleep(0.005)
    workers = psutil.Process(process.pid).children()
    assert workers
    # A terminal sends Ctrl-C to every process, whereas a kill reaches the parent alone.
    (os.killpg if ending == signal.SIGINT else os.kill)(process.pid, ending)
    # The workers share these pipes, which close only when all have ended.
    assert "Traceback" not in process.communicate(timeout=120)[1] or ending == signal.SIGKILL
    deadline = time.monotonic() + 60
    for worker in workers:
        with suppress(psutil.NoSuchProcess):
            while worker.status() != "zombie":
                assert time.monotonic() < deadline
                time.sleep(0.01)
    assert not list(workspace.datasets.glob("*"))
    write(source / "few", ["a"])
    cli("data", "pack", source / "few", "--name", "own")
    assert open_dataset(workspace, "own").info.splits == {"train": 1}
