"""Measurements run in fresh processes, so that none inherits another's memory, caches or threads."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ssl3d.core.errors import WorkFailed

_TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
_OF_A_RANK = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "SLURM_STEP_NUM_TASKS")


def alone(work: Callable[[], Any], *, ranks: int = 1, threads: int | None = None) -> Any:
    """Call `work` in a process of its own, or on several ranks, and return the first rank's answer."""
    launcher = [*_TORCHRUN, f"--nproc-per-node={ranks}"] if ranks > 1 else []
    environment = {key: value for key, value in os.environ.items() if key not in _OF_A_RANK}
    environment |= {"OMP_NUM_THREADS": str(threads)} if threads else {}
    with tempfile.TemporaryDirectory(prefix="ssl3d-bench-") as name:
        folder = Path(name)
        (folder / "work").write_bytes(pickle.dumps(work))
        command = [sys.executable, *launcher, "-m", "ssl3d.bench.worker", name]
        with subprocess.Popen(command, env=environment) as process:
            try:
                process.wait()
            finally:
                process.terminate()  # Unlike a kill, this lets torchrun end its ranks.
        if (folder / "answer").exists():
            return pickle.loads((folder / "answer").read_bytes())
        if (folder / "failure").exists():
            raise WorkFailed((folder / "failure").read_text())
        raise WorkFailed(f"Its process ended with status {process.returncode}.")
