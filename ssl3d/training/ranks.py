"""The processes that share a job, as torchrun or srun started them."""

import os
import platform
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ssl3d.core.devices import usable_device
from ssl3d.core.errors import BadInput, WorkFailed
from ssl3d.core.files import atomically
from ssl3d.core.workspace import Workspace

T = TypeVar("T")
# Long enough for rank 0 to score a test set alone. It is the launcher that ends a job whose rank died.
PATIENCE = timedelta(minutes=30)


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def reduce(self, values: Tensor, operation: Any = dist.ReduceOp.SUM) -> Tensor:
        """Combine `values` over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(values, operation)
        return values

    def highest(self, *values: int) -> list[int]:
        """Each of `values` at its highest over the ranks, so that all take the same decision."""
        if self.size == 1:
            return list(values)
        return self.reduce(torch.tensor(values, device=self.device), dist.ReduceOp.MAX).tolist()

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
        dist.broadcast_object_list(answer)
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
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(0)


def join_ranks(workspace: Workspace) -> World:
    """This process's place among the ranks. The first call connects them."""
    environment = os.environ
    by_torchrun = int(environment.get("WORLD_SIZE", 1)) > 1
    if by_torchrun:
        rank, size, local = (int(environment[key]) for key in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
    elif int(environment.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        rank, size, local = (
            int(environment[f"SLURM_{key}"]) for key in ("PROCID", "STEP_NUM_TASKS", "LOCALID")
        )
    else:
        rank, size, local = 0, 1, 0
    world = World(rank, size, usable_device(local))
    if size > 1 and not dist.is_initialized():
        connect(world, None if by_torchrun else _meet_under_srun(world, workspace.cache / "ports"))
    return world


def connect(world: World, store: dist.Store | None) -> None:
    backend = "nccl" if world.device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=world.rank, world_size=world.size, timeout=PATIENCE)


def _meet_under_srun(world: World, folder: Path) -> dist.Store:
    """Rank 0 takes a free port and posts it in the workspace, so jobs on one node never clash."""
    name = "-".join(os.environ.get(f"SLURM_{key}", "") for key in ("JOB_ID", "STEP_ID", "SRUN_COMM_PORT"))
    notice = folder / name
    folder.mkdir(parents=True, exist_ok=True)
    if world.is_main:
        host = os.environ["SLURMD_NODENAME"]
        store = dist.TCPStore(host, 0, world.size, is_master=True, timeout=PATIENCE, wait_for_workers=False)
        with atomically(notice) as scratch:
            scratch.write_text(f"{host} {store.port}")
        store.wait([f"found/{rank}" for rank in range(1, world.size)])
        notice.unlink()
        return store
    deadline = time.monotonic() + PATIENCE.total_seconds()
    while notice not in folder.iterdir():  # NFS may remember that a name was missing, but a listing is fresh
        if time.monotonic() > deadline:
            raise WorkFailed(f"Rank 0 did not write {notice}. The workspace must be shared by all nodes.")
        time.sleep(0.1)
    host, port = notice.read_text().split()
    store = dist.TCPStore(host, int(port), world.size, timeout=PATIENCE)
    store.set(f"found/{world.rank}", "")
    return store
