"""Known distributions and users' own folders, stored as datasets."""

from ssl3d.data.packing.packer import Packed, pack
from ssl3d.data.packing.settings import PackSettings

__all__ = ["PackSettings", "Packed", "pack"]
