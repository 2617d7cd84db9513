"""An encoder under a task's head. Their children are the modules that a model's folder stores."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ssl3d.core.errors import BadInput
from ssl3d.encoders import Encoder, PointDecoder, build_encoder
from ssl3d.encoders.features import finite
from ssl3d.layers import Linear, mlp
from ssl3d.models.store import Model

CLOUDS_AT_ONCE = 32


class TaskNetwork(nn.Module):
    """An encoder with a head. It maps clouds (B, N, C) to the head's outputs and the encoder's penalty."""

    encoder: Encoder

    @torch.no_grad()
    def outputs(self, clouds: Tensor) -> Tensor:
        """Return the head's outputs for any number of clouds (B, N, C), in fp32 and on the CPU."""
        device = next(self.parameters()).device
        batches = [self(batch.to(device).float())[0] for batch in clouds.split(CLOUDS_AT_ONCE)]
        return finite(torch.cat(batches).cpu())


class Classifier(TaskNetwork):
    """A network that maps clouds (B, N, C) to logits (B, classes)."""

    def __init__(self, encoder: Encoder, classes: int, linear: bool = False) -> None:
        super().__init__()
        self.encoder = encoder
        widths = [encoder.pooled_width] if linear else [encoder.pooled_width, 256, 256]
        self.head = nn.Sequential(*mlp(*widths, dropout=0.5), Linear(widths[-1], classes))

    def forward(self, clouds: Tensor) -> tuple[Tensor, Tensor | float]:
        encoding = self.encoder(clouds)
        return self.head(encoding.pooled), encoding.penalty


class PointLabeller(TaskNetwork):
    """A segmenter, or a colorizer before its tanh. It maps clouds (B, N, C) to (B, N, outputs)."""

    def __init__(self, encoder: Encoder, decoder_width: int, outputs: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.decoder = PointDecoder(encoder, decoder_width)
        self.head = Linear(decoder_width, outputs)

    def forward(self, clouds: Tensor) -> tuple[Tensor, Tensor | float]:
        encoding = self.encoder(clouds)
        return self.head(self.decoder(clouds, encoding)), encoding.penalty


def trained(model: Model) -> TaskNetwork:
    """Return the classifier, segmenter or colorizer that a model's card describes, in evaluation mode."""
    head = model.card.head
    network: TaskNetwork
    with torch.random.fork_rng(devices=[]):
        match head.get("kind"):
            case "classifier":
                network = Classifier(
                    build_encoder(model.card.encoder), len(head["classes"]), head.get("linear", False)
                )
            case "segmenter":
                network = PointLabeller(
                    build_encoder(model.card.encoder), head["decoder_width"], part_count(head["class_parts"])
                )
            case "colorizer":
                network = PointLabeller(build_encoder(model.card.encoder), head["decoder_width"], 3)
            case _:
                raise BadInput(
                    f"{model.folder} is an encoder alone, which predicts nothing. Give a colorize run, "
                    "or the id that `ssl3d evaluate` prints for task=finetune or task=partseg."
                )
    for name, module in network.named_children():
        model.load(name, module)
    return network.eval()


def part_count(class_parts: Sequence[Sequence[int]]) -> int:
    return 1 + max(part for parts in class_parts for part in parts)


def best_part(logits: Tensor, parts: Sequence[int]) -> Tensor:
    """Return each point's likeliest part (N,) among `parts`, from the `logits` (N, all parts)."""
    allowed = torch.tensor(parts)
    return allowed[logits[:, allowed].argmax(1)]
