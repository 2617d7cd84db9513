"""How the ranks of a job find each other. Each posts an address in its beat, and rank 0 a free port."""

import os
import socket
import time
import uuid
from datetime import timedelta
from ipaddress import ip_address
from typing import NamedTuple

import psutil
import torch.distributed as dist

from ssl3d.core import restarts
from ssl3d.core.errors import WorkFailed
from ssl3d.core.heartbeat import Beat, heartbeat, stall_seconds
from ssl3d.core.stalls import join_group, own_group, read_beats
from ssl3d.core.workspace import Workspace

_LOOPBACK = "127.0.0.1"


class Place(NamedTuple):
    """A process's place among those that torchrun or srun started."""

    rank: int = 0
    ranks: int = 1
    local_rank: int = 0

    @classmethod
    def from_environment(cls) -> "Place":
        if _by_torchrun():
            return cls(*(int(os.environ[key]) for key in ("RANK", "WORLD_SIZE", "LOCAL_RANK")))
        if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and not _typed_in_a_shell():
            return cls(*(int(os.environ[f"SLURM_{key}"]) for key in ("PROCID", "STEP_NUM_TASKS", "LOCALID")))
        return cls()


def _by_torchrun() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def _typed_in_a_shell() -> bool:
    """Tell whether the command was typed in an interactive shell, and so has a process group of its own.

    Under `srun -n2 --pty bash` a command has a task's variables, but no other task runs it.
    """
    return bool(psutil.Process().terminal()) and os.getpgrp() != os.getsid(0)


def meet(place: Place, workspace: Workspace) -> dist.Store:
    """Return a store that all ranks share. It waits until the ranks' stall watch gives up."""
    if not own_group():
        launcher = _torchrun_store() if _by_torchrun() else None
        group = restarts.earlier_group() or workspace.cache / "ranks" / _job_name(launcher)
        join_group(group, place.rank, place.ranks)

    patience = timedelta(seconds=2 * stall_seconds())
    server = None
    if place.rank == 0:
        server = dist.TCPStore(_LOOPBACK, 0, is_master=True, timeout=patience, wait_for_workers=False)
    heartbeat.announce(address=_own_address(), port=server.port if server else None)
    beats = _all_beats(place.ranks)

    own, main = beats[place.rank], beats[0]
    elsewhere = [beat.address for beat in beats if (beat.host, beat.address) != (own.host, own.address)]
    # Left to itself, gloo offers the others whatever this host's name resolves to, often a loopback address.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", _interface_towards(str([*elsewhere, _LOOPBACK][0])))
    host = str(main.address) if main.address in elsewhere else _LOOPBACK
    return server or dist.TCPStore(host, int(main.port or 0), timeout=patience)


def _torchrun_store() -> dist.Store:
    return next(dist.rendezvous("env://", timeout=timedelta(seconds=stall_seconds())))[0]


def _job_name(launcher: dist.Store | None) -> str:
    """Return a name that the ranks of this job share with no other job's."""
    if launcher is None:
        return "-".join(os.environ.get(f"SLURM_{key}", "") for key in ("JOB_ID", "STEP_ID", "SRUN_COMM_PORT"))
    key = f"ssl3d/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
    return launcher.compare_set(key, "", uuid.uuid4().hex).decode()


def _all_beats(ranks: int) -> list[Beat]:
    group = own_group()
    assert group
    while True:
        beats = [b for b in read_beats(group).values() if b.address and b.restarts == restarts.count()]
        if len(beats) == ranks:
            return sorted(beats, key=lambda beat: beat.rank)
        time.sleep(0.02 * ranks)


def _own_address() -> str:
    """Return the address at which the launcher's host reaches this one. SLURM's node name may be none."""
    launcher = os.environ.get("MASTER_ADDR" if _by_torchrun() else "SLURM_LAUNCH_NODE_IPADDR", _LOOPBACK)
    address = _address_towards(launcher)
    return socket.gethostname() if ip_address(address).is_loopback else address


def _address_towards(host: str) -> str:
    try:
        # IPv4 sorts first. Connecting a datagram socket sends nothing, and only looks up the route.
        family, kind, _, _, target = min(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM))
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return probe.getsockname()[0]
    except OSError as error:
        raise WorkFailed(
            f"{socket.gethostname()} cannot reach {host}, another host of this job: {error}. "
            "Use one node, or ask the site's administrator."
        ) from None


def _interface_towards(host: str) -> str:
    address = _address_towards(host)
    return next(name for name, own in psutil.net_if_addrs().items() if address in (x.address for x in own))
