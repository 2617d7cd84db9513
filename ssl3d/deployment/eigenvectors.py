"""The eigenvectors of symmetric 3 × 3 matrices by Jacobi's rotations, since ONNX has no operator for them."""

import torch
from torch import Tensor

_SWEEPS = 4
"""The error is squared with each sweep, so these leave none that float32 can hold."""


def eigenvectors(matrices: Tensor) -> Tensor:
    """Return the eigenvectors of `matrices` (B, 3, 3) as columns, in the order of `torch.linalg.eigh`."""
    vectors = eye = torch.eye(3, dtype=matrices.dtype)
    for p, q in [(0, 1), (0, 2), (1, 2)] * _SWEEPS:
        gap, off = matrices[:, q, q] - matrices[:, p, p], 2 * matrices[:, p, q]
        length = (gap * gap + off * off).sqrt()
        tan = (torch.where(gap < 0, -off, off) / (gap.abs() + length).clamp_min(1e-30))[:, None, None]
        cos = 1 / (1 + tan * tan).sqrt()
        plane, pair = eye * (eye[p] + eye[q]), eye[p, :, None] * eye[q]
        turn = eye + (cos - 1) * plane + tan * cos * (pair - pair.T)
        matrices, vectors = turn.mT @ matrices @ turn, vectors @ turn
    order = (matrices * eye).sum(1).topk(3, largest=False).indices
    return vectors.gather(2, order[:, None].expand(-1, 3, -1))
