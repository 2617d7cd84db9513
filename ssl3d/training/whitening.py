"""Fitting an encoder's `Whitening` to a run's data: for its model, its snapshots and its twin."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import closing
from itertools import islice

import torch
from torch import Tensor, nn

from ssl3d.core.heartbeat import heartbeat
from ssl3d.core.workspace import Workspace
from ssl3d.data import RankSlice, describe, open_source
from ssl3d.encoders import Encoder, build_encoder
from ssl3d.encoders.features import pooled_features
from ssl3d.layers import Whitening
from ssl3d.models.snapshots import widest_rotation
from ssl3d.pretexts.augment import sample
from ssl3d.pretexts.views import CropSettings
from ssl3d.training.run_settings import RunSettings

log = logging.getLogger(__name__)

_VIEWS_PER_DIRECTION = 64
_SHAPES_PER_DIRECTION = 8
"""With fewer shapes, the strongest directions would be just those that tell these shapes apart."""
_STAND_IN = "composite-endless"


@torch.no_grad()
def with_whitening(
    weights: Mapping[str, Tensor], run: RunSettings, workspace: Workspace
) -> Mapping[str, Tensor]:
    """Return a model's `weights` with the whitening fitted, unless it has none or a head relies on it."""
    if not (run.encoder.is_whitened and run.takes_steps) or run.pretext.keeps_head:
        return weights
    heartbeat.work()
    # On the CPU and from its own seed, the fit is the same on any hardware, and leaves the training alone.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(run.seed)
        encoder = build_encoder(run.encoder)
        named = nn.ModuleDict({"encoder": encoder})
        named.load_state_dict(weights, strict=False)  # A pretext may keep more than the encoder.
        (layer,) = (module for module in encoder.modules() if isinstance(module, Whitening))
        features: list[Tensor] = []
        layer.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0].float()))
        for clouds in _views(run, workspace, encoder, len(layer.excess)):
            pooled_features(encoder, clouds)
        layer.fit(torch.cat(features))
    return {**weights, **named.state_dict()}


def _views(run: RunSettings, workspace: Workspace, encoder: Encoder, directions: int) -> Iterator[Tensor]:
    """Yield a batch of views for each direction. Their stretches, cuts and turns then count for little."""
    size = open_source(workspace, run.dataset).size
    data = describe(
        workspace, _STAND_IN if size and size < _SHAPES_PER_DIRECTION * directions else run.dataset
    )
    log.info("Fitting the whitening to %s", data.name)
    rotate = widest_rotation(run.pretext.dump())
    crops = CropSettings.parse({"stretch": 1.45, "cut": 0.25, "noise": 0, "rotate": rotate})

    fields, order = set(encoder.channels.fields), RankSlice(run.seed, _VIEWS_PER_DIRECTION, 1, range(1), 0)
    with closing(open_source(workspace, data.name).batches(order, fields & data.fields)) as stream:
        for (batch,) in islice(stream, directions):
            sampled = sample(batch, min(2 * run.cloud_points, batch["points"].shape[1]))
            clouds = encoder.channels.join(sampled, withheld=fields - data.fields)
            yield crops.view(clouds, encoder, run.cloud_points).cloud()
