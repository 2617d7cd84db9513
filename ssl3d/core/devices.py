"""The choice between a GPU and the CPU, and where a GPU's compiled code is kept.

A GPU that this torch cannot use is refused, since the CPU would do the same work a hundred times slower.
"""

import logging
import os
import socket
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from ssl3d.core.errors import WorkFailed
from ssl3d.core.workspace import Workspace

log = logging.getLogger(__name__)

_NO_GPU = ("", "-1", "NoDevFiles")
"""Values of CUDA_VISIBLE_DEVICES that ask for the CPU. The last is SLURM's."""
_NO_CARD, _NO_DRIVER = (6, 4), (9, 12)
"""Exit statuses of nvidia-smi: no card or none that is ours, and no kernel module or library."""


class Card(NamedTuple):
    name: str
    driver: int | None
    """The driver's major version, such as 550."""
    capability: int | None
    """Ten times the compute capability, such as 70 for a V100."""
    fault: str | None = None
    """The error that nvidia-smi gave, if it could not describe the card."""


class TorchBuild(NamedTuple):
    """A CUDA build of torch, with the oldest driver and the compute capabilities that it supports."""

    tag: str
    oldest_driver: int
    capabilities: range

    def suits(self, card: Card) -> bool:
        return (card.driver or self.oldest_driver) >= self.oldest_driver and (
            card.capability is None or card.capability in self.capabilities
        )


BUILDS = (
    TorchBuild("cu130", 580, range(75, 130)),
    TorchBuild("cu126", 525, range(50, 100)),
    TorchBuild("cu129", 525, range(75, 130)),
)


def usable_device(local_rank: int = 0) -> torch.device:
    """Return the device of this node's `local_rank`. A GPU also becomes torch's current one."""
    count = _gpu_count()
    if not count:
        return torch.device("cpu")
    # With --gpus-per-task each rank sees only its own GPU.
    device = torch.device("cuda", local_rank % count)
    _require_kernels(device.index)
    torch.cuda.set_device(device)
    return device


def visible_gpus() -> list[str]:
    """Return, for each GPU, the value of CUDA_VISIBLE_DEVICES that gives a process that GPU alone."""
    indices = range(_gpu_count())
    for index in indices:
        _require_kernels(index)
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [named.split(",")[index].strip() if named else str(index) for index in indices]


def set_up_compile_caches(workspace: Workspace) -> None:
    """Share Inductor's cache through the workspace, and keep Triton's on this node. The user's choices win.

    Triton replaces files that other processes are reading, which fails with stale handles on NFS and Lustre.
    """
    temporary = Path(tempfile.gettempdir())
    # Importing the compiler writes its own default into the environment.
    chosen = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    if not chosen or Path(chosen).match("torchinductor_*"):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(workspace.cache / "compiled")
    if not os.environ.get("TRITON_CACHE_DIR"):
        # The host's name keeps nodes apart where TMPDIR itself is shared.
        folder = temporary / f"ssl3d-triton-{os.getuid()}-{socket.gethostname()}"
        folder.mkdir(mode=0o700, exist_ok=True)
        # Triton loads libraries from its cache, so a folder that another user made will not do.
        is_ours = folder.lstat().st_uid == os.getuid()
        os.environ["TRITON_CACHE_DIR"] = str(folder) if is_ours else tempfile.mkdtemp(prefix=folder.name)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` says that a GPU or the host has no memory left."""
    # On a CPU, torch tells it by the text alone.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def _gpu_count() -> int:
    """Count the GPUs that torch can open. Zero means that the CPU is meant."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in _NO_GPU:
        return 0
    if torch.cuda.is_available():
        return torch.cuda.device_count()
    card = _installed_card()
    was_given_gpus = os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0"
    if card is None:
        if was_given_gpus:
            raise WorkFailed(
                f"This job was given GPUs, but torch {torch.__version__} sees none, nor does nvidia-smi. "
                "Check the node's driver, give a container the GPUs (apptainer --nv), or ask for no GPUs."
            )
    elif was_given_gpus or "SLURM_JOB_ID" not in os.environ:
        raise _refusal(card, "cannot open")
    else:
        log.info("Using the CPU: this job was not given the node's %s.", card.name)
    return 0


def _require_kernels(index: int) -> None:
    """Refuse a card that this build of torch has no code for. Its first kernel would fail."""
    major, minor = torch.cuda.get_device_capability(index)
    capability = 10 * major + minor
    if not (torch.version.hip or any(_runs_on(target, capability) for target in torch.cuda.get_arch_list())):
        installed = _installed_card()
        card = Card(torch.cuda.get_device_name(index), installed.driver if installed else None, capability)
        raise _refusal(card, "has no kernels for")


def _runs_on(target: str, capability: int) -> bool:
    """Tell whether code that was built for `target` runs on a card of that compute capability.

    Machine code (`sm_80`) runs on later cards of its generation, and PTX (`compute_80`) on any later.
    """
    kind, _, number = target.partition("_")
    built = int(number.rstrip("af"))
    return built <= capability and (kind == "compute" or built // 10 == capability // 10)


def _refusal(card: Card, problem: str) -> WorkFailed:
    release = torch.__version__.partition("+")[0]
    installed = f"cu{torch.version.cuda}".replace(".", "")
    suitable = [build.tag for build in BUILDS if build.suits(card)]
    if card.fault:
        remedy = f"Its driver needs repair, or a reboot. nvidia-smi says: {card.fault}"
    elif not suitable:
        remedy = "No build of torch suits it: ssl3d needs driver 525 and compute capability 5.0, or later."
    elif installed in suitable:
        remedy = "This build suits it, so check CUDA_VISIBLE_DEVICES, and the card's state in nvidia-smi."
    else:
        index = f"https://download.pytorch.org/whl/{suitable[0]}"
        remedy = f"Run: pip install torch=={release}+{suitable[0]} --index-url {index}"
    driver = f" (driver {card.driver})" if card.driver else ""
    return WorkFailed(
        f"torch {torch.__version__} {problem} the {card.name}{driver}. "
        f"To use the CPU instead, set CUDA_VISIBLE_DEVICES=''. {remedy}"
    )


def _installed_card() -> Card | None:
    """Ask the driver for the first card that this process may use, whatever torch makes of it."""
    status, answer = _ask_driver("name,driver_version")
    if status in _NO_CARD or (status in _NO_DRIVER and not Path("/dev/nvidia0").exists()):
        return None
    if status:
        return Card("GPU", None, None, answer)
    name, _, driver = answer.rpartition(", ")
    # Drivers before 510 refuse a query that has this field.
    capability = _ask_driver("compute_cap")[1].replace(".", "")
    return (
        Card(name, int(driver.partition(".")[0]), int(capability) if capability.isdigit() else None)
        if name
        else None
    )


def _ask_driver(fields: str) -> tuple[int, str]:
    """Return the exit status of nvidia-smi, and the first line of its answer."""
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=60)
    except OSError:
        return _NO_CARD[0], ""
    except subprocess.TimeoutExpired:
        return 1, "nothing within a minute"
    return answer.returncode, (answer.stdout or answer.stderr).partition("\n")[0]
