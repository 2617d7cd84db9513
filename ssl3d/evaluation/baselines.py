"""What a frozen score is measured against: the run's twin, and the features that need no training."""

import logging
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ssl3d.core.errors import Damaged
from ssl3d.core.settings import digest
from ssl3d.encoders import ENCODERS
from ssl3d.evaluation.task import Evaluation, Result
from ssl3d.models import ModelCard, open_model, save_model
from ssl3d.runs import Folder, Record
from ssl3d.runs.shape_scores import FILE, SURFELS, ShapeFile
from ssl3d.training import ensure_twin

log = logging.getLogger(__name__)


def score_twin(evaluation: Evaluation, run: Record, step: int | None) -> Result:
    """Return the task's result for the twin of `run`, or of its snapshot. Every rank calls this."""
    workspace, world = evaluation.workspace, evaluation.world
    folder = Folder.of(workspace, run)
    machine = (folder.result() or {}).get("environment") or folder.read("progress") or {}
    twin = ensure_twin(workspace, run, world, machine.get("ranks", 1), step=step)
    return evaluation.try_on_main(
        lambda: evaluation.task.run(replace(evaluation, model=twin, is_baseline=True))
    )


def score_surfels(evaluation: Evaluation, name: str) -> Result:
    """Return the task's result for `surfels`. All runs share it, through the workspace's cache.

    The floor gets the protocol's points even where a model takes fewer, unless the evaluation's `name`
    shows that fewer were asked for.
    """
    data, points = evaluation.dataset.info, evaluation.points
    if f"points{points}" not in name.rpartition("/")[2].split("-"):
        points = min(evaluation.task.protocol_points, data.points)
    task, settings = evaluation.task.replace(points=points, seed=0), ENCODERS.resolve(SURFELS)
    key = digest(task, settings, data.fingerprint, task.revisions(data))
    stored = Folder(evaluation.workspace.cache / "floors" / key)
    with suppress(FileNotFoundError, Damaged):
        if result := stored.result():
            return result | {"by_shape": ShapeFile.read(stored.path / FILE).scores.get(SURFELS, {})}

    log.info("Scoring the floor of %s, once for all runs", name)
    with tempfile.TemporaryDirectory() as scratch:
        save_model(Path(scratch), ModelCard(settings, points), {"encoder": settings.build()})
        scored = task.run(replace(evaluation, task=task, model=open_model(scratch), is_baseline=True))
    result, by_shape = {"metrics": scored["metrics"], "points": points}, scored.get("by_shape", {})
    ShapeFile({SURFELS: by_shape}).write(stored.path / FILE)
    stored.write("result", result)
    return result | {"by_shape": by_shape}
