"""Compare runs: `sync`, `ui` and `report`."""

import getpass
import socket
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from ssl3d.cli.command import Reply, command
from ssl3d.core.workspace import Workspace

app = typer.Typer()


@app.command()
@command
def sync(workspace: Workspace) -> Reply:
    """Bring MLflow up to date: the workspace's own store, or $MLFLOW_TRACKING_URI."""
    from ssl3d import tracking

    synced = tracking.sync(workspace)
    document = {"tracking_uri": synced.tracking_uri, "updated": synced.updated, "problems": synced.problems}
    return Reply(document, [f"Runs updated in {synced.tracking_uri}: {synced.updated}."], next_step=["ui"])


@app.command()
@command
def ui(
    workspace: Workspace,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Default: 5000, or any that is free.")
    ] = None,
    every: Annotated[float, typer.Option(min=0.1, help="Seconds between syncs.")] = 15,
) -> Reply:
    """Serve a ranking of the runs and MLflow, and keep them up to date until Ctrl-C."""
    from ssl3d import tracking

    port = tracking.serve(workspace, port)
    synced = tracking.sync(workspace)
    url = f"http://127.0.0.1:{port}"
    pages = {name: url + tracking.ranking_path(number) for name, number in synced.experiments.items()}
    tunnel = f"ssh -N -L {port}:127.0.0.1:{port} {getpass.getuser()}@{socket.gethostname()}"
    shown = [f"The runs are ranked at {url}", "From another computer, open a tunnel first:", f"  {tunnel}"]

    def keep_current() -> None:
        with suppress(KeyboardInterrupt):
            tracking.keep_current(workspace, every, synced.problems)

    document = {"tracking_uri": synced.tracking_uri, "url": url, "pages": pages, "tunnel": tunnel}
    return Reply(document, [*shown, f"Syncing every {every:g} s. Ctrl-C stops it."], then=keep_current)


@app.command()
@command
def report(
    workspace: Workspace,
    ablation: Annotated[str | None, typer.Option(metavar="NAME_OR_FILE", help="Default: all runs.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Default: reports/NAME in the workspace.")
    ] = None,
) -> Reply:
    """Write one HTML page of tables and figures, with the tables as CSV and LaTeX."""
    from ssl3d.report import write_report

    path = write_report(workspace, ablation, out)
    return Reply(
        {"path": path}, [f"The report is {path}, with scores.csv, effects.csv and tables.tex beside it."]
    )
