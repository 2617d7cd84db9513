"""One run: pretrain an encoder, and leave its model, twin, curves and picture in the run's folder."""

import logging
from contextlib import closing, suppress
from statistics import median
from typing import Any

import torch
from torch import nn

from ssl3d.core.errors import BadInput, Damaged
from ssl3d.core.workspace import Workspace
from ssl3d.data import RankSlice, Source, describe, open_source
from ssl3d.models import ModelCard, open_model
from ssl3d.models.store import save_weights
from ssl3d.pretexts import Pretext
from ssl3d.runs import Folder, Record
from ssl3d.runs.lineage import GIVEN
from ssl3d.training.loop import train
from ssl3d.training.milestones import Milestones, branch_off
from ssl3d.training.monitor import Monitor, has_collapsed
from ssl3d.training.performing import perform
from ssl3d.training.ranks import World, join_ranks
from ssl3d.training.run_settings import RunSettings, resolve_run
from ssl3d.training.signals import listening
from ssl3d.training.start import copy_start
from ssl3d.training.twin import ensure_twin
from ssl3d.training.whitening import with_whitening

log = logging.getLogger(__name__)


def pretrain(
    workspace: Workspace, record: Record, *, rerun: bool = False, settings: RunSettings | None = None
) -> dict[str, Any]:
    """Do the run that `plan_run` made, or what is left of it, and return its result.

    A caller that has just planned the run passes its `settings`. A job has only the record, and parses that.
    """
    run = settings or _settings_of(workspace, record)
    if run.takes_steps:
        run.train.check_ranks(join_ranks(workspace).size, whole_batch=run.pretext.whole_batch)

    def work(folder: Folder, world: World) -> dict[str, Any]:
        if not world.on_main(folder.model.exists):
            if world.is_main:
                log.info("Pretraining %s (%s)", record.name, record.id)
            world.on_main(lambda: _set_aside_scores(workspace, folder))
            if init := run.init:
                world.on_main(lambda: copy_start(workspace, init, record))
            if run.pretext.name != GIVEN:
                _learn(run, record, workspace, folder, world)
        if run.takes_steps:
            # It is made now, while the data is sure to be there. Failing that, an evaluation tries again.
            with suppress(BadInput, Damaged, OSError):
                ensure_twin(workspace, record, world, world.size, run)
        return world.on_main(lambda: _summarise(folder))

    result = perform(workspace, record, work, rerun=rerun)
    join_ranks(workspace).on_main(lambda: open_model(Folder.of(workspace, record).path).verify())
    if any(not Folder.of(workspace, record).snapshot(step).exists() for step in run.train.snapshot_steps):
        log.warning("%s has trained without some of these snapshots. --rerun makes them.", record.name)
    return result


def _settings_of(workspace: Workspace, record: Record) -> RunSettings:
    """Return the typed settings of a record that was planned earlier, or refuse it if it is out of date."""
    run, current = resolve_run(workspace, record.settings)
    if current.id != record.id:
        raise BadInput(
            f"The dataset or the code has changed since {record.name} was planned. Launch it again."
        )
    return run


def _learn(run: RunSettings, record: Record, workspace: Workspace, folder: Folder, world: World) -> None:
    """Train, and save the model before anything else is tried."""
    pretext = run.build(open_model(folder.start) if run.init else None)
    data = describe(workspace, run.dataset) if run.takes_steps else None
    if data:
        source = open_source(workspace, run.dataset)
        monitor = Monitor.of(
            pretext.encoder, run.monitor, run.train, workspace, run.dataset, run.cloud_points
        )
        if run.train.decay_start:
            world.on_main(lambda: branch_off(workspace, record, run.train))
        milestones = Milestones(workspace, record, run, pretext.encoder)
        train(
            pretext,
            source,
            run.train,
            engine=run.engine,
            seed=run.seed,
            workspace=workspace,
            folder=folder,
            world=world,
            monitor=monitor,
            keep=milestones.keep,
        )
    if (head := pretext.head_card()) and data:
        head |= data.cut
    card = ModelCard(run.encoder, run.cloud_points, head, data.up if data else "y")
    weights = nn.ModuleDict(pretext.kept_modules()).state_dict()
    with listening(deferred=True):  # The last step has no checkpoint, so a signal waits for the model.
        world.on_main(lambda: save_weights(folder.model, card, with_whitening(weights, run, workspace)))
    if data:
        world.on_main(lambda: _try_to_draw(pretext, source, folder, world))


def _set_aside_scores(workspace: Workspace, run: Folder) -> None:
    """Set aside the evaluations that began before the run had a model, except those of its snapshots."""
    for folder in run.evaluations():
        if folder.result() or folder.model.exists() or folder.log.path.exists():
            record = folder.record()
            if not ((step := record.settings.get("snapshot")) and run.snapshot(step).exists()):
                folder.set_aside(workspace)
                folder.declare(record)


def _try_to_draw(pretext: Pretext, source: Source, folder: Folder, world: World) -> None:
    try:
        _draw(pretext, source, folder, world)
    except Exception as error:
        log.warning("The run has no picture. %s: %s", type(error).__name__, error)


@torch.no_grad()
def _draw(pretext: Pretext, source: Source, folder: Folder, world: World) -> None:
    from ssl3d.core.pictures import Panel, draw_clouds

    with closing(source.batches(RankSlice(0, 4, 1, range(1), 0), pretext.fields, world.device)) as stream:
        (batch,) = next(stream)
    torch.manual_seed(0)
    columns = pretext.eval().illustrate(batch)
    rows = [
        [Panel(title, *(part[row].float().cpu() for part in column)) for title, column in columns.items()]
        for row in range(4)
    ]
    draw_clouds(rows, folder.pictures / "pretext.png")


def _summarise(folder: Folder) -> dict[str, Any]:
    metrics = folder.log.latest()
    if rates := [entry.metrics["clouds_per_second"] for entry in folder.log.read()]:
        metrics["clouds_per_second"] = median(rates)
    return {"metrics": metrics, "seconds": metrics.pop("seconds", 0.0), "collapsed": has_collapsed(metrics)}
