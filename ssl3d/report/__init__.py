"""Tables and figures from the run folders: one HTML page, with CSV and LaTeX beside it. No torch."""

from ssl3d.report.writing import write_report

__all__ = ["write_report"]
