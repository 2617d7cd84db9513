import shutil
from pathlib import Path

import mlflow
import numpy as np
import pytest

import ssl3d
from ssl3d.tracking import sync

RUN, NAME = "0fe9e82ef892", "pointnet-plain/byol/packed+generated/0"
CLOUDS = np.random.default_rng(0).normal(size=(3, 100, 3))


@pytest.fixture
def run(workspace, tracked):
    shutil.copytree(Path(__file__).parents[1] / "released" / "0.1.0" / "runs", workspace.runs)
    sync(workspace)
    return tracked()[NAME]


def test_a_run_leads_to_its_weights_and_holds_no_copy(workspace, run, cli, tmp_path):
    assert not list((workspace.root / "mlflow").rglob("*.safetensors"))
    weights = Path(run.data.tags["ssl3d.weights"])
    exported = Path(cli("export", run.info.run_id, "--out", tmp_path / "out")["path"])
    assert ssl3d.embed(weights, CLOUDS).features.tolist() == ssl3d.embed(exported, CLOUDS).features.tolist()


def test_an_exported_folder_is_an_mlflow_model(workspace, run, cli, tmp_path):
    words = "export", RUN, "--format", "mlflow", "--out", tmp_path / "out"
    features = mlflow.pyfunc.load_model(cli(*words)["path"]).predict(CLOUDS)
    np.testing.assert_array_equal(features, ssl3d.embed(RUN, CLOUDS, workspace=workspace).features)
    assert "not an empty folder" in cli(*words, status=2)


def test_the_registry_takes_an_encoder_once(workspace, tracked, run, cli, monkeypatch):
    registered = cli("register", run.info.run_id)
    assert registered["model_uri"] == "models:/pointnet-plain-byol-packed+generated/1"
    assert cli("register", RUN) == registered
    assert (
        tracked.client.get_model_version("pointnet-plain-byol-packed+generated", "1").run_id
        == run.info.run_id
    )

    expected = ssl3d.embed(RUN, CLOUDS, workspace=workspace).features
    shutil.rmtree(workspace.runs)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", registered["tracking_uri"])
    for uri in (registered["model_uri"], f"runs:/{run.info.run_id}/encoder"):
        np.testing.assert_array_equal(mlflow.pyfunc.load_model(uri).predict(CLOUDS), expected)


def test_a_stopped_runs_checkpoint_is_registered_by_its_step(workspace, tracked, run, cli):
    assert cli("register", "ce0c8aa38c6e@latest", "--name", "early")["model_uri"] == "models:/early/1"
    (snapshot,) = (workspace.runs / "ce0c8aa38c6e" / "snapshots").iterdir()
    assert tracked.client.get_model_version("early", "1").source.endswith(f"/encoder-{snapshot.name}")


def test_what_cannot_be_registered_is_refused(tracked, run, cli):
    assert "holds no model" in cli("register", "ce0c8aa38c6e", status=2)
    assert "is an evaluation" in cli("register", "be446b4d68c5", status=2)
    assert "cannot name" in cli("register", RUN, "--name", "a/b", status=2)
    tracked.client.delete_run(run.info.run_id)
    assert "deleted in MLflow" in cli("register", RUN, status=2)
