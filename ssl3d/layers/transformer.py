"""The pre-LN Transformer of Point-BERT (Yu et al., 2022) and Point-MAE (Pang et al., 2022)."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssl3d.layers.memory import recomputed
from ssl3d.layers.products import Linear, widened

_POSITION_WIDTH = 128


class TransformerBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = Linear(width, 3 * width, bias=False)
        self.projection = Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = _mlp(width)

    def forward(self, tokens: Tensor, gates: Tensor | None) -> Tensor:
        """Transform `tokens` (B, T, C). `gates` (2, B, 1, 1) scale the two branches, for stochastic depth."""
        for branch, transform in enumerate((self._attend, self._mix)):
            update = transform(tokens)
            tokens = tokens + update if gates is None else torch.addcmul(tokens, update, gates[branch])
        return tokens

    def _attend(self, tokens: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(tokens)).unflatten(-1, (3, self.heads, -1))
        return self.projection(_attention(*(part.transpose(1, 2) for part in qkv.unbind(2))))

    def _mix(self, tokens: Tensor) -> Tensor:
        return self.mlp(self.mlp_norm(tokens))


class CrossAttentionBlock(nn.Module):
    """A block whose queries read other tokens, and never each other."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Sequential(nn.LayerNorm(width), Linear(width, width, bias=False))
        self.key_value = nn.Sequential(nn.LayerNorm(width), Linear(width, 2 * width, bias=False))
        self.projection = Linear(width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), *_mlp(width))

    def forward(self, queries: Tensor, context: Tensor) -> Tensor:
        """Transform `queries` (B, Q, C), given the `context` (B, T, C)."""
        parts = self.query(queries), *self.key_value(context).chunk(2, -1)
        heads = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        queries = queries + self.projection(_attention(*heads))
        return queries + self.mlp(queries)


def _attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Attend within each head of (B, heads, T, C), and return the heads side by side as (B, T, heads·C)."""
    return F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)


def _mlp(width: int) -> nn.Sequential:
    return nn.Sequential(Linear(width, 4 * width), nn.GELU(), Linear(4 * width, width))


def position_embedding(width: int) -> nn.Module:
    """Return Point-BERT's map from centres (..., 3) to (..., width)."""
    return nn.Sequential(Linear(3, _POSITION_WIDTH), nn.GELU(), Linear(_POSITION_WIDTH, width))


class StochasticDepth(nn.Dropout):
    """Dropout of whole branches (Huang et al., 2016), at a rate that rises from 0 to `p` with the depth."""

    def forward(self, input: Tensor) -> Tensor:
        """Map open gates (depth, 2, B, 1, 1) to gates that are 0, or else 1 over the share that is kept."""
        if not self.training:
            return input
        kept = torch.linspace(1, 1 - self.p, len(input), device=input.device).view(-1, 1, 1, 1, 1)
        return (torch.rand(input.shape, device=input.device) < kept) / kept


class TransformerStack(nn.Module):
    """Blocks and a final LN. A position MLP of the tokens' centres is added before every block.

    Stochastic depth rises linearly from 0 in the first block to `drop_path` in the last.
    """

    def __init__(
        self, width: int, depth: int, heads: int, drop_path: float = 0.0, *, checkpointing: bool = False
    ) -> None:
        super().__init__()
        self.drop_path = drop_path
        self.stochastic_depth = StochasticDepth(drop_path)
        self.checkpointing = checkpointing
        self.position = position_embedding(width)
        self.blocks = nn.ModuleList(TransformerBlock(width, heads) for _ in range(depth))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor, centres: Tensor) -> Tensor:
        """Return the normalised output (B, T, C) for `tokens` (B, T, C) at `centres` (B, T, 3)."""
        return self.norm(self.layers(tokens, self.position(centres))[-1])

    def layers(self, tokens: Tensor, positions: Tensor) -> list[Tensor]:
        """Return each block's output (B, T, C), before the final norm. `positions` (B, T, C) are embedded."""
        tokens = widened(tokens)
        # Drawn here, in one kernel, so that a recomputed block needs no random state.
        gates = self._draw_gates(tokens) if self.training and self.drop_path else None
        outputs = []
        for depth, block in enumerate(self.blocks):
            own_gates = None if gates is None else gates[depth]
            tokens = recomputed(block, tokens + positions, own_gates, enabled=self.checkpointing)
            outputs.append(tokens)
        return outputs

    def _draw_gates(self, tokens: Tensor) -> Tensor:
        return self.stochastic_depth(tokens.new_ones(len(self.blocks), 2, len(tokens), 1, 1))


small_normal = partial(nn.init.normal_, std=0.02)


def initialise(module: nn.Module, draw: Callable[[Tensor], Tensor]) -> None:
    """Draw the weight of every linear layer anew, and zero its bias."""
    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            draw(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
