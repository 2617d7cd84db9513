"""Fitting an encoder's `Whitening` to a run's data: for its model, its snapshots and its twin."""

from collections.abc import Mapping
from contextlib import closing
from itertools import islice

import torch
from torch import Tensor, nn

from ssl3d.core.heartbeat import heartbeat
from ssl3d.core.workspace import Workspace
from ssl3d.data import RankSlice, open_source
from ssl3d.encoders import build_encoder
from ssl3d.encoders.features import pooled_features
from ssl3d.layers import Whitening
from ssl3d.pretexts.augment import sample
from ssl3d.pretexts.views import CropSettings
from ssl3d.training.run_settings import RunSettings

_VIEWS_PER_DIRECTION = 64
_SHAPES_PER_DIRECTION = 8
"""With fewer shapes, the strongest directions would be just those that tell these shapes apart."""


@torch.no_grad()
def with_whitening(
    weights: Mapping[str, Tensor], run: RunSettings, workspace: Workspace
) -> Mapping[str, Tensor]:
    """Return a model's `weights` with the whitening fitted, unless it has none or a head relies on it."""
    if not (run.encoder.is_whitened and run.takes_steps) or run.pretext.keeps_head:
        return weights
    heartbeat.work()
    source = open_source(workspace, run.dataset)
    # On the CPU and from its own seed, the fit is the same on any hardware, and leaves the training alone.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(run.seed)
        encoder = build_encoder(run.encoder)
        named = nn.ModuleDict({"encoder": encoder})
        named.load_state_dict(weights, strict=False)  # A pretext may keep more than the encoder.
        (layer,) = (module for module in encoder.modules() if isinstance(module, Whitening))
        features: list[Tensor] = []
        layer.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0].float()))

        # The stretches and cuts of these views then count for little, which suits a search.
        crops = CropSettings(stretch=1.45, cut=0.25, noise=0, rotate=getattr(run.pretext, "rotate", "none"))
        order = RankSlice(run.seed, _VIEWS_PER_DIRECTION, 1, range(1), 0)
        with closing(source.batches(order, encoder.channels.fields, torch.device("cpu"))) as stream:
            for (batch,) in islice(stream, len(layer.excess)):
                count = min(2 * run.cloud_points, batch["points"].shape[1])
                clouds = encoder.channels.join(sample(batch, count))
                pooled_features(encoder, crops.view(clouds, encoder, run.cloud_points).cloud())
        supported = len(layer.excess) if source.size is None else source.size // _SHAPES_PER_DIRECTION
        layer.fit(torch.cat(features), supported)
    return {**weights, **named.state_dict()}
