"""The files of a training checkpoint, and how to read them.

A checkpoint is `STEP.safetensors`. Where the state is sharded, the other ranks add `STEP.RANK.safetensors`,
and a piece of a tensor is stored flat, as `name@start`. So it fits any engine and any number of ranks.
"""

import zlib
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ssl3d.core.errors import BadInput, Damaged
from ssl3d.core.files import check_version

FORMAT = 2


def piece_key(name: str, start: int) -> str:
    return f"{name}@{start}"


class SavedState:
    """A checkpoint's tensors. They are mapped into memory, so only what is read is loaded."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._pieces: dict[str, dict[int, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            name, _, start = key.partition("@")
            self._pieces[name][int(start or 0)] = tensor.reshape(-1)

    def read(self, name: str, start: int, into: Tensor) -> None:
        """Fill the vector `into` with the flattened tensor `name`, from its element `start` on."""
        filled = 0
        for first, piece in self._pieces[name].items():
            own = piece[max(0, start - first) : max(0, start + len(into) - first)]
            into[max(0, first - start) :][: len(own)].copy_(own)
            filled += len(own)
        self._require(name, filled == len(into))

    def read_whole(self, name: str, into: Tensor) -> None:
        self._require(name, sum(map(len, self._pieces[name].values())) == into.numel())
        values = into.new_empty(into.numel())
        self.read(name, 0, values)
        into.copy_(values.view(into.shape))

    def _require(self, name: str, fits: bool) -> None:
        if not fits:
            raise Damaged(f"The checkpoint has no fitting '{name}'. Start afresh with --rerun.")

    def close(self) -> None:
        self._pieces.clear()


def state_file(folder: Path, step: int, rank: int = 0) -> Path:
    return folder / (f"{step:09}.{rank}.safetensors" if rank else f"{step:09}.safetensors")


def state_files(folder: Path, step: int) -> list[Path]:
    return list(folder.glob(f"{step:09}*.safetensors"))


def saved_steps(folder: Path) -> list[int]:
    """Return the steps of which anything is stored, newest first."""
    return sorted({int(path.name[:9]) for path in folder.glob("[0-9]" * 9 + "*.safetensors")})[::-1]


def read_state(folder: Path, step: int, *, verify: bool = False) -> SavedState:
    tensors, parts = _read(state_file(folder, step), verify)
    for rank in range(1, parts):
        tensors |= _read(state_file(folder, step, rank), verify)[0]
    return SavedState(tensors)


def _read(path: Path, verify: bool) -> tuple[dict[str, Tensor], int]:
    """Return a file's tensors, and the number of files in its checkpoint."""

    def read() -> tuple[dict[str, Tensor], dict[str, str]]:
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118

    try:
        tensors, metadata = read()
        check_version(path, int(metadata["format"]), FORMAT)
        # It is read through a mapping of its own, whose pages are let go at once.
        if not verify or checksum_of(read()[0]) == metadata["checksum"]:
            return tensors, int(metadata.get("parts", 1))
    except FileNotFoundError:
        raise Damaged(f"{path} was never finished.") from None
    except BadInput:  # A newer format is no damage, though its error is a ValueError.
        raise
    except (SafetensorError, KeyError, TypeError, ValueError):
        pass
    raise Damaged(f"{path} is damaged.")


def checksum_of(tensors: Mapping[str, Tensor]) -> str:
    checksum = 0
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(tensor.numpy().data, zlib.crc32(name.encode(), checksum))
    return f"{checksum:08x}"
