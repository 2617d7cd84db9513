"""The `ssl3d` command."""

import logging
import sys
from contextlib import nullcontext
from typing import Annotated

import typer

from ssl3d import __version__
from ssl3d.cli import bench, clean, data, evaluate, grid, models, pack, pretrain, results, use
from ssl3d.core.allocator import lean_process
from ssl3d.core.errors import BadInput, Stopped, WorkFailed
from ssl3d.core.restarts import restartable

app = typer.Typer(
    help="Self-supervised pretraining of 3D point-cloud encoders. Start with: ssl3d grid --ablation quick",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for commands in (grid, pretrain, evaluate, results, use, models, bench, clean):
    app.add_typer(commands.app)
data.app.add_typer(pack.app)
app.add_typer(data.app, name="data")


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    """Exit with 0 when done, 1 when the work failed and 2 on bad input."""
    log = logging.getLogger("ssl3d")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    # Only a process of its own may be ended or restarted, and not a program that calls this function.
    with lean_process() if arguments is None else nullcontext():
        try:
            with restartable() if arguments is None else nullcontext():
                app(arguments, prog_name="ssl3d")
        except (BadInput, WorkFailed, OSError) as error:
            print(f"Error: {error}", file=sys.stderr)
            sys.exit(2 if isinstance(error, BadInput) else 1)
        except Stopped as stop:
            print(stop, file=sys.stderr)
            sys.exit(1)
