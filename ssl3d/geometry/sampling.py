import torch
from torch import Tensor


@torch.no_grad()
def farthest_points(points: Tensor, k: int) -> Tensor:
    """(B, N, 3) -> (B, k) distinct indices, starting at 0."""
    rows = torch.arange(len(points), device=points.device)
    nearest = torch.full(points.shape[:2], torch.inf, device=points.device, dtype=points.dtype)
    chosen = [torch.zeros_like(rows)]
    for _ in range(k - 1):
        nearest = nearest.minimum((points - points[rows, chosen[-1], None]).square().sum(-1))
        nearest = nearest.scatter(1, chosen[-1][:, None], -1.0)
        chosen.append(nearest.argmax(1))
    return torch.stack(chosen, 1)


def random_indices(values: Tensor, k: int) -> Tensor:
    """(B, N, ...) -> (B, k) distinct indices into the second axis, in random order."""
    return torch.rand(values.shape[:2], device=values.device).argsort(1)[:, :k]
