"""From a study to the report's files."""

import logging
import shlex
from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from ssl3d.core.files import atomically
from ssl3d.core.wording import counted
from ssl3d.core.workspace import Workspace
from ssl3d.report import charts, figures
from ssl3d.report.cost import arm_costs, total_hours
from ssl3d.report.exports import as_latex, effects_csv, scores_csv
from ssl3d.report.scoring import FEWEST_UNSEEN
from ssl3d.report.study import Study, read_study
from ssl3d.report.tables import Table, budget, tables_of
from ssl3d.runs.ablations import read_listing
from ssl3d.runs.naming import grouped

log = logging.getLogger(__name__)


def write_report(workspace: Workspace, ablation: str | None = None, out: Path | None = None) -> Path:
    """Write the page on one ablation or on all runs, with its CSV and LaTeX files, and return its path."""
    ablation = ablation and read_listing(workspace, ablation).name
    study = read_study(workspace, ablation)
    sections = tables_of(study)
    tables = [table for section in sections for table in section]
    notices = list(_notices(workspace, ablation, study, tables))
    files = {
        "scores.csv": scores_csv(tables).encode("utf-8-sig"),  # Spreadsheets know UTF-8 by this mark.
        "effects.csv": effects_csv(tables).encode("utf-8-sig"),
        "tables.tex": as_latex(table for table in tables if not table.is_detail).encode(),
        "report.html": _page(ablation or "All runs", study, sections, notices).encode(),
    }
    folder = (out or workspace.root / "reports" / (ablation or "all-runs")).resolve()
    for name, content in files.items():
        with atomically(folder / name) as scratch:
            scratch.write_bytes(content)
    for problem in [*study.problems, *(f"{text} {command}" for text, command in notices)]:
        log.warning("%s", problem)
    return folder / "report.html"


def _notices(
    workspace: Workspace, ablation: str | None, study: Study, tables: list[Table]
) -> Iterator[tuple[str, str]]:
    """Yield what the conclusions still lack, each with the command that adds it."""
    place = ["--workspace", str(workspace.root)]
    if lacking := study.to_rescore:
        yield (
            f"Twins, floors or checks for leaks are missing in {counted(len(lacking), 'evaluation')}. "
            "Gains that lack a twin are left out. Add them with:",
            shlex.join(["ssl3d", "rescore", *(["--ablation", ablation] if ablation else []), *place]),
        )
    if any(table.undecided for table in tables if not table.is_detail):
        yield (
            "Some runs differ only in their settings and have no validation score, so none of them can lead. "
            "Launch them together, take some out with `ssl3d forget`, or repeat each one's evaluation with:",
            "split=validation",
        )


def _page(title: str, study: Study, sections: list[list[Table]], notices: list[tuple[str, str]]) -> str:
    firsts = [tables[0] for tables in sections]
    present = [table for table in firsts if not table.protocol.is_outdated] or firsts
    headlines = [table for table in present if not table.protocol.choices]
    finished = [run for run in study.runs if run.result]
    templates = Environment(
        loader=PackageLoader("ssl3d.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(budget=budget, counted=counted, frame=charts, fewest_unseen=FEWEST_UNSEEN)
    return templates.get_template("page.html").render(
        title=title,
        written=f"{datetime.now():%Y-%m-%d %H:%M}",
        study=study,
        summarised=[table for table in present if not table.protocol.is_validation] or present,
        notices=notices,
        finished=finished,
        gaps_by_state=grouped(study.gaps, lambda gap: gap.state),
        versions=Counter(x.environment.get("code", "unknown") for x in [*finished, *study.evaluated]),
        collapsed=[run for run in finished if run.result.get("collapsed")],
        sections=[(tables, figures.pictures_of_leader(tables[0], study.problems)) for tables in sections],
        has_theses=any(
            cell.thesis for tables in sections for table in tables for cell in table.cells.values()
        ),
        sheets={
            "Dataset size": [sheet for table in headlines if (sheet := figures.against_size(table))],
            "Label fraction": list(figures.against_labels(headlines)),
            "Samples seen": list(figures.against_samples(study)),
            "While pretraining": [curves] if (curves := figures.probe_curves(study)) else [],
        },
        pretext_pictures=figures.pictures_of_pretexts(study),
        hours=total_hours(study),
        costs=arm_costs(study),
    )
