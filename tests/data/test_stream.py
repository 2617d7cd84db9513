import threading
from collections import Counter
from contextlib import closing
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch

from ssl3d.core.errors import BadInput
from ssl3d.core.workspace import Workspace
from ssl3d.data import InMemory, RankSlice, describe, open_dataset, open_source, write_dataset
from ssl3d.data.order import Order


def numbered(first, count, points):
    """Clouds whose scale is their number."""
    for number in range(first, first + count):
        yield {"name": f"{number}", "points": np.zeros((points, 3)), "centre": np.zeros(3), "scale": number}


@pytest.fixture(scope="module")
def stocked(tmp_path_factory):
    workspace = Workspace.at(tmp_path_factory.mktemp("stream"))
    write_dataset(workspace, "large", {"train": numbered(0, 4500, 4), "test": numbered(-9, 9, 4)})
    write_dataset(workspace, "tiny", {"train": numbered(10000, 3, 8)})
    return workspace


def take(source, share, steps, field="scale", device="cpu"):
    """A field as (steps, own substreams, micro-batch, ...)."""
    with closing(source.batches(share, [field], device)) as stream:
        return torch.stack(
            [torch.stack([substream[field] for substream in step]) for step in islice(stream, steps)]
        )


@pytest.mark.parametrize("seed", range(30))
def test_lanes_cover_each_epoch_once_and_resume_anywhere(seed):
    random = np.random.default_rng(seed)
    size, block, substreams = (int(random.choice(c)) for c in ([1, 2, 7, 64, 301], [1, 4, 32], [1, 2, 3, 11]))
    order = Order(size, block, substreams, seed)
    read = np.array([list(islice(order.indices(substream, 0), 3 * size)) for substream in range(substreams)])
    for epoch in read.T.reshape(-1, size)[:3]:
        assert sorted(epoch) == list(range(size))
    for substream, position in random.integers([substreams, 3 * size], size=(6, 2)).tolist():
        rest = read[substream, position:].tolist()
        assert list(islice(order.indices(substream, position), len(rest))) == rest


def test_a_late_position_is_found_without_replaying():
    order = Order(1_000_000, 32, 4, seed=0)
    late = list(islice(order.indices(3, 10**12), 5000))
    assert late[4000:] == list(islice(order.indices(3, 10**12 + 4000), 1000))


def test_batches_mix_blocks_and_differ_by_epoch_and_seed(stocked):
    source, share = open_source(stocked, "large"), RankSlice(0, 50, 2, range(2))
    first, second = take(source, share, 90).long().view(2, -1)
    assert sorted(first.tolist()) == sorted(second.tolist()) == list(range(4500))
    assert (first == second).sum() < 20
    assert len((first[:100] // 32).unique()) > 40
    assert not torch.equal(first[:100], take(source, replace(share, seed=1), 1).long().flatten())


def test_lanes_of_one_block_are_dealt_anew_in_each_epoch():
    source = InMemory({"anything": torch.arange(20)})
    substream = take(source, RankSlice(0, 10, 2, range(1)), 12, "anything")
    assert set(substream.flatten().tolist()) == set(range(20))


@pytest.mark.parametrize(
    "name", ["large", "tiny", "simpleshape-endless", "large:2.5+tiny+simpleshape-endless:0.2"]
)
def test_a_lane_depends_neither_on_the_ranks_nor_on_the_resumption(stocked, name):
    source, share = open_source(stocked, name), RankSlice(5, 6, 3, range(3))
    state = torch.get_rng_state()
    whole = take(source, share, 9)
    assert whole.shape == (9, 3, 6)
    assert torch.equal(whole[4:, 1:], take(source, replace(share, own=range(1, 3), first_step=4), 5))
    assert torch.equal(state, torch.get_rng_state())
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("ssl3d-reader")]


def test_endless_shapes_never_repeat_and_are_never_stored(workspace):
    source = open_source(workspace, "composite-endless")
    assert source.size is None and source.info.datasets == []
    assert len(take(source, RankSlice(0, 20, 2, range(2)), 3).unique()) == 120
    assert not workspace.root.exists()
    with pytest.raises(BadInput, match="only for pretraining"):
        open_dataset(workspace, "composite-endless")


def test_a_mixture_keeps_its_weights_and_its_members_epochs(stocked):
    source = open_source(stocked, "large:9+tiny")
    assert source.size == 4503 and source.info.datasets == ["large", "tiny"]
    share = RankSlice(0, 4, 2, range(2))
    seen = Counter(take(source, share, 30).flatten().tolist())
    assert [seen.pop(number) for number in (10000, 10001, 10002)] == [8, 8, 8]
    assert len(seen) == 216 and min(seen) >= 0
    assert take(source, share, 5, "points").shape == (5, 2, 4, 4, 3)


def test_a_mixture_is_identified_by_its_proportions(stocked):
    same = describe(stocked, "large:3+tiny").fingerprint
    assert same == describe(stocked, "large:0.3 + tiny:0.1").fingerprint
    assert same != describe(stocked, "large+tiny:3").fingerprint
    assert "colors" in describe(stocked, "composite-1k+composite-endless").fields
    assert describe(stocked, "composite-1k+simpleshape-1k").fields == {"points", "centre", "scale", "normals"}


def test_a_missing_field_is_refused(stocked):
    with pytest.raises(BadInput, match="'large' has no colors"):
        open_source(stocked, "large").batches(RankSlice(0, 2), ["points", "colors"])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["large", "simpleshape-endless", "large+composite-endless"])
def test_streams_reach_a_gpu_without_waiting_for_it(stocked, name):
    source, share = open_source(stocked, name), RankSlice(0, 128)
    whole = take(source, share, 12, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        resumed = take(source, replace(share, first_step=5), 7, device="cuda")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert resumed.is_cuda and torch.equal(resumed, whole[5:])
    if name == "large":
        assert torch.equal(whole.cpu(), take(source, share, 12))
