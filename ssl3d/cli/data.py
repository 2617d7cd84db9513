"""`ssl3d data`: generate, list, verify and show datasets."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ssl3d.cli.command import Assignments, CommandWithSettings, Reply, command, table
from ssl3d.core.errors import BadInput, Damaged
from ssl3d.core.fields import OPTIONAL_PER_POINT
from ssl3d.core.workspace import Workspace

if TYPE_CHECKING:
    from ssl3d.data import DatasetInfo

app = typer.Typer(help="Pack, generate and inspect datasets.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(help="A dataset, or a mixture like shapenet55:3+simpleshape-10k.")]

_HEADINGS = ("dataset", "clouds", "points", "classes", "also has", "size")
_MOST_SPLITS_SHOWN = 4


@app.command(cls=CommandWithSettings)
@command
def generate(
    workspace: Workspace,
    generator: Annotated[str, typer.Argument(help="simpleshape or composite.")],
    count: Annotated[str, typer.Option(metavar="N", help="Training shapes, like 500, 10k or 1m.")],
    settings: Assignments = None,
    name: Annotated[str | None, typer.Option(help="Default: GENERATOR-N.")] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Overwrite another dataset.")] = False,
    workers: Annotated[int | None, typer.Option(min=1, help="Default: one for each core.")] = None,
) -> Reply:
    """Store procedural shapes. The same command resumes, or repairs damaged shards."""
    from ssl3d.core.notation import read_assignments
    from ssl3d.data import GENERATORS
    from ssl3d.data.generated import GeneratedSet, read_count
    from ssl3d.data.generation import generate_dataset

    values = read_assignments(settings or [])
    if "name" in values:
        raise BadInput("'name' is not a generator's setting. Name the dataset with --name.")
    if not (shapes := read_count(count)):
        raise BadInput(f"'{count}' is not a number of shapes. Write --count like 500, 10k or 1m.")
    generated = GeneratedSet(GENERATORS.resolve(values | {"name": generator}, prefix=""), shapes)
    name = f"{generator}-{count}" if name is None else name
    return stored_reply(
        workspace, generate_dataset(workspace, name, generated, replace=replace, workers=workers)
    )


@app.command("list")
@command
def list_datasets(workspace: Workspace) -> Reply:
    """List the stored datasets."""
    from ssl3d.data import describe, stored_names

    found, unreadable = [], {}
    for name in stored_names(workspace):
        try:
            found.append(describe(workspace, name))
        except (BadInput, Damaged) as error:
            unreadable[name] = str(error)
    listing = table(_HEADINGS, map(_row, found)) if found else "No datasets. Add one with: ssl3d data pack"
    document = {"datasets": [_document(workspace, info) for info in found], "unreadable": unreadable}
    return Reply(document, [listing, *unreadable.values()])


@app.command()
@command
def verify(workspace: Workspace, name: Name) -> Reply:
    """Check every byte of a dataset against its manifest."""
    from ssl3d.data import describe
    from ssl3d.data.manifest import Manifest

    stored = [each for each in describe(workspace, name).datasets if describe(workspace, each).stored]
    shards, complaints = 0, []
    for dataset in stored:
        manifest = Manifest.load(workspace, dataset)
        shards += len(manifest.all_shards)
        if faults := manifest.faults(workspace, dataset):
            complaints += [*faults, manifest.remedy(workspace, dataset)]
    if complaints:
        raise Damaged("\n".join(complaints))
    verdict = f"All {shards} shards of '{name}' are sound." if stored else f"Nothing of '{name}' is stored."
    return Reply({"name": name, "datasets": stored, "shards": shards}, [verdict])


@app.command()
@command
def show(
    workspace: Workspace,
    name: Name,
    split: Annotated[str | None, typer.Option(help="Default: train.")] = None,
    out: Annotated[Path | None, typer.Option(help="A PNG file. Default: in the workspace.")] = None,
) -> Reply:
    """Draw a contact sheet of a dataset's first clouds."""
    from ssl3d.data import describe
    from ssl3d.data.contact_sheet import draw_contact_sheet

    if out and (out.suffix.lower() != ".png" or out.is_dir()):
        raise BadInput(f"The contact sheet is a PNG file, which {out} is not. Give --out like sheet.png.")
    info = describe(workspace, name)
    path = (out or workspace.root / "pictures" / f"{info.name}.png").resolve()
    draw_contact_sheet(workspace, name, split, path)
    return Reply({"name": name, "path": path}, [table(_HEADINGS, [_row(info)]), f"Contact sheet: {path}"])


def stored_reply(workspace: Workspace, info: "DatasetInfo") -> Reply:
    """Return the answer of a command that stored a dataset."""
    short_run = "encoder=pointnet-plain", "pretext=simclr", "train.steps=500", "train.batch_size=32"
    return Reply(
        _document(workspace, info),
        [table(_HEADINGS, [_row(info)])],
        next_step=["pretrain", f"dataset={info.name}", *short_run] if "train" in info.splits else (),
    )


def _document(workspace: Workspace, info: "DatasetInfo") -> dict[str, Any]:
    return asdict(info) | {"fields": sorted(info.fields), "path": workspace.dataset(info.name)}


def _row(info: "DatasetInfo") -> list[object]:
    from rich.filesize import decimal

    clouds = ", ".join(f"{split} {count:,}" for split, count in info.splits.items()) or "endless"
    if len(info.splits) > _MOST_SPLITS_SHOWN:
        clouds = f"{sum(info.splits.values()):,} in {len(info.splits)} splits"
    extras = ", ".join(sorted(info.fields.intersection(OPTIONAL_PER_POINT)))
    return [info.name, clouds, info.points, len(info.classes) or None, extras, decimal(info.size)]
