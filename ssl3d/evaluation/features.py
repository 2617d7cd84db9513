"""A frozen encoder's features, extracted once for the probe, retrieval, projection and search."""

import logging
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace

import numpy as np
import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor

from ssl3d.core.errors import WorkFailed
from ssl3d.core.heartbeat import heartbeat
from ssl3d.core.workspace import Workspace
from ssl3d.encoders import Encoder
from ssl3d.encoders.features import pooled_features
from ssl3d.evaluation.feature_store import FeatureStore
from ssl3d.evaluation.preprocessing import Preprocessing
from ssl3d.evaluation.shapes import Shapes
from ssl3d.evaluation.task import Evaluation
from ssl3d.models import Model

log = logging.getLogger(__name__)

_COMPARED_AT_ONCE = 512  # rows that stay in the cache between their product and their length


def finite(outputs: Tensor) -> Tensor:
    """Return a network's `outputs`, and refuse them if they would make a meaningless score."""
    if not outputs.isfinite().all():
        raise WorkFailed(
            "The model gives NaN or infinite values, so its training has diverged. "
            "Train it again with a lower train.lr."
        )
    return outputs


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


def features_of(evaluation: Evaluation, shapes: Shapes) -> np.ndarray:
    """Return a copy of the features (n, D). The whole split is encoded, so its subsets share the work."""
    whole = replace(evaluation.shapes(*shapes.splits), rotate=shapes.rotate)
    features = stored_features(
        evaluation.workspace,
        evaluation.model,
        whole,
        evaluation.view,
        evaluation.world.device,
    )
    return features[whole.rows.searchsorted(shapes.rows)]


def most_similar(queries: np.ndarray, features: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices (Q, count) of the `features` nearest to `queries` (Q, D), and their cosines."""
    unit = queries / _lengths(queries)[:, None]
    blocks = (
        features[start : start + _COMPARED_AT_ONCE] for start in range(0, len(features), _COMPARED_AT_ONCE)
    )
    cosines = np.concatenate([unit @ block.T / _lengths(block) for block in blocks], axis=1)
    best, indices = torch.from_numpy(cosines).topk(min(count, len(features)))
    return indices.numpy(), best.clamp(-1, 1).numpy()


def _lengths(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.vecdot(rows, rows)).clip(1e-12)
