"""Part segmentation, by Oyarzun's (2024) protocol, or on DensePoint by Ilas's (2021).

As in Ilas, the network is not told the category. That only restricts the parts that it may choose.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field

from ssl3d.data import Batch
from ssl3d.encoders import Encoder
from ssl3d.evaluation.metrics import segmentation_scores
from ssl3d.evaluation.networks import CLOUDS_AT_ONCE, PointLabeller, best_part, part_count, trained
from ssl3d.evaluation.shapes import Shapes, stratified
from ssl3d.evaluation.task import Result, Trial
from ssl3d.evaluation.training_task import TrainingTask
from ssl3d.models import Model, ModelCard, open_model, save_model
from ssl3d.pretexts import Objective, Scalars, augment
from ssl3d.pretexts.colorize import signed_colors

_OYARZUN = {"epochs": 300, "batch_size": 16, "lr": 2e-4, "warmup": 10 / 300, "clip": 10.0}
_ILAS = {
    "epochs": 200,
    "batch_size": 16,
    "lr": 1e-3,
    "final_lr": 1e-5,
    "warmup": 0.0,
    "schedule": "step",
    "halve_every": 20 / 200,
    "weight_decay": 1e-4,
}
_DECODER_WIDTH = 128
_MOST_PICTURES = 8


class Segmentation(Objective):
    """Cross-entropy over all parts. A `colorizer` on the same encoder adds the L1 error of its colours."""

    def __init__(self, segmenter: PointLabeller, colorizer: PointLabeller | None, points: int) -> None:
        super().__init__()
        self.segmenter, self.points = segmenter, points
        self.color_decoder = colorizer.decoder if colorizer else None
        self.color_head = colorizer.head if colorizer else None
        self.fields = frozenset({"points", "parts", "colors"} if colorizer else {"points", "parts"})

    def prepare(self, batch: Batch) -> Batch:
        views = augment.sample(batch, self.points)
        points = augment.shift(augment.scale(views["points"], 0.8, 1.25, isotropic=True), 0.1)
        return views | {"points": points}

    def forward(self, views: Batch) -> Scalars:
        points, parts = views["points"], views["parts"].long().flatten()
        encoding = self.segmenter.encoder(points)
        logits = self.segmenter.head(self.segmenter.decoder(points, encoding)).flatten(0, 1)
        scalars = {
            "loss": F.cross_entropy(logits.float(), parts) + encoding.penalty,
            "train_accuracy": (logits.argmax(1) == parts).float().mean(),
        }
        if self.color_decoder and self.color_head:
            colors = self.color_head(self.color_decoder(points, encoding)).float().tanh()
            scalars["color_l1"] = F.l1_loss(colors, signed_colors(views["colors"]))
            scalars["loss"] = scalars["loss"] + scalars["color_l1"]
        return scalars


class PartSegmentation(TrainingTask):
    labels: float = Field(1.0, gt=0, le=1)
    """The fraction of each category's training shapes to learn from."""
    multitask: bool = False
    """Learn colours beside the parts, with a second decoder."""

    @classmethod
    def recipe(cls, dataset: str) -> dict[str, Any]:
        return _ILAS if _follows_ilas(dataset) else _OYARZUN

    @property
    def protocol_points(self) -> int:
        return 4096 if _follows_ilas(self.dataset) else 2048

    @property
    def fields(self) -> frozenset[str]:
        return frozenset({"points", "parts", "colors"} if self.multitask else {"points", "parts"})

    def run(self, trial: Trial) -> Result:
        train, test = trial.training_shapes().fraction(self.labels, "labels"), trial.test_shapes()
        if not trial.world.on_main(trial.folder.model.exists):
            self._learn(trial, train)
        return trial.world.on_main(lambda: _score(trial, test)) | {
            "train_shapes": len(train),
            "test_shapes": len(test),
        }

    def _learn(self, trial: Trial, train: Shapes) -> None:
        class_parts = trial.dataset.info.class_parts or _parts_seen(trial)
        torch.manual_seed(trial.seed)
        encoder = trial.model.encoder()
        segmenter = _on_pretrained_decoder(trial.model, encoder, part_count(class_parts))
        colorizer = _on_pretrained_decoder(trial.model, encoder, 3) if self.multitask else None
        # Each step draws from twice the points that it needs, which bounds memory on dense datasets.
        shapes = train.read(self.fields, 2 * trial.points)
        self.fit(trial, Segmentation(segmenter, colorizer, trial.points), shapes, trial.folder, trial.seed)

        head = {"kind": "segmenter", "decoder_width": segmenter.decoder.width}
        head |= {"classes": trial.classes, "class_parts": class_parts, "up": trial.dataset.info.up}
        card = ModelCard(trial.model.card.encoder, trial.points, head)
        trial.world.on_main(lambda: save_model(trial.folder.model, card, dict(segmenter.named_children())))


def _follows_ilas(dataset: str) -> bool:
    return dataset.startswith("densepoint")


def _on_pretrained_decoder(model: Model, encoder: Encoder, outputs: int) -> PointLabeller:
    """Where the model has a per-point decoder, every weight but the last layer's transfers."""
    width = model.card.head.get("decoder_width")
    network = PointLabeller(encoder, width or _DECODER_WIDTH, outputs)
    if width:
        model.load("decoder", network.decoder)
    return network


def _parts_seen(trial: Trial) -> list[list[int]]:
    """For a dataset that does not list each category's parts: those of its training shapes."""
    train, seen = trial.training_shapes(), [set[int]() for _ in trial.classes]
    clouds = (
        parts for block in train.blocks({"parts"}, trial.dataset.info.points) for parts in block["parts"]
    )
    for label, parts in zip(train.labels, clouds, strict=True):
        seen[label].update(parts.unique().tolist())
    return [sorted(parts or set[int]().union(*seen)) for parts in seen]


def _score(trial: Trial, test: Shapes) -> Result:
    from ssl3d.core.pictures import Panel, draw_clouds

    model = open_model(trial.folder.model)
    class_parts, classes = model.card.head["class_parts"], trial.classes
    segmenter = trained(model).to(trial.world.device)
    shapes = test.read({"points", "parts"}, trial.points)
    logits = (row for points in shapes["points"].split(CLOUDS_AT_ONCE) for row in segmenter.outputs(points))
    guesses = np.stack(
        [best_part(row, class_parts[label]) for row, label in zip(logits, test.labels, strict=True)]
    )
    truth = shapes["parts"].numpy()

    shown = stratified(test.labels, _MOST_PICTURES, "pictures")
    rows = [
        [Panel(f"{classes[test.labels[i]]}: {title}", shapes["points"][i].float(), parts[i]) for i in shown]
        for title, parts in (("true", truth), ("predicted", guesses))
    ]
    draw_clouds(rows, trial.folder.pictures / "parts.png")
    return segmentation_scores(guesses, truth, test.labels, classes, class_parts)
