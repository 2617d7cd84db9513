"""An encoder as an MLflow model: in a folder, or in the model registry. Only these copy weights."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from mlflow.exceptions import MlflowException

from ssl3d import __version__
from ssl3d.core.errors import BadInput
from ssl3d.core.files import atomically
from ssl3d.core.workspace import Workspace
from ssl3d.runs import find_folder
from ssl3d.tracking import tags
from ssl3d.tracking.experiments import Experiments
from ssl3d.tracking.store import Store
from ssl3d.tracking.syncing import sync

if TYPE_CHECKING:
    from ssl3d.models import Model

_ARTIFACT = "encoder"


class Registered(NamedTuple):
    tracking_uri: str
    model_uri: str
    """What `mlflow.pyfunc.load_model` takes."""


def export_mlflow(model: "Model", out: Path) -> Path:
    """Write a folder that `mlflow.pyfunc.load_model` loads. It holds no pickle."""
    import mlflow.pyfunc

    from ssl3d.models import export_model

    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise BadInput(f"{out} is not an empty folder. Give another with --out, or remove it.")
    with tempfile.TemporaryDirectory() as folder, atomically(out) as scratch:
        mlflow.pyfunc.save_model(
            str(scratch),
            loader_module="ssl3d.inference.pyfunc",
            data_path=str(export_model(model, Path(folder, "model"))),
            pip_requirements=[f"ssl3d>={__version__}"],
        )
    return out


def register(workspace: Workspace, run: str, name: str | None = None) -> Registered:
    """Copy an encoder to its MLflow run, and make it a version of the registered model `name`."""
    from ssl3d.models import open_model

    run, at, when = run.partition("@")
    folder = find_folder(workspace, run)
    if folder.path.parent != workspace.runs:
        raise BadInput(f"{run} is an evaluation. Give a run, or use `ssl3d export --format mlflow`.")
    model = open_model(f"{folder.path}{at}{when}", workspace)
    artifact = _ARTIFACT if model.folder == folder.model else f"{_ARTIFACT}-{model.folder.name}"
    name = (
        folder.record().name.rpartition("/")[0].replace("/", "-").replace(":", "_") if name is None else name
    )
    if not name.strip() or set(name) & set("/:@"):
        raise BadInput(f"'{name}' cannot name a registered model. Give one without '/', ':' and '@'.")
    sync(workspace)
    store = Store(workspace)
    with store.opened(), tempfile.TemporaryDirectory() as scratch:
        client, experiments = store.client, [x.experiment_id for x in Experiments(store).in_use()]
        query = f"{store.own_runs} and tags.`{tags.ID}` = '{folder.path.name}'"
        copies = sorted(store.search_runs(experiments, query), key=lambda copy: copy.info.run_id != run)
        if not copies:
            raise BadInput(f"The run {run} was deleted in MLflow. Restore it there first.")
        info = copies[0].info
        client.log_artifacts(info.run_id, str(export_mlflow(model, Path(scratch, artifact))), artifact)
        try:
            client.create_registered_model(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        source = f"{info.artifact_uri}/{artifact}"
        of_run = client.search_model_versions(f"run_id = '{info.run_id}'")
        versions = [x for x in of_run if x.name == name and str(x.source).endswith(f"/{artifact}")]
        version = versions[0] if versions else client.create_model_version(name, source, info.run_id)
    return Registered(store.shown_uri, f"models:/{name}/{version.version}")
