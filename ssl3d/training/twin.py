"""A run's twin: its starting weights, with the BatchNorm statistics that its pretext and data give them.

Those statistics alone move a frozen score by many points. So the twin, and not the untrained network, is
what a run would be had it learnt nothing.
"""

import math
from collections.abc import Mapping
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from ssl3d.core.errors import BadInput, Damaged, WorkFailed
from ssl3d.core.heartbeat import heartbeat
from ssl3d.core.settings import digest
from ssl3d.core.workspace import Workspace
from ssl3d.data import RankSlice, Source, describe, open_source
from ssl3d.layers.norm import batch_norms, sharing_statistics
from ssl3d.layers.sharing import BatchDivision
from ssl3d.models import Model, ModelCard, open_model
from ssl3d.models.store import save_weights
from ssl3d.pretexts import Pretext
from ssl3d.runs import Folder, Record
from ssl3d.training.ranks import World
from ssl3d.training.run_settings import RunSettings
from ssl3d.training.whitening import with_whitening

# What has less weight than this in a running average is forgotten. Even 4% moved a small probe by points.
_FORGOTTEN = 1e-6


def ensure_twin(
    workspace: Workspace,
    record: Record,
    world: World,
    ranks: int,
    run: RunSettings | None = None,
    step: int | None = None,
) -> Model:
    """Return the twin of a run that trained on that many `ranks`, and make it first if none is intact.

    Every rank calls this, since a pretext's loss may span them. `run` is the record's settings, if at hand.
    The snapshot of a `step` has other statistics than the model, and so a twin of its own.
    """
    folder = Folder.of(workspace, record).twin_at(step)
    if not world.on_main(lambda: _is_intact(folder)):
        run = run or RunSettings.read(record.settings)
        data = describe(workspace, run.dataset)
        if data.fingerprint != record.identity["data"]["fingerprint"]:
            raise BadInput(f"'{run.dataset}' no longer holds the data that the run was pretrained on.")
        for key, part in (("encoder", run.encoder), ("pretext", run.pretext)):
            if digest(part) != digest(stored := record.identity[key]) and "code_hash" in str(stored):
                raise BadInput(f"The code of the {key} {part.name} has changed since the run was pretrained.")
        with torch.random.fork_rng(devices=[]):
            pretext = run.build(open_model(Folder.of(workspace, record).start) if run.init else None)
            if next(pretext.encoder.buffers(), None) is not None:
                source = open_source(workspace, run.dataset)
                _gather_statistics(pretext, source, run, step or run.train.budget, ranks, world)
        card = ModelCard(run.encoder, run.cloud_points, up=data.up)

        def save() -> None:
            if _is_intact(folder):  # Another evaluation of the run was quicker, and may be reading it.
                return
            weights: Mapping[str, Tensor] = pretext.encoder.state_dict(prefix="encoder.")
            if step is None or step in run.train.snapshot_steps:  # A checkpoint's model has no fit either.
                weights = with_whitening(weights, run, workspace)
            try:
                save_weights(folder, card, weights)
            except OSError as error:
                if not _is_intact(folder):
                    raise WorkFailed(f"{folder} cannot be written: {error.strerror}.") from error

        world.on_main(save)
    return open_model(folder, workspace)


def _is_intact(folder: Path) -> bool:
    with suppress(BadInput, Damaged, OSError):
        open_model(folder).verify()
        return True
    return False


@torch.no_grad()
def _gather_statistics(
    pretext: Pretext, source: Source, run: RunSettings, steps: int, ranks: int, world: World
) -> None:
    """Repeat the last forward passes of that many `steps`, with the same batches and random views."""
    device = world.device
    # The ranks that trained repeat their passes. Others repeat rank 0's micro-batches, whole.
    division = run.train.division(world.rank % ranks, ranks)
    if world.size != ranks:
        division = BatchDivision(run.train.micro_batch, run.train.micro_batches // division.teams)
    momenta = [norm.momentum for norm in batch_norms(pretext.to(device).train().encoder)]
    kept = 1 - min((momentum for momentum in momenta if momentum and momentum < 1), default=0.1)
    own = division.own_micro_batches
    first = max(0, steps - math.ceil(math.log(_FORGOTTEN, kept) / len(own)))

    rank_slice = RankSlice(run.seed, run.train.micro_batch, run.train.micro_batches, own, first)
    stream = source.batches(rank_slice, pretext.fields, device)
    with sharing_statistics(pretext, division), closing(stream):
        for step, batches in enumerate(islice(stream, steps - first), first):
            for batch, seed in zip(batches, division.seeds(run.seed, step), strict=True):
                torch.manual_seed(seed)
                views = pretext.prepare(division.own_part(batch))
                with torch.autocast(device.type, torch.bfloat16, enabled=run.train.uses_bf16(device)):
                    pretext(views)
                heartbeat.progress()  # Ranks that mostly wait for each other's statistics would seem stuck.
