"""Measurements run in fresh processes, so that none inherits another's memory, caches or threads."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ssl3d.core.errors import WorkFailed


def alone(work: Callable[[], Any], *, ranks: int = 1, threads: int | None = None) -> Any:
    """What `work` returns in a process of its own, or on the first of several ranks."""
    with _started(work, ranks, threads) as (process, folder):
        process.wait()
        if (folder / "answer").exists():
            return pickle.loads((folder / "answer").read_bytes())
        if (folder / "failure").exists():
            raise WorkFailed((folder / "failure").read_text())
        raise WorkFailed(f"Its process ended with status {process.returncode}.")


def side_by_side(works: Sequence[Callable[[], Any]], at_once: int) -> None:
    """Do `works` for the caches that they fill. One that fails here will say why when it runs alone."""
    with ExitStack() as stack:
        running: list[subprocess.Popen] = []
        for work in works:
            if len(running) == at_once:
                running.pop(0).wait()
            running.append(stack.enter_context(_started(work))[0])
        for process in running:
            process.wait()


@contextmanager
def _started(
    work: Callable[[], Any], ranks: int = 1, threads: int | None = None
) -> Iterator[tuple[subprocess.Popen, Path]]:
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
    ]
    environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    with tempfile.TemporaryDirectory(prefix="ssl3d-bench-") as folder:
        Path(folder, "work").write_bytes(pickle.dumps(work))
        command = [sys.executable, *(launcher if ranks > 1 else []), "-m", "ssl3d.bench.worker", folder]
        with subprocess.Popen(command, env=environment) as process:
            try:
                yield process, Path(folder)
            finally:
                process.terminate()
