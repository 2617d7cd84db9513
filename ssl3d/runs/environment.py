"""The code and libraries that a result came from."""

import hashlib
import platform
from functools import cache
from importlib.metadata import version
from pathlib import Path

import ssl3d


@cache
def code_version() -> str:
    """The release and a hash of its source, which also tells edited checkouts apart."""
    source = hashlib.sha256()
    for path in sorted(Path(ssl3d.__file__).parent.rglob("*.py")):
        source.update(path.read_bytes())
    return f"{ssl3d.__version__}+{source.hexdigest()[:8]}"


def software() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "deepspeed", "accelerate", "webdataset", "numpy")}
    return {"code": code_version(), "python": platform.python_version(), **libraries}
