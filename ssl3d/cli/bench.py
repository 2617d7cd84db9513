"""`ssl3d bench`"""

from typing import Annotated, Any

import typer

from ssl3d.cli.command import Assignments, Reply, command, table
from ssl3d.core.workspace import Workspace

app = typer.Typer()

_Parts = Annotated[
    list[str] | None,
    typer.Option(
        "--part",
        metavar="PART",
        help="Repeat it for several. By default: training, inference, geometry, loader, generators. "
        "Also: views (the shorter, patch-masked ones), methods, finetune, partseg, "
        "exchange (on two ranks, or on those of srun or torchrun).",
    ),
]


@app.command()
@command
def bench(workspace: Workspace, settings: Assignments = None, parts: _Parts = None) -> Reply:
    """Time training, inference, geometry and data on this machine. It leaves no runs behind.

    Settings are those of pretrain; encoder and pretext may be lists.

    Example: ssl3d bench --part training encoder=dgcnn pretext=byol train.batch_size=16
    """
    from ssl3d.bench.benchmark import benchmark
    from ssl3d.core.notation import flatten, read_assignments
    from ssl3d.training import join_ranks

    report = benchmark(workspace, parts or [], flatten(read_assignments(settings or ())))
    shown = [", ".join(f"{name} {value}" for name, value in report["environment"].items())]
    for part, rows in report["parts"].items():
        keys = list(dict.fromkeys(key for row in rows for key in row))
        headings = [key.replace("_per_second", "/s").replace("_", " ") for key in keys]
        lines = [headings, *([_cell(row.get(key)) for key in keys] for row in rows)]
        if part == "exchange":  # It has many figures and few rows.
            lines = [list(map(str, line)) for line in zip(*lines, strict=True)]
        shown += [f"\n{part}", table(lines[0], lines[1:])]
    every_row = [row for rows in report["parts"].values() for row in rows]
    if not all(row.get("counts", True) for row in every_row):
        shown.append("A row counts only if its loss fell and no step was skipped. More train.steps may help.")
    world, failed = join_ranks(workspace), any("error" in row for row in every_row)
    return Reply(
        report if world.is_main else None, shown, failed=failed, then=None if failed else world.leave
    )


def _cell(value: Any) -> Any:
    if isinstance(value, bool):
        return "yes" if value else "NO"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return value
