"""What all commands share: `--workspace`, `--json`, and a standard output that holds the answer alone."""

import functools
import inspect
import json
import os
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from ssl3d.core.workspace import Workspace

Assignments = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings, with dotted keys.", show_default=False),
]
Model = Annotated[
    str,
    typer.Argument(
        help="`pretrained`; a run's id, its start or its Run ID in MLflow; RUN@STEP; or a model's folder."
    ),
]
Rerun = Annotated[bool, typer.Option("--rerun", help="Start afresh, and keep the old folder.")]
IdAlone = Annotated[
    bool, typer.Option("--id", help="Put only the short id on standard output, as for RUN=$(ssl3d ...).")
]

_Root = Annotated[
    Path | None,
    typer.Option("--workspace", metavar="DIR", help="Default: $SSL3D_WORKSPACE, else ./workspace."),
]
_Json = Annotated[bool, typer.Option("--json", help="Answer with one JSON document.")]


@dataclass(frozen=True)
class Reply:
    """A command's answer: `document` for programs, `shown` (texts and tables) for people."""

    document: dict[str, Any] | None
    """The JSON answer, or None on the ranks that leave it to rank 0."""
    shown: Sequence[Any] = ()
    failed: bool = False
    then: Callable[[], None] | None = None
    """Work that goes on after the answer is printed, such as serving a page."""
    next_step: Sequence[object] = ()
    """The words of the command that people will most likely want next, after `ssl3d`."""
    alone: str | None = None
    """A value for the shell. It takes standard output, and what is `shown` goes to standard error."""


class CommandWithSettings(TyperCommand):
    """A command whose `--help` ends with its settings. Only asking for that help imports their classes."""

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        from ssl3d.cli.reference import sections_of

        for title, settings in sections_of(str(self.name)):
            texts = {x.key: x.meaning + f"  [default: {x.default}]" * bool(x.default) for x in settings}
            with formatter.section(title.replace("`", "")):
                formatter.write_dl([(key, text.replace("`", "")) for key, text in texts.items()])


def command(work: Callable[..., Reply]) -> Callable[..., None]:
    """Make a command of a function whose first parameter is the workspace."""

    @functools.wraps(work)
    def run(root: Path | None, as_json: bool, **arguments: Any) -> None:
        with _output_to_stderr():
            reply = work(Workspace.at(root), **arguments)
        if reply.document is not None:
            if as_json:
                print(json.dumps(reply.document, indent=1, default=str), flush=True)
            else:
                _print_for_people(reply, root)
        if reply.then:
            with _output_to_stderr():
                reply.then()
        raise typer.Exit(int(reply.failed))

    keyword = inspect.Parameter.KEYWORD_ONLY
    _, *own = inspect.signature(work).parameters.values()
    parameters = [
        *own,
        inspect.Parameter("root", keyword, default=None, annotation=_Root),
        inspect.Parameter("as_json", keyword, default=False, annotation=_Json),
    ]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def table(headings: Sequence[str], rows: Iterable[Iterable[object]]) -> Any:
    """Return a table for `Reply.shown`. None is an empty cell."""
    from rich import box
    from rich.table import Column, Table

    made = Table(
        *(Column(heading, overflow="fold") for heading in headings), box=box.SIMPLE_HEAD, pad_edge=False
    )
    for row in rows:
        made.add_row(*("" if cell is None else str(cell) for cell in row))
    return made


def _print_for_people(reply: Reply, root: Path | None) -> None:
    words = ["ssl3d", *reply.next_step, *(["--workspace", root] if root else [])]
    with _output_to_stderr() if reply.alone else nullcontext():
        _show([*reply.shown, *([f"Next: {shlex.join(map(str, words))}"] if reply.next_step else [])])
    if reply.alone:
        print(reply.alone, flush=True)


def _show(parts: Sequence[Any]) -> None:
    from rich.console import Console

    # Users' text is never markup, and a pipe has no width to fold at.
    console = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 400)
    for part in parts:
        console.print(part, soft_wrap=isinstance(part, str))


@contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Redirect descriptor 1 as well as `sys.stdout`, since DeepSpeed and gloo write to it themselves."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)
