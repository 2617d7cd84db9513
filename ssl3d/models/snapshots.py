"""A run's encoder as it was after some step, which users call `RUN@STEP`."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from ssl3d.core.errors import BadInput, Damaged
from ssl3d.core.notation import flatten
from ssl3d.core.workspace import Workspace
from ssl3d.data import describe
from ssl3d.encoders import ENCODERS, build_encoder
from ssl3d.geometry import ANGLES
from ssl3d.models.saved_state import read_state, saved_steps
from ssl3d.models.store import CARD, Model, ModelCard, save_model
from ssl3d.runs import Folder, Record

LATEST = "latest"


def snapshot_card(workspace: Workspace, run: Record) -> ModelCard:
    """Return the card of a snapshot, which holds the encoder and nothing that stands on it."""
    settings, up, cut = run.settings, "y", {}
    with suppress(BadInput):  # A checkpoint may outlast its dataset.
        data = describe(workspace, settings["dataset"])
        up, cut = data.up, data.cut
    head = {"rotate": "any", **cut} if widest_rotation(settings["pretext"]) == "any" else {}
    return ModelCard(ENCODERS.resolve(settings["encoder"]), settings["points"], head, up)


def widest_rotation(pretext: Mapping[str, Any]) -> str:
    """Return the widest `rotate` among a pretext's stored settings, those of a sum's terms included."""
    asked = [value for key, value in flatten(pretext).items() if key.rpartition(".")[2] == "rotate"]
    return max((kind for kind in ANGLES if kind in asked), key=ANGLES.__getitem__, default="none")


def model_at(workspace: Workspace, run: Folder, when: str) -> Path:
    """Return the folder of a run's model after the step `when`, or after the newest that is stored.

    A checkpoint's encoder is saved as a snapshot, since the checkpoint goes when the run continues.
    """
    record = run.record()
    if "task" in record.settings:
        raise BadInput(f"{record.id} is an evaluation, and only runs have snapshots. Leave out @{when}.")
    models = {int(path.name): path for path in run.snapshots.glob("[0-9]*")}
    if (run.model / CARD).exists():
        models[record.settings["train"]["steps"]] = run.model
    states = {step: place for place in (run.checkpoints, run.held) for step in saved_steps(place)}
    stored = sorted({*models, *states})
    for step in reversed(stored) if when == LATEST else {int(when)}.intersection(stored):
        try:
            return models.get(step) or _snapshot_of_state(workspace, run, states[step], step)
        except Damaged:  # A kill may have cut the newest checkpoint short.
            if when != LATEST:
                raise
    raise BadInput(
        f"The run {record.id} has no weights of step {when}. Its steps are: "
        f"{', '.join(map(str, stored)) or 'none yet'}. train.snapshots=N keeps N of them, and a "
        "finished run needs --rerun for that."
    )


def _snapshot_of_state(workspace: Workspace, run: Folder, place: Path, step: int) -> Path:
    state, card = read_state(place, step, verify=True), snapshot_card(workspace, run.record())
    with torch.random.fork_rng(devices=[]):
        encoder = build_encoder(card.encoder)
    for name, tensor in (*encoder.named_parameters(), *encoder.named_buffers()):
        state.read_whole(f"model/encoder.{name}", tensor.data)
    try:
        save_model(run.snapshot(step), card, {"encoder": encoder})
    except OSError:
        if not (run.snapshot(step) / CARD).exists():  # or else another rank was quicker
            raise
    return run.snapshot(step)


def run_of(workspace: Workspace, model: Model) -> tuple[Record, int | None] | None:
    """Return the run in this workspace whose model that is, and the step if it is a snapshot."""
    folder, runs = model.folder.resolve(), workspace.runs.resolve()
    if folder.is_relative_to(runs) and folder != runs:
        run = Folder(runs / folder.relative_to(runs).parts[0])
        if run.file("record").exists() and (folder == run.model or folder.parent == run.snapshots):
            return run.record(), None if folder == run.model else int(folder.name)
    return None
