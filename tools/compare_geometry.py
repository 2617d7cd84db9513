"""Time ssl3d's geometry beside `cdist` + `topk` and, if installed, fpsample, pykdtree and torch-fps.

    OMP_NUM_THREADS=1 python tools/compare_geometry.py

Some peers can use only one thread. Each line of output is a JSON object.
"""

import json
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

from ssl3d.bench.kernels import Search, searches, time_search
from ssl3d.bench.timing import Row, seconds
from ssl3d.geometry import farthest_points

Peers = Iterator[tuple[str, Callable[[], object]]]


def compare(search: Search) -> Row:
    """Return the search's row with each peer's milliseconds, and the speed-up over the fastest peer."""
    row, times = time_search(search), dict[str, float]()
    peers = _sampling_peers if search.function is farthest_points else _search_peers
    for peer, work in peers(*search.arguments):  # A peer with several settings counts at its best.
        times[peer] = min(1000 * seconds(work), times.get(peer, torch.inf))
    row["speed_up"] = min(times.values()) / row["ms"] if times else None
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


if __name__ == "__main__":
    for search in searches():
        print(json.dumps(compare(search)), flush=True)
