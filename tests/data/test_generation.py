import os
import re
import resource
import shlex
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.image import imread

from ssl3d.core.errors import Damaged
from ssl3d.data import RankSlice, describe, open_dataset, stored_names


def generate(count, name="mine", *more):
    return ("data", "generate", "simpleshape", "points=16", "--count", count, "--name", name, *more)


def contents(workspace, name):
    return {path.name: path.read_bytes() for path in (workspace.datasets / name).iterdir()}


def read_an_epoch(workspace, name):
    dataset = open_dataset(workspace, name)
    with closing(dataset.batches(RankSlice(0, 10), ["points"])) as stream:
        return list(islice(stream, dataset.size // 10))


def run_the_repair_in(message, cli):
    program, *words, option, _ = shlex.split(message.split("Repair it with: ")[1])
    assert (program, option) == ("ssl3d", "--workspace")
    cli(*words)


def wait_for_a_shard(workspace, process):
    while not (indexes := list(workspace.datasets.glob(".drafts/mine/*/train-000000.json"))):
        assert process.poll() is None, process.communicate()
        time.sleep(0.01)
    return indexes[0].with_suffix(".tar")


def test_a_named_set_is_described_first_and_generated_on_first_use(workspace):
    promised = describe(workspace, "composite-40")
    assert not promised.stored and not workspace.root.exists()
    with ThreadPoolExecutor(3) as pool:
        (stored, *others) = pool.map(lambda _: open_dataset(workspace, "composite-40").info, range(3))
    assert others == [stored] * 2 and stored.stored
    assert stored.splits == {"train": 40, "test": 8}
    assert vars(stored) | {"stored": False, "size": promised.size} == vars(promised)
    assert stored.size == pytest.approx(promised.size, rel=0.05)


def test_a_million_simpleshapes_are_planned_within_13_kb_each(workspace):
    million = describe(workspace, "simpleshape-1m")
    assert million.splits == {"train": 10**6, "test": 2000}
    assert million.fingerprint == describe(workspace, "simpleshape-1000k").fingerprint
    assert open_dataset(workspace, "simpleshape-160").info.size / 192 < million.size / 10**6 < 13000


def test_a_small_set_is_the_start_of_a_large_one_and_test_shapes_are_others(workspace, cli):
    cli(*generate(50, "small"))
    cli(*generate(90, "large"))
    cli(*generate(50, "reseeded", "seed=1"))
    small, large, reseeded = (open_dataset(workspace, name) for name in ("small", "large", "reseeded"))
    for split, count in small.info.splits.items():
        points = small.read(split, ["points"])["points"]
        assert torch.equal(points, large.read(split, ["points"], range(count))["points"])
    scales = [
        data.read(split, ["scale"])["scale"] for data in (large, reseeded) for split in ("train", "test")
    ]
    assert len(torch.cat(scales).unique()) == 90 + 18 + 50 + 10
    assert len({data.info.fingerprint for data in (small, large, reseeded)}) == 3


def test_a_killed_generation_resumes_to_the_bytes_of_any_other(workspace, cli, spawn):
    process = spawn(*generate("13k", "mine", "--workers", 1))
    finished = wait_for_a_shard(workspace, process)
    process.kill()
    process.wait()
    written = finished.stat().st_mtime_ns
    assert stored_names(workspace) == []
    assert cli(*generate("13k", "mine", "--workers", 1))["splits"] == {"train": 13000, "test": 2000}
    assert (workspace.datasets / "mine" / finished.name).stat().st_mtime_ns == written
    cli(*generate("13k", "other", "--workers", 3))
    assert contents(workspace, "mine") == contents(workspace, "other")


def test_ctrl_c_leaves_no_process_and_nothing_half_written(workspace, spawn):
    process = spawn(
        *generate("200k", "mine", "--workers", 2),
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    wait_for_a_shard(workspace, process)
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in process.communicate()[1] and process.returncode == 130
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)
    assert stored_names(workspace) == [] and not list(workspace.root.rglob("*.partial"))


def test_a_disk_that_is_too_small_or_fills_up_loses_nothing(workspace, cli):
    cli(*generate(10))
    assert re.search("needs .* free", cli(*generate("900000000m", "mine", "--replace"), status=1))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        cli(*generate(600, "mine", "--replace"), status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert open_dataset(workspace, "mine").size == 10
    assert cli(*generate(600, "mine", "--replace"))["splits"]["train"] == 600


def flip_a_point(path):
    data = bytearray(path.read_bytes())
    data[data.index(b"001.points.npy") + 800] ^= 1
    path.write_bytes(data)


FAULTS = {
    "missing": ("tar", Path.unlink),
    "cut at a header": ("tar", lambda path: os.truncate(path, path.read_bytes().index(b"001.centre.npy"))),
    "one bit": ("tar", flip_a_point),
    "index missing": ("json", Path.unlink),
    "index altered": ("json", lambda path: path.write_text(path.read_text().replace("512", "513"))),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_damage_stops_the_stream_with_a_command_that_repairs_it(workspace, cli, fault):
    cli(*generate(70, "mine", "noise=false", "seed=3"))
    sound = contents(workspace, "mine")
    suffix, damage = FAULTS[fault]
    damage(workspace.datasets / f"mine/train-000000.{suffix}")
    with pytest.raises(Damaged, match=f"train-000000.{suffix}") as stop:
        read_an_epoch(workspace, "mine")
    assert f"train-000000.{suffix}" in cli("data", "verify", "mine", status=1)
    run_the_repair_in(str(stop.value), cli)
    assert contents(workspace, "mine") == sound
    assert cli("data", "verify", "mine")["shards"] == 2


def test_a_shard_of_another_dataset_is_noticed(workspace, cli):
    cli(*generate(20))
    cli(*generate(20, "other", "seed=1"))
    for path in (workspace.datasets / "other").glob("train-*"):
        path.replace(workspace.datasets / "mine" / path.name)
    with pytest.raises(Damaged, match="altered") as stop:
        read_an_epoch(workspace, "mine")
    run_the_repair_in(str(stop.value), cli)
    assert len(read_an_epoch(workspace, "mine")) == 2


@pytest.mark.parametrize(("old", "new"), [('"clouds": 5', '"clouds": 4'), ("}", "")])
def test_a_damaged_manifest_is_listed_and_repaired(workspace, cli, old, new):
    cli(*generate(5))
    cli("data", "generate", "simpleshape", "--count", 5)
    manifest = workspace.datasets / "simpleshape-5/manifest.json"
    manifest.write_text(manifest.read_text().replace(old, new))
    listing = cli("data", "list")
    assert [dataset["name"] for dataset in listing["datasets"]] == ["mine"]
    run_the_repair_in(listing["unreadable"]["simpleshape-5"], cli)
    assert cli("data", "list")["unreadable"] == {}


def test_a_newer_format_is_neither_read_nor_overwritten(workspace, cli):
    cli(*generate(5))
    manifest = workspace.datasets / "mine/manifest.json"
    manifest.write_text(manifest.read_text().replace('"format": 1', '"format": 2'))
    assert "Upgrade ssl3d" in cli("data", "verify", "mine", status=2)
    assert "Upgrade ssl3d" in cli(*generate(5), status=2)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (generate(6), "--replace"),
        (generate(0), "not a number of shapes"),
        (generate(5, "simpleshape-5"), "is kept for"),
        (generate(5, "../out"), "cannot name a dataset"),
        (generate(5, "new", "noize=false"), "Did you mean 'noise'"),
        (("data", "generate", "composit", "--count", 5), "Did you mean 'composite'"),
        (("data", "verify", "mien"), "Did you mean 'mine'"),
        (("data", "show", "mine", "--split", "val"), "Choose from: test, train"),
        (("data", "show", "mine", "--out", "notes.txt"), "PNG"),
    ],
)
def test_bad_input_is_refused(workspace, cli, words, message):
    cli(*generate(5))
    assert message in cli(*words, status=2)
    assert stored_names(workspace) == ["mine"]


def test_show_draws_stored_planned_and_endless_sets_without_generating(workspace, cli):
    cli(*generate(3))
    picture = imread(cli("data", "show", "mine+composite-2+simpleshape-endless")["path"])
    assert all(row.std() > 0.01 for row in np.array_split(picture[:, :200, :3], 5))
    assert stored_names(workspace) == ["mine"]


def test_plain_webdataset_reads_shards_as_the_docs_show(workspace, cli, tmp_path, monkeypatch):
    cli(*generate(70, "shapes"))
    expected = open_dataset(workspace, "shapes").read("train", ["points", "label"])
    workspace.root.rename(tmp_path / "workspace")
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs/shards.md").read_text()
    (snippet,) = [code for code in re.findall("```python\n(.*?)```", page, re.S) if "WebDataset" in code]
    exec(snippet, names := {})
    assert np.array_equal(names["points"], expected["points"])
    assert np.array_equal(names["labels"], expected["label"])
