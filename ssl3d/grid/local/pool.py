"""A few worker processes that share out a local launch's jobs."""

import os
import pickle
import select
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import suppress

import psutil

from ssl3d.core.devices import visible_gpus
from ssl3d.core.files import write_document
from ssl3d.core.heartbeat import heartbeat
from ssl3d.core.stalls import StallWatch
from ssl3d.core.workspace import Workspace
from ssl3d.data.workers import most_workers
from ssl3d.grid.jobs.job import Job
from ssl3d.grid.jobs.submissions import FAILS, FORMAT, STARTS, Submission
from ssl3d.grid.local import worker as worker_module
from ssl3d.grid.slurm.cluster import Cluster
from ssl3d.grid.slurm.commands import clean_environment
from ssl3d.runs import Folder

_WORKER_BYTES = 4 * 2**30
_MOST_CPU_WORKERS = 8
_PAUSE = 0.25


class Worker:
    """A process that takes job after job, since the imports can cost more than a small run."""

    def __init__(self, environment: dict[str, str]) -> None:
        self.environment = environment
        self.process: subprocess.Popen | None = None
        self.index: int | None = None
        """The job that it is doing."""

    def give(self, order: worker_module.Order) -> None:
        if not self.process:
            with order.submission.log(order.index).open("a") as log:
                # In a session of its own it hears no Ctrl-C. It stops when its input closes.
                self.process = subprocess.Popen(
                    [sys.executable, "-P", "-m", worker_module.__name__],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    bufsize=0,
                    env=self.environment,
                    start_new_session=True,
                )
        assert self.process.stdin
        self.index, self.stalls = order.index, StallWatch(order.beats, ranks=1)
        with suppress(BrokenPipeError):  # Its death shows in its answer.
            pickle.dump(order, self.process.stdin)

    def answer(self) -> bytes | None:
        """Return None while it works, then its answer, which is empty if it has died."""
        assert self.process and self.process.stdout
        return self.process.stdout.read(1) if select.select([self.process.stdout], [], [], 0)[0] else None

    def ask_to_stop(self) -> None:
        if self.process and self.process.stdin:
            self.process.stdin.close()

    def end(self) -> int:
        """Kill what is left of it, and return its exit status."""
        if not (process := self.process):
            return 0
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        self.process = None
        with process:
            return process.wait()


class Pool:
    def __init__(self, workspace: Workspace, jobs: Sequence[Job], cluster: Cluster) -> None:
        self.workspace, self.jobs = workspace, jobs
        self.submission = Submission.new(workspace, "local", [job.keys for job in jobs])
        shared = clean_environment() | {"SSL3D_STALL_SECONDS": str(cluster.stall)}
        shared |= {key: os.environ[key] for key in ("SLURM_JOB_ID",) if key in os.environ}
        shared |= {"SSL3D_SCRATCH": cluster.scratch} if cluster.scratch else {}
        self.workers = [Worker(shared | slot) for slot in _slots(min(cluster.parallel, len(jobs)))]
        self.queued, self.attempts = deque(range(len(jobs))), Counter[int]()
        self.published: dict[str, list[int]] = {}

    def run(self, watch: Callable[[], None]) -> None:
        """Do the jobs, and call `watch` meanwhile. However this ends, the workers save and stop."""
        self.submission.write()
        heartbeat.publish(self.submission.launcher_beat)
        try:
            while self._advance():
                watch()
                time.sleep(_PAUSE)
        finally:
            try:
                self._stop_workers()
            finally:
                heartbeat.withdraw(self.submission.launcher_beat)
                self.submission.launcher_beat.unlink(missing_ok=True)

    def _advance(self) -> bool:
        """Collect the jobs that have ended and start others. Return whether any is left."""
        cancelled = {int(path.stem) for path in self.submission.path.glob("*.cancelled")}
        for worker in self.workers:
            if worker.index is not None:
                if worker.index in cancelled:
                    worker.ask_to_stop()
                self._look_after(worker, worker.index, reusable=worker.index not in cancelled)
        self.queued = deque(index for index in self.queued if index not in cancelled)
        for worker in self.workers:
            if worker.index is None and self.queued:
                self._start(worker, self.queued.popleft())
        running = [worker.index for worker in self.workers if worker.index is not None]
        if (states := {"queued": list(self.queued), "running": running}) != self.published:
            write_document(self.submission.states, states, version=FORMAT)
            self.published = states
        return bool(running)

    def _start(self, worker: Worker, index: int) -> None:
        for record in self.jobs[index].records:
            Folder.of(self.workspace, record).forget_failure()
        self.attempts[index] += 1
        self.submission.add_to_log(index, STARTS)
        beats = self.submission.beats(index, self.attempts[index])
        submission = Submission(self.submission.path)
        worker.give(worker_module.Order(self.workspace, submission, index, self.jobs[index], beats))

    def _look_after(self, worker: Worker, index: int, *, reusable: bool) -> None:
        answer = worker.answer()
        stall = worker.stalls.look(_PAUSE) if answer is None else None if answer else worker.stalls.crash()
        if stall and stall.is_hopeless:
            worker.end()
            shutil.rmtree(worker.stalls.group, ignore_errors=True)
            if self.submission.note_stall(index, stall.cause, worker.stalls.seconds):
                self.queued.appendleft(index)
        elif answer is None:
            return
        elif answer == worker_module.RESTART:
            worker.end()
            self.queued.appendleft(index)
        elif not answer and worker.end() == -signal.SIGKILL:
            cause = "Its process was killed, perhaps for lack of memory. Lower train.micro_batch_size."
            self.submission.add_to_log(index, FAILS + cause)
        elif answer != worker_module.DONE or not reusable or worker.environment["CUDA_VISIBLE_DEVICES"]:
            worker.end()  # On a GPU each job starts clean.
        worker.index = None

    def _stop_workers(self) -> None:
        """Wait until they have saved. A second Ctrl-C kills them."""
        try:
            for worker in self.workers:
                worker.ask_to_stop()
            for worker in self.workers:
                while worker.index is not None and worker.process and worker.answer() is None:
                    if (stall := worker.stalls.look(_PAUSE)) and stall.is_hopeless:
                        break
                    time.sleep(_PAUSE)
        finally:
            for worker in self.workers:
                worker.end()


def _slots(most: int) -> list[dict[str, str]]:
    """Return the environment of each worker that the machine has room for."""
    cores = most_workers()
    room = min(cores, psutil.virtual_memory().available // _WORKER_BYTES, _MOST_CPU_WORKERS)
    gpus = (visible_gpus() or [""] * max(1, room))[:most]
    threads = os.environ.get("OMP_NUM_THREADS", str(max(1, cores // len(gpus))))
    return [{"CUDA_VISIBLE_DEVICES": gpu, "OMP_NUM_THREADS": threads} for gpu in gpus]
