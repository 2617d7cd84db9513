"""Reading foreign PyTorch checkpoints, without running any code of theirs."""

from pathlib import Path

import torch
from torch import Tensor

from ssl3d.core.errors import BadInput

# Official checkpoints hold their scores as NumPy values. We need none, so none is built.
_NUMPY = [
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
]


class _Skipped:
    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """Return the network's tensors in a checkpoint or a bare state dict, without any `module.` prefix."""
    if not path.is_file():
        raise BadInput(f"There is no file {path}. Give a checkpoint, like pretrain.pth.")
    with path.open("rb") as file, torch.serialization.safe_globals([(_Skipped, name) for name in _NUMPY]):
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except Exception:  # a damaged pickle can fail in any way
            raise BadInput(
                f"{path} is damaged, is no PyTorch checkpoint, or holds objects that would run code when "
                "loaded. Fetch it again, or have its state dict saved alone."
            ) from None
    if isinstance(content, dict):
        content = content.get("base_model", content.get("model_state_dict", content))
    entries = content.items() if isinstance(content, dict) else ()
    state = {str(key).removeprefix("module."): value for key, value in entries if isinstance(value, Tensor)}
    if not state:
        raise BadInput(
            f"{path} has no tensors under 'base_model'. Give a Point-MAE or Point_Simsiam checkpoint."
        )
    return state
