"""Gathering for the losses that compare all clouds of a step, wherever those were encoded."""

import torch
import torch.distributed as dist
from torch import Tensor


def whole_batch(rows: Tensor) -> Tensor:
    """Return the rows (B, D) of all ranks, given this rank's `rows` (b, D).

    Every rank must go on to compute the same loss from them. Each then knows the full gradient of its own
    rows, so backward needs no exchange: it only makes up for the engine's averaging over ranks.
    """
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    if ranks == 1:
        return rows
    fixed = rows.detach()
    own = torch.stack([fixed * (rank == dist.get_rank()) for rank in range(ranks)])
    dist.all_reduce(own)
    parts = list(own.unbind())
    parts[dist.get_rank()] = fixed + ranks * (rows - fixed)
    return torch.cat(parts)
