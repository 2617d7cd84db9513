"""What runs and evaluations leave on disk. These files are the truth, and reading them needs no torch."""

from ssl3d.runs.folder import Folder, Record, all_runs, find_folder, short_id
from ssl3d.runs.metric_log import LoggedStep, MetricLog

__all__ = ["Folder", "LoggedStep", "MetricLog", "Record", "all_runs", "find_folder", "short_id"]
