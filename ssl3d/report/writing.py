"""From a study to the report's three files."""

import logging
from collections import Counter
from datetime import datetime
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from ssl3d.core.files import atomically
from ssl3d.core.wording import counted
from ssl3d.core.workspace import Workspace
from ssl3d.report import charts, figures
from ssl3d.report.arms import grouped
from ssl3d.report.cost import arm_costs, total_hours
from ssl3d.report.exports import as_csv, as_latex
from ssl3d.report.study import Study, read_study
from ssl3d.report.tables import Table, budget, tables_of
from ssl3d.runs.ablations import read_listing

log = logging.getLogger(__name__)


def write_report(workspace: Workspace, ablation: str | None = None, out: Path | None = None) -> Path:
    """The page on one ablation, or on all runs. `scores.csv` and `tables.tex` are written beside it."""
    ablation = ablation and read_listing(workspace, ablation).name
    study = read_study(workspace, ablation)
    sections = [tables for evaluation in study.evaluations if (tables := tables_of(evaluation))]
    tables = [table for section in sections for table in section]
    files = {
        "scores.csv": as_csv(tables).encode("utf-8-sig"),  # the mark by which spreadsheets know UTF-8
        "tables.tex": as_latex(table for table in tables if not table.is_detail).encode(),
        "report.html": _page(ablation or "All runs", study, sections).encode(),
    }
    folder = (out or workspace.root / "reports" / (ablation or "all-runs")).resolve()
    for name, content in files.items():
        with atomically(folder / name) as scratch:
            scratch.write_bytes(content)
    for problem in study.problems:
        log.warning("%s", problem)
    return folder / "report.html"


def _page(title: str, study: Study, sections: list[list[Table]]) -> str:
    headlines = [tables[0] for tables in sections]
    finished = [run for run in study.runs if run.result]
    templates = Environment(
        loader=PackageLoader("ssl3d.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(budget=budget, counted=counted, frame=charts)
    return templates.get_template("page.html").render(
        title=title,
        written=f"{datetime.now():%Y-%m-%d %H:%M}",
        study=study,
        finished=finished,
        gaps_by_state=grouped(study.gaps, lambda gap: gap.state),
        versions=Counter(x.environment.get("code", "unknown") for x in [*finished, *study.evaluated]),
        collapsed=[run for run in finished if run.result.get("collapsed")],
        sections=[(tables, figures.pictures_of_best(tables[0], study.problems)) for tables in sections],
        has_theses=any(
            cell.thesis for tables in sections for table in tables for cell in table.cells.values()
        ),
        sheets={
            "Dataset size": [sheet for table in headlines if (sheet := figures.against_size(table))],
            "Label fraction": list(figures.against_labels(headlines)),
            "While pretraining": [curves] if (curves := figures.probe_curves(study)) else [],
        },
        pretext_pictures=figures.pictures_of_pretexts(study),
        hours=total_hours(study),
        costs=arm_costs(study),
    )
