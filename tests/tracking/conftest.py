import shutil

import pytest

from ssl3d.core.workspace import Workspace


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    """Creating MLflow's tables takes seconds, so the tests copy them."""
    from ssl3d.tracking import sync

    root = tmp_path_factory.mktemp("empty")
    sync(Workspace.at(root))
    return root / "mlflow"


@pytest.fixture
def tracked(workspace, empty_store):
    """`workspace` gets a store. Returns a function from an experiment's name to its runs, by name."""
    from mlflow import MlflowClient

    shutil.copytree(empty_store, workspace.root / "mlflow")

    def runs(experiment="single runs"):
        found = runs.client.search_runs([runs.client.get_experiment_by_name(experiment).experiment_id])
        named = {run.info.run_name: run for run in found}
        assert len(named) == len(found)
        return named

    runs.client = MlflowClient(f"sqlite:///{workspace.root}/mlflow/mlflow.db")
    return runs
