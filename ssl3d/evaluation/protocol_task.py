"""Tasks that follow a published protocol on some datasets. The manifest says which, never the name."""

from typing import Annotated, Any, Literal

from ssl3d.core.settings import Unhashed
from ssl3d.data import DatasetInfo
from ssl3d.evaluation.task import Task
from ssl3d.evaluation.training_task import TrainingTask


class ProtocolTask(TrainingTask):
    protocol: Annotated[Literal["standard", "scanobjectnn", "densepoint"] | None, Unhashed] = None
    """By default that of the published dataset that packing recognised. Another enters the score's name."""

    def defaults(self, data: DatasetInfo) -> dict[str, Any]:
        return {"protocol": data.protocol}

    def variant(self, protocol: Task) -> list[str]:
        if not self.protocol or self.protocol == getattr(protocol, "protocol", None):
            return super().variant(protocol)
        chosen = self.parse({"name": self.name, "dataset": self.dataset, "protocol": self.protocol})
        return [self.protocol, *super().variant(chosen)]
