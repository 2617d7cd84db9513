"""The code, the libraries and the job that a result came from."""

import hashlib
import os
import platform
from functools import cache
from importlib.metadata import version
from pathlib import Path

import psutil

import ssl3d


@cache
def code_version() -> str:
    """Return the release and a hash of its source, which also tells edited checkouts apart."""
    source = hashlib.sha256()
    for path in sorted(Path(ssl3d.__file__).parent.rglob("*.py")):
        source.update(path.read_bytes())
    return f"{ssl3d.__version__}+{source.hexdigest()[:8]}"


def software() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "deepspeed", "accelerate", "webdataset", "numpy")}
    return {"code": code_version(), "python": platform.python_version(), **libraries}


def origin() -> dict[str, str]:
    """Return the `user`, the `host`, and under SLURM the `slurm_job` as `squeue` and `sacct` show it."""
    found = {"user": psutil.Process().username(), "host": platform.node()}
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
        return found | {"slurm_job": f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"}
    return found | ({"slurm_job": job} if (job := os.environ.get("SLURM_JOB_ID")) else {})
