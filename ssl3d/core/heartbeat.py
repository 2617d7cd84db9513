"""A process's signs of life, from which others tell whether it is working, stuck or dead.

A thread rewrites small files on the shared file system: one in each lock that the process holds, and one
beside those of its job's other ranks.
"""

import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import psutil

STALL_SECONDS = 180
"""The least time without progress after which work is given up, unless SSL3D_STALL_SECONDS sets another."""
SILENT_SECONDS = 60
"""The time without a beat after which a process counts as dead."""
BEAT_SECONDS = 5

_SLOWER_THAN_USUAL = 10
_STALLS_OF_SPINNING = 10
_BUSY_SHARE_OF_A_CORE = 0.01


@dataclass(frozen=True)
class Beat:
    """What a process last said of itself."""

    time: float
    host: str
    pid: int
    pid_space: str
    """A name that is equal for two processes which can look each other up by pid."""
    limit: float
    """The seconds without progress after which its work should be given up."""
    idle: float = 0.0
    """The seconds since its last progress."""
    waiting: bool = False
    """Whether it waits for other ranks."""
    slurm_job: str | None = None
    attempt: str | None = None
    """The name of one start of a SLURM job. Among jobs for the same run, a later start sorts higher."""
    group: str | None = None
    """The folder with the beats of all its `ranks`."""
    rank: int = 0
    ranks: int = 1
    restarts: int = 0
    address: str | None = None
    port: int | None = None
    trying: str | None = None
    """The rung that it is trying. If it dies meanwhile, its job deserves another attempt."""
    gave_up: str | None = None
    """The stall that ended it."""

    @classmethod
    def read(cls, path: Path) -> "Beat | None":
        """Return the beat at `path`, or None if there is no whole one."""
        with suppress(OSError, ValueError, TypeError):
            return cls(**json.loads(path.read_bytes()))
        return None

    @property
    def silence(self) -> float:
        return time.time() - self.time

    @property
    def has_exited(self) -> bool:
        """Whether the process is known to be gone, which only its own host can know."""
        if self.pid_space != _pid_space():
            return False
        try:
            return psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    @property
    def is_alive(self) -> bool:
        return self.silence < SILENT_SECONDS and not self.has_exited


def stall_seconds() -> float:
    return float(os.environ.get("SSL3D_STALL_SECONDS", STALL_SECONDS))


def beat_seconds() -> float:
    return min(BEAT_SECONDS, stall_seconds() / 10)


def _pid_space() -> str:
    namespace = Path("/proc/self/ns/pid")
    return f"{os.getuid()}@{socket.gethostname()}:{namespace.exists() and namespace.stat().st_ino}"


class Heartbeat:
    """This process's progress, which a thread measures and publishes.

    While it trains, progress is a finished step. Start-up, compiling and scoring have no steps, so there it
    is any use of the processor. Time is counted in beats, so a suspended machine does not seem idle.
    """

    def __init__(self) -> None:
        self.facts: dict[str, Any] = {}
        """The fields of `Beat` that others have set."""
        self.on_beat: Callable[[], None] | None = None
        self.stepped = False
        """Whether a step has ended since the last beat."""
        self.has_gpu = False
        """A hung GPU keeps a core busy, so with one, computing counts as progress only for a while."""
        self._files: set[Path] = set()
        self._writing = threading.RLock()
        self._thread: threading.Thread | None = None
        self._idle = self._computing = self._longest_step = self._allowance = 0.0
        self._step_began = time.monotonic()
        self._stepping = self._waiting = False

    def beat(self) -> Beat:
        limit = max(stall_seconds(), _SLOWER_THAN_USUAL * self._longest_step, self._allowance)
        own = Beat(time.time(), socket.gethostname(), os.getpid(), _pid_space(), limit)
        job = os.environ.get("SLURM_JOB_ID")
        return replace(own, idle=self._idle, waiting=self._waiting, slurm_job=job, **self.facts)

    def write(self, path: Path) -> None:
        scratch = path.with_suffix(".next")
        with self._writing:
            scratch.write_text(json.dumps(asdict(self.beat())))
            scratch.replace(path)

    def publish(self, path: Path) -> None:
        """Keep a beat at `path` current from now on."""
        self.write(path)
        self._files.add(path)
        if not self._thread:
            self._thread = threading.Thread(target=self._run, name="ssl3d-heartbeat", daemon=True)
            self._thread.start()

    def withdraw(self, path: Path) -> None:
        with self._writing:
            self._files.discard(path)

    def announce(self, **facts: Any) -> None:
        """Set fields of the beat, and write it everywhere at once."""
        self.facts |= facts
        with self._writing:
            for path in list(self._files):
                with suppress(OSError):  # The work itself reports a full disk or a lost lock.
                    self.write(path)

    def progress(self) -> None:
        """Note that a piece of work is done, such as a block of features."""
        self._idle = self._computing = 0.0

    def step(self) -> None:
        """Note a training step. From here on only steps are progress."""
        took, self._step_began = time.monotonic() - self._step_began, time.monotonic()
        self._allowance = _SLOWER_THAN_USUAL * took
        if self._stepping:  # Otherwise the time includes warming up, a probe or a checkpoint.
            self._longest_step = max(took, 0.99 * self._longest_step)
        self._stepping = self.stepped = True
        self.progress()

    def work(self, allowance: float = 0.0) -> None:
        """Note that work without steps begins, which may wait that many seconds for the disk."""
        self._step_began, self._stepping = time.monotonic(), False
        self._allowance = max(self._allowance, allowance)
        self.progress()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Wrap a wait for other ranks, which is no progress however busy it keeps the processor."""
        before, self._waiting = self._waiting, True
        try:
            yield
        finally:
            self._waiting = before

    def _run(self) -> None:
        used = 0.0
        while True:
            time.sleep(pause := beat_seconds())
            self._idle += pause
            if self.stepped:
                self._idle = 0.0
            elif not (self._stepping or self._waiting):
                before, used = used, _processor_seconds()
                self._computing += pause
                may_spin = self.has_gpu and self._computing > _STALLS_OF_SPINNING * stall_seconds()
                if abs(used - before) > _BUSY_SHARE_OF_A_CORE * pause and not may_spin:
                    self._idle = 0.0
            self.announce()
            if self.on_beat:
                self.on_beat()
            self.stepped = False


def _processor_seconds() -> float:
    """Return the time used by this process and its children, such as compilers, but not by this thread."""
    seconds = time.process_time() - time.thread_time()
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            seconds += sum(child.cpu_times()[:2])
    return seconds


heartbeat = Heartbeat()
