"""A plugin that sends its process a real signal after a chosen step, where a watcher could come too late."""

import itertools
import os
from pathlib import Path

from ssl3d.core.heartbeat import heartbeat


def signalled(number, after_steps):
    """Return the environment of a process that gets that signal."""
    paths = os.pathsep.join(map(str, Path(__file__).parents[:2]))
    return os.environ | {
        "PYTHONPATH": paths,
        "SSL3D_PLUGINS": __name__,
        "TEST_SIGNAL": f"{number:d} {after_steps}",
    }


if "TEST_SIGNAL" in os.environ:
    number, last = map(int, os.environ["TEST_SIGNAL"].split())
    real_step, steps = heartbeat.step, itertools.count(1)

    def step():
        real_step()
        if next(steps) == last:
            os.kill(os.getpid(), number)

    heartbeat.step = step
