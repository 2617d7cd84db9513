"""The choices that `data pack` offers."""

from typing import Literal

from pydantic import Field

from ssl3d.core.settings import Settings
from ssl3d.data.shapes.sampling import MOST_POINTS


class PackSettings(Settings):
    layout: str | None = None
    """This is the usual name of the dataset to take from the folder, or `files`."""
    up: Literal["x", "y", "z"] | None = None
    points: int | None = Field(None, ge=2, le=MOST_POINTS)
    test_fraction: float = Field(0.2, ge=0, lt=1)
    seed: int = 0
    no_classes: bool = False
    cube: float | None = Field(None, gt=0, allow_inf_nan=False)
    columns: str | None = None
    skip_bad: bool = False

    def options(self) -> list[str]:
        """Return the command-line words that give these settings."""
        words = []
        for key, value in self.model_dump(exclude_defaults=True).items():
            words += [f"--{key.replace('_', '-')}", *([] if value is True else [str(value)])]
        return words
