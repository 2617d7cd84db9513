"""Part segmentation, by Oyarzun's (2024) protocol, or on DensePoint by Ilas's (2021).

As in Ilas, the network is not told the category. That only restricts the parts that it may choose.
"""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt

from ssl3d.data import Batch, DatasetInfo
from ssl3d.encoders import Encoder
from ssl3d.encoders.channels import signed_colors
from ssl3d.evaluation.protocol_task import ProtocolTask
from ssl3d.evaluation.scorers import UNLABELLED, SegmenterScorer, follows_shapenetpart
from ssl3d.evaluation.task import Evaluation, Result
from ssl3d.features.shapes import Shapes
from ssl3d.geometry import Rotation
from ssl3d.layers import micro_batch_sum
from ssl3d.models import Model, ModelCard, open_model, save_model
from ssl3d.models.networks import PointLabeller, part_count
from ssl3d.pretexts import Objective, Scalars, augment
from ssl3d.pretexts.base import orientation_card
from ssl3d.training import NotApplicable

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


class Segmentation(Objective):
    """The loss is the cross-entropy over all parts, and with a `colorizer` the L1 error of its colours.

    Where colours are also an input, half of the clouds come without them, and only those are colorized.
    """

    def __init__(
        self,
        segmenter: PointLabeller,
        colorizer: PointLabeller | None,
        points: int,
        rotate: Rotation = "none",
    ) -> None:
        super().__init__()
        self.segmenter, self.points, self.rotate = segmenter, points, rotate
        self.color_decoder = colorizer.decoder if colorizer else None
        self.color_head = colorizer.head if colorizer else None
        self.fields = frozenset({"parts", "colors"} if colorizer else {"parts"}).union(
            segmenter.encoder.channels.fields
        )

    def prepare(self, batch: Batch) -> Batch:
        views, channels = augment.sample(batch, self.points), self.segmenter.encoder.channels
        clouds = augment.scale(channels.join(views), 0.8, 1.25, isotropic=True, channels=channels)
        clouds = augment.shift(augment.rotate(clouds, self.rotate, channels=channels), 0.1, channels=channels)
        if self.color_head and "colors" in channels.fields:
            views["blind"] = torch.rand(len(clouds), 1, 1, device=clouds.device) < 0.5
            clouds = channels.changed(clouds, colors=lambda colors: colors * ~views["blind"])
        return views | {"points": clouds}

    def forward(self, views: Batch) -> Scalars:
        points, parts = views["points"], views["parts"].long().flatten()
        encoding = self.segmenter.encoder(points)
        logits = self.segmenter.head(self.segmenter.decoder(points, encoding)).flatten(0, 1)
        summed = F.cross_entropy(logits.float(), parts, ignore_index=UNLABELLED, reduction="sum")
        counts = (parts != UNLABELLED).sum(), (logits.argmax(1) == parts).sum()
        summed, labelled, hits = micro_batch_sum(torch.stack([summed, *counts]))
        labelled = labelled.clamp(min=1)
        scalars = {"loss": summed / labelled + encoding.penalty, "train_accuracy": hits / labelled}
        if self.color_decoder and self.color_head:
            colors = self.color_head(self.color_decoder(points, encoding)).float().tanh()
            real = signed_colors(views["colors"])
            if "blind" in views:
                colors, real = 2 * views["blind"] * colors, 2 * views["blind"] * real
            scalars["color_l1"] = F.l1_loss(colors, real)
            scalars["loss"] = scalars["loss"] + scalars["color_l1"]
        return scalars


class PartSegmentation(ProtocolTask):
    labels: float = Field(1.0, gt=0, le=1)
    """The fraction of each category's training shapes to learn from, and at least one shape."""
    multitask: bool = False
    """Let a second decoder learn the points' colours, and add its L1 error to the loss.

    With `rgb` among the inputs, half of the clouds come without it, and only those count.
    """
    unlabelled: NonNegativeInt | None = None
    """A label whose points are neither learnt nor scored, such as ScanNet's 0. Negative ones never are."""

    as_before: ClassVar = {"unlabelled": None}

    @classmethod
    def recipe(cls, protocol: str) -> dict[str, Any]:
        return _ILAS if protocol == "densepoint" else _OYARZUN

    @property
    def protocol_points(self) -> int:
        return 4096 if self.protocol == "densepoint" else 2048

    @property
    def fields(self) -> frozenset[str]:
        return frozenset({"points", "parts", "colors"} if self.multitask else {"points", "parts"})

    def revisions(self, data: DatasetInfo) -> list[str]:
        return super().revisions(data) + ["accumulated-iou"] * (not follows_shapenetpart(data))

    def run(self, evaluation: Evaluation) -> Result:
        train, test = evaluation.taught_shapes(fewest_classes=1)
        train = train.fraction(self.labels, "labels")
        if not evaluation.world.on_main(evaluation.folder.model.exists):
            self._learn(evaluation, train)
        return self.concluded(
            evaluation,
            train,
            lambda: SegmenterScorer(
                evaluation, open_model(evaluation.folder.model), test, self.unlabelled
            ).result(),
        )

    def _class_parts(self, evaluation: Evaluation) -> list[list[int]]:
        """Return the parts that each category may be given, and refuse data that leaves nothing to choose."""
        listed = evaluation.dataset.info.class_parts or _parts_seen(evaluation)
        class_parts = [[part for part in own if part not in (UNLABELLED, self.unlabelled)] for own in listed]
        if max(map(len, class_parts)) < 2:
            raise NotApplicable(
                f"No category of '{self.dataset}' has two parts, so there is nothing to segment. "
                "Check the labels with `ssl3d data show`."
            )
        return [own or sorted(set[int]().union(*class_parts)) for own in class_parts]

    def _learn(self, evaluation: Evaluation, train: Shapes) -> None:
        class_parts = self._class_parts(evaluation)
        torch.manual_seed(evaluation.seed)
        encoder = evaluation.model.encoder()
        segmenter = _on_pretrained_decoder(evaluation.model, encoder, part_count(class_parts))
        colorizer = _on_pretrained_decoder(evaluation.model, encoder, 3) if self.multitask else None
        # Each step draws from twice the points that it needs, which bounds memory on dense datasets.
        shapes = train.read(self.fields | evaluation.view.fields, 2 * evaluation.points)
        if self.unlabelled is not None:
            shapes["parts"][shapes["parts"] == self.unlabelled] = UNLABELLED
        self.fit(
            evaluation,
            Segmentation(segmenter, colorizer, evaluation.points, self.rotate),
            shapes,
            evaluation.folder,
            evaluation.seed,
        )

        head = {"kind": "segmenter", "decoder_width": segmenter.decoder.width}
        head |= {"classes": evaluation.classes, "class_parts": class_parts, **evaluation.dataset.info.cut}
        head |= orientation_card(self.rotate) | self.provenance(evaluation) | {"unlabelled": self.unlabelled}
        card = ModelCard(evaluation.model.card.encoder, evaluation.points, head, evaluation.dataset.info.up)
        evaluation.world.on_main(
            lambda: save_model(evaluation.folder.model, card, dict(segmenter.named_children()))
        )


def _on_pretrained_decoder(model: Model, encoder: Encoder, outputs: int) -> PointLabeller:
    """Build a labeller. Where the model has a per-point decoder, all but the last layer transfers."""
    width = model.card.head.get("decoder_width")
    network = PointLabeller(encoder, width or _DECODER_WIDTH, outputs)
    if width:
        model.load("decoder", network.decoder)
    return network


def _parts_seen(evaluation: Evaluation) -> list[list[int]]:
    """Return the parts of each category's training shapes, for a dataset that does not list them."""
    train, seen = evaluation.training_shapes(), [set[int]() for _ in evaluation.classes]
    clouds = (
        parts for block in train.blocks({"parts"}, evaluation.dataset.info.points) for parts in block["parts"]
    )
    for label, parts in zip(train.labels, clouds, strict=True):
        seen[label].update(parts.unique().tolist())
    return [sorted(parts) for parts in seen]
