"""Self-supervised pretraining of 3D point-cloud encoders."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Loaded on first use, so that the command line starts without torch.
_HOMES = {
    "load_encoder": "models",
    "embed": "inference",
    "search": "inference",
    "predict": "inference",
}


def __getattr__(name: str) -> Any:
    if name == "geometry":
        return import_module("ssl3d.geometry")
    if name in _HOMES:
        return getattr(import_module(f"ssl3d.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'ssl3d' has no attribute {name!r}")
