"""The pretexts' losses, as functions of plain tensors. Each returns a scalar in fp32."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ssl3d.layers import full_precision, micro_batch_sum


def crossed_cosine_loss(predictions: Sequence[Tensor], targets: Sequence[Tensor]) -> Tensor:
    """Return minus the cosine between each view's prediction and the other view's target.

    Both arguments hold two tensors (B, D). The targets get no gradient, as in SimSiam and BYOL.
    """
    return -F.cosine_similarity(
        torch.stack(list(predictions)).float(), torch.stack(list(targets[::-1])).detach().float(), -1
    ).mean()


def info_nce_loss(first: Tensor, second: Tensor, temperature: float) -> Tensor:
    """Return SimCLR's loss for the unit vectors (B, D) of two views of the same B clouds.

    Each vector must pick out the other view of its cloud among all 2B - 1 other vectors.
    """
    directions = torch.cat([first, second])
    with full_precision(directions):
        similarity = directions @ directions.T / temperature
    itself = torch.arange(len(directions), device=directions.device)
    partner = itself.roll(len(first))
    return F.cross_entropy(similarity.masked_fill(itself[:, None] == itself, -torch.inf), partner)


def swapped_assignment_loss(scores: Sequence[Tensor], temperature: float, epsilon: float) -> Tensor:
    """Return SwAV's loss for each view's cosines (B, K) with K prototypes.

    The first two views are assigned to prototypes, and every other view predicts each assignment.
    """
    codes = [sinkhorn(large.detach() / epsilon) for large in scores[:2]]
    losses = [
        F.cross_entropy(score / temperature, code)
        for assigned, code in enumerate(codes)
        for predicting, score in enumerate(scores)
        if predicting != assigned
    ]
    return torch.stack(losses).mean()


def sinkhorn(logits: Tensor, iterations: int = 3) -> Tensor:
    """Return soft assignments (B, K) that sum to 1 for each cloud, and use all prototypes about equally."""
    for _ in range(iterations):
        logits = logits.log_softmax(0).log_softmax(1)
    return logits.exp()


def centred_targets(scores: Tensor, temperature: Tensor | float) -> Tensor:
    """Turn a teacher's cosines (..., K) with K prototypes into DINO's sharpened distributions.

    Subtracting each prototype's mean over the micro-batch keeps any one of them from taking all clouds.
    """
    rows = scores.detach().float().flatten(0, -2)
    sums = micro_batch_sum(F.pad(rows.sum(0), (0, 1), value=len(rows)))
    return ((rows - sums[:-1] / sums[-1]) / temperature).softmax(-1).view(scores.shape)


def distillation_loss(scores: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """Return the cross-entropy from `targets` (..., K) to a student's cosines (..., K) with K prototypes."""
    return -(targets * (scores.float() / temperature).log_softmax(-1)).sum(-1).mean()


def discriminator_loss(real_logits: Tensor, fake_logits: Tensor) -> Tensor:
    """Return the cross-entropy of telling real from generated clouds, given one logit for each."""
    return F.softplus(-real_logits).mean() + F.softplus(fake_logits).mean()


def generator_loss(fake_logits: Tensor) -> Tensor:
    """Return the non-saturating GAN loss, which falls as generated clouds pass for real ones."""
    return F.softplus(-fake_logits).mean()
