"""A model's folder: `model.safetensors`, and `model.json` with its settings and the weights' hash."""

import errno
import hashlib
import re
import shlex
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from ssl3d.core.errors import BadInput, Damaged
from ssl3d.core.files import atomically, read_document, write_document
from ssl3d.core.settings import digest
from ssl3d.core.workspace import Workspace
from ssl3d.data import describe
from ssl3d.encoders import ENCODERS, Encoder, EncoderSettings, build_encoder
from ssl3d.models.strict import check_shapes
from ssl3d.runs import Folder, find_folder

FORMAT = 1
WEIGHTS, CARD = "model.safetensors", "model.json"
PRETRAINED = Path(__file__).resolve().with_name("pretrained")
"""The encoder that ships with ssl3d."""
_REMEDY = "Restore it from a copy, or repeat the command that made it with --rerun."
_PREPROCESSING = {"up": "y", "centre": "mean of the points", "scale": "farthest point at distance 1"}


@dataclass(frozen=True)
class ModelCard:
    """All that is needed to rebuild a model and to feed it. The encoder's settings hold its `inputs`."""

    encoder: EncoderSettings
    points: int
    """The number of points in each cloud that the model was trained on."""
    head: dict[str, Any] = field(default_factory=dict)
    """JSON data that describes what stands on the encoder."""
    up: str = "y"
    """The up axis of the files that it was trained on, which further files probably share."""


@dataclass(frozen=True)
class Model:
    """An opened folder. Its weights are read, and checked against their hash, on first use."""

    folder: Path
    card: ModelCard
    modules: tuple[str, ...]
    sha256: str

    @property
    def fingerprint(self) -> str:
        """A hash that is the same for every copy of this model, wherever it lies."""
        return digest(self.card.encoder, self.card.points, self.card.head, self.sha256)

    def has(self, name: str) -> bool:
        return name in self.modules

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        """The tensors by name. The very bytes that were checked are loaded, even if the file is replaced."""
        path = self.folder / WEIGHTS
        content = path.read_bytes() if path.is_file() else b""
        self._check(hashlib.sha256(content).hexdigest())
        return safetensors.torch.load(content)

    def verify(self) -> None:
        self._check(_sha256(self.folder / WEIGHTS))

    def _check(self, sha256: str | None) -> None:
        if sha256 != self.sha256:
            path = self.folder / WEIGHTS
            raise Damaged(f"{path} is missing or damaged: its hash is not that in {CARD}. {_REMEDY}")

    def load(self, name: str, module: nn.Module) -> None:
        """Copy the stored module `name` into `module`, which must have exactly its tensors."""
        prefix = f"{name}."
        stored = {key: tensor for key, tensor in self.weights.items() if key.startswith(prefix)}
        check_shapes(
            {key: tensor.shape for key, tensor in stored.items()},
            {key: tensor.shape for key, tensor in module.state_dict(prefix=prefix).items()},
            f"{self.folder / WEIGHTS} does not fit the {name}",
            f"Build the {name} with the settings that it was saved with.",
        )
        module.load_state_dict({key.removeprefix(prefix): tensor for key, tensor in stored.items()})

    def encoder(self) -> Encoder:
        """Return the encoder with its weights, in evaluation mode."""
        with torch.random.fork_rng(devices=[]):
            encoder = build_encoder(self.card.encoder)
        self.load("encoder", encoder)
        return encoder.eval()


def save_model(folder: Path, card: ModelCard, modules: Mapping[str, nn.Module]) -> None:
    """Store the `encoder` and whatever stands on it, in place of any model in `folder`."""
    save_weights(folder, card, nn.ModuleDict(modules).state_dict())


def save_weights(folder: Path, card: ModelCard, weights: Mapping[str, Tensor], replace: bool = True) -> None:
    """Store tensors named `module.tensor`. Without `replace`, another model in `folder` is refused."""
    # Copies, since in training all parameters are views of one tensor.
    copies = {
        key: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for key, tensor in weights.items()
    }
    document: dict[str, Any] = {
        "encoder": card.encoder.dump(),
        "points": card.points,
        "preprocessing": _PREPROCESSING,
        "head": card.head,
        "up": card.up,
        "modules": sorted({key.partition(".")[0] for key in weights}),
    }
    if plugin := ENCODERS.plugins.get(card.encoder.name):
        document["plugin"] = plugin
    if not replace:
        refuse_file(folder)
    with nullcontext(folder) if folder.exists() else atomically(folder) as target:
        with atomically(target / WEIGHTS) as scratch:
            try:
                safetensors.torch.save_file(copies, scratch)
            except safetensors.SafetensorError as error:
                raise OSError(errno.EIO, str(error), str(folder / WEIGHTS)) from None
            scratch.chmod(target.stat().st_mode & 0o666)  # safetensors would keep it from a shared group.
            document["sha256"] = sha256 = _sha256(scratch)
            if not replace:
                refuse_to_replace(folder / WEIGHTS, sha256)
        write_document(target / CARD, document, version=FORMAT)


def refuse_file(folder: Path) -> None:
    if folder.is_file():
        raise BadInput(f"{folder} is a file. Give a folder with --out.")


def refuse_to_replace(path: Path, sha256: str | None) -> None:
    if path.exists() and _sha256(path) != sha256:
        raise BadInput(f"{path} holds other weights. Give another folder with --out, or remove it.")


def _sha256(path: Path) -> str | None:
    """Return a file's hash without holding it in memory, or None if there is no such file."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def open_model(model: str | Path, workspace: Workspace | str | Path | None = None) -> Model:
    """Open an exported folder, or a run's or evaluation's model by its folder, id or id prefix.

    `pretrained` is the shipped encoder, unless a folder of that name holds a model.
    `RUN@STEP` is a run's snapshot or checkpoint, and `RUN@latest` the newest of them.
    """
    place = Workspace.at(workspace)
    folder = _locate(model, place)
    document = read_document(folder / CARD, version=FORMAT, remedy=_REMEDY)
    try:
        if (plugin := document.get("plugin")) and (name := document["encoder"]["name"]) not in ENCODERS:
            raise BadInput(
                f"{folder} needs the plugin {plugin!r}, for the encoder {name!r}. A model never runs code by "
                f"itself: get that module, and if you trust it, set SSL3D_PLUGINS={shlex.quote(plugin)}."
            )
        encoder = ENCODERS.resolve(document["encoder"])
        card = ModelCard(
            encoder,
            document["points"],
            document["head"],
            document.get("up") or _released_up(folder, document, place),
        )
        return Model(folder, card, tuple(document["modules"]), document["sha256"])
    except (KeyError, TypeError):
        raise Damaged(f"{folder / CARD} is damaged. {_REMEDY}") from None


def _released_up(folder: Path, document: Mapping[str, Any], workspace: Workspace) -> str:
    """Return the up axis of a model of 0.1.0. Only a head stored it, but a run's dataset still knows it."""
    if "up" not in document["head"]:
        with suppress(BadInput, Damaged, OSError, KeyError):
            run = Folder(folder.parent).record()
            data = describe(workspace, run.settings["dataset"])
            if data.fingerprint == run.identity["data"]["fingerprint"]:
                return data.up
    return document["head"].get("up", "y")


def _locate(model: str | Path, workspace: Workspace) -> Path:
    path = Path(model).expanduser()
    if path.is_file():
        raise BadInput(
            f"{path} is a file. Give a model's folder; `ssl3d import` makes one from a checkpoint."
        )
    if (path / CARD).exists():
        return path.resolve()
    if model == PRETRAINED.name:
        return PRETRAINED
    if at := re.fullmatch(r"(.+)@([0-9]+|latest)", str(model)):
        from ssl3d.models.snapshots import model_at  # It imports this module.

        return model_at(workspace, _owner(at[1], workspace), at[2])
    owner = _owner(model, workspace)
    if not (owner.model / CARD).exists():
        if owner.result() and not owner.record().run:
            raise Damaged(f"{owner.model} is missing. {_REMEDY}")
        raise BadInput(
            f"{owner.path} holds no model. A run has one once it is done: see `ssl3d status`. "
            "Until then, RUN@latest is its newest checkpoint."
        )
    return owner.model


def _owner(name: str | Path, workspace: Workspace) -> Folder:
    path = Path(name).expanduser()
    return Folder(path.resolve()) if path.is_dir() else find_folder(workspace, str(name))


def load_encoder(model: str | Path, workspace: Workspace | str | Path | None = None) -> Encoder:
    """Return a model's encoder, on the CPU and in evaluation mode.

    `load_encoder(model)(clouds).pooled` maps normalised clouds (B, N, C) to features (B, D).
    """
    return open_model(model, workspace).encoder()
