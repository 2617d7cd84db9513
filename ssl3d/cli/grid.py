"""`ssl3d grid`, `status`, `logs`, `cancel`, `forget` and `doctor`"""

import logging
import shlex
import shutil
import sysconfig
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from ssl3d.cli.command import Assignments, CommandWithSettings, Reply, Rerun, command, table
from ssl3d.core.wording import counted
from ssl3d.core.workspace import Workspace

if TYPE_CHECKING:
    from ssl3d.grid.plan.ablation import Ablation
    from ssl3d.grid.slurm.cluster import Cluster

app = typer.Typer()
log = logging.getLogger(__name__)

_Launcher = Annotated[Literal["auto", "local", "slurm"], typer.Option(help="auto is SLURM where it answers.")]
_Cluster = Annotated[str, typer.Option(metavar="NAME_OR_FILE", help="What jobs ask SLURM for.")]
_Launched = Annotated[str | None, typer.Option(metavar="NAME_OR_FILE", help="Only this ablation's runs.")]
_MOST_COLUMNS = 6


@app.command(cls=CommandWithSettings)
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
    from ssl3d.evaluation import trains
    from ssl3d.grid.launchers import choose_launcher
    from ssl3d.grid.plan.plan import Plan
    from ssl3d.grid.slurm.launcher import SlurmLauncher
    from ssl3d.grid.watch.status import is_finished
    from ssl3d.grid.watch.table import left_out_lines, status_table, summary

    spanned, resources = _read_grid(ablation, cluster, settings, only)
    plan = Plan(workspace, spanned)
    chosen = choose_launcher("slurm" if scripts else launcher, plan, resources, rerun=rerun)
    dry_run = dry_run or scripts

    document: dict[str, Any] = {"ablation": spanned.name, "launcher": chosen.name}
    for key, reasons in (("waiting", plan.waiting), ("not_applicable", plan.not_applicable)):
        document[key] = [{"name": name, "reason": reason} for name, reason in reasons.items()]
    document |= chosen.forecast() if dry_run else chosen.launch(wait=wait)._asdict()
    if scripts and isinstance(chosen, SlurmLauncher):
        document["scripts"] = chosen.scripts()
    rows = document["runs"] = chosen.statuses()
    ending = [*left_out_lines(document), summary(rows)]
    document["spared"] = chosen.spared
    if chosen.spared:
        others = ", ".join(sorted({name for names in chosen.spared.values() for name in names}))
        ending.insert(0, f"--rerun keeps {counted(len(chosen.spared), 'result')} shared with: {others}.")
    uncontrolled = (
        run for run in plan.runs.values() if plan.settings[run.id].takes_steps and not run.control
    )
    if any(trains(plan.records[evaluation.id]) for run in uncontrolled for evaluation in run.evaluations):
        ending.insert(0, "Tasks that train have no from-scratch control. Add `none` to the pretexts.")

    if dry_run:
        return Reply(
            document, [status_table(rows), *document.get("scripts", ()), *ending, _forecast(document)]
        )
    if chosen.name == "slurm" and not wait:
        ending.append(f"Submitted {counted(document['jobs'], 'job')}. `ssl3d ui` follows them in MLflow.")
        if document["left"]:
            ending.append(
                f"The queue has no room for {document['left']} more. Launch again later, or --wait."
            )
        return Reply(document, ending, next_step=["status", "--ablation", spanned.name])
    unfinished = [row for row in rows if not is_finished(row)]
    published = _publish(workspace, document) if any(row["state"] == "done" for row in rows) else []
    shown = [*_scores(rows), *[status_table(unfinished)] * bool(unfinished), *ending, *published]
    return Reply(document, shown, failed=bool(unfinished), next_step=_log_of_a_failure(workspace, rows))


def _read_grid(
    ablation: str, cluster: str, settings: list[str] | None, only: list[str] | None = None
) -> tuple["Ablation", "Cluster"]:
    """Read the two files under the command line's settings."""
    from ssl3d.core.notation import read_assignments
    from ssl3d.grid.plan.ablation import Ablation, take_group
    from ssl3d.grid.slurm.cluster import Cluster

    overrides = read_assignments(settings or ())
    for_cluster = take_group(overrides, "cluster")
    spanned = Ablation.read(ablation, overrides, read_assignments(only or ()))
    return spanned, Cluster.read(cluster, spanned.cluster, for_cluster)


def _forecast(document: dict[str, Any]) -> str:
    from ssl3d.grid.plan.estimate import estimate_lines

    where = f"in {counted(document['arrays'], 'array')}" if "arrays" in document else "on this machine"
    return "\n".join([f"Would start {counted(document['jobs'], 'job')} {where}.", *estimate_lines(document)])


def _scores(rows: list[dict[str, Any]]) -> list[Any]:
    """Return the headline scores of the first few evaluations. The report has them all."""
    scored = [part for row in rows for part in row["evaluations"] if part["headline"]]
    scored = [part for part in scored if "@" not in part["name"]]  # Snapshots are for the plots.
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
    from ssl3d.grid.watch.status import is_finished, survey
    from ssl3d.grid.watch.table import hours_lines, left_out_lines, status_table, summary

    document = survey(workspace, ablation)
    rows = document["runs"]
    ending = [*hours_lines(rows), summary(rows)] if rows else [f"There are no runs in {workspace.root}."]
    report = ["report", *(["--ablation", ablation] if ablation else [])]
    return Reply(
        document,
        [*[status_table(rows)] * bool(rows), *document["problems"], *left_out_lines(document), *ending],
        next_step=report if rows and all(map(is_finished, rows)) else _log_of_a_failure(workspace, rows),
    )


def _log_of_a_failure(workspace: Workspace, rows: list[dict[str, Any]]) -> list[str]:
    """Return the command that shows the first failed run's log, or no words if none has failed."""
    from ssl3d.grid.watch.status import has_failed
    from ssl3d.runs import short_id

    return next((["logs", short_id(workspace, row["id"])] for row in rows if has_failed(row)), [])


@app.command()
@command
def logs(
    workspace: Workspace,
    run: Annotated[str, typer.Argument(help="The id of a run or evaluation, or a prefix of it.")],
    lines: Annotated[int, typer.Option(min=1, help="How many of each log's last lines.")] = 100,
) -> Reply:
    """Show the logs of a run's jobs, oldest first."""
    from ssl3d.grid.watch.logs import log_files, tail
    from ssl3d.runs import find_folder

    folder = find_folder(workspace, run)
    tails = [{"path": path, "text": tail(path, lines)} for path in log_files(workspace, folder)]
    shown = [f"==> {each['path']}\n{each['text']}" for each in tails] or ["It has no log yet."]
    return Reply({"id": folder.path.name, "logs": tails}, shown)


@app.command()
@command
def cancel(
    workspace: Workspace,
    runs: Annotated[list[str] | None, typer.Argument(help="Ids of runs, or prefixes. Default: all.")] = None,
    ablation: _Launched = None,
) -> Reply:
    """Stop the workspace's jobs. Running ones save first, so launching again resumes them."""
    from ssl3d.grid.watch import cancelling
    from ssl3d.grid.watch.status import survey
    from ssl3d.grid.watch.table import summary

    count = cancelling.cancel(workspace, runs or (), ablation)
    document = survey(workspace, ablation)
    return Reply(
        {"cancelled": count, **document}, [f"Cancelled {counted(count, 'job')}.", summary(document["runs"])]
    )


@app.command()
@command
def forget(
    workspace: Workspace,
    ablation: Annotated[str, typer.Option(metavar="NAME_OR_FILE", help="The study to take them out of.")],
    ids: Annotated[list[str] | None, typer.Argument(help="Ids of runs or evaluations, or prefixes.")] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=A,B", help="The runs with those values, or with evaluation=NAME those scores."
        ),
    ] = None,
    outdated: Annotated[
        bool, typer.Option("--outdated", help="The runs and scores of earlier code or data.")
    ] = False,
    everything: Annotated[bool, typer.Option("--all", help="The whole study.")] = False,
) -> Reply:
    """Take runs or scores out of an ablation's report and MLflow experiment. Their files stay.

    Example: ssl3d forget --ablation quick --only train.steps=5
    """
    from ssl3d.core.errors import BadInput
    from ssl3d.core.notation import read_assignments
    from ssl3d.runs import selection
    from ssl3d.runs.ablations import read_listing, remove_runs, remove_study

    if sum(map(bool, [ids, only, outdated, everything])) != 1:
        raise BadInput("Say what to forget, with one of: ids, --only KEY=VALUE, --outdated and --all.")
    listing = read_listing(workspace, ablation)
    if ids:
        chosen = selection.by_ids(workspace, listing, ids)
    elif only:
        chosen = selection.by_values(workspace, listing, read_assignments(only))
    else:
        chosen = selection.outdated(workspace, listing) if outdated else [run.id for run in listing.runs]
    names = selection.members(workspace, listing)
    if everything:
        remove_study(workspace, listing.name)
    else:
        remove_runs(workspace, listing.name, chosen)
    forgotten = [{"id": id, "name": names[id]} for id in dict.fromkeys(chosen)]
    ending = f"Took {len(forgotten)} out of {listing.name}. The files stay until `ssl3d clean` deletes them."
    shown = [table(["id", "name"], (row.values() for row in forgotten))] * bool(forgotten)
    return Reply({"ablation": listing.name, "forgotten": forgotten}, [*shown, ending])


@app.command()
@command
def doctor(
    workspace: Workspace,
    settings: Assignments = None,
    ablation: Annotated[
        str, typer.Option(metavar="NAME_OR_FILE", help="The grid whose encoders are tried.")
    ] = "full",
    launcher: _Launcher = "auto",
    cluster: _Cluster = "default",
) -> Reply:
    """Prove the installation and the cluster file, by a short run of each encoder.

    It takes the settings that `grid` takes, and writes one file to attach to a bug report.
    """
    from ssl3d.grid.doctor import examine

    findings = examine(workspace, *_read_grid(ablation, cluster, settings), launcher)
    runs = findings["runs"]
    facts = {key: value for key, value in findings.items() if key not in ("runs", "cause", "report")}
    headings = ["encoder", "pretext", "ranks", "rung", "clouds/s", "peak GiB", "note"]
    if not findings["healthy"]:
        verdict = f"A trial run failed: {findings['cause']}"
    elif any(run["fallbacks"] for run in runs):
        verdict = "All runs work, but some are slower than they could be."
    else:
        verdict = "All is well."
    shown = [table(["check", "found"], facts.items()), table(headings, map(_trial_cells, runs)), verdict]
    return Reply(
        findings, [*shown, f"For a bug report: {findings['report']}"], failed=not findings["healthy"]
    )


def _trial_cells(run: dict[str, Any]) -> list[Any]:
    from ssl3d.grid.watch.table import fallback_notes

    rate, memory = run["clouds_per_second"], run["memory_gib"]
    note = run["cause"] or "; ".join(fallback_notes(run["fallbacks"]))
    named = (run[key] for key in ("encoder", "pretext", "ranks", "rung"))
    return [*named, rate and f"{rate:,.0f}", memory and f"{memory:.1f}", note]
