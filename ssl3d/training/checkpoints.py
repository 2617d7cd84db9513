"""Saving the training state, of which the two newest are kept. `models/saved_state.py` has the format."""

import logging
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ssl3d.core.errors import Damaged, WorkFailed
from ssl3d.core.files import atomically
from ssl3d.core.heartbeat import heartbeat
from ssl3d.models.saved_state import (
    FORMAT,
    SavedState,
    checksum_of,
    read_state,
    saved_steps,
    state_file,
    state_files,
)
from ssl3d.training.ranks import World

log = logging.getLogger(__name__)

_SECONDS_BETWEEN = 120
_SLOWEST_DISK = 2e6
"""A checkpoint that is written at fewer bytes a second than this has stalled."""


class Checkpoints:
    """A run's checkpoints, which are written beside the training.

    Training waits only for the copy to the host. A thread writes that, until `wait` or `close` returns.
    """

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
        path = state_file(self.folder, step, self.world.rank)
        metadata = {"format": str(FORMAT), "checksum": checksum_of(tensors), "parts": str(parts)}
        with atomically(path) as scratch:
            try:
                save_file(tensors, scratch, metadata)
            except SafetensorError as error:
                raise WorkFailed(f"Cannot write {path}: {error}. Free some space.") from None
            scratch.chmod(self.folder.stat().st_mode & 0o666)  # safetensors would keep it from a shared group
        for old in saved_steps(self.folder)[2:] if self.world.is_main else ():
            for file in state_files(self.folder, old):
                file.unlink()

    def newest_whole(self) -> int:
        """Return the step to resume from. Later checkpoints, damaged or lacking a part, are set aside."""
        for step in saved_steps(self.folder):
            try:
                self.load(step, verify=True)
                return step
            except Damaged as error:
                log.warning("%s Going back to the one before.", error)
                for file in state_files(self.folder, step):
                    file.replace(file.with_suffix(".damaged"))
        return 0

    def load(self, step: int, *, verify: bool = False) -> SavedState:
        return read_state(self.folder, step, verify=verify)
