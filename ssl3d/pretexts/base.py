"""What every pretext is to a run."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ssl3d.core.errors import BadInput
from ssl3d.core.registry import Component
from ssl3d.data import Batch
from ssl3d.encoders import Encoder, EncoderSettings, Encoding
from ssl3d.layers.norm import micro_batch_variance
from ssl3d.pretexts.augment import sample
from ssl3d.pretexts.objective import Objective, Scalars

Illustration = dict[str, tuple[Tensor, ...]]
"""Titled columns of a picture: clouds (B, N, 3), and perhaps their colours (B, N, 3) in [0, 1]."""


class PretextSettings(Component):
    @abstractmethod
    def build(self, encoder: Encoder, points: int) -> "Pretext":
        """Return the pretext over `encoder`, for clouds of that many `points`."""

    def over(self, encoder: Encoder, points: int) -> "Pretext":
        """Return the pretext as a run trains it, which is on the features that can learn."""
        if not self.keeps_head:
            encoder.keep_to_learnt_features()
        return self.build(encoder, points)

    @property
    def recipe(self) -> Mapping[str, Any]:
        """The defaults for `train.*`."""
        return {"epochs": 300}

    @property
    def default_points(self) -> int:
        return 1024

    @property
    def fields(self) -> frozenset[str]:
        """What the dataset must have, beside the encoder's inputs."""
        return frozenset({"points"})

    @property
    def trains_pooled(self) -> bool:
        """Whether the loss depends on the pooled features. Only then is a class token trained."""
        return True

    @property
    def whole_batch(self) -> bool:
        """Whether the loss compares all clouds of a step."""
        return False

    @property
    def has_teacher(self) -> bool:
        """Whether a moving average of the encoder gives the targets."""
        return False

    @property
    def keeps_head(self) -> bool:
        """Whether the run's model keeps a head, which must train on the features that it will get."""
        return False

    def check(self, encoder: EncoderSettings, points: int) -> None:
        """Refuse what cannot work, before anything is built."""
        _require_points(points, encoder.fewest_points, encoder.name)

    def check_patches(self, encoder: EncoderSettings, points: int, mask_ratio: float) -> None:
        """Refuse clouds too small to cut into patches, and a ratio that hides none of them."""
        _require_points(points, max(encoder.patches, encoder.patch_size), f"{self.name} over {encoder.name}")
        if int(mask_ratio * encoder.patches) == 0:
            raise BadInput(
                f"pretext.mask_ratio={mask_ratio} hides none of {encoder.patches} patches. Raise it."
            )


def _require_points(points: int, fewest: int, who: str) -> None:
    if points < fewest:
        raise BadInput(
            f"{who} needs at least {fewest} points a cloud, and gets {points}. "
            "Raise points, use a dataset that stores more, or choose a smaller encoder.preset."
        )


class Pretext(Objective):
    def __init__(self, settings: PretextSettings, encoder: Encoder, points: int) -> None:
        super().__init__()
        self.settings, self.encoder, self.points = settings, encoder, points
        self.fields, self.whole_batch = settings.fields.union(encoder.channels.fields), settings.whole_batch

    def clouds(self, batch: Batch, *, spare: bool = False) -> Tensor:
        """Return a random sample (B, points, C) of each cloud, with the encoder's inputs as its channels.

        With `spare` it has up to twice the points, for views that draw their own.
        The size is withheld. It is the same in every view of a cloud, so it would give the answer away.
        """
        takes_all = spare and batch["points"].shape[1] <= 2 * self.points
        sampled = batch if takes_all else sample(batch, self.points * (1 + spare))
        return self.encoder.channels.join(sampled, withheld={"scale"}).float()

    def illustrate(self, batch: Batch) -> Illustration:
        """Return a picture of what the pretext does to a batch."""
        return {"input": (batch["points"],)}

    def kept_modules(self) -> dict[str, nn.Module]:
        """Return the modules that the run's model holds."""
        return {"encoder": self.encoder}

    def head_card(self) -> dict[str, Any]:
        """Describe the kept modules other than the encoder, and whether they know any orientation."""
        return orientation_card(getattr(self.settings, "rotate", "none"))


def orientation_card(rotate: str) -> dict[str, Any]:
    """Return what a model's card says of a training whose views were turned like this."""
    return {"rotate": rotate} if rotate == "any" else {}


def scalars_of(loss: Tensor, encoding: Encoding, **more: Tensor) -> Scalars:
    """Return a step's scalars: the loss with the encoder's penalty, and the spread of its features."""
    return {"loss": loss + encoding.penalty, "feature_spread": spread(encoding.pooled), **more}


def spread(features: Tensor) -> Tensor:
    """Return how much the directions of `features` (B, D) differ: 1 if evenly spread, 0 if collapsed."""
    return micro_batch_variance(F.normalize(features.detach().float(), dim=-1)).sum().sqrt()
