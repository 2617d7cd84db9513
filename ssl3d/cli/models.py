"""`ssl3d export`, `register` and `import`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from ssl3d.cli.command import Assignments, CommandWithSettings, Model, Reply, command
from ssl3d.core.errors import BadInput
from ssl3d.core.workspace import Workspace

app = typer.Typer()

Out = Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.", show_default=False)]


@app.command("export")
@command
def export(
    workspace: Workspace,
    model: Model,
    out: Out,
    format: Annotated[
        Literal["safetensors", "onnx", "point-mae", "mlflow"],
        typer.Option(
            help="onnx runs without torch, point-mae is for Point-MAE's fine-tuning code, and mlflow for "
            "mlflow.pyfunc."
        ),
    ] = "safetensors",
    up: Annotated[
        str | None,
        typer.Option(metavar="x|y|z", help="For onnx: the clouds' up axis. Default: as the data was packed."),
    ] = None,
) -> Reply:
    """Write a model's weights with the settings that they need, and a model card."""
    from ssl3d.models import export_model, export_point_mae, open_model
    from ssl3d.models.readme import export_with_readme

    if up and format != "onnx":
        raise BadInput("--up applies to --format onnx alone. Other formats are given it when they are used.")
    write = export_point_mae if format == "point-mae" else export_model
    if format == "mlflow":
        from ssl3d.tracking import export_mlflow

        write = export_mlflow
    elif format == "onnx":
        from ssl3d.deployment import export_onnx

        write = partial(export_onnx, up=up)
    return _written(
        export_with_readme(open_model(model, workspace), out.expanduser().resolve(), format, write, up)
    )


@app.command()
@command
def register(
    workspace: Workspace,
    run: Annotated[str, typer.Argument(help="A run's id, a prefix of it, or its Run ID in MLflow.")],
    name: Annotated[str | None, typer.Option(help="Default: encoder-pretext-dataset.")] = None,
) -> Reply:
    """Copy a run's encoder into MLflow's model registry."""
    from ssl3d import tracking

    registered = tracking.register(workspace, run, name)
    shown = [
        f"Registered {registered.model_uri}. Load it with:",
        f"  mlflow.set_tracking_uri({registered.tracking_uri!r})",
        f"  mlflow.pyfunc.load_model({registered.model_uri!r}).predict(clouds)",
    ]
    return Reply(registered._asdict(), shown)


@app.command("import", cls=CommandWithSettings)
@command
def import_(
    workspace: Workspace,
    checkpoint: Annotated[Path, typer.Argument(help="A checkpoint of Point-MAE or Point_Simsiam.")],
    out: Out,
    settings: Assignments = None,
) -> Reply:
    """Make a model of an official checkpoint. Name its network with encoder=NAME."""
    from ssl3d.core.notation import read_assignments
    from ssl3d.models import import_checkpoint

    values = read_assignments(settings or [])
    path = import_checkpoint(checkpoint, values, out.expanduser().resolve())
    return _written(path, "evaluate", out, "task=probe", "dataset=composite-1k")


def _written(path: Path, *next_step: object) -> Reply:
    return Reply({"path": str(path)}, [f"Wrote {path}"], next_step=next_step)
