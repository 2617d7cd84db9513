"""`ssl3d evaluate` and `ssl3d rescore`"""

from typing import Annotated, Any

import typer

from ssl3d.cli.command import Assignments, CommandWithSettings, IdAlone, Model, Reply, Rerun, command, table
from ssl3d.core.workspace import Workspace

app = typer.Typer()
_MOST_SHAPES_FOR_A_FLOOR = 25_000


@app.command(cls=CommandWithSettings)
@command
def evaluate(
    workspace: Workspace,
    model: Model,
    settings: Assignments = None,
    rerun: Rerun = False,
    floor: Annotated[
        bool | None,
        typer.Option(help=f"Also score surfels. Default: on up to {_MOST_SHAPES_FOR_A_FLOOR:,} shapes."),
    ] = None,
    id_alone: IdAlone = False,
) -> Reply:
    """Evaluate a model: probe, finetune, fewshot, partseg, retrieval, projection, score or robustness.

    Example: ssl3d evaluate 3fa2 task=probe dataset=modelnet40
    """
    from ssl3d import evaluation, training
    from ssl3d.core.notation import read_assignments
    from ssl3d.data import describe
    from ssl3d.models import open_model
    from ssl3d.runs import Folder, short_id
    from ssl3d.runs.versions import note_versions

    subject = open_model(model, workspace)
    record = evaluation.plan_model_evaluation(workspace, subject, read_assignments(settings or ()))
    if floor is None and not evaluation.trains(record):
        sizes, limit = describe(workspace, record.settings["dataset"]).splits, record.settings["limit"]
        floor = sum(min(size, limit or size) for size in sizes.values()) <= _MOST_SHAPES_FOR_A_FLOOR
    result = evaluation.evaluate(workspace, record, rerun, subject, bool(floor))
    world, folder = training.join_ranks(workspace), Folder.of(workspace, record)
    world.on_main(lambda: note_versions(workspace, [record]))
    pictures = sorted(folder.pictures.glob("*.png"))
    document = {"id": record.id, "name": record.name, "path": folder.path, "pictures": pictures, **result}
    own_id = short_id(workspace, record.id)
    shown = [
        f"Evaluation {own_id} ({record.name}) is done: {folder.path}",
        *([_score_table(result)] if result["metrics"] else []),
        f"Data: {record.identity['dataset']}, version {record.identity['fingerprint']}",
        *result.get("notes", []),
        *(f"Picture: {picture}" for picture in pictures),
    ]
    if "baselines" not in result:
        shown.append("This result is from an earlier version. `ssl3d rescore` adds its twin and its floor.")
    if seen := result.get("seen_shapes"):
        shown.append(f"The run was pretrained on {seen:,} of these shapes. `ssl3d report` leaves them out.")
    return Reply(
        document if world.is_main else None,
        shown,
        then=world.leave,
        next_step=["predict", own_id, "FILE_OR_FOLDER"] if folder.model.exists() else ["report"],
        alone=own_id if id_alone else None,
    )


def _score_table(result: dict[str, Any]) -> Any:
    columns = {"value": result["metrics"], **result.get("baselines", {})}
    rows = (
        [metric, *(f"{scores[metric]:.4f}" if metric in scores else None for scores in columns.values())]
        for metric in result["metrics"]
    )
    return table(["metric", *columns], rows)


@app.command()
@command
def rescore(
    workspace: Workspace,
    ablation: Annotated[str | None, typer.Option(metavar="NAME_OR_FILE", help="Default: all runs.")] = None,
) -> Reply:
    """Add twins, floors and the check for leaks to stored evaluations that lack them. It trains nothing."""
    import logging

    from ssl3d import evaluation
    from ssl3d.core.errors import BadInput, WorkFailed
    from ssl3d.core.wording import counted
    from ssl3d.report.study import read_study

    rescored, problems = [], []
    for outcome in read_study(workspace, ablation).to_rescore:
        record = outcome.record
        logging.getLogger(__name__).info("Scoring %s of %s again", record.name, record.run)
        try:
            notes = evaluation.rescore(workspace, record)["notes"]
            rescored.append(record.id)
        except (BadInput, WorkFailed) as error:
            notes = [str(error)]
        problems += [f"{record.run} {record.name}: {note}" for note in notes]
    shown = [*problems, f"Completed {counted(len(rescored), 'evaluation')}."]
    return Reply({"rescored": rescored, "problems": problems}, shown, next_step=["report"])
