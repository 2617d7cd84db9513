"""The geometry kernels, beside whichever peers are installed."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

from ssl3d.bench.timing import Row, seconds
from ssl3d.core.devices import usable_device
from ssl3d.data import GENERATORS
from ssl3d.geometry import farthest_points, nearest_neighbours

Peers = Iterator[tuple[str, Callable[[], object]]]

SAMPLINGS = [(1024, 64), (1024, 512), (8192, 1024)]
"""Points and samples."""
SEARCHES = [
    (1024, 64, 32, 3),
    (1024, 1024, 20, 3),
    (8192, 512, 32, 3),
    (8192, 8192, 20, 3),
    (1024, 1024, 20, 64),
    (1024, 1024, 20, 128),
]
"""Points, queries, neighbours and dimensions."""


def time_kernels() -> list[Row]:
    device, rows = usable_device(), []
    clouds = 128 if device.type == "cuda" else 8
    for count, k in SAMPLINGS:
        points = _clouds(clouds, count, 3).to(device)
        ours = partial(farthest_points, points, k)
        rows.append(_compare(f"farthest {k} of {count}", clouds, ours, _sampling_peers(points, k)))
    for count, asked, k, width in SEARCHES:
        points = _clouds(clouds, count, width).to(device)
        queries = points[:, :asked].contiguous()
        name = f"nearest {k} of {count} for {asked}" + (f", {width} wide" if width > 3 else "")
        ours = partial(nearest_neighbours, queries, points, k)
        rows.append(_compare(name, clouds, ours, _search_peers(queries, points, k)))
    return rows


def _clouds(clouds: int, count: int, width: int) -> Tensor:
    """Surfaces, since the trees of peers do better on those than in a filled volume."""
    random = torch.Generator().manual_seed(0)
    if width > 3:
        return torch.randn(clouds, count, width, generator=random)
    shapes = GENERATORS.resolve({"name": "composite", "points": count})
    return shapes.batch(clouds, random)["points"].float()


def _compare(name: str, clouds: int, ours: Callable[[], object], peers: Peers) -> Row:
    own, times = 1000 * seconds(ours), dict[str, float]()
    for peer, work in peers:  # a peer with several settings counts at its best
        times[peer] = min(1000 * seconds(work), times.get(peer, torch.inf))
    row = {
        "kernel": name,
        "clouds": clouds,
        "ms": own,
        "speed_up": min(times.values()) / own if times else None,
    }
    return row | {f"{peer}_ms": time for peer, time in times.items()}


def _sampling_peers(points: Tensor, k: int) -> Peers:
    if find_spec("torch_fps"):
        import torch_fps

        valid = torch.ones_like(points[..., 0], dtype=torch.bool)
        yield (
            "torch-fps",
            partial(torch_fps.farthest_point_sampling, points, valid, k, random_start=False, validate=False),
        )
    if points.is_cpu and find_spec("fpsample"):
        import fpsample

        def sample(height: int) -> object:
            return [
                fpsample.bucket_fps_kdline_sampling(cloud, k, height, start_idx=0) for cloud in points.numpy()
            ]

        yield from (("fpsample", partial(sample, height)) for height in (3, 5, 7))


def _search_peers(queries: Tensor, points: Tensor, k: int) -> Peers:
    together = max(1, 2**28 // (queries.shape[1] * points.shape[1]))  # a GiB of distances
    pairs = list(zip(queries.split(together), points.split(together), strict=True))
    yield "cdist+topk", lambda: [torch.cdist(*pair).topk(k, largest=False) for pair in pairs]
    if points.is_cpu and points.shape[2] == 3 and find_spec("pykdtree"):
        from pykdtree.kdtree import KDTree

        clouds = list(zip(queries.numpy(), points.numpy(), strict=True))
        yield "pykdtree", lambda: [KDTree(cloud).query(asked, k) for asked, cloud in clouds]
