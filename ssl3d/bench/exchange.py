"""What several ranks gain over one, what they send, and how that compares with plain DDP."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice

import numpy as np
import psutil
import torch
from torch.nn.parallel import DistributedDataParallel

from ssl3d.bench.cases import Case
from ssl3d.bench.processes import alone
from ssl3d.bench.steps import WARMING_SHARE, summarise, train_case
from ssl3d.bench.timing import Row, seconds
from ssl3d.core.heartbeat import heartbeat
from ssl3d.core.workspace import Workspace
from ssl3d.data import RankSlice, open_source
from ssl3d.runs import Folder
from ssl3d.training import RunSettings, World, join_ranks
from ssl3d.training.engine.accelerator import BUCKET_MB, average_in_bf16

Traffic = Callable[[Sequence[float]], float | None]
"""A function that takes the times at which steps ended, and returns the megabytes that a rank sent in one."""


def time_exchange(workspace: Workspace, case: Case) -> list[Row]:
    """Return a row for the type on the wire that was given, or else for both. Every rank calls this."""
    world, train = join_ranks(workspace), case.train(workspace)
    own = max(2, train.batch_size // world.size)
    lone = case.with_train(
        batch_size=own, micro_batch_size=own if own % train.micro_batch else train.micro_batch
    )
    one_rank = world.on_main(lambda: alone(partial(_rate, workspace, lone)))
    given = RunSettings.read(case.run).engine.with_config().exchange
    wires = ["fp32", "bf16"] if given == "auto" else [given]
    return [
        _row(workspace, Case({**case.run, "engine.exchange": wire}), wire, one_rank, world) for wire in wires
    ]


def _rate(workspace: Workspace, case: Case) -> float:
    return summarise(train_case(workspace, case))["clouds_per_second"]


def _row(workspace: Workspace, case: Case, wire: str, one_rank: float, world: World) -> Row:
    run, nodes = RunSettings.read(case.run), world.count_nodes()
    with _watching_traffic(world, nodes) as traffic:
        logged = train_case(workspace, case)
        ddp_ends, gradient = _plain_ddp(workspace, run, wire, world)
    warm = logged[max(1, len(logged) // WARMING_SHARE) - 1 :]
    sent = traffic([entry.time for entry in warm])
    figures = summarise(logged)
    rate, ddp = figures.pop("clouds_per_second"), run.train.batch_size / np.diff(ddp_ends).mean()
    # The ranks must repeat it equally often, so they cannot each go by their own clock.
    exchange = seconds(lambda: world.reduce(gradient), repeats=3)
    step = run.train.batch_size / rate
    engine = (Folder.of(workspace, case.records(workspace)[1]).read("progress") or {})["engine"]
    return {
        "ranks": world.size,
        "nodes": nodes,
        "engine": engine["name"],
        **{key: engine[key] for key in ("zero", "step", "exchange")},
        "clouds_per_second": rate,
        "one_rank": one_rank,
        "scaling_efficiency": rate / (world.size * one_rank),
        "sent_mb": sent and sent * (len(warm) - 1) / (warm[-1].step - warm[0].step),
        "plain_ddp": ddp,
        "of_plain_ddp": rate / ddp,
        "plain_ddp_sent_mb": traffic(ddp_ends),
        "gradient_mib": gradient.nbytes / 2**20,
        "step_ms": 1000 * step,
        "exchange_ms": 1000 * exchange,
        "share": exchange / step,
        **figures,
    }


def _plain_ddp(
    workspace: Workspace, run: RunSettings, wire: str, world: World
) -> tuple[list[float], torch.Tensor]:
    """Train as a short script would, each rank with its own statistics.

    Return the times at which the steps ended, without the warm-up, and a tensor like the one exchanged.
    """
    objective, steps = run.build().to(world.device), min(run.train.budget, 30)
    learning = [parameter for parameter in objective.parameters() if parameter.requires_grad]
    model = DistributedDataParallel(objective, bucket_cap_mb=BUCKET_MB, gradient_as_bucket_view=True)
    if wire == "bf16":
        model.register_comm_hook(world.size, average_in_bf16)
    optimiser, ends = torch.optim.AdamW(learning, 1e-4, fused=True), []
    own = RankSlice(
        0, max(2, run.train.batch_size // world.size), world.size, range(world.rank, world.rank + 1)
    )
    with closing(open_source(workspace, run.dataset).batches(own, objective.fields, world.device)) as stream:
        for (batch,) in islice(stream, steps):
            with torch.no_grad():
                views = objective.prepare(batch)
            with torch.autocast(world.device.type, torch.bfloat16, enabled=run.train.uses_bf16(world.device)):
                loss = model(views)["loss"]
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            loss.item()
            ends.append(time.time())
            heartbeat.progress()
    size, kind = sum(map(torch.numel, learning)), torch.bfloat16 if wire == "bf16" else torch.float32
    return ends[max(1, steps // WARMING_SHARE) - 1 :], torch.zeros(size, dtype=kind, device=world.device)


@contextmanager
def _watching_traffic(world: World, nodes: int) -> Iterator[Traffic]:
    """Read this host's network counters meanwhile. NCCL goes past them, so on GPUs there is no figure."""
    samples, ended = [(time.time(), psutil.net_io_counters().bytes_sent)], threading.Event()

    def watch() -> None:
        while not ended.wait(0.02):
            samples.append((time.time(), psutil.net_io_counters().bytes_sent))

    def traffic(ends: Sequence[float]) -> float | None:
        before, after = np.interp([ends[0], ends[-1]], *zip(*samples, strict=True))
        return (
            (after - before) / 1e6 / (len(ends) - 1) * nodes / world.size
            if world.device.type == "cpu"
            else None
        )

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield traffic
    finally:
        ended.set()
        thread.join()
