"""`ssl3d pretrain`"""

from contextlib import suppress

import typer

from ssl3d.cli.command import Assignments, CommandWithSettings, IdAlone, Reply, Rerun, command, table
from ssl3d.core.errors import BadInput, Damaged
from ssl3d.core.workspace import Workspace

app = typer.Typer()


@app.command(cls=CommandWithSettings)
@command
def pretrain(
    workspace: Workspace, settings: Assignments = None, rerun: Rerun = False, id_alone: IdAlone = False
) -> Reply:
    """Pretrain one encoder, or resume that run. Works under torchrun and srun too.

    Example: ssl3d pretrain encoder=transformer pretext=mae dataset=simpleshape-10k train.steps=8000
    """
    from ssl3d import training
    from ssl3d.core.notation import read_assignments
    from ssl3d.grid.plan.reruns import repeat_scores
    from ssl3d.runs import Folder, short_id
    from ssl3d.training.run_settings import resolve_run

    planned, record = resolve_run(workspace, read_assignments(settings or ()))
    result = training.pretrain(workspace, record, rerun=rerun, settings=planned)
    repeat_scores(workspace, record, planned)
    world = training.join_ranks(workspace)
    path, metrics = Folder.of(workspace, record).path, result["metrics"]
    headline = {name: metrics.get(name) for name in ("loss", "clouds_per_second")}
    document = {"id": record.id, "name": record.name, "path": path, **headline, **result}
    run = short_id(workspace, record.id)
    shown = [f"Run {run} ({record.name}) is done: {path}"]
    if engine := result["environment"].get("engine"):
        shown.append(
            ", ".join(f"engine.{key}={value}".lower() for key, value in engine.items() if value is not None)
        )
    if metrics:
        shown.append(table(["metric", "value"], ([name, f"{value:.5g}"] for name, value in metrics.items())))
    if result["collapsed"]:
        shown.append("The representation has collapsed: all clouds get nearly the same features.")
    return Reply(
        document if world.is_main else None,
        shown,
        then=world.leave,
        next_step=_first_use(workspace, run, record.settings["dataset"]),
        alone=run if id_alone else None,
    )


def _first_use(workspace: Workspace, run: str, dataset: str) -> list[str]:
    """Return a command that tries the encoder on the shapes that it has learnt from, if it can."""
    from ssl3d.data import describe

    with suppress(BadInput, Damaged):  # A control has no data, and that of a finished run may be gone.
        if (data := describe(workspace, dataset)).is_single:
            if len(data.classes) < 2 or "test" not in data.splits:
                return ["search", run, "FILE", "--in", dataset]
            return ["evaluate", run, "task=probe", f"dataset={dataset}"]
    return ["evaluate", run, "task=probe", "dataset=composite-1k"]
