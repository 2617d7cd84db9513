"""Process-wide choices that make a job faster, and change no result."""

import ctypes
import os
import platform

import torch

from ssl3d.core.workspace import Workspace

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def tune_process(device: torch.device, workspace: Workspace) -> None:
    if device.type == "cuda":
        # A grid then compiles each network once.
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(workspace.cache / "compiled"))
    elif platform.libc_ver()[0] == "glibc":
        # Keep freed memory. Faulting in fresh pages for each activation can take half of a step.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
