"""Tasks that follow a published protocol on some datasets. The manifest says which, never the name."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

from ssl3d.core.settings import Unhashed
from ssl3d.core.wording import counted
from ssl3d.data import DatasetInfo
from ssl3d.evaluation.task import Evaluation, Result, Task
from ssl3d.evaluation.training_task import TrainingTask
from ssl3d.features.shapes import Shapes


class ProtocolTask(TrainingTask):
    protocol: Annotated[Literal["standard", "scanobjectnn", "densepoint"] | None, Unhashed] = None
    """The published protocol to follow. By default it is that of the dataset that `data pack` recognised."""

    takes_all_shapes: ClassVar = True

    def defaults(self, data: DatasetInfo) -> dict[str, Any]:
        return {"protocol": data.protocol}

    def variant(self, protocol: Task) -> list[str]:
        if not self.protocol or self.protocol == getattr(protocol, "protocol", None):
            return super().variant(protocol)
        chosen = self.parse({"name": self.name, "dataset": self.dataset, "protocol": self.protocol})
        return [self.protocol, *super().variant(chosen)]

    def provenance(self, evaluation: Evaluation) -> dict[str, Any]:
        """Return what a model's card says of its training shapes, so that it is never scored on them."""
        data = {"dataset": evaluation.dataset_name, "fingerprint": evaluation.dataset.info.fingerprint}
        return {"learnt_from": data | {"split": self.split, "limit": self.limit}}

    def concluded(self, evaluation: Evaluation, train: Shapes, score: Callable[[], Result]) -> Result:
        """Return what rank 0's `score` gives, unless training has left no shape to test on."""
        if self.split == "all":
            note = f"It learnt from {counted(len(train), 'shape')} of every split, so it has no score."
            return {"metrics": {}, "notes": [note], "train_shapes": len(train)}
        return evaluation.world.on_main(score) | {"train_shapes": len(train)}
