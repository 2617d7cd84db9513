"""Models that run without Python: `ssl3d export --format onnx`."""

from ssl3d.deployment.exporting import export_onnx

__all__ = ["export_onnx"]
