"""A frozen encoder applied to any number of clouds."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor

from ssl3d.core.errors import WorkFailed
from ssl3d.encoders.base import Encoder

# Points encoded at once. On a CPU, small batches stay in the cache.
_POINTS_AT_ONCE = {"cpu": 8 * 1024, "cuda": 64 * 1024}


@torch.no_grad()
def pooled_features(encoder: Encoder, points: Tensor) -> Tensor:
    """Encode `points` (B, N, C) on the encoder's device, and return the features (B, D) on the CPU."""
    device = next(chain(encoder.parameters(), encoder.buffers())).device
    features = torch.empty(len(points), encoder.pooled_width, device=device)
    size = max(1, _POINTS_AT_ONCE[device.type] // points.shape[1])
    with _evaluating(encoder):
        for start in range(0, len(points), size):
            features[start : start + size] = encoder(points[start : start + size].to(device).float()).pooled
    return features.cpu()


@contextmanager
def _evaluating(encoder: Encoder) -> Iterator[None]:
    """Switch to evaluation mode in fp32.

    A GPU multiplies in TF32, as cuDNN does for the official networks, unless the caller has chosen.
    """
    # Reading the older `allow_tf32` raises once the caller has set `fp32_precision`.
    matmul = torch.backends.cuda.matmul
    was_training, is_ours = encoder.training, matmul.fp32_precision == "none"
    encoder.eval()
    if is_ours:
        matmul.fp32_precision = "tf32"
    try:
        yield
    finally:
        if is_ours:
            matmul.fp32_precision = "none"
        encoder.train(was_training)


def finite(outputs: Tensor) -> Tensor:
    """Return a network's `outputs`, and refuse them if they would make a meaningless score."""
    if not outputs.isfinite().all():
        raise WorkFailed(
            "The model gives NaN or infinite values, so its training has diverged. "
            "Train it again with a lower train.lr."
        )
    return outputs
