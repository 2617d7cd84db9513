"""The processes that share a job, as torchrun or srun started them."""

import os
import platform
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ssl3d.core.devices import usable_device
from ssl3d.core.errors import BadInput, WorkFailed
from ssl3d.core.heartbeat import heartbeat
from ssl3d.core.stalls import leave_group
from ssl3d.core.workspace import Workspace
from ssl3d.training.rendezvous import Place, meet

T = TypeVar("T")
# Rank 0 may score a large test set alone. It is the stall watch that ends a hopeless wait, within minutes.
_COLLECTIVE_TIMEOUT = timedelta(minutes=30)


@cache
def _hosts() -> Any:
    """Return a group that joins the ranks' processors, so that their decisions never wait for a GPU."""
    return dist.new_group(backend="gloo", timeout=_COLLECTIVE_TIMEOUT)


@dataclass(frozen=True)
class World:
    """This process's rank among `size`, and its device."""

    rank: int
    size: int
    device: torch.device

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def reduce(self, values: Tensor, operation: Any = dist.ReduceOp.SUM) -> Tensor:
        """Combine `values` over the ranks, in place."""
        if self.size > 1:
            with heartbeat.waiting():
                dist.all_reduce(values, operation)
        return values

    def gather(self, shard: Tensor) -> Tensor:
        """Return the ranks' equally long `shard`s as one vector on rank 0, and an empty one elsewhere."""
        shard = shard.to(self.device)
        if self.size == 1:
            return shard.clone()
        whole = shard.new_empty(self.size * self.is_main, len(shard))
        with heartbeat.waiting():
            dist.gather(shard, list(whole) if self.is_main else None)
        return whole.view(-1)

    def highest(self, *values: int) -> list[int]:
        """Return each of `values` at its highest over the ranks, so that all take the same decision."""
        highest = torch.tensor(values)
        if self.size > 1:
            with heartbeat.waiting():
                dist.all_reduce(highest, dist.ReduceOp.MAX, _hosts())
        return highest.tolist()

    def count_nodes(self) -> int:
        names = [socket.gethostname()] * self.size
        if self.size > 1:
            with heartbeat.waiting():
                dist.all_gather_object(names, names[0], _hosts())
        return len(set(names))

    def on_main(self, work: Callable[[], T]) -> T:
        """Let rank 0 do `work` alone. All ranks get its answer, or its refusal."""
        if self.size == 1:
            return work()
        answer: list[Any] = [None]
        if self.is_main:
            try:
                answer = [work()]
            except (BadInput, WorkFailed) as error:
                answer = [error]
        with heartbeat.waiting():
            dist.broadcast_object_list(answer, group=_hosts())
        if isinstance(answer[0], Exception):
            raise answer[0]
        return answer[0]

    def hardware(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return f"CPU ({platform.machine()}, threads: {torch.get_num_threads()})"

    def leave(self) -> None:
        """End a finished process of several at once: gloo's threads can abort an orderly exit."""
        if self.size > 1:
            self.highest(0)
            leave_group()
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(0)


def join_ranks(workspace: Workspace) -> World:
    """Return this process's world. The first call connects the ranks."""
    place = Place.from_environment()
    world = World(place.rank, place.ranks, usable_device(place.local_rank))
    heartbeat.has_gpu = world.device.type == "cuda"
    if world.size > 1 and not dist.is_initialized():
        with heartbeat.waiting():
            store = meet(place, workspace)
            if world.device.type == "cuda":
                _connect_gpus(world, store)
            else:
                connect(world, store)
    return world


def connect(world: World, store: dist.Store) -> None:
    backend = "nccl" if world.device.type == "cuda" else "gloo"
    dist.init_process_group(
        backend, store=store, rank=world.rank, world_size=world.size, timeout=_COLLECTIVE_TIMEOUT
    )


def _connect_gpus(world: World, store: dist.Store) -> None:
    """Connect through NCCL, and explain its first error, which by itself names no cause."""
    store.set(
        f"gpu/{world.rank}", f"{socket.gethostname()} {torch.cuda.get_device_properties(world.device).uuid}"
    )
    gpus = [store.get(f"gpu/{rank}").decode() for rank in range(world.size)]
    hosts = [gpu.partition(" ")[0] for gpu in gpus]
    for gpu, host in zip(gpus, hosts, strict=True):
        if gpus.count(gpu) > 1:
            raise BadInput(
                f"{gpus.count(gpu)} ranks share one GPU on {host}, and NCCL needs one for each. "
                "Start no more ranks on a node than it has GPUs."
            )
    try:
        connect(world, store)
        world.reduce(torch.zeros(1, device=world.device)).item()
    except RuntimeError as error:
        isolated = hosts.count(hosts[world.rank]) > torch.cuda.device_count()
        remedy = (
            "Each rank sees only its own GPU, as --gpus-per-task has it. Use --gpus-per-node instead."
            if isolated
            else "NCCL_DEBUG=INFO shows why. Between nodes, try NCCL_SOCKET_IFNAME or NCCL_IB_DISABLE=1."
        )
        raise WorkFailed(f"NCCL cannot connect the ranks. {remedy} It said: {error}") from error
