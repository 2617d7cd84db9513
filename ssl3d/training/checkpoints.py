"""Training state on disk: one safetensors file a checkpoint, of which the two newest are kept."""

import logging
import time
import zlib
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ssl3d.core.errors import Damaged, WorkFailed
from ssl3d.core.files import atomically, check_version

FORMAT = 1
log = logging.getLogger(__name__)


class Checkpoints:
    def __init__(self, folder: Path, every: int | None) -> None:
        self.folder, self.every = folder, every
        self.next_time = time.monotonic() + 120

    def is_due(self, step: int) -> bool:
        return step % self.every == 0 if self.every else time.monotonic() > self.next_time

    def save(self, step: int, state: Mapping[str, Tensor]) -> None:
        began = time.monotonic()
        tensors = {name: tensor.cpu() for name, tensor in state.items()}
        metadata = {"format": str(FORMAT), "checksum": _checksum(tensors)}
        with atomically(self._path(step)) as scratch:
            try:
                save_file(tensors, scratch, metadata)
            except SafetensorError as error:
                raise WorkFailed(f"Cannot write {self._path(step)}: {error}. Free some space.") from None
            scratch.chmod(self.folder.stat().st_mode & 0o666)  # safetensors would keep it from a shared group
        for old in self._steps()[2:]:
            self._path(old).unlink()
        # Saving takes at most half a percent of the time.
        self.next_time = time.monotonic() + max(120, 200 * (time.monotonic() - began))

    def newest_whole(self) -> int:
        """Return the step to resume from. Damaged checkpoints are set aside on the way."""
        for step in self._steps():
            try:
                self.load(step)
                return step
            except Damaged as error:
                log.warning("%s Going back to the one before.", error)
                self._path(step).replace(self._path(step).with_suffix(".damaged"))
        return 0

    def load(self, step: int) -> dict[str, Tensor]:
        path = self._path(step)
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata()
                version, checksum = int(metadata["format"]), metadata["checksum"]
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (SafetensorError, KeyError, TypeError, ValueError):
            raise Damaged(f"{path} is damaged.") from None
        check_version(path, version, FORMAT)
        if _checksum(tensors) != checksum:
            raise Damaged(f"{path} is damaged.")
        return tensors

    def _path(self, step: int) -> Path:
        return self.folder / f"{step:09}.safetensors"

    def _steps(self) -> list[int]:
        """Return the steps that have a checkpoint, newest first."""
        return sorted(
            (int(path.stem) for path in self.folder.glob("[0-9]" * 9 + ".safetensors")), reverse=True
        )


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    checksum = 0
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(tensor.numpy().data, zlib.crc32(name.encode(), checksum))
    return f"{checksum:08x}"
