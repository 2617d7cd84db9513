"""Trained weights with the settings that rebuild them: saving, opening, export and import."""

from ssl3d.models.exchange import export_model, export_point_mae, import_checkpoint
from ssl3d.models.store import Model, ModelCard, load_encoder, open_model, save_model

__all__ = [
    "Model",
    "ModelCard",
    "export_model",
    "export_point_mae",
    "import_checkpoint",
    "load_encoder",
    "open_model",
    "save_model",
]
