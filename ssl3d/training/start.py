"""The weights that a run starts from: `init=MODEL`, or the run of an earlier stage."""

from collections.abc import Mapping
from typing import Any

from ssl3d.core.errors import BadInput
from ssl3d.core.notation import flatten, merge
from ssl3d.core.settings import Settings, digest
from ssl3d.core.workspace import Workspace
from ssl3d.encoders import ENCODERS, EncoderSettings
from ssl3d.models import Model, open_model
from ssl3d.models.snapshots import run_of
from ssl3d.models.store import save_weights
from ssl3d.runs import Folder, Record
from ssl3d.runs.lineage import history_of, is_given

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


def starting_from(workspace: Workspace, model: Model, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's nested `values` with that model as its `init`, and with the model's encoder."""
    return _with_start(values, InitSettings.of(workspace, model), model.card.encoder)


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


def copy_start(workspace: Workspace, init: InitSettings, folder: Folder, *, is_model: bool) -> None:
    """Copy the starting weights into the run's folder, after which the run needs their origin no more."""
    if not (target := folder.model if is_model else folder.start).exists():
        model = open_model(init.name, workspace)
        if not init.is_stage and weights_hash(model) != init.weights:
            raise BadInput(f"{init.name} holds other weights than when the run was planned. Launch it again.")
        save_weights(target, model.card, model.weights)
