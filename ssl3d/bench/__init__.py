"""Timing ssl3d on this machine: the real training path, and what it stands on. Start at `benchmark.py`."""
