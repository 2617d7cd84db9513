"""The patch Transformer of Point-BERT (Yu et al., 2022) and Point-MAE (Pang et al., 2022)."""

from typing import Annotated, ClassVar, Literal, Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

from ssl3d.encoders.base import SMALL_PATCHES, TINY_PATCHES, Encoder, EncoderSettings, Encoding, Level
from ssl3d.geometry import Patches, make_patches
from ssl3d.layers import (
    Linear,
    LinearNormAct,
    TransformerStack,
    in_chunks,
    linear,
    linear_max,
    max_over,
    recomputed,
    small_normal,
)


class TransformerSettings(EncoderSettings):
    width: PositiveInt = 384
    """The width of a token."""
    depth: PositiveInt = 12
    """The number of blocks."""
    heads: PositiveInt = 6
    """The number of attention heads."""
    embedding_width: PositiveInt = 128
    """The width of the patch embedding's first layer. The next two are twice and four times as wide."""
    drop_path: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """The stochastic depth of the last block. It rises from 0 in the first."""
    pooling: Literal["auto", "class", "mean"] = "auto"
    """`class` is class token ‖ max, and `mean` is max ‖ mean with no class token.

    `auto` is `class` if the pretext trains the pooled features, and else `mean`.
    """

    takes_channels: ClassVar = True
    presets: ClassVar = {
        "tiny": {**TINY_PATCHES, "width": 32, "depth": 2, "heads": 2, "embedding_width": 8},
        "small": {**SMALL_PATCHES, "width": 96, "depth": 4, "heads": 3, "embedding_width": 32},
    }

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"encoder.heads={self.heads} must divide encoder.width={self.width}")
        return self

    @property
    def fewest_points(self) -> int:
        return max(self.patches, self.patch_size)

    def trained_through(self, *, pooled: bool) -> Self:
        return self.replace(pooling="class" if pooled else "mean") if self.pooling == "auto" else self

    def build(self) -> "Transformer":
        return Transformer(self)


class PatchEmbedding(nn.Module):
    """A small PointNet from patches (B, G, K, in_width) to tokens (B, G, width)."""

    def __init__(self, in_width: int, hidden: int, width: int) -> None:
        super().__init__()
        self.lift = LinearNormAct(in_width, hidden)
        self.local = Linear(hidden, 2 * hidden)
        self.join = LinearNormAct(4 * hidden, 4 * hidden)
        self.out = Linear(4 * hidden, width)

    def forward(self, patches: Tensor) -> Tensor:
        if self.training:
            return self._embed(patches)
        return in_chunks(self._embed, patches, values_each=patches[0, ..., 0].numel() * self.out.in_features)

    def _embed(self, patches: Tensor) -> Tensor:
        lifted = self.lift(patches)
        pooled = linear_max(lifted, self.local.weight, self.local.bias)
        # `join` maps pooled ‖ local(lifted). The first half is the same for a whole patch, and the second
        # is two linear maps in a row, so a point needs one product from the narrow `lifted`.
        of_pooled, of_local = self.join.linear.weight.chunk(2, 1)
        shared = linear(pooled, of_pooled, self.join.linear.bias + linear(self.local.bias, of_local))
        joined = linear(lifted, linear(of_local, self.local.weight.T)) + shared.unsqueeze(2)
        joined = self.join.activate(self.join.norm(joined.flatten(0, 2))).view(joined.shape)
        return linear_max(joined, self.out.weight, self.out.bias)


class Transformer(Encoder):
    """A Transformer, whose levels are the normalised tokens after each third of the blocks.

    Layers keep torch's initialisation, as in the official plain Transformer. Point-MAE's σ = 0.02 would
    make the untrained control much weaker, and so inflate every gain.
    """

    settings: TransformerSettings

    def __init__(self, settings: TransformerSettings) -> None:
        width, depth = settings.width, settings.depth
        taps = sorted({(depth * third - 1) // 3 for third in (1, 2, 3)})
        super().__init__(settings, 2 * width, (width,) * len(taps))
        self.taps = taps
        self.embedding = PatchEmbedding(self.channels.width, settings.embedding_width, width)
        self.stack = TransformerStack(
            width, depth, settings.heads, settings.drop_path, checkpointing=settings.checkpointing
        )
        self.has_class_token = settings.pooling != "mean"
        if self.has_class_token:
            self.class_token = nn.Parameter(small_normal(torch.empty(1, 1, width)))
            self.class_position = nn.Parameter(small_normal(torch.empty(1, 1, width)))

    def forward(self, clouds: Tensor) -> Encoding:
        self.check(clouds)
        return self.encode_patches(make_patches(clouds, self.settings.patches, self.settings.patch_size))

    def encode_patches(self, patches: Patches) -> Encoding:
        layers = self._layers(patches)
        tapped = [self.stack.norm(layers[tap]) for tap in self.taps]
        levels = tuple(Level(patches.centres, self._of_patches(tokens)) for tokens in tapped)
        tokens = levels[-1].features
        best = max_over(tokens)
        halves = [tapped[-1][:, 0], best] if self.has_class_token else [best, tokens.mean(1)]
        return Encoding(torch.cat(halves, -1), levels)

    @property
    def token_width(self) -> int:
        return self.settings.width

    def tokens(self, encoding: Encoding, centres: Tensor) -> Tensor:
        return encoding.levels[-1].features

    def token_layers(self, patches: Patches) -> list[Tensor]:
        return [self._of_patches(tokens) for tokens in self._layers(patches)]

    def parameters_by_depth(self) -> list[list[nn.Parameter]]:
        """As in BEiT and MAE, what makes the tokens is one layer, and the last norm goes with the head."""
        first = [*self.parameters(recurse=False), *self.embedding.parameters()]
        return [
            [*first, *self.stack.position.parameters()],
            *(list(x.parameters()) for x in self.stack.blocks),
        ]

    def _layers(self, patches: Patches) -> list[Tensor]:
        tokens = recomputed(self.embedding, patches.points, enabled=self.settings.checkpointing)
        positions = self.stack.position(patches.centres)
        if self.has_class_token:
            tokens = torch.cat([self.class_token.expand(tokens.shape[0], -1, -1), tokens], 1)
            positions = torch.cat([self.class_position.expand(tokens.shape[0], -1, -1), positions], 1)
        return self.stack.layers(tokens, positions)

    def _of_patches(self, tokens: Tensor) -> Tensor:
        return tokens[:, 1:] if self.has_class_token else tokens
