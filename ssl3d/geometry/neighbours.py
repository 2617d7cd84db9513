import torch
from torch import Tensor


@torch.no_grad()
def nearest_neighbours(queries: Tensor, points: Tensor, k: int) -> Tensor:
    """(B, Q, D), (B, N, D) -> (B, Q, k) indices, nearest first."""
    return torch.cdist(queries.double(), points.double()).topk(k, largest=False).indices


@torch.no_grad()
def ball_neighbours(queries: Tensor, points: Tensor, radius: float, k: int) -> Tensor:
    """(B, Q, 3), (B, N, 3) -> (B, Q, k): the lowest indices within `radius`, padded with the first."""
    count = points.shape[1]
    inside = torch.cdist(queries.double(), points.double()) <= radius
    index = torch.where(inside, torch.arange(count, device=points.device), count).sort(-1).values[..., :k]
    return torch.where(index == count, index[..., :1], index)
