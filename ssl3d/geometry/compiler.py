import os
import shutil
import sysconfig
from pathlib import Path

from ssl3d.core.errors import WorkFailed


def require_c_compiler() -> None:
    """Fail clearly where Triton cannot build the small C modules that launch its kernels."""
    names = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    if not any(map(shutil.which, names)):
        raise WorkFailed(
            f"The GPU kernels need a C compiler, and this node has no {' or '.join(names)}. "
            "Load or install one (such as 'module load gcc'), or set CC to its path."
        )
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        raise WorkFailed(
            "The GPU kernels need Python's C headers, and this Python has none. "
            "Install them (python3-dev), or use a Python from conda or uv."
        )
