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
from dataclasses import replace
from functools import cache

import psutil

from ssl3d.core.devices import visible_gpus
from ssl3d.core.files import write_document
from ssl3d.core.heartbeat import heartbeat
from ssl3d.core.stalls import StallWatch
from ssl3d.data.workers import most_workers
from ssl3d.grid.jobs.job import Job
from ssl3d.grid.jobs.submissions import FAILS, FORMAT, STARTS, Submission
from ssl3d.grid.local.worker import DONE, FAILED, RESTART, STOPPED, JobRequest
from ssl3d.grid.plan.plan import Plan
from ssl3d.grid.plan.remaining import usable_ranks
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
        self._answer: bytes | None = None

    @property
    def gpu(self) -> str:
        return self.environment["CUDA_VISIBLE_DEVICES"]

    def give(self, request: JobRequest, as_rank: dict[str, str]) -> None:
        if as_rank:
            self.end()
        if not self.process:
            with request.submission.log(request.index).open("a") as log:
                # In a session of its own it hears no Ctrl-C. It stops when its input closes.
                self.process = subprocess.Popen(
                    [sys.executable, "-P", "-m", JobRequest.__module__],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    bufsize=0,
                    env=self.environment | as_rank,
                    start_new_session=True,
                )
        assert self.process.stdin
        self._answer = None
        with suppress(BrokenPipeError):  # Its death shows in its answer.
            pickle.dump(request, self.process.stdin)

    def answer(self) -> bytes | None:
        """Return None while it works, then its answer, which is empty if it has died."""
        assert self.process and self.process.stdout
        if self._answer is None and select.select([self.process.stdout], [], [], 0)[0]:
            self._answer = self.process.stdout.read(1)
        return self._answer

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


class Attempt:
    """The workers that are doing one job, as its ranks."""

    def __init__(self, request: JobRequest, workers: list[Worker]) -> None:
        self.workers, self.stalls = workers, StallWatch(request.beats, len(workers))
        # NCCL needs each rank to see the others' GPUs.
        gpus = ",".join(worker.gpu for worker in workers if worker.gpu)
        shared = {"WORLD_SIZE": str(len(workers)), "CUDA_VISIBLE_DEVICES": gpus, "MASTER_ADDR": "127.0.0.1"}
        for rank, worker in enumerate(workers):
            as_rank = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} if workers[1:] else {}
            worker.give(replace(request, rank=rank, ranks=len(workers)), as_rank)

    def answer(self) -> bytes | None:
        """Return None while the job goes on. A rank that ends early ends it, as the others would wait."""
        answers = [worker.answer() for worker in self.workers]
        # In this order, one answer can be the cause of the next.
        early = (answer for answer in (RESTART, STOPPED, b"", FAILED) if answer in answers)
        return next(early, None if None in answers else DONE)

    def end(self) -> None:
        for worker in self.workers:
            worker.end()


class Pool:
    def __init__(self, plan: Plan, jobs: Sequence[Job], cluster: Cluster) -> None:
        self.workspace, self.jobs, self.parallel = plan.workspace, list(jobs), cluster.parallel
        self.submission = Submission.new(plan.workspace, "local", [job.keys for job in jobs])
        shared = clean_environment() | {"SSL3D_STALL_SECONDS": str(cluster.stall)}
        shared |= {key: os.environ[key] for key in ("SLURM_JOB_ID",) if key in os.environ}
        shared |= {"SSL3D_SCRATCH": cluster.scratch} if cluster.scratch else {}
        self.ranks = ranks_here(plan, jobs, cluster)
        most = sum(sorted(self.ranks)[-cluster.parallel :])
        self.workers = [Worker(shared | slot) for slot in _slots(most)]
        self.ranks = [min(ranks, len(self.workers)) for ranks in self.ranks]
        self.queued, self.starts = deque(range(len(jobs))), Counter[int]()
        self.running: dict[int, Attempt] = {}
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
        for index, attempt in list(self.running.items()):
            for worker in attempt.workers if index in cancelled else ():
                worker.ask_to_stop()
            if self._has_ended(index, attempt, reusable=index not in cancelled):
                del self.running[index]
        self.queued = deque(index for index in self.queued if index not in cancelled)
        for index in [index for index in self.queued if not self._must_wait(index)]:
            busy = [worker for attempt in self.running.values() for worker in attempt.workers]
            idle = [worker for worker in self.workers if worker not in busy]
            if len(self.running) >= self.parallel or len(idle) < self.ranks[index]:
                break
            self.queued.remove(index)
            self._start(index, idle[: self.ranks[index]])
        if (states := {"queued": list(self.queued), "running": list(self.running)}) != self.published:
            write_document(self.submission.states, states, version=FORMAT)
            self.published = states
        return bool(self.running)

    def _must_wait(self, index: int) -> bool:
        """Tell whether a job that is queued or running has work that this one needs."""
        needs = set(self.jobs[index].needs)
        return bool(needs) and any(needs & set(self.jobs[x].keys) for x in (*self.running, *self.queued))

    def _start(self, index: int, workers: list[Worker]) -> None:
        job = self.jobs[index]
        for record in job.records:
            Folder.of(self.workspace, record).forget_failure()
        self.starts[index] += 1
        self.submission.add_to_log(index, STARTS)
        beats = self.submission.beats(index, self.starts[index])
        part = replace(job, records=job.records[:1]) if workers[1:] else job
        request = JobRequest(self.workspace, Submission(self.submission.path), index, part, beats)
        self.running[index] = Attempt(request, workers)

    def _has_ended(self, index: int, attempt: Attempt, *, reusable: bool) -> bool:
        answer, (first, *others) = attempt.answer(), attempt.workers
        stall = attempt.stalls.look(_PAUSE) if answer is None else None if answer else attempt.stalls.crash()
        if stall and stall.is_hopeless:
            attempt.end()
            shutil.rmtree(attempt.stalls.group, ignore_errors=True)
            if self.submission.note_stall(index, stall.cause, attempt.stalls.seconds):
                self.queued.appendleft(index)
        elif answer is None:
            return False
        elif answer == RESTART:
            self.queued.appendleft(index)
        elif not answer and -signal.SIGKILL in [w.end() for w in attempt.workers if w.answer() == b""]:
            cause = "Its process was killed, perhaps for lack of memory. Lower train.micro_batch_size."
            self.submission.add_to_log(index, FAILS + cause)
        elif answer == DONE and others and self.jobs[index].records[1:]:
            self.ranks[index] = 1  # Only the run gains from several ranks. Its evaluations follow on one.
            self.queued.appendleft(index)
        # On a GPU each job starts clean.
        if answer not in (DONE, FAILED) or not reusable or others or first.gpu:
            attempt.end()
        return True

    def _stop_workers(self) -> None:
        """Wait until they have saved. A second Ctrl-C kills them."""
        try:
            for worker in self.workers:
                worker.ask_to_stop()
            for attempt in self.running.values():
                while all(worker.process for worker in attempt.workers) and attempt.answer() is None:
                    if (stall := attempt.stalls.look(_PAUSE)) and stall.is_hopeless:
                        break
                    time.sleep(_PAUSE)
        finally:
            for worker in self.workers:
                worker.end()


def ranks_here(plan: Plan, jobs: Sequence[Job], cluster: Cluster) -> list[int]:
    """Return each job's ranks: for a run, those of the cluster file, as far as this machine has them."""
    room = len(visible_gpus()) or _room_for_cpu_workers()
    asked = cache(lambda encoder: min(room, cluster.for_encoder(encoder).ranks))
    return [
        usable_ranks(plan, job, asked(plan.settings[job.run.id].encoder.name))
        if job.kind == "pretrain" and job.run
        else 1
        for job in jobs
    ]


def _room_for_cpu_workers() -> int:
    return max(1, min(most_workers(), psutil.virtual_memory().available // _WORKER_BYTES, _MOST_CPU_WORKERS))


def _slots(most: int) -> list[dict[str, str]]:
    """Return the environment of each worker that the machine has room for."""
    gpus = (visible_gpus() or [""] * _room_for_cpu_workers())[:most]
    threads = os.environ.get("OMP_NUM_THREADS", str(max(1, most_workers() // len(gpus))))
    return [{"CUDA_VISIBLE_DEVICES": gpu, "OMP_NUM_THREADS": threads} for gpu in gpus]
