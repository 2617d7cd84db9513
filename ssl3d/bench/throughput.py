"""Measuring how many clouds a second the encoders, the loader and the generators deliver."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from itertools import islice

import torch

from ssl3d.bench.timing import Row, seconds
from ssl3d.core.allocator import keep_freed_memory
from ssl3d.core.devices import usable_device
from ssl3d.core.workspace import Workspace
from ssl3d.data import GENERATORS, RankSlice, open_source
from ssl3d.encoders import build_encoder
from ssl3d.encoders.features import pooled_features
from ssl3d.training import RunSettings

_BATCH = 128
_LOADER_STEPS = 200
"""The number of steps that are timed, which is far more than the loader reads ahead."""


def time_inference(runs: Sequence[RunSettings]) -> list[Row]:
    """Time each encoder as the probe and `embed` use it, from the host's memory and back."""
    keep_freed_memory()
    device, rows = usable_device(), []
    clouds = 1024 if device.type == "cuda" else 16
    for run in runs:
        shapes = GENERATORS.resolve({"name": "simpleshape", "points": run.cloud_points})
        batch, channels = shapes.batch(clouds, torch.Generator().manual_seed(0)), run.encoder.channels
        points = channels.join(batch, withheld=set(channels.fields) - batch.keys())
        rate = clouds / seconds(partial(pooled_features, build_encoder(run.encoder).to(device), points))
        rows.append({"encoder": run.encoder.name, "points": run.cloud_points, "clouds_per_second": rate})
    return rows


def time_loader(workspace: Workspace, dataset: str) -> list[Row]:
    rank_slice = RankSlice(seed=0, micro_batch_size=_BATCH, substreams=1, own=range(1), first_step=0)
    with closing(open_source(workspace, dataset).batches(rank_slice, {"points"}, usable_device())) as stream:
        points = next(stream)[0]["points"].shape[1]
        time = seconds(lambda: sum(1 for _ in islice(stream, _LOADER_STEPS)))
    return [{"dataset": dataset, "points": points, "clouds_per_second": _LOADER_STEPS * _BATCH / time}]


def time_generators() -> list[Row]:
    rows = []
    for device in sorted({"cpu", usable_device().type}):
        for name in GENERATORS:
            shapes = GENERATORS.resolve(name)
            rate = _BATCH / seconds(partial(shapes.batch, _BATCH, torch.Generator(device).manual_seed(0)))
            rows.append(
                {"generator": name, "device": device, "points": shapes.points, "clouds_per_second": rate}
            )
    return rows
