"""The nearest features by their cosine, for retrieval and search."""

import numpy as np
import torch

_COMPARED_AT_ONCE = 512  # rows that stay in the cache between their product and their length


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
