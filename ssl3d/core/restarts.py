"""Starting a command again in a fresh process, because a failed graph capture spoils the one that tried it.

The new process keeps the pid, so torchrun and srun see nothing of it.
"""

import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from ssl3d.core.errors import Restart
from ssl3d.core.heartbeat import Beat, heartbeat

_restart: Callable[[], NoReturn] | None = None


def count() -> int:
    return int(os.environ.get("SSL3D_RESTARTS", 0))


def earlier_group() -> Path | None:
    """Return the folder in which this process's ranks met before it restarted."""
    return Path(group) if (group := os.environ.get("SSL3D_RESTARTED_IN")) else None


@contextmanager
def restartable() -> Iterator[None]:
    """Wrap a program's whole work, so that `Restart` starts the program again."""
    global _restart
    environment, stdout = os.environ | {"SSL3D_RESTARTS": str(count() + 1)}, os.dup(1)

    def restart() -> NoReturn:
        heartbeat.announce(restarts=count() + 1, address=None)
        environment["SSL3D_RESTARTED_IN"] = heartbeat.beat().group or ""
        sys.stdout.flush()
        sys.stderr.flush()
        os.dup2(stdout, 1)
        # The time limit's warning must wait for the new process's handler.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR2})
        # The old folder is set aside already.
        os.execve(sys.executable, [word for word in sys.orig_argv if word != "--rerun"], environment)

    _restart = restart
    try:
        yield
    except Restart:
        restart()
    finally:
        _restart = None
        os.close(stdout)


def follow(beats: Iterable[Beat]) -> None:
    """Restart if another rank has. Any thread may call this."""
    if _restart and any(beat.restarts > count() for beat in beats):
        _restart()
