"""The untrained control, which is where the tasks that train start from scratch."""

from ssl3d.data import Batch
from ssl3d.encoders import Encoder
from ssl3d.pretexts.base import Pretext, PretextSettings
from ssl3d.pretexts.objective import Scalars


class ControlSettings(PretextSettings):
    @property
    def trains_pooled(self) -> bool:
        return False

    def build(self, encoder: Encoder, points: int) -> Pretext:
        return Control(self, encoder, points)


class Control(Pretext):
    """The pretext `none`. It only holds the encoder, which a run saves without a step."""

    def prepare(self, batch: Batch) -> None:
        raise TypeError("The control is not trained.")

    def forward(self, views: None) -> Scalars:
        raise TypeError("The control is not trained.")
