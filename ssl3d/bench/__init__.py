"""Timing ssl3d on this machine: training, inference, geometry and data. Start at `benchmark.py`."""
