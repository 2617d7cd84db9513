"""Classification by the protocol of Point-MAE and Oyarzun (2024), and by those that have followed it."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt, model_validator
from torch import Tensor, nn

from ssl3d.data import Batch, DatasetInfo
from ssl3d.encoders import Channels
from ssl3d.evaluation.protocol_task import ProtocolTask
from ssl3d.evaluation.scorers import ClassifierScorer
from ssl3d.evaluation.task import USUAL_POINTS, Evaluation, Result, Task
from ssl3d.evaluation.training_task import TrainingTask
from ssl3d.features.preprocessing import Preprocessing
from ssl3d.features.shapes import Shapes
from ssl3d.geometry import Rotation
from ssl3d.models import ModelCard, open_model, save_model
from ssl3d.models.networks import Classifier
from ssl3d.pretexts import Objective, Scalars, augment
from ssl3d.pretexts.base import orientation_card
from ssl3d.runs.shape_scores import ShapeScores

RECIPE = {"epochs": 300, "batch_size": 32, "lr": 5e-4, "warmup": 10 / 300, "clip": 10.0}
_FROZEN_LR = 1e-3  # as in ACT (Dong et al., 2023)
# Training and voting draw 1,024 points at random from 1,200 farthest points.
_SURPLUS = 1200 / 1024
_SCANS = "scanobjectnn"
"""The protocol that takes all 2,048 points, and does not normalise them."""


class Classification(Objective):
    """The objective of fine-tuning. A batch's `points` are clouds (B, N, C) with all the encoder's inputs."""

    fields = frozenset({"points", "label"})

    def __init__(
        self,
        classifier: Classifier,
        points: int,
        rotate: Rotation = "none",
        *,
        only_turned: bool = False,
        frozen: bool = False,
        layer_decay: float = 1.0,
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__()
        self.classifier, self.points, self.rotate, self.only_turned = classifier, points, rotate, only_turned
        self.frozen, self.layer_decay, self.label_smoothing = frozen, layer_decay, label_smoothing
        if frozen:
            classifier.encoder.requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        """Set the training mode. A frozen encoder stays in evaluation mode, and so keeps its statistics."""
        super().train(mode)
        self.classifier.encoder.train(mode and not self.frozen)
        return self

    def lr_scales(self) -> dict[nn.Parameter, float]:
        from_the_head = enumerate(reversed(self.classifier.encoder.parameters_by_depth()), 1)
        return {parameter: self.layer_decay**depth for depth, layer in from_the_head for parameter in layer}

    def prepare(self, batch: Batch) -> tuple[Tensor, Tensor]:
        channels = self.classifier.encoder.channels
        return varied(batch["points"], self.points, channels, self.rotate, self.only_turned), batch["label"]

    def forward(self, views: tuple[Tensor, Tensor]) -> Scalars:
        points, labels = views
        logits, penalty = self.classifier(points)
        loss = F.cross_entropy(logits.float(), labels, label_smoothing=self.label_smoothing)
        return {"loss": loss + penalty, "train_accuracy": (logits.argmax(1) == labels).float().mean()}


def varied(clouds: Tensor, points: int, channels: Channels, rotate: Rotation, only_turned: bool) -> Tensor:
    """Return a training view (B, points, C): a random sample, stretched, turned and shifted.

    A shape whose size is given is not stretched, since its true measures are what tells its class.
    """
    clouds = augment.sample({"points": clouds}, points)["points"]
    if only_turned:
        return augment.rotate(clouds, "any" if rotate == "any" else "up", channels=channels)
    if "scale" not in channels.fields:
        clouds = augment.scale(clouds, channels=channels)
    return augment.shift(augment.rotate(clouds, rotate, channels=channels), channels=channels)


class ClassifierTask(TrainingTask):
    """The settings that `finetune` and `fewshot` share."""

    transfer: Literal["full", "linear", "mlp3"] = "full"
    """`full` trains all weights. `linear` and `mlp3` train only a head of one or three layers.

    Those learn at a rate of 1e-3, on an encoder that is frozen with its BatchNorm statistics.
    """
    augment: Literal["scale", "rotate"] = "scale"
    """`rotate` turns training views and votes about the up axis, and neither scales nor shifts them."""
    layer_decay: float = Field(1.0, gt=0, le=1)
    """Each of the encoder's layers learns at this fraction of the next one's rate."""
    label_smoothing: float = Field(0.0, ge=0, lt=1)
    """The share of each target that is spread over all classes."""

    as_before: ClassVar = {"transfer": "full", "augment": "scale", "layer_decay": 1, "label_smoothing": 0}

    @model_validator(mode="after")
    def _decays_what_learns(self) -> Self:
        if self.layer_decay < 1 and self.transfer != "full":
            raise ValueError(f"transfer={self.transfer} freezes the encoder's layers. Leave out layer_decay")
        return self

    @classmethod
    def recipe_for(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        recipe = super().recipe_for(values)
        return recipe if values.get("transfer", "full") == "full" else recipe | {"lr": _FROZEN_LR}

    def variant(self, protocol: Task) -> list[str]:
        assert isinstance(protocol, ClassifierTask)
        if self.transfer == "full":
            return super().variant(protocol)
        usual = protocol.replace(transfer=self.transfer, train=protocol.train.replace(lr=_FROZEN_LR))
        return [self.transfer, *super().variant(usual)]

    def objective(self, evaluation: Evaluation, classes: int) -> Classification:
        """Return the evaluation's encoder under a new head, ready to be trained."""
        return Classification(
            Classifier(evaluation.model.encoder(), classes, linear=self.transfer == "linear"),
            evaluation.points,
            self.rotate,
            only_turned=self.augment == "rotate",
            frozen=self.transfer != "full",
            layer_decay=self.layer_decay,
            label_smoothing=self.label_smoothing,
        )


class Finetune(ProtocolTask, ClassifierTask):
    labels: float = Field(1.0, gt=0, le=1)
    """The fraction of each class's training shapes to learn from, and at least one shape."""
    votes: NonNegativeInt = 10
    """The number of augmented views whose logits `accuracy_voting` averages. 0 turns voting off."""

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
            objective = self.objective(evaluation, len(evaluation.classes))
            clouds = torch.cat(list(train.clouds(self._preprocessing(evaluation), world.device)))
            shapes = {"points": clouds, "label": torch.from_numpy(train.labels)}
            self.fit(evaluation, objective, shapes, folder, evaluation.seed)
            modules = dict(objective.classifier.named_children())
            world.on_main(lambda: save_model(folder.model, self._card(evaluation), modules))
        return self.concluded(evaluation, train, lambda: self._score(evaluation, test))

    def _preprocessing(self, evaluation: Evaluation) -> Preprocessing:
        """Return how shapes are read: as farthest points, of which the test view is a prefix.

        They are sampled once, and not at every step.
        """
        stored = evaluation.dataset.info.points
        kept = min(stored, math.ceil(evaluation.points * _SURPLUS))
        return replace(
            evaluation.view,
            points=kept,
            farthest_of=stored if stored > evaluation.points else None,
            normalised=(self.protocol or evaluation.dataset.info.protocol) != _SCANS,
        )

    def _card(self, evaluation: Evaluation) -> ModelCard:
        view = self._preprocessing(evaluation)
        head = {"classes": evaluation.classes, "farthest_of": view.farthest_of, "normalised": view.normalised}
        head |= {"linear": self.transfer == "linear", **self.provenance(evaluation)}
        return ModelCard(
            evaluation.model.card.encoder,
            evaluation.points,
            {"kind": "classifier", **head, **orientation_card(self.rotate)},
            evaluation.dataset.info.up,
        )

    def _score(self, evaluation: Evaluation, test: Shapes) -> Result:
        model = open_model(evaluation.folder.model)
        scorer = ClassifierScorer(evaluation, model, test, self._preprocessing(evaluation))
        if not self.votes:
            return scorer.result()
        torch.manual_seed(evaluation.seed)
        network, logits = scorer.network, torch.zeros(len(test), len(evaluation.classes))
        for _ in range(self.votes):
            channels, only_turned = network.encoder.channels, self.augment == "rotate"
            logits += network.outputs(
                varied(scorer.surplus, evaluation.points, channels, self.rotate, only_turned)
            )
        return scorer.result(accuracy_voting=ShapeScores.of(logits.argmax(1).numpy() == test.labels))
