"""`ssl3d grid`, `status`, `logs`, `cancel` and `doctor`"""

import logging
import shlex
import shutil
import sysconfig
from typing import Annotated, Any, Literal

import typer

from ssl3d.cli.command import Assignments, Reply, Rerun, command, table
from ssl3d.core.wording import counted
from ssl3d.core.workspace import Workspace

app = typer.Typer()
log = logging.getLogger(__name__)

_Launcher = Annotated[Literal["auto", "local", "slurm"], typer.Option(help="auto is SLURM where it answers.")]
_Cluster = Annotated[str, typer.Option(metavar="NAME_OR_FILE", help="What jobs ask SLURM for.")]
_Launched = Annotated[str | None, typer.Option(metavar="NAME_OR_FILE", help="Only this ablation's runs.")]
_MOST_COLUMNS = 6


@app.command()
@command
def grid(
    workspace: Workspace,
    ablation: Annotated[
        str,
        typer.Option(metavar="NAME_OR_FILE", help="quick, full, oyarzun, ilas, scaling, ... or a YAML file."),
    ],
    settings: Assignments = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B", help="Choose a part of the grid. Can be repeated.")
    ] = None,
    launcher: _Launcher = "auto",
    cluster: _Cluster = "default",
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what would be done, and write nothing.")
    ] = False,
    scripts: Annotated[
        bool, typer.Option("--scripts", help="A dry run that also shows the job scripts.")
    ] = False,
    wait: Annotated[bool, typer.Option("--wait", help="Stay until SLURM's jobs have ended.")] = False,
    rerun: Rerun = False,
) -> Reply:
    """Plan an ablation, then run or submit whatever of it is not done.

    Settings override the file's. evaluate.KEY goes to all evaluations, and cluster.KEY to the cluster file.
    """
    from ssl3d.core.notation import read_assignments
    from ssl3d.grid.launch import Launch
    from ssl3d.grid.plan.ablation import Ablation, take_group
    from ssl3d.grid.plan.plan import Plan
    from ssl3d.grid.slurm.cluster import Cluster
    from ssl3d.grid.watch.status import is_finished, left_out_lines, status_table, summary

    overrides = read_assignments(settings or ())
    for_cluster = take_group(overrides, "cluster")
    spanned = Ablation.read(ablation, overrides, read_assignments(only or ()))
    resources = Cluster.read(cluster, spanned.cluster, for_cluster)
    plan = Plan(workspace, spanned)
    launch, dry_run = Launch(plan, resources, launcher, rerun), dry_run or scripts

    document: dict[str, Any] = {"ablation": spanned.name, "launcher": launch.launcher}
    for key, reasons in (("waiting", plan.waiting), ("not_applicable", plan.not_applicable)):
        document[key] = [{"name": name, "reason": reason} for name, reason in reasons.items()]
    document |= launch.forecast(scripts=scripts) if dry_run else launch.go(wait=wait)
    rows = document["runs"] = launch.rows()
    ending = [*left_out_lines(document), summary(rows)]
    if any(run.evaluations and not (run.control or run.is_control) for run in plan.runs.values()):
        ending.insert(0, "Some runs have no control to measure a gain against. Add `none` to their pretexts.")

    if dry_run:
        return Reply(
            document, [status_table(rows), *document.get("scripts", ()), *ending, _forecast(document)]
        )
    if launch.launcher == "slurm" and not wait:
        ending.append(f"Submitted {counted(document['jobs'], 'job')}. See `ssl3d status` and `ssl3d ui`.")
        if document["left"]:
            ending.append(
                f"The queue has no room for {document['left']} more. Launch again later, or --wait."
            )
        return Reply(document, ending)
    unfinished = [row for row in rows if not is_finished(row)]
    published = _publish(workspace, document) if any(row["state"] == "done" for row in rows) else []
    shown = [*_scores(rows), *[status_table(unfinished)] * bool(unfinished), *ending, *published]
    return Reply(document, shown, failed=bool(unfinished))


def _forecast(document: dict[str, Any]) -> str:
    from rich.filesize import decimal

    where = f"in {counted(document['arrays'], 'array')}" if "arrays" in document else "on this machine"
    waiting = ", without what is waiting" if document["waiting"] else ""
    return (
        f"Would start {counted(document['jobs'], 'job')} {where}. With full-size networks on H100s, "
        f"they would take about {document['gpu_hours']:,.1f} GPU hours and "
        f"{decimal(round(document['disk_bytes']))} of disk{waiting}."
    )


def _scores(rows: list[dict[str, Any]]) -> list[Any]:
    """The headline scores of the first few evaluations. The report has them all."""
    scored = [part for row in rows for part in row["evaluations"] if part["headline"]]
    columns = list(dict.fromkeys(f"{part['name']}/{part['headline']}" for part in scored))[:_MOST_COLUMNS]
    lines = [
        [row["name"], *(f"{row['metrics'][name]:.3f}" if name in row["metrics"] else "" for name in columns)]
        for row in sorted(rows, key=lambda row: (row["encoder"], row["pretext"] != "none", row["name"]))
    ]
    return [table(["run", *(name.replace("/", "\n") for name in columns)], lines)] if columns else []


def _publish(workspace: Workspace, document: dict[str, Any]) -> list[str]:
    """Bring the report and MLflow up to date. The work is done, so neither may fail the command."""
    from ssl3d import report, tracking

    where = f"--workspace {shlex.quote(str(workspace.root))}"
    # After `make demo`, the virtual environment is not on PATH.
    program = "ssl3d" if shutil.which("ssl3d") else shlex.quote(f"{sysconfig.get_path('scripts')}/ssl3d")
    lines = [f"Compare the runs in MLflow: {program} ui {where}"]
    try:
        document["report"] = report.write_report(workspace, document["ablation"])
        lines.append(f"Report: {document['report']}")
    except Exception as error:
        log.warning("No report was written: %s Try: ssl3d report %s", error, where)
    try:
        tracking.sync(workspace)
    except Exception as error:
        log.warning("MLflow is not up to date: %s Try: ssl3d sync %s", error, where)
    return lines


@app.command()
@command
def status(workspace: Workspace, ablation: _Launched = None) -> Reply:
    """Show where each run stands, and why any has failed."""
    from ssl3d.grid.watch.status import left_out_lines, status_table, summary, survey

    document = survey(workspace, ablation)
    rows = document["runs"]
    ending = summary(rows) if rows else f"There are no runs in {workspace.root}."
    return Reply(
        document,
        [*[status_table(rows)] * bool(rows), *document["problems"], *left_out_lines(document), ending],
    )


@app.command()
@command
def logs(
    workspace: Workspace,
    run: Annotated[str, typer.Argument(help="The id of a run or evaluation, or a prefix of it.")],
    lines: Annotated[int, typer.Option(min=1, help="How many of each log's last lines.")] = 100,
) -> Reply:
    """Show the logs of a run's jobs, oldest first."""
    from collections import deque

    from ssl3d.grid.watch.control import log_files
    from ssl3d.runs import find_folder

    folder, tails = find_folder(workspace, run), []
    for path in log_files(workspace, folder):
        with path.open(errors="replace") as file:
            tails.append({"path": path, "text": "".join(deque(file, lines))})
    shown = [f"==> {tail['path']}\n{tail['text']}" for tail in tails] or ["It has no log yet."]
    return Reply({"id": folder.path.name, "logs": tails}, shown)


@app.command()
@command
def cancel(
    workspace: Workspace,
    runs: Annotated[list[str] | None, typer.Argument(help="Ids of runs, or prefixes. Default: all.")] = None,
    ablation: _Launched = None,
) -> Reply:
    """Stop the workspace's jobs. Running ones save first, so launching again resumes them."""
    from ssl3d.grid.watch import control
    from ssl3d.grid.watch.status import summary, survey

    count = control.cancel(workspace, runs or (), ablation)
    document = survey(workspace, ablation)
    return Reply(
        {"cancelled": count, **document}, [f"Cancelled {counted(count, 'job')}.", summary(document["runs"])]
    )


@app.command()
@command
def doctor(
    workspace: Workspace,
    settings: Assignments = None,
    launcher: _Launcher = "auto",
    cluster: _Cluster = "default",
) -> Reply:
    """Check the installation and the cluster file, with a tiny real run. It takes cluster.KEY settings."""
    from ssl3d.core.errors import BadInput
    from ssl3d.core.notation import read_assignments
    from ssl3d.grid.doctor import examine
    from ssl3d.grid.plan.ablation import take_group
    from ssl3d.grid.slurm.cluster import Cluster

    overrides = read_assignments(settings or ())
    resources = Cluster.read(cluster, {}, take_group(overrides, "cluster"))
    if overrides:
        raise BadInput(
            f"doctor has no setting '{min(overrides)}'. It takes those like cluster.partition=gpu."
        )
    findings = examine(workspace, resources, launcher)
    verdict = "All is well." if findings["healthy"] else f"The trial run failed: {findings['cause']}"
    return Reply(
        findings, [table(["check", "found"], findings.items()), verdict], failed=not findings["healthy"]
    )
