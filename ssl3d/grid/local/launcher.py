"""Running jobs on this machine, in a few submitit workers that share them out.

A worker stops, saving its run, when the launcher lets go of the batch: on Ctrl-C, or however else it ends.
"""

import os
import shlex
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

import psutil
import submitit
import torch

from ssl3d.core.errors import Stopped, WorkFailed
from ssl3d.core.workspace import Workspace
from ssl3d.data.workers import most_workers
from ssl3d.grid.jobs.job import Job, attempt, start_log
from ssl3d.grid.jobs.submissions import ENDS, STARTS, Batch
from ssl3d.runs import Folder
from ssl3d.training.signals import Listener, listening

_WORKER_BYTES = 4 * 2**30
_MOST_CPU_WORKERS = 8
_NO_TIME_LIMIT = 10**8


def whole_runs(jobs: Sequence[Job]) -> list[Job]:
    """A run and its evaluations as one job. Datasets are generated on first use, so no job needs another."""
    runs: dict[str, Job] = {}
    for job in jobs:
        if job.run:
            earlier = runs[job.run.id].records if job.run.id in runs else ()
            runs[job.run.id] = replace(job, records=[*earlier, *job.records])
    return list(runs.values())


def visible_gpus() -> list[str]:
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = torch.cuda.device_count()
    return named.split(",")[:count] if named else [str(index) for index in range(count)]


def _slots(most: int) -> list[dict[str, str]]:
    """The environment of each worker that the machine has room for."""
    cores = most_workers()
    room = min(cores, psutil.virtual_memory().available // _WORKER_BYTES, _MOST_CPU_WORKERS)
    gpus = (visible_gpus() or [""] * max(1, room))[:most]
    threads = os.environ.get("OMP_NUM_THREADS", str(max(1, cores // len(gpus))))
    return [{"CUDA_VISIBLE_DEVICES": gpu, "OMP_NUM_THREADS": threads} for gpu in gpus]


def run_here(
    workspace: Workspace, batch: Batch, jobs: Sequence[Job], most: int, watch: Callable[[], None]
) -> None:
    """Do the `jobs` of `batch`, at most `most` at once, and call `watch` meanwhile."""
    slots = _slots(min(most, len(jobs)))
    workers: dict[int, submitit.Job] = {}
    try:
        with batch.alive():
            batch.write()
            waiting, idle_starts = len(jobs), 0
            while True:
                busy = {slot for slot, worker in workers.items() if not worker.done()}
                before, waiting = waiting, sum(map(batch.is_waiting, range(len(jobs))))
                if not (busy or waiting):
                    return
                if waiting < before:
                    idle_starts = 0
                for slot in sorted(set(range(len(slots))) - busy)[:waiting]:
                    if (idle_starts := idle_starts + 1) > 2 * len(slots):
                        raise WorkFailed(f"Workers cannot start: {workers[slot].stdout()}")
                    with _deaf_to_ctrl_c():
                        workers[slot] = _start(workspace, batch, jobs, slots[slot])
                watch()
                time.sleep(0.25)
    finally:
        _await(list(workers.values()))


def _start(
    workspace: Workspace, batch: Batch, jobs: Sequence[Job], environment: dict[str, str]
) -> submitit.Job:
    python = shlex.join(
        ["env", *(f"{key}={value}" for key, value in environment.items()), sys.executable, "-P"]
    )
    executor = submitit.LocalExecutor(batch.path / "workers", python=python)
    executor.update_parameters(timeout_min=_NO_TIME_LIMIT, stderr_to_stdout=True)
    return executor.submit(_work, workspace, batch, jobs)


@contextmanager
def _deaf_to_ctrl_c() -> Iterator[None]:
    """Workers inherit this. On SIGINT, submitit would kill them a second later, saved or not."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})


def _await(workers: list[submitit.Job]) -> None:
    """Wait for them to save and end. A second Ctrl-C kills them."""
    try:
        while not all(worker.done() for worker in workers):
            time.sleep(0.1)
    finally:
        for worker in workers:
            if not worker.done():
                with suppress(psutil.NoSuchProcess):
                    controller = psutil.Process(int(worker.job_id))
                    for process in [*controller.children(recursive=True), controller]:
                        process.kill()


def _work(workspace: Workspace, batch: Batch, jobs: Sequence[Job]) -> None:
    """Take job after job, since the imports can cost more than a small run. On a GPU, each starts clean."""
    start_log()
    for index, job in enumerate(jobs):
        if not batch.is_alive():
            return
        if not batch.claim(index):
            continue
        with batch.alive(index), batch.log(index).open("a") as file:
            for descriptor in (1, 2):
                os.dup2(file.fileno(), descriptor)
            print(STARTS)
            try:
                with listening(deferred=False) as signals, _stopping_on_request(batch, index):
                    _work_on(workspace, job, signals)
            except Stopped as stop:
                print(stop, ENDS, sep="\n")
                return
            print(ENDS)
        if os.environ["CUDA_VISIBLE_DEVICES"]:
            return


def _work_on(workspace: Workspace, job: Job, signals: Listener) -> None:
    for record in job.records:
        folder = Folder.of(workspace, record)
        while True:
            while folder.state() == "running":  # another launcher's, or a killed one's that is still saving
                time.sleep(1)
            if attempt(workspace, record, signals) or folder.state() != "running":
                break


@contextmanager
def _stopping_on_request(batch: Batch, index: int) -> Iterator[None]:
    over = threading.Event()

    def listen() -> None:
        while not over.wait(0.2):
            if batch.cancelled(index).exists() or not batch.is_alive():
                os.kill(os.getpid(), signal.SIGTERM)
                return

    threading.Thread(target=listen, daemon=True).start()
    try:
        yield
    finally:
        over.set()
