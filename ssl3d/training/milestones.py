"""What a run keeps on its way: snapshots, and the checkpoint from which other budgets branch off."""

import logging
import os
import shutil
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from torch import nn

from ssl3d.core.errors import Damaged
from ssl3d.core.files import atomically
from ssl3d.core.heartbeat import heartbeat
from ssl3d.core.settings import digest
from ssl3d.core.workspace import Workspace
from ssl3d.models.saved_state import read_state, saved_steps, state_files
from ssl3d.models.snapshots import snapshot_card
from ssl3d.models.store import save_weights
from ssl3d.runs import Folder, Record
from ssl3d.training.checkpoints import Checkpoints
from ssl3d.training.run_settings import RunSettings
from ssl3d.training.settings import TrainSettings
from ssl3d.training.whitening import with_whitening

if TYPE_CHECKING:
    from ssl3d.training.engine import Engine

log = logging.getLogger(__name__)


class Milestones:
    def __init__(self, workspace: Workspace, record: Record, run: RunSettings, encoder: nn.Module) -> None:
        self.folder, self.card = Folder.of(workspace, record), snapshot_card(workspace, record)
        self.encoder, self.finished = encoder, partial(with_whitening, run=run, workspace=workspace)
        self.snapshots, self.held = set(run.train.snapshot_steps), run.train.decay_start

    def keep(self, step: int, engine: "Engine") -> None:
        """Store what is due after `step`. It is whole before the next checkpoint, so no resume skips it."""
        world = engine.world
        if step in self.snapshots:
            heartbeat.work()
            weights = {f"encoder.{name}": x for name, x in engine.weights_of(self.encoder).items()}
            world.on_main(lambda: save_weights(self.folder.snapshot(step), self.card, self.finished(weights)))
        if step == self.held:
            with closing(Checkpoints(self.folder.held, None, world)) as held:
                held.save(step, engine.state(), is_sharded=engine.optimiser.layout.is_sharded)
                held.wait()


def trunk_of(run: Record) -> str:
    """Return a hash that is the same for runs which differ only in their budget and its decay."""
    train = {key: x for key, x in run.identity.get("train", {}).items() if key not in ("steps", "decay")}
    return digest(run.identity | {"train": train})


def branch_off(workspace: Workspace, run: Record, train: TrainSettings) -> None:
    """Give a run the furthest state that another budget has kept, as if it had got there itself."""
    own = Folder.of(workspace, run)
    reached, kept = max(saved_steps(own.checkpoints), default=0), []
    for other in (Folder(path.parent) for path in workspace.runs.glob(f"*/{own.held.name}")):
        with suppress(Damaged):
            if other != own and trunk_of(other.record()) == trunk_of(run):
                kept += [(x, other.path) for x in saved_steps(other.held) if reached < x <= train.decay_start]
    for step, path in sorted(kept, reverse=True):
        other, passed = Folder(path), [x for x in train.snapshot_steps if x <= step]
        if lacking := [x for x in passed if not other.snapshot(x).exists()]:
            log.info("Not continuing %s, which has no snapshot of step %d.", path.name, lacking[0])
            continue
        try:
            read_state(other.held, step, verify=True)
        except Damaged as error:
            log.warning("%s Not continuing from it.", error)
            continue
        log.info("Continuing from step %d of the run %s", step, path.name)
        with atomically(own.log.path) as scratch:
            scratch.write_text("".join(entry.line() for entry in other.log.read() if entry.step <= step))
        for snapshot in (x for x in passed if not own.snapshot(x).exists()):
            with atomically(own.snapshot(snapshot)) as scratch:
                shutil.copytree(other.snapshot(snapshot), scratch, copy_function=_share)
        for place in [own.held] * (step == train.decay_start) + [own.checkpoints]:
            for file in state_files(other.held, step):
                with atomically(place / file.name) as scratch:
                    _share(file, scratch)
        return


def _share(source: str | Path, target: str | Path) -> None:
    """Link a file that is never written again. Where that is not allowed, as with another's, copy it."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
