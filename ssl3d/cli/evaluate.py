"""`ssl3d evaluate`"""

import typer

from ssl3d.cli.command import Assignments, Model, Reply, Rerun, command, table
from ssl3d.core.workspace import Workspace

app = typer.Typer()


@app.command()
@command
def evaluate(workspace: Workspace, model: Model, settings: Assignments = None, rerun: Rerun = False) -> Reply:
    """Score an encoder: probe, finetune, fewshot, partseg, retrieval or projection.

    Example: ssl3d evaluate 3fa2 task=probe dataset=modelnet40
    """
    from ssl3d import evaluation, training
    from ssl3d.core.notation import read_assignments
    from ssl3d.models import open_model
    from ssl3d.runs import Folder

    subject = open_model(model, workspace)
    record = evaluation.plan_model_evaluation(workspace, subject, read_assignments(settings or ()))
    result = evaluation.evaluate(workspace, record, rerun, subject)
    world, folder = training.join_ranks(workspace), Folder.of(workspace, record)
    pictures = sorted(folder.pictures.glob("*.png"))
    document = {"id": record.id, "name": record.name, "path": folder.path, "pictures": pictures, **result}
    shown = [
        f"Evaluation {record.id} ({record.name}) is done: {folder.path}",
        table(["metric", "value"], ([name, f"{value:.4f}"] for name, value in result["metrics"].items())),
        *(f"Picture: {picture}" for picture in pictures),
    ]
    return Reply(document if world.is_main else None, shown, then=world.leave)
