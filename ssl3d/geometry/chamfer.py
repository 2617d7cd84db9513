from torch import Tensor


def chamfer(first: Tensor, second: Tensor) -> Tensor:
    """Mean squared nearest distance in each direction, summed: (..., N, 3), (..., M, 3) -> (...)."""
    distances = (first.float().unsqueeze(-2) - second.float().unsqueeze(-3)).square().sum(-1)
    # min, never amin: compiled for a GPU, amin gives NaN gradients.
    return distances.min(-1).values.mean(-1) + distances.min(-2).values.mean(-1)
