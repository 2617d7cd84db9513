"""What one pack leaves to the next: its splits and its work."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation

from ssl3d.data import open_dataset
from ssl3d.data.packing import PackSettings, own, pack, reading
from ssl3d.data.packing.copies import find_copies


@pytest.fixture
def source(tmp_path):
    return tmp_path / "shapes"


def write(source, numbers):
    for number in numbers:
        (folder := source / f"class {number % 3}").mkdir(parents=True, exist_ok=True)
        np.save(folder / f"{number}.npy", np.random.default_rng(number).random((50, 3)))


@pytest.fixture
def sides(workspace, source):
    """Packs, and gives each file's split by its stem."""

    def packed(name="own", resplit=False, **settings):
        pack(workspace, source, name, PackSettings(**settings), overwrite=True, resplit=resplit)
        dataset = open_dataset(workspace, name)
        return {Path(each).stem: split for split in dataset.info.splits for each in dataset.names(split)}

    return packed


@pytest.fixture
def opened(monkeypatch):
    """The stems of the files that are read."""
    stems, read_shape = [], own.read_shape
    monkeypatch.setattr(
        own,
        "read_shape",
        lambda path, *more, **named: stems.append(path.stem) or read_shape(path, *more, **named),
    )
    return stems


def test_adding_files_moves_none_and_reads_only_them(sides, source, opened):
    write(source, range(240))
    before = sides()
    opened.clear()
    write(source, range(240, 252))
    after = sides()
    assert after.items() > before.items()
    assert list(after.values()).count("test") == 51
    assert sorted(map(int, opened)) == list(range(240, 252))


@pytest.mark.parametrize("released", [False, True])
def test_a_shape_keeps_its_side_when_renamed_edited_or_away_for_a_pack(sides, source, workspace, released):
    write(source, range(30))
    before = sides(seed=0)
    if released:  # Its packs are the dataset alone.
        shutil.rmtree(workspace.datasets / ".splits")
        shutil.rmtree(workspace.cache)
    (source / "class 0").rename(source.with_name("away"))
    for path in sorted(source.glob("class 1/*"), key=lambda path: -int(path.stem)):
        path.rename(path.with_stem(str(int(path.stem) + 3)))
    for path in source.glob("class 2/*"):
        np.save(path, np.load(path)[:40])
    sides()
    source.with_name("away").rename(source / "back")
    expected = {str(int(stem) + 3 * (int(stem) % 3 == 1)): side for stem, side in before.items()}
    assert sides(seed=1, test_fraction=0.5) == expected
    assert list(sides(test_fraction=0.5, resplit=True).values()).count("test") == 15


def test_copies_in_other_units_positions_and_formats_stay_on_one_side(sides, source):
    source.mkdir()
    for number in range(20):
        random = np.random.default_rng(number)
        np.save(source / f"cloud{number}-a", cloud := random.random((300, 3)))
        np.savetxt(source / f"cloud{number}-b.xyz", random.permutation(cloud) * 1000 + 5e6, "%.0f")
        mesh = trimesh.creation.box([1, 1.5, 2 + number / 20])
        mesh.export(source / f"mesh{number}-a.stl")
        turned = mesh.subdivide()
        turned.vertices = Rotation.random(rng=number).apply(turned.vertices) / 25.4 + 3
        turned.export(source / f"mesh{number}-b.obj")
    first = sides()
    assert all(side == first[stem[:-1] + "a"] for stem, side in first.items())
    assert list(first.values()).count("test") == 16
    for path in list(source.glob("*.npy")):
        np.save(source / f"{path.stem[:-1]}c", np.load(path) * 39.37)
    for path in source.glob("*-[ab].*"):
        path.unlink()
    assert all(side == first[stem[:-1] + "a"] for stem, side in sides(seed=1).items())


def test_an_interrupted_pack_keeps_its_work(sides, source, workspace, opened, monkeypatch):
    write(source, range(12))
    read_shape = own.read_shape

    def interrupted(*given, **named):
        if len(opened) == 8:
            raise KeyboardInterrupt
        return read_shape(*given, **named)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(own, "read_shape", interrupted)
        sides()
    index = workspace.cache / "packing/own/index.jsonl"
    os.truncate(index, index.stat().st_size - 9)
    sides()
    assert len(opened) == 13
    sides("fresh")
    assert len({open_dataset(workspace, name).info.fingerprint for name in ("own", "fresh")}) == 1


def test_kept_work_follows_edits_classes_and_settings_and_does_not_pile_up(sides, source, workspace):
    def assert_as_fresh(**settings):
        shutil.rmtree(workspace.cache / "packing/fresh", ignore_errors=True)
        assert sides(resplit=True, **settings) == sides("fresh", resplit=True, **settings)
        assert len({open_dataset(workspace, name).info.fingerprint for name in ("own", "fresh")}) == 1
        own, fresh = (
            (workspace.cache / "packing" / name / "clouds").stat().st_size for name in ("own", "fresh")
        )
        assert own <= 2 * fresh

    write(source, [1, 2, 4, 5, 7, 8])
    sides()
    write(source, [0])  # Its class comes first.
    status = (path := source / "class 1/1.npy").stat()
    np.save(path, np.load(path) ** 2)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert_as_fresh()
    shutil.rmtree(source / "class 2")
    (source / "class 1/4.npy").unlink()
    assert_as_fresh()
    for settings in ({"up": "z"}, {"seed": 1}, {"columns": "y,x,z"}, {"no_classes": True}):
        assert_as_fresh(**settings)


def test_a_dataset_from_before_normals_stays_as_it_is_until_replaced(cli, source, workspace, monkeypatch):
    source.mkdir()
    trimesh.creation.box().export(source / "box.stl")
    draw, words = reading.draw, ("data", "pack", source, "--name", "own")

    def without_normals(*given, **named):
        return {field: values for field, values in draw(*given, **named).items() if field != "normals"}

    with monkeypatch.context() as patch:
        patch.setattr(reading, "draw", without_normals)
        before = cli(*words)
    shutil.rmtree(workspace.cache)
    again = cli(*words)
    assert again["fingerprint"] == before["fingerprint"]
    assert "normals, which --replace stores" in str(again["notes"])
    assert "normals" in cli(*words, "--replace")["fields"]


def test_damaged_kept_work_is_never_stored(cli, source, workspace):
    write(source, range(3))
    first = cli("data", "pack", source, "--name", "own")
    clouds = workspace.cache / "packing/own/clouds"
    clouds.write_bytes(clouds.read_bytes()[:-4] + b"oops")
    assert "Pack again" in cli("data", "pack", source, "--name", "own", status=1)
    assert cli("data", "pack", source, "--name", "own")["fingerprint"] == first["fingerprint"]


def test_a_family_of_parts_in_every_length_is_not_one_shape():
    lengths = np.random.default_rng(0).uniform(0, 200, 3000)
    copies = np.array(find_copies([[0, length] for length in [*lengths, *lengths + 0.005]]))
    assert np.unique(copies, return_counts=True)[1].max() < 400
    assert np.array_equal(copies[:3000], copies[3000:])


def test_a_single_scan_holds_out_its_end_however_it_is_cut_and_whatever_is_added(workspace, source, stored):
    def held_out(**settings):
        notes = pack(workspace, source, "own", PackSettings(**settings), overwrite=True).notes
        assert "Copies" not in str(notes)
        train, test = (stored("own", split) for split in ("train", "test"))
        assert max(cloud["centre"][0] for cloud in train.values()) < 8
        assert min(cloud["centre"][0] for cloud in test.values()) > 8
        return len(test)

    source.mkdir()
    np.save(source / "a.npy", points := np.random.default_rng(0).random((8000, 3)) * [9.99, 3.99, 0.9])
    assert held_out(cube=2) == 2
    assert held_out(cube=1, seed=1, test_fraction=0.5) == 8
    np.save(source / "b.npy", points[:3000] * [0.5, 1, 1])
    assert held_out(cube=2) == 2


def test_cleaning_removes_kept_work_but_not_under_a_running_pack(cli, sides, source, workspace, monkeypatch):
    write(source, range(6))
    read_shape, answers = own.read_shape, []
    monkeypatch.setattr(
        own, "read_shape", lambda *x, **y: answers.append(cli("clean", "caches")) or read_shape(*x, **y)
    )
    workspace.datasets.mkdir(parents=True, exist_ok=True)
    before = sides()
    assert not any(answer["removed"] for answer in answers)
    assert cli("clean", "caches")["removed"] == [str(workspace.cache / "packing")]
    assert sides(seed=1) == before
