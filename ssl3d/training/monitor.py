"""Watching the representation while it trains: a quick probe, and a check for collapse."""

import logging
from collections.abc import Callable, Mapping

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt

from ssl3d.core.errors import BadInput
from ssl3d.core.settings import Settings
from ssl3d.core.workspace import Workspace
from ssl3d.data import DatasetInfo, describe, open_dataset
from ssl3d.encoders import Encoder
from ssl3d.encoders.features import pooled_features
from ssl3d.training.settings import TrainSettings

log = logging.getLogger(__name__)

# A probe scores this many shapes, or all of a smaller dataset. Below the last number it would be noise.
_MOST_SHAPES, _USUAL_SHAPES, _FEWEST_SHAPES = 1024, 256, 64
_FEWEST_PER_CLASS = 4


def has_collapsed(metrics: Mapping[str, float]) -> bool:
    """Tell whether features or projections differ between clouds by little more than bf16's rounding."""
    return any(name.endswith("_spread") and value < 0.005 for name, value in metrics.items())


class MonitorSettings(Settings):
    every: NonNegativeInt | None = None
    """The steps between periodic probes, or 0 for none. By default it is a tenth of the run, at least 50."""
    dataset: str | None = None
    """The labelled shapes to probe on. By default they are the pretraining data, if that has labels."""

    def check(self, workspace: Workspace, describe: Callable[[Workspace, str], DatasetInfo]) -> None:
        if self.dataset and not _can_be_probed(describe(workspace, self.dataset)):
            raise BadInput(
                f"monitor.dataset={self.dataset} needs a stored train split with labels: two classes, "
                f"{_FEWEST_SHAPES} shapes, and {_FEWEST_PER_CLASS} for each class."
            )


def _can_be_probed(data: DatasetInfo) -> bool:
    enough = max(_FEWEST_SHAPES, _FEWEST_PER_CLASS * len(data.classes))
    return len(data.classes) > 1 and data.is_single and data.splits.get("train", 0) >= enough


class Monitor:
    """The periodic probe. It classifies training shapes by each other, so that no curve shows test data."""

    def __init__(self, encoder: Encoder, points: torch.Tensor, labels: torch.Tensor, every: int, steps: int):
        self.encoder, self.points, self.labels, self.every, self.steps = encoder, points, labels, every, steps

    @classmethod
    def of(
        cls,
        encoder: Encoder,
        settings: MonitorSettings,
        train: TrainSettings,
        workspace: Workspace,
        dataset: str,
        points: int,
    ) -> "Monitor | None":
        names = [settings.dataset] if settings.dataset else describe(workspace, dataset).datasets
        labelled = [name for name in names if _can_be_probed(describe(workspace, name))]
        if settings.every == 0 or not labelled:
            return None
        data = open_dataset(workspace, labelled[0])
        # Ten probes of this size cost a few percent of the run. Shards are shuffled, so a prefix is fair.
        count = min(_MOST_SHAPES, max(_USUAL_SHAPES, train.nominal_steps * train.batch_size // 100))
        count = max(count, _FEWEST_PER_CLASS * len(data.info.classes))
        shapes = data.read(
            "train", {*encoder.channels.fields, "label"}, np.arange(min(count, data.info.splits["train"]))
        )
        every = settings.every or max(50, train.nominal_steps // 10)
        return cls(
            encoder,
            encoder.fill(encoder.channels.join(shapes)[:, :points]),
            shapes["label"],
            every,
            train.budget,
        )

    def is_due(self, step: int) -> bool:
        return step % self.every == 0 or step == self.steps

    def probe(self) -> dict[str, float]:
        """Return the scores, or none if that fails: a curve is not worth the training."""
        try:
            return self._scores()
        except Exception as error:
            log.warning(
                "The periodic probe failed, and training goes on. %s: %s", type(error).__name__, error
            )
            return {}

    def _scores(self) -> dict[str, float]:
        features = pooled_features(self.encoder, self.points).double()
        if not features.isfinite().all():
            return {}
        features = (features - features.mean(0)) / (features.std(0) + 1e-8)
        classes = F.one_hot(self.labels).double()
        distances = torch.cdist(features, features).fill_diagonal_(torch.inf)
        nearest = distances.topk(min(20, len(features) // classes.shape[1]), largest=False).indices
        # Ridge regression has nothing to tune, and one inverse gives each shape's answer without that shape.
        # The constant in the kernel is the intercept.
        gram = features @ features.T + len(features) + 0.1 * features.shape[1] * torch.eye(len(features))
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram))
        left_out = classes - inverse @ classes / inverse.diagonal()[:, None]
        scores = {"knn": classes[nearest].sum(1), "linear": left_out}
        return {
            f"probe/{name}_accuracy": float((x.argmax(1) == self.labels).float().mean())
            for name, x in scores.items()
        }
