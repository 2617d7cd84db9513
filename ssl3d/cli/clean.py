"""`ssl3d clean`"""

from collections import Counter
from typing import Annotated, Any

import typer

from ssl3d.cli.command import Reply, command, table
from ssl3d.core.errors import BadInput
from ssl3d.core.wording import counted
from ssl3d.core.workspace import Workspace

app = typer.Typer()


@app.command()
@command
def clean(
    workspace: Workspace,
    kinds: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KIND]...", help="Any of: caches, drafts, replaced, jobs.", show_default=False
        ),
    ] = None,
    dataset: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A dataset to remove.")] = None,
    run: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="A run or evaluation to remove, which no study has."),
    ] = None,
    ablation: Annotated[
        str | None,
        typer.Option(metavar="NAME_OR_FILE", help="A study to remove, with the results that no other has."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would be removed.")] = False,
) -> Reply:
    """Show what takes the workspace's space, or remove what is named. What is in use stays."""
    from rich.filesize import decimal

    from ssl3d.grid.clean.removal import remove

    if not any(folder.is_dir() for folder in (workspace.runs, workspace.datasets, workspace.ablations)):
        raise BadInput(f"There is no workspace at {workspace.root}. Give yours with --workspace.")
    if not (kinds or dataset or run or ablation):
        return _usage(workspace)
    document = remove(
        workspace, kinds or (), datasets=dataset or (), runs=run or (), ablation=ablation, dry_run=dry_run
    )
    reasons = Counter(part["reason"] for part in document["kept"])
    first = {part["reason"]: part["path"] for part in reversed(document["kept"])}
    return Reply(
        document,
        [
            *(str(path) for path in document["removed"] if dry_run),
            *(f"Kept {first[x]}{f' and {n - 1} more' * (n > 1)}. {x}" for x, n in reasons.items()),
            f"{'Would remove' if dry_run else 'Removed'} {decimal(document['bytes'])} "
            f"in {counted(document['files'], 'file')}.",
        ],
    )


def _usage(workspace: Workspace) -> Reply:
    from rich.filesize import decimal

    from ssl3d.grid.clean.usage import usage

    def cells(row: dict[str, Any]) -> list[str]:
        return [
            row["what"],
            decimal(row["bytes"]),
            f"{row['files']:,}",
            decimal(row["removable_bytes"]),
            row["how"],
        ]

    document = usage(workspace)
    total = document["total"]
    return Reply(
        document,
        [
            table(["what", "size", "files", "can go", "with `ssl3d clean`"], map(cells, document["parts"])),
            f"{workspace.root} has {decimal(total['bytes'])} in {counted(total['files'], 'file')}. "
            "Nothing was removed.",
        ],
    )
