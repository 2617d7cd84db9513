"""Every use of a private name of torch, DeepSpeed, Accelerate and submitit. None of them has a public way.

`tests/core/test_internals.py` fails when a library changes one, or when another module uses one.
"""

import shlex
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """Return `F.linear` of `x` (..., I) and `weight` (O, I), and then "relu" or "none", by oneDNN.

    For dense fp32 tensors the public function uses MKL, which on AMD processors has half the speed.
    """
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, activation, [], "")


def compiling_backward_without_autocast() -> AbstractContextManager:
    """Tell the compiler that backward passes run outside autocast, even where its function runs inside."""
    from torch._functorch import config

    return config.patch(backward_pass_autocast="off")


def zero3_shard(parameter: Any) -> Tensor:
    """Return this rank's flat shard of a parameter under ZeRO-3, to be read or written in place.

    The public `safe_get_local_fp32_param` knows no frozen parameter, such as a teacher's.
    """
    return parameter.ds_tensor.data


def reset_accelerate() -> None:
    """Make Accelerate forget its device and engine, which it otherwise keeps for the life of a process."""
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)


def skip_deepspeed_operators() -> None:
    """Import DeepSpeed, and keep it from compiling its shared-memory operator.

    On a CPU that would take a minute and a C++ compiler, and training does not need it.
    """
    import deepspeed

    # The table is replaced whole, since reading it would probe the compilers for every operator.
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}


def deepspeed_plugin(config: dict[str, Any]) -> Any:
    """Return Accelerate's plugin for a DeepSpeed `config`, without its need of `transformers`."""
    from accelerate import DeepSpeedPlugin

    class Plugin(DeepSpeedPlugin):
        def set_deepspeed_weakref(self) -> None:
            """Do nothing. The original serves `transformers` alone, and fails where that is missing."""

    return Plugin(hf_ds_config=config, zero3_init_flag=False)


def submitit_script(python: str, folder: Path, jobs: int, parameters: dict[str, Any]) -> str:
    """Return the batch script that submitit would submit. It shows a script only once that is submitted."""
    from submitit.slurm.slurm import _make_sbatch_string

    command = f"{python} -u -m submitit.core._submit {shlex.quote(str(folder))}"
    return _make_sbatch_string(command, folder, map_count=jobs if jobs > 1 else None, **parameters)
