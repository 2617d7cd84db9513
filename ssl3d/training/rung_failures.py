"""What has failed for one network, remembered in the workspace's cache so that a grid pays for it once."""

import inspect
import os
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ssl3d.core.errors import Damaged
from ssl3d.core.files import read_document, write_document
from ssl3d.core.heartbeat import Beat, heartbeat
from ssl3d.core.settings import Settings, digest
from ssl3d.core.workspace import Workspace
from ssl3d.pretexts import Objective
from ssl3d.runs import Folder
from ssl3d.runs.environment import software
from ssl3d.training.ranks import World
from ssl3d.training.settings import TrainSettings
from ssl3d.training.strategy import Strategy

FORMAT = 1
_ALL = "all"


@dataclass(frozen=True)
class RungFailures:
    folder: Path
    training: str
    """The name of this one training, for the failures that say nothing about the others."""

    @classmethod
    def of(
        cls,
        objective: Objective,
        settings: TrainSettings,
        strategy: Strategy,
        workspace: Workspace,
        folder: Folder,
        world: World,
    ) -> "RungFailures":
        """Return the failures under these very circumstances, so that a mended plugin is tried anew."""
        modules = {inspect.getmodule(type(module)) for module in objective.modules()}
        sources = sorted(filter(None, (getattr(module, "__file__", None) for module in modules)))
        circumstances = digest(
            [(name, tensor.shape) for name, tensor in objective.named_parameters()],
            [
                x
                for module in objective.modules()
                if isinstance(x := getattr(module, "settings", None), Settings)
            ],
            [Path(source).read_bytes().hex() for source in sources],
            (getattr(objective, "points", None), settings.micro_batch, settings.precision, strategy),
            (world.size, world.hardware(), software(), shutil.which(os.environ.get("CC", "gcc"))),
        )
        return cls(workspace.cache / "ladder" / circumstances, digest(folder.path.parts[-4:]))

    def recall(self) -> dict[str, str]:
        """Return the reason for each thing that this training should not try."""
        failures = dict.fromkeys(self._fatal_rungs(), "Its process died while trying it.")
        for path in [*self.folder.glob(f"*.{_ALL}.json"), *self.folder.glob(f"*.{self.training}.json")]:
            with suppress(Damaged):
                failures[path.name.partition(".")[0]] = read_document(path, version=FORMAT, remedy="")[
                    "reason"
                ]
        return failures

    def remember(self, what: str, reason: str, *, for_all: bool) -> None:
        path = self.folder / f"{what}.{_ALL if for_all else self.training}.json"
        write_document(path, {"reason": reason}, version=FORMAT)

    @contextmanager
    def trying(self, rung: str, rank: int) -> Iterator[None]:
        """Keep a beat here meanwhile, which stays behind if a compiler or a driver kills the process."""
        note = self.folder / f"{rung}.{self.training}.{rank}.trying"
        self.folder.mkdir(parents=True, exist_ok=True)
        heartbeat.announce(trying=rung)
        heartbeat.publish(note)
        try:
            yield
            (self.folder / f"{rung}.works").touch()
        finally:
            heartbeat.withdraw(note)
            heartbeat.announce(trying=None)
            note.unlink(missing_ok=True)

    def _fatal_rungs(self) -> list[str]:
        """Return the rungs that killed the processes which tried them.

        One death may be a node's fault, so it takes two to warn the other runs off an unproven rung.
        """
        victims, own_group = defaultdict(set), heartbeat.beat().group
        for note in self.folder.glob("*.trying"):
            rung, training, *_ = note.name.split(".")
            beat = Beat.read(note)
            if beat and own_group and beat.group == own_group:  # That rank restarted with the others.
                note.unlink(missing_ok=True)
            elif beat and (training == self.training or not beat.is_alive):
                victims[rung].add(training)
        return [
            rung
            for rung, trainings in victims.items()
            if self.training in trainings
            or (len(trainings) > 1 and not (self.folder / f"{rung}.works").exists())
        ]
