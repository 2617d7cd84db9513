"""A frozen encoder's features, extracted once for the probe, retrieval, projection and search."""

import logging
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import asdict

import numpy as np
import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor

from ssl3d.core.heartbeat import heartbeat
from ssl3d.core.workspace import Workspace
from ssl3d.encoders import Encoder
from ssl3d.encoders.features import finite, pooled_features
from ssl3d.features.preprocessing import Preprocessing
from ssl3d.features.shapes import Shapes
from ssl3d.features.store import FeatureStore
from ssl3d.models import Model

log = logging.getLogger(__name__)


def encode(encoder: Encoder, clouds: Iterable[Tensor], total: int) -> Iterator[np.ndarray]:
    """Yield features (n, D) for each block of clouds (n, N, C), and show a bar up to their `total`."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        counter = bar.add_task("Encoding", total=total)
        for points in clouds:
            yield finite(pooled_features(encoder, points)).numpy()
            bar.advance(counter, len(points))
            heartbeat.progress()


def stored_features(
    workspace: Workspace, model: Model, shapes: Shapes, view: Preprocessing, device: torch.device
) -> np.ndarray:
    """Return the shapes' features (n, D), read-only. They come from the cache, or are put there."""
    data = shapes.dataset.info
    selection = shapes.splits, shapes.rotate, len(shapes), zlib.crc32(shapes.rows.tobytes())
    store = FeatureStore.of(workspace, model.fingerprint, data.fingerprint, selection, asdict(view))
    if stored := store.read():
        return stored[0]
    with store.lock():
        if stored := store.read():
            return stored[0]
        log.info("Encoding %s shapes of %s", f"{len(shapes):,}", data.name)
        clouds = shapes.clouds(view, device)
        return store.write(encode(model.encoder().to(device), clouds, len(shapes)), {})
