"""Exporting weights from a workspace, and importing official checkpoints."""

import hashlib
import io
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ssl3d.core.errors import BadInput
from ssl3d.core.files import atomically
from ssl3d.core.notation import merge
from ssl3d.core.settings import Settings
from ssl3d.encoders import ENCODERS, EncoderSettings, build_encoder
from ssl3d.encoders.dgcnn import DgcnnSettings
from ssl3d.encoders.pointnet2 import PointNet2Settings
from ssl3d.encoders.size import SizedEncoder
from ssl3d.encoders.transformer import TransformerSettings
from ssl3d.models.foreign import read_checkpoint
from ssl3d.models.official import encoder_keys
from ssl3d.models.store import Model, ModelCard, refuse_file, refuse_to_replace, save_weights
from ssl3d.models.strict import check_shapes

log = logging.getLogger(__name__)

# Where an encoder stands in Point-MAE, in Point_Simsiam with and without token masking, and in classifiers.
_ROOTS = ("MAE_encoder.", "encoder.MaskTransformer.", "encoder.", "")
# The heads that stand beside an encoder in Point-MAE's fine-tuned networks, and in yanx27's.
_HEADS = r"cls_head_finetune|label_conv|propagation_0|convs\d|bns\d|fp\d|conv\d|bn1"


class ImportSettings(Settings):
    encoder: dict[str, Any] | str = ""
    """The checkpoint's network, with any setting of it that is not the default."""
    points: int = 1024
    """The number of points in each cloud that the checkpoint was trained on."""
    inputs: str | None = None
    """What the checkpoint's network takes, such as xyz+normals. The size can be added to any network."""
    up: Literal["x", "y", "z"] = "y"
    """The up axis of the files that the model will be used on."""


def export_model(model: Model, out: Path) -> Path:
    """Copy a model to a folder that stands alone."""
    save_weights(out, model.card, model.weights, replace=False)
    return out


def export_point_mae(model: Model, out: Path) -> Path:
    """Write a Transformer as the checkpoint that Point-MAE's fine-tuning code loads."""
    settings = model.card.encoder
    if not isinstance(settings, TransformerSettings) or settings.embedding_width != 128:
        raise BadInput(
            "Point-MAE's code loads only a transformer with encoder.embedding_width=128, and "
            f"this {settings.name} is not one. Export it without --format."
        )
    if settings.inputs != "xyz":
        raise BadInput(
            f"Point-MAE's code takes only xyz, and this model has inputs={settings.inputs}. "
            "Export it without --format."
        )
    encoder = model.encoder()
    ours = encoder.state_dict()
    state = {}
    for official, key in encoder_keys(encoder).items():
        convolution = "_conv." in official and ours[key].dim() == 2
        state[f"MAE_encoder.{official}"] = ours[key].unsqueeze(-1) if convolution else ours[key]

    content, path = io.BytesIO(), out / "point-mae.pth"
    torch.save({"base_model": state}, content)
    refuse_file(out)
    refuse_to_replace(path, hashlib.sha256(content.getvalue()).hexdigest())
    with atomically(path) as scratch:
        scratch.write_bytes(content.getvalue())
    return path


def import_checkpoint(checkpoint: Path, values: Mapping[str, Any], out: Path) -> Path:
    """Make a model's folder of the encoder in an official checkpoint. `values` are `ImportSettings`."""
    given = ImportSettings.parse(merge(values))
    choice = {"name": given.encoder or None} if isinstance(given.encoder, str) else given.encoder
    settings = ENCODERS.resolve(choice | ({"inputs": given.inputs} if given.inputs else {}))
    if given.points < settings.fewest_points:
        raise BadInput(f"The encoder {settings.name} needs points={settings.fewest_points} or more.")
    state = read_checkpoint(checkpoint)
    settings = _inferred(settings, state)
    encoder = build_encoder(settings)
    network = encoder.network if isinstance(encoder, SizedEncoder) else encoder

    keys = encoder_keys(network)
    root = max(_ROOTS, key=lambda root: sum(root + official in state for official in keys))
    keys = {root + official: key for official, key in keys.items()}
    own = {
        name: tensor
        for name, tensor in state.items()
        if name in keys or (name.startswith(root) and not re.match(rf"({_HEADS})\.", name))
    }
    load_official(network, own, keys, f"{checkpoint} does not fit the encoder {settings.name}")

    if isinstance(settings, DgcnnSettings):
        log.info("Checkpoints do not record k, so this model has encoder.neighbours=%d.", settings.neighbours)
    save_weights(
        out,
        ModelCard(settings, given.points, up=given.up),
        encoder.state_dict(prefix="encoder."),
        replace=False,
    )
    return out


def _inferred(settings: EncoderSettings, state: Mapping[str, Tensor]) -> EncoderSettings:
    """Return `settings` with what the tensors' names settle. Inferring sizes could hide a lost block."""
    parts = {part for name in state for part in name.split(".")}
    if isinstance(settings, PointNet2Settings) and "conv_blocks" in parts:
        return settings.replace(multi_scale=True)
    return settings.trained_through(pooled=bool(parts & {"cls_token", "cls_pos"}))


def load_official(
    module: nn.Module, state: Mapping[str, Tensor], keys: Mapping[str, str], subject: str
) -> None:
    """Load `state`, which must hold exactly the tensors that `keys` maps to those of `module`."""
    ours = module.state_dict()
    check_shapes(
        {name: _without_kernel(tensor).shape for name, tensor in state.items()},
        {name: ours[key].shape for name, key in keys.items()},
        subject,
        "Check the encoder's name, sizes and inputs.",
    )
    loaded: dict[str, Tensor] = {}
    for name, key in keys.items():
        tensor = state[name].reshape(ours[key].shape)
        if re.search(r"conv_blocks\.\d\.0\.weight", name):
            tensor = tensor.roll(3, 1)  # multi-scale PointNet++ joins xyz last, and ours first
        if not tensor.isfinite().all():
            raise BadInput(f"{subject}: {name} is not finite. Take a checkpoint from before it diverged.")
        if not torch.equal(loaded.setdefault(key, tensor), tensor):
            raise BadInput(f"{subject}: {name} differs from the copy under its other name. Fetch it again.")
    module.load_state_dict(loaded)


def _without_kernel(tensor: Tensor) -> Tensor:
    """Return a convolution's weight (O, I, 1, ...) as a matrix."""
    return tensor.flatten(1) if set(tensor.shape[2:]) == {1} else tensor
