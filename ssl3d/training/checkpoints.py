"""Training state on disk, of which the two newest are kept.

A checkpoint is `STEP.safetensors`. Where the state is sharded, the other ranks add `STEP.RANK.safetensors`,
and a piece of a tensor is stored flat, as `name@start`. So it fits any engine and any number of ranks.
"""

import logging
import time
import zlib
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ssl3d.core.errors import Damaged, WorkFailed
from ssl3d.core.files import atomically, check_version
from ssl3d.core.heartbeat import heartbeat
from ssl3d.training.ranks import World

FORMAT = 2
log = logging.getLogger(__name__)

_SECONDS_BETWEEN = 120
_SLOWEST_DISK = 2e6
"""Bytes a second. A checkpoint that is written more slowly has stalled."""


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


class Checkpoints:
    """Training waits only for the copy to the host. A thread writes that, until `wait` or `close` returns."""

    def __init__(self, folder: Path, every: int | None, world: World) -> None:
        self.folder, self.every, self.world = folder, every, world
        self._next_time = time.monotonic() + _SECONDS_BETWEEN
        self._thread = ThreadPoolExecutor(1, "ssl3d-checkpoint")
        self._writing: Future[None] | None = None
        self._bytes = 0

    def is_due(self, step: int) -> bool:
        """Tell whether to save after `step`. This is also where a write that has failed is reported."""
        if self._writing and self._writing.done():
            self.wait()
        if self.every:
            return step % self.every == 0
        return self.world.is_main and not self._writing and time.monotonic() > self._next_time

    def save(self, step: int, state: Mapping[str, Tensor], *, is_sharded: bool) -> None:
        """Begin to write this rank's `state`. Every rank must call it."""
        self.wait()
        self.world.highest(0)  # Now the last checkpoint is whole, so the one before it can go.
        began = time.monotonic()
        if tensors := {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}:
            self._bytes = sum(tensor.nbytes for tensor in tensors.values())
        if self.world.is_main or is_sharded:
            self._writing = self._thread.submit(
                self._write, step, tensors, self.world.size if is_sharded else 1
            )
        # Copying takes at most half a percent of the time.
        self._next_time = time.monotonic() + max(_SECONDS_BETWEEN, 200 * (time.monotonic() - began))

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            if not writing.done():
                heartbeat.work(allowance=self._bytes / _SLOWEST_DISK)
            writing.result()

    def close(self) -> None:
        """Let a write end. If it fails, the earlier checkpoint stays."""
        self._thread.shutdown()

    def _write(self, step: int, tensors: dict[str, Tensor], parts: int) -> None:
        path = self._path(step, self.world.rank)
        metadata = {"format": str(FORMAT), "checksum": _checksum(tensors), "parts": str(parts)}
        with atomically(path) as scratch:
            try:
                save_file(tensors, scratch, metadata)
            except SafetensorError as error:
                raise WorkFailed(f"Cannot write {path}: {error}. Free some space.") from None
            scratch.chmod(self.folder.stat().st_mode & 0o666)  # safetensors would keep it from a shared group
        for old in self._steps()[2:] if self.world.is_main else ():
            for file in self._files(old):
                file.unlink()

    def newest_whole(self) -> int:
        """Return the step to resume from. Later checkpoints, damaged or lacking a part, are set aside."""
        for step in self._steps():
            try:
                self.load(step, verify=True)
                return step
            except Damaged as error:
                log.warning("%s Going back to the one before.", error)
                for file in self._files(step):
                    file.replace(file.with_suffix(".damaged"))
        return 0

    def load(self, step: int, *, verify: bool = False) -> SavedState:
        tensors, parts = _read(self._path(step), verify)
        for rank in range(1, parts):
            tensors |= _read(self._path(step, rank), verify)[0]
        return SavedState(tensors)

    def _path(self, step: int, rank: int = 0) -> Path:
        return self.folder / (f"{step:09}.{rank}.safetensors" if rank else f"{step:09}.safetensors")

    def _files(self, step: int) -> list[Path]:
        return list(self.folder.glob(f"{step:09}*.safetensors"))

    def _steps(self) -> list[int]:
        """Return the steps of which anything is stored, newest first."""
        return sorted({int(path.name[:9]) for path in self.folder.glob("[0-9]" * 9 + "*.safetensors")})[::-1]


def _read(path: Path, verify: bool) -> tuple[dict[str, Tensor], int]:
    """Return a file's tensors, and the number of files in its checkpoint."""

    def read() -> tuple[dict[str, Tensor], dict[str, str]]:
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118

    try:
        tensors, metadata = read()
        check_version(path, int(metadata["format"]), FORMAT)
        # It is read through a mapping of its own, whose pages are let go at once.
        if not verify or _checksum(read()[0]) == metadata["checksum"]:
            return tensors, int(metadata.get("parts", 1))
    except FileNotFoundError:
        raise Damaged(f"{path} was never finished.") from None
    except (SafetensorError, KeyError, TypeError, ValueError):
        pass
    raise Damaged(f"{path} is damaged.")


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    checksum = 0
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(tensor.numpy().data, zlib.crc32(name.encode(), checksum))
    return f"{checksum:08x}"
