"""`ssl3d embed`, `ssl3d search` and `ssl3d predict`"""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from ssl3d.cli.command import Model, Reply, command, table
from ssl3d.core.allocator import keep_freed_memory
from ssl3d.core.workspace import Workspace

app = typer.Typer()

Shapes = Annotated[list[Path], typer.Argument(metavar="FILE_OR_FOLDER...", help="Meshes or point clouds.")]
Up = Annotated[
    str | None,
    typer.Option(
        metavar="x|y|z", help="The axis that points up in the files. Default: as the data was packed."
    ),
]
Columns = Annotated[
    str | None, typer.Option(metavar="x,y,z,...", help="What a table's columns are, such as id,x,y,z,r,g,b.")
]
SkipBad = Annotated[bool, typer.Option("--skip-bad", help="Leave out the files that cannot be read.")]


@app.command()
@command
def embed(
    workspace: Workspace,
    model: Model,
    shapes: Shapes,
    out: Annotated[Path, typer.Option(help="An .npz file, with the arrays features and names.")],
    up: Up = None,
    per_point: Annotated[bool, typer.Option("--per-point", help="Add points and point_features.")] = False,
    columns: Columns = None,
    skip_bad: SkipBad = False,
) -> Reply:
    """Turn shapes into feature vectors."""
    from ssl3d import inference

    keep_freed_memory()
    embedding = inference.embed(
        model,
        shapes,
        up=up,
        per_point=per_point,
        out=out,
        columns=columns,
        skip_bad=skip_bad,
        workspace=workspace,
    )
    count, width = embedding.features.shape
    document = {"path": out.resolve(), "shapes": count, "width": width}
    return Reply(document, [f"Wrote features of shape ({count}, {width}) to {out}"])


@app.command()
@command
def search(
    workspace: Workspace,
    model: Model,
    query: Annotated[Path, typer.Argument(help="A mesh or point cloud.")],
    within: Annotated[str, typer.Option("--in", metavar="DATASET_OR_FOLDER", help="Where to search.")],
    top: Annotated[int, typer.Option(help="How many shapes to list.")] = 5,
    up: Up = None,
    out: Annotated[Path | None, typer.Option(help="A PNG file. Default: in the workspace.")] = None,
    columns: Columns = None,
    skip_bad: SkipBad = False,
) -> Reply:
    """Find the shapes most like a query, and draw them."""
    from ssl3d import inference

    keep_freed_memory()
    picture = (out or workspace.root / "pictures" / "searches" / f"{query.stem}.png").resolve()
    matches = inference.search(
        model,
        query,
        within,
        top=top,
        up=up,
        picture=picture,
        columns=columns,
        skip_bad=skip_bad,
        workspace=workspace,
    )
    rows = ([f"{match.similarity:.4f}", match.name, match.label, match.split] for match in matches)
    shown = [table(["similarity", "shape", "class", "split"], rows), f"Picture: {picture}"]
    return Reply({"matches": list(map(asdict, matches)), "picture": picture}, shown)


@app.command()
@command
def predict(
    workspace: Workspace,
    model: Annotated[
        str, typer.Argument(help="A finetune or partseg evaluation, or a colorize run: its id or folder.")
    ],
    shapes: Shapes,
    out: Annotated[
        Path | None, typer.Option(help="A CSV file for labels, or a folder for PLY files (./predictions).")
    ] = None,
    up: Up = None,
    category: Annotated[str | None, typer.Option(help="For a segmenter. Default: the likeliest.")] = None,
    columns: Columns = None,
    skip_bad: SkipBad = False,
) -> Reply:
    """Classify, segment or colorize shapes."""
    from ssl3d.inference.prediction import Predictor
    from ssl3d.inference.writing import write_labels, write_shapes
    from ssl3d.models import open_model

    keep_freed_memory()
    predictor = Predictor(open_model(model, workspace), category)
    write: Callable = write_labels
    if predictor.kind != "classifier":
        write, out = write_shapes, out or Path("predictions")
    rows = write(predictor, predictor.inputs(shapes, up, skip_bad, [workspace.root, out], columns), out)
    cells = ([row["name"], row["label"], row["confidence"] and f"{row['confidence']:.2f}"] for row in rows)
    chooses = len(predictor.head.get("classes", ())) > 1
    shown = [table(["shape", "class", "confidence"], cells)] if chooses else []
    document = {"kind": predictor.kind, "predictions": rows, "path": out and out.resolve()}
    return Reply(document, [*shown, f"Wrote {out}"] if out else shown)
