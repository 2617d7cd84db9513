"""Building blocks that several networks share. Channels come last, after any leading axes."""

from ssl3d.layers.edges import EdgeLinearNormAct, edge_moments, neighbour_max
from ssl3d.layers.linear_norm_act import LinearNormAct, mlp
from ssl3d.layers.memory import in_chunks, recompute_activations, recomputed
from ssl3d.layers.norm import BatchNorm
from ssl3d.layers.products import Linear, full_precision, linear, linear_max, max_over, widened
from ssl3d.layers.sharing import micro_batch_sum, most_clouds, whole_batch
from ssl3d.layers.transformer import (
    CrossAttentionBlock,
    TransformerStack,
    initialise,
    position_embedding,
    small_normal,
)
from ssl3d.layers.whitening import Whitening

__all__ = [
    "BatchNorm",
    "CrossAttentionBlock",
    "EdgeLinearNormAct",
    "Linear",
    "LinearNormAct",
    "TransformerStack",
    "Whitening",
    "edge_moments",
    "full_precision",
    "in_chunks",
    "initialise",
    "linear",
    "linear_max",
    "max_over",
    "micro_batch_sum",
    "mlp",
    "most_clouds",
    "neighbour_max",
    "position_embedding",
    "recompute_activations",
    "recomputed",
    "small_normal",
    "whole_batch",
    "widened",
]
