"""Classification with every weight trained, by the protocol of Point-MAE and Oyarzun (2024)."""

import math
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt
from torch import Tensor

from ssl3d.data import Batch, DatasetInfo
from ssl3d.encoders import Channels
from ssl3d.evaluation.metrics import classification_scores, confusion_matrix
from ssl3d.evaluation.protocol_task import ProtocolTask
from ssl3d.evaluation.task import USUAL_POINTS, Evaluation, Result
from ssl3d.features.preprocessing import Preprocessing
from ssl3d.features.shapes import Shapes
from ssl3d.geometry import Rotation
from ssl3d.models import ModelCard, open_model, save_model
from ssl3d.models.networks import Classifier, trained
from ssl3d.pretexts import Objective, Scalars, augment
from ssl3d.pretexts.base import orientation_card
from ssl3d.runs.shape_scores import ShapeScores

RECIPE = {"epochs": 300, "batch_size": 32, "lr": 5e-4, "warmup": 10 / 300, "clip": 10.0}
# Training and voting draw 1,024 points at random from 1,200 farthest points.
_SURPLUS = 1200 / 1024
_SCANS = "scanobjectnn"
"""The protocol that takes all 2,048 points, and does not normalise them."""


class Classification(Objective):
    """A batch's `points` are clouds (B, N, C) that hold all of the encoder's inputs."""

    fields = frozenset({"points", "label"})

    def __init__(self, classifier: Classifier, points: int, rotate: Rotation = "none") -> None:
        super().__init__()
        self.classifier, self.points, self.rotate = classifier, points, rotate

    def prepare(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return varied(batch["points"], self.points, self.classifier.encoder.channels, self.rotate), batch[
            "label"
        ]

    def forward(self, views: tuple[Tensor, Tensor]) -> Scalars:
        points, labels = views
        logits, penalty = self.classifier(points)
        accuracy = (logits.argmax(1) == labels).float().mean()
        return {"loss": F.cross_entropy(logits.float(), labels) + penalty, "train_accuracy": accuracy}


def varied(clouds: Tensor, points: int, channels: Channels, rotate: Rotation) -> Tensor:
    """Return a training view (B, points, C): a random sample, stretched, turned and shifted.

    A shape whose size is given is not stretched, since its true measures are what tells its class.
    """
    clouds = augment.sample({"points": clouds}, points)["points"]
    if "scale" not in channels.fields:
        clouds = augment.scale(clouds, channels=channels)
    return augment.shift(augment.rotate(clouds, rotate, channels=channels), channels=channels)


class Finetune(ProtocolTask):
    labels: float = Field(1.0, gt=0, le=1)
    """The fraction of each class's training shapes to learn from."""
    votes: NonNegativeInt = 10
    """Augmented passes whose logits `accuracy_voting` averages."""

    @classmethod
    def recipe(cls, protocol: str) -> dict[str, Any]:
        return RECIPE

    @property
    def protocol_points(self) -> int:
        return 2048 if self.protocol == _SCANS else USUAL_POINTS

    def revisions(self, data: DatasetInfo) -> list[str]:
        # 0.1.0 went by the dataset's name.
        was_misled = self.dataset.startswith(_SCANS) != (data.protocol == _SCANS)
        return super().revisions(data) + ["protocol"] * was_misled

    def run(self, evaluation: Evaluation) -> Result:
        folder, world = evaluation.folder, evaluation.world
        train, test = evaluation.taught_shapes()
        train = train.fraction(self.labels, "labels")
        if not world.on_main(folder.model.exists):
            torch.manual_seed(evaluation.seed)
            classifier = Classifier(evaluation.model.encoder(), len(evaluation.classes))
            shapes = {"points": self._clouds(evaluation, train), "label": torch.from_numpy(train.labels)}
            self.fit(
                evaluation,
                Classification(classifier, evaluation.points, self.rotate),
                shapes,
                folder,
                evaluation.seed,
            )
            world.on_main(
                lambda: save_model(folder.model, self._card(evaluation), dict(classifier.named_children()))
            )
        return world.on_main(lambda: self._score(evaluation, test)) | {"train_shapes": len(train)}

    def _preprocessing(self, evaluation: Evaluation) -> Preprocessing:
        """Farthest points are sampled once, not at every step. The test view is a prefix of them."""
        stored = evaluation.dataset.info.points
        kept = min(stored, math.ceil(evaluation.points * _SURPLUS))
        return replace(
            evaluation.view,
            points=kept,
            farthest_of=stored if stored > evaluation.points else None,
            normalised=(self.protocol or evaluation.dataset.info.protocol) != _SCANS,
        )

    def _clouds(self, evaluation: Evaluation, shapes: Shapes) -> Tensor:
        return torch.cat(list(shapes.clouds(self._preprocessing(evaluation), evaluation.world.device)))

    def _card(self, evaluation: Evaluation) -> ModelCard:
        view = self._preprocessing(evaluation)
        head = {"classes": evaluation.classes, "farthest_of": view.farthest_of, "normalised": view.normalised}
        return ModelCard(
            evaluation.model.card.encoder,
            evaluation.points,
            {"kind": "classifier", **head, **orientation_card(self.rotate)},
            evaluation.dataset.info.up,
        )

    def _score(self, evaluation: Evaluation, test: Shapes) -> Result:
        from ssl3d.evaluation.figures import draw_confusion

        classifier = trained(open_model(evaluation.folder.model)).to(evaluation.world.device)
        clouds = self._clouds(evaluation, test)

        guesses = classifier.outputs(clouds[:, : evaluation.points]).argmax(1).numpy()
        scores = classification_scores(guesses, test.labels)
        confusion = confusion_matrix(guesses, test.labels, len(evaluation.classes))
        if self.votes:
            torch.manual_seed(evaluation.seed)
            logits = torch.zeros(len(test), len(evaluation.classes))
            for _ in range(self.votes):
                logits += classifier.outputs(
                    varied(clouds, evaluation.points, classifier.encoder.channels, self.rotate)
                )
            scores["accuracy_voting"] = ShapeScores.of(logits.argmax(1).numpy() == test.labels)
        draw_confusion(confusion, evaluation.classes, evaluation.folder.pictures / "confusion.png")
        return evaluation.result(test, scores) | {
            "classes": evaluation.classes,
            "confusion": confusion.tolist(),
        }
