"""A frozen encoder applied to any number of clouds."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ssl3d.encoders.base import Encoder

# Points encoded at once. On a CPU, small batches stay in the cache.
_POINTS_AT_ONCE = {"cpu": 8 * 1024, "cuda": 64 * 1024}


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@torch.no_grad()
def pooled_features(encoder: Encoder, points: Tensor) -> Tensor:
    """(B, N, 3) anywhere -> (B, D) on the CPU, computed on the encoder's device."""
    device = next(encoder.parameters()).device
    features = torch.empty(len(points), encoder.pooled_width, device=device)
    size = max(1, _POINTS_AT_ONCE[device.type] // points.shape[1])
    with _evaluating(encoder):
        for start in range(0, len(points), size):
            features[start : start + size] = encoder(points[start : start + size].to(device).float()).pooled
    return features.cpu()


@contextmanager
def _evaluating(encoder: Encoder) -> Iterator[None]:
    """Evaluation mode in fp32. A GPU multiplies in TF32, as cuDNN does for the official networks."""
    matmul = torch.backends.cuda.matmul
    was_training, had_tf32 = encoder.training, matmul.allow_tf32
    encoder.eval()
    matmul.allow_tf32 = had_tf32 or next(encoder.parameters()).is_cuda
    try:
        yield
    finally:
        matmul.allow_tf32 = had_tf32
        encoder.train(was_training)
