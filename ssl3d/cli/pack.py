"""`ssl3d data pack`."""

from pathlib import Path
from typing import Annotated

import typer

from ssl3d.cli.command import Reply, command
from ssl3d.cli.data import stored_reply
from ssl3d.core.workspace import Workspace

app = typer.Typer()


@app.command()
@command
def pack(
    workspace: Workspace,
    source: Annotated[
        Path, typer.Argument(help="A known distribution as downloaded, or a folder of shapes.")
    ],
    name: Annotated[str, typer.Option(help="The dataset's name.")],
    up: Annotated[
        str | None,
        typer.Option(
            metavar="x|y|z", help="The files' up axis. Default: the distribution's or format's, else y."
        ),
    ] = None,
    points: Annotated[
        int | None, typer.Option(help="Points a cloud, up to 8192. Default: what the median file has.")
    ] = None,
    layout: Annotated[
        str | None,
        typer.Option(help="Which dataset of the folder, by its usual name; or 'files'. Default: recognised."),
    ] = None,
    test_fraction: Annotated[
        float, typer.Option(help="The share of test, where the files have no split.")
    ] = 0.2,
    seed: Annotated[int, typer.Option(help="For sampling, splitting and shuffling.")] = 0,
    columns: Annotated[
        str | None,
        typer.Option(metavar="x,y,z,...", help="What a table's columns are, such as id,x,y,z,r,g,b,label."),
    ] = None,
    cube: Annotated[
        float | None,
        typer.Option(help="Cut rooms or tiles into cubes with this edge, in the files' units. ScanNet's: 2."),
    ] = None,
    no_classes: Annotated[
        bool, typer.Option("--no-classes", help="Do not take subfolders as classes.")
    ] = False,
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="Leave out unusable files, and list them.")
    ] = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="Overwrite a different dataset of this name.")
    ] = False,
    resplit: Annotated[
        bool, typer.Option("--resplit", help="Forget the splits that earlier packs of this name gave.")
    ] = False,
) -> Reply:
    """Store a known distribution, or a folder of your own files, as a dataset."""
    from ssl3d.data import packing

    settings = packing.PackSettings.parse(
        {
            "layout": layout,
            "up": up and up.lower(),
            "points": points,
            "test_fraction": test_fraction,
            "seed": seed,
            "cube": cube,
            "columns": columns,
            "no_classes": no_classes,
            "skip_bad": skip_bad,
        }
    )
    packed = packing.pack(workspace, source, name, settings, overwrite=replace, resplit=resplit)
    stored = stored_reply(workspace, packed.info)
    recognised = packed.info.origin["distribution"]
    return Reply(
        {**(stored.document or {}), "recognised": recognised, "notes": packed.notes},
        [*packed.notes, *stored.shown],
        next_step=stored.next_step,
    )
