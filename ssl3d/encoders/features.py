"""A frozen encoder applied to any number of clouds."""

import torch
from torch import Tensor

from ssl3d.encoders.base import Encoder

# Points encoded at once. On a CPU, small batches stay in the cache.
_POINTS_AT_ONCE = {"cpu": 8 * 1024, "cuda": 64 * 1024}


@torch.no_grad()
def pooled_features(encoder: Encoder, points: Tensor) -> Tensor:
    """(B, N, 3) anywhere -> (B, D) on the CPU, in evaluation mode and fp32, on the encoder's device."""
    device, was_training = next(encoder.parameters()).device, encoder.training
    encoder.eval()
    features = torch.empty(len(points), encoder.pooled_width, device=device)
    size = max(1, _POINTS_AT_ONCE[device.type] // points.shape[1])
    for start in range(0, len(points), size):
        features[start : start + size] = encoder(points[start : start + size].to(device).float()).pooled
    encoder.train(was_training)
    return features.cpu()
