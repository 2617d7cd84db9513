"""Self-supervised objectives. Each works with every encoder."""

from collections.abc import Mapping
from typing import Any

from ssl3d.core.registry import Registry
from ssl3d.pretexts.asymdsd import AsymDsdSettings
from ssl3d.pretexts.base import Pretext, PretextSettings
from ssl3d.pretexts.byol import ByolSettings
from ssl3d.pretexts.colorize import ColorizeSettings
from ssl3d.pretexts.control import ControlSettings
from ssl3d.pretexts.jepa import JepaSettings
from ssl3d.pretexts.mae import MaeSettings
from ssl3d.pretexts.objective import Group, Objective, Scalars
from ssl3d.pretexts.simclr import SimClrSettings
from ssl3d.pretexts.simsiam import SimSiamSettings
from ssl3d.pretexts.swav import SwavSettings
from ssl3d.pretexts.teacher import Teacher
from ssl3d.pretexts.weighted_sum import SumSettings

PRETEXTS: Registry[PretextSettings] = Registry("pretext")
PRETEXTS.add("simsiam", SimSiamSettings)
PRETEXTS.add("byol", ByolSettings)
PRETEXTS.add("mae", MaeSettings)
PRETEXTS.add("colorize", ColorizeSettings)
PRETEXTS.add("simclr", SimClrSettings)
PRETEXTS.add("swav", SwavSettings)
PRETEXTS.add("jepa", JepaSettings)
PRETEXTS.add("asymdsd", AsymDsdSettings)
PRETEXTS.add("none", ControlSettings)


def resolve_pretext(choice: str | Mapping[str, Any]) -> PretextSettings:
    """Return the settings of a registered pretext, or of a weighted sum such as `mae+simclr:0.5`."""
    values = choice if isinstance(choice, Mapping) else {"name": choice}
    if "+" in str(values.get("name")):
        return SumSettings.resolve(values, PRETEXTS)
    return PRETEXTS.resolve(values)


__all__ = [
    "PRETEXTS",
    "Group",
    "Objective",
    "Pretext",
    "PretextSettings",
    "Scalars",
    "Teacher",
    "resolve_pretext",
]
