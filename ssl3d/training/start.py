"""The weights that a run starts from: `init=MODEL`, or the run of an earlier stage."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from ssl3d.core.errors import BadInput, Damaged
from ssl3d.core.notation import flatten, merge
from ssl3d.core.settings import Settings, digest
from ssl3d.core.workspace import Workspace
from ssl3d.encoders import ENCODERS, EncoderSettings
from ssl3d.models import Model, open_model
from ssl3d.models.snapshots import run_of
from ssl3d.models.store import save_weights
from ssl3d.runs import Folder, Record, all_runs
from ssl3d.runs.lineage import history_of, is_given, start_of

log = logging.getLogger(__name__)

_FREE = {"drop_path", "checkpointing", "patches", "patch_size"}
"""The encoder's settings that say how it is trained or fed, and not what its weights mean."""


class InitSettings(Settings):
    """Users give the `name` alone, as `init=MODEL`. Planning fills in the rest."""

    name: str
    """A run's id, `RUN@STEP`, or the whole path of a folder."""
    weights: str
    """What the run's id hashes. An earlier stage has no weights yet, so its settings stand for them."""
    label: str
    """What tables call these weights."""
    is_stage: bool = False

    @classmethod
    def of(cls, workspace: Workspace, model: Model) -> "InitSettings":
        name, label = str(model.folder), model.folder.name
        if found := run_of(workspace, model):
            run, step = found
            at = f"@{step}" if step else ""
            name, label = run.id + at, _label(run) + at
        elif (owner := Folder(model.folder.parent)).path.is_relative_to(workspace.runs):
            label = f"{owner.path.name}-{label}"  # a twin, or what an evaluation has trained
        return cls(name=name, weights=weights_hash(model), label=label)


def weights_hash(model: Model) -> str:
    return digest(model.sha256, model.card.head)


def _label(run: Record) -> str:
    pretext = "" if is_given(run) else f" with {run.settings['pretext']['name']}"
    return history_of(run) + pretext


class Start(NamedTuple):
    init: InitSettings
    model: Model

    @classmethod
    def of(cls, workspace: Workspace, model: Model) -> "Start":
        return cls(InitSettings.of(workspace, model), model)


def open_start(workspace: Workspace, name: str) -> Start:
    """Return what `init=name` means. Once that model is gone, it is the copy that runs have made of it."""
    try:
        return Start.of(workspace, open_model(name, workspace))
    except BadInput:
        with suppress(LookupError, FileNotFoundError):
            return _only_copy(workspace, name, workspace.runs.stat().st_mtime_ns)
        raise


@lru_cache(64)  # A grid asks once for each of its runs.
def _only_copy(workspace: Workspace, name: str, changed: int) -> Start:
    found = {x.init.weights: x for x in _copies(workspace) if _was_called(workspace, x.init, name)}
    if len(found) != 1:
        raise LookupError(name)
    (start,) = found.values()
    log.warning("%s is gone. Taking its copy in %s.", start.init.name, start.model.folder)
    return start


def _copies(workspace: Workspace) -> Iterator[Start]:
    for folder in all_runs(workspace):
        with suppress(BadInput, Damaged):
            run = folder.record()
            if (init := run.settings.get("init")) and not init.get("is_stage"):
                yield Start(InitSettings.parse(init), open_model(start_of(workspace, run), workspace))


def _was_called(workspace: Workspace, init: InitSettings, name: str) -> bool:
    """Tell whether `name` is a way to write the origin of those weights, and that origin is gone."""
    if (stored := Path(init.name)).is_absolute():
        path = Path(name).expanduser()  # In an ablation it may be relative to the file.
        tail = tuple(part for part in path.parts if part != "..")
        return (stored == path.resolve() or stored.parts[-len(tail) :] == tail) and not stored.exists()
    (id, _, step), (prefix, _, asked) = init.name.partition("@"), name.partition("@")
    return id.startswith(prefix) and step == asked and bool(step or not (workspace.runs / id).exists())


def starting_from(start: Start, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's nested `values` with that `init`, and with its model's encoder."""
    return _with_start(values, start.init, start.model.card.encoder)


def following(run: Record, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values of a stage that starts from `run`, which need not be trained yet."""
    # The stage hashes the same seed itself. Without it here, the seeds of a chain form one arm.
    weights = digest({key: value for key, value in run.identity.items() if key != "seed"})
    init = InitSettings(name=run.id, weights=weights, label=_label(run), is_stage=True)
    values = merge(values, {"seed": run.settings["seed"]})
    return _with_start(values, init, ENCODERS.resolve(run.settings["encoder"]))


def _with_start(values: Mapping[str, Any], init: InitSettings, stored: EncoderSettings) -> dict[str, Any]:
    """Refuse any setting that would make another network of the `stored` one."""
    flat, has = flatten(values), stored.dump()
    asked = {key.removeprefix("encoder."): x for key, x in flat.items() if key.startswith("encoder.")}
    asked |= {"inputs": flat["inputs"]} if "inputs" in flat else {}
    if (name := flat.get("encoder") or stored.name) != stored.name:
        raise BadInput(f"init={init.name} is a {stored.name}, not a {name}. Leave out `encoder`.")
    preset = asked.pop("preset", None)
    sized = ENCODERS.resolve({"name": name, "preset": preset or "full"}).dump()
    sizes = {key: sized[key] for each in stored.presets.values() for key in each} if preset else {}
    encoder = ENCODERS.resolve(has | sizes | {key: x for key, x in asked.items() if x != "auto"}).dump()
    if differing := [key for key in has if encoder[key] != has[key] and key not in _FREE]:
        key = differing[0]
        raise BadInput(
            f"init={init.name} has encoder.{key}={has[key]}, not {encoder[key]}. "
            "Leave out the encoder's sizes and preset: they come with the weights."
        )
    kept = {key: x for key, x in flat.items() if key.partition(".")[0] not in ("encoder", "inputs", "init")}
    return merge(kept, {"encoder": encoder, "init": init.dump()})


def copy_start(workspace: Workspace, init: InitSettings, run: Record) -> None:
    """Copy the starting weights into the run's folder, after which the run needs their origin no more."""
    if not (target := start_of(workspace, run)).exists():
        model = open_model(init.name, workspace) if init.is_stage else _with_weights(workspace, init, run)
        save_weights(target, model.card, model.weights)


def _with_weights(workspace: Workspace, init: InitSettings, run: Record) -> Model:
    """Return the origin or, where that is gone or has changed, any copy of the weights that were planned."""

    def places() -> Iterator[str | Path]:
        yield init.name
        yield from workspace.root.glob(f"replaced/{run.id}-*/{start_of(workspace, run).name}")
        yield from (x.model.folder for x in _copies(workspace) if x.init.weights == init.weights)

    for place in places():
        with suppress(BadInput, Damaged):
            if weights_hash(model := open_model(place, workspace)) == init.weights:
                return model
    open_model(init.name, workspace)  # If it cannot be opened, this tells why.
    raise BadInput(f"{init.name} holds other weights than when the run was planned. Launch it again.")
