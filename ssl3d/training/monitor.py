"""Is the representation any good while it trains? A quick probe, and a check for collapse."""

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

MOST_SHAPES = 2048
FEWEST_SHAPES = 64


def has_collapsed(metrics: Mapping[str, float]) -> bool:
    """Whether features or projections differ between clouds by little more than bf16's rounding."""
    return any(name.endswith("_spread") and value < 0.005 for name, value in metrics.items())


class MonitorSettings(Settings):
    every: NonNegativeInt | None = None
    """Steps between probes; 0 turns them off. By default up to ten in a run."""
    dataset: str | None = None
    """Labelled shapes to probe on. By default the pretraining data, if that has labels."""

    def check(self, workspace: Workspace, describe: Callable[[Workspace, str], DatasetInfo]) -> None:
        if self.dataset and not _can_be_probed(describe(workspace, self.dataset)):
            raise BadInput(f"monitor.dataset={self.dataset} needs a stored train split with labels.")


def _can_be_probed(data: DatasetInfo) -> bool:
    return "label" in data.fields and data.is_single and data.splits.get("train", 0) >= 4


class Monitor:
    """Fits on some training shapes and scores on others, so that no curve shows test data."""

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
        count = min(MOST_SHAPES, max(FEWEST_SHAPES, train.budget * train.batch_size // 100))
        shapes = data.read("train", {"points", "label"}, np.arange(min(count, data.info.splits["train"])))
        every = settings.every or max(50, train.budget // 10)
        return cls(encoder, encoder.fill(shapes["points"][:, :points]), shapes["label"], every, train.budget)

    def is_due(self, step: int) -> bool:
        return step % self.every == 0 or step == self.steps

    def probe(self) -> dict[str, float]:
        features = pooled_features(self.encoder, self.points).double()
        if not features.isfinite().all():
            return {}
        features = (features - features.mean(0)) / (features.std(0) + 1e-8)
        held_out = len(features) // 4
        queries, known = features[:held_out], features[held_out:]
        votes = F.one_hot(self.labels[held_out:]).double()
        nearest = torch.cdist(queries, known).topk(min(20, len(known) // 3), largest=False).indices
        # Ridge regression onto the classes, in its dual form: one solve, and nothing to tune.
        gram = known @ known.T + 0.1 * known.shape[1] * torch.eye(len(known))
        scores = {"knn": votes[nearest].sum(1), "linear": queries @ known.T @ torch.linalg.solve(gram, votes)}
        truth = self.labels[:held_out]
        return {
            f"probe/{name}_accuracy": float((x.argmax(1) == truth).float().mean())
            for name, x in scores.items()
        }
