import os
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
from made_up import PNG, add_ablation, add_evaluation, add_run, finish, log_steps

from ssl3d.core.workspace import Workspace
from ssl3d.tracking import ledger, sync

NAME = "pointnet/mae/simpleshape-10k/0"
SVM = "modelnet40/probe/svm_accuracy"


def history(tracked, run, key="loss"):
    return sorted((x.step, x.value) for x in tracked.client.get_metric_history(run.info.run_id, key))


def rows(workspace, query):
    with closing(sqlite3.connect(workspace.root / "mlflow" / "mlflow.db")) as database:
        return database.execute(query).fetchall()


def everything(workspace):
    tables = ("runs", "metrics", "latest_metrics", "params", "tags")
    return {table: set(rows(workspace, f"SELECT * FROM {table}")) for table in tables}


def test_a_run_carries_its_settings_curves_scores_and_pictures(workspace, tracked, cli):
    folder = add_run(workspace, collapsed=True)
    add_evaluation(folder, 0.9, picture=True)
    log_steps(add_evaluation(folder, {"accuracy": 0.8}, "modelnet40/finetune"), [1, 2])
    add_ablation(workspace, "study", [folder])

    assert cli("sync")["tracking_uri"] == tracked.client.tracking_uri
    run = tracked("study")[NAME]
    expected = {
        "encoder": "pointnet",
        "pretext": "mae",
        "seed": "0",
        "encoder.width": "64",
        "train.lr": "0.001",
    }
    assert expected.items() <= run.data.params.items()
    assert (run.data.metrics[SVM], run.data.metrics["modelnet40/finetune/accuracy"]) == (0.9, 0.8)
    assert history(tracked, run) == [(1, 1), (2, 1 / 2), (3, 1 / 3)]
    assert history(tracked, run, "modelnet40/finetune/train/loss") == [(1, 1), (2, 1 / 2)]
    assert (run.info.status, run.data.tags["ssl3d.collapsed"]) == ("FINISHED", "true")
    picture = tracked.client.download_artifacts(run.info.run_id, "modelnet40/probe/tsne.png")
    assert Path(picture).read_bytes() == PNG


def test_runs_follow_their_ablations(workspace, tracked):
    shared, own = add_run(workspace, "none"), add_run(workspace)
    add_ablation(workspace, "first", [shared])
    sync(workspace)
    assert list(tracked()) == [NAME]

    add_ablation(workspace, "second", [shared, own])
    sync(workspace)
    assert [len(tracked(name)) for name in ("first", "second", "single runs")] == [1, 2, 0]

    shutil.rmtree(own.path)
    sync(workspace)
    assert NAME in tracked("second")


def test_syncing_again_adds_nothing_even_without_the_ledger(workspace, tracked, monkeypatch):
    for seed in range(5):
        add_evaluation(add_run(workspace, seed=seed), 0.9)
    assert sync(workspace).updated == 5
    before = everything(workspace)

    with monkeypatch.context() as patch:
        patch.setattr("ssl3d.tracking.syncing.read_histories", None)  # it must not even read them
        assert sync(workspace).updated == 0
    monkeypatch.setattr(ledger, "PAGE", 2)
    for path in (workspace.root / "mlflow" / "sent").iterdir():
        path.write_text("{")
    assert sync(workspace).updated == 0
    assert everything(workspace) == before


def test_a_run_is_followed_through_a_failure_and_a_resume(workspace, tracked):
    folder = add_run(workspace, steps=0, done=False)
    sync(workspace)
    assert tracked() == {}

    with folder.locked():
        log_steps(folder, [1, 2, 3])
        sync(workspace)
    first = tracked()[NAME]
    assert first.info.status == "RUNNING"
    sync(workspace)
    assert tracked()[NAME].info.status == "SCHEDULED"

    folder.write("failure", {"cause": "Out of memory."})
    sync(workspace)
    assert tracked()[NAME].info.status == "FAILED"
    assert "Out of memory." in tracked()[NAME].data.tags["ssl3d.failure"]

    folder.file("failure").unlink()
    folder.log.rewind(1).close()
    sync(workspace)
    log_steps(folder, [2, 3, 4])
    finish(folder, folder.log.latest())
    sync(workspace)
    last = tracked()[NAME]
    assert (last.info.run_id, last.info.status) == (first.info.run_id, "FINISHED")
    assert [step for step, _ in history(tracked, last)] == [1, 2, 3, 4]
    assert "ssl3d.failure" not in last.data.tags


@pytest.mark.parametrize("pretext", ["mae", "none"])
def test_a_rerun_leaves_no_old_number_but_keeps_users_notes(workspace, tracked, pretext):
    folder = add_run(workspace, pretext)
    add_evaluation(folder, 0.9)
    sync(workspace)
    (old,) = tracked().values()
    tracked.client.set_tag(old.info.run_id, "verdict", "promising")

    folder.set_aside(workspace)
    add_run(workspace, pretext, steps=2)
    sync(workspace)
    (new,) = tracked().values()
    assert SVM not in new.data.metrics
    assert len(history(tracked, new)) == (2 if pretext == "mae" else 0)
    assert new.data.tags["verdict"] == "promising"


def test_changed_settings_and_scores_are_shown_as_they_are_now(workspace, tracked):
    folder = add_run(workspace, done=False)
    add_evaluation(folder, 0.9)
    sync(workspace)
    add_run(workspace, steps=0, unhashed={"train.graph": False})
    sync(workspace)
    assert tracked()[NAME].data.params["train.graph"] == "false"
    add_evaluation(folder, 0.75)
    sync(workspace)
    assert history(tracked, tracked()[NAME], SVM) == [(0, 0.75)]


def test_a_long_curve_is_thinned_but_keeps_its_ends(workspace):
    from ssl3d.tracking.histories import read_histories

    (part,) = read_histories(add_run(workspace, steps=1000), (), [])
    steps = [point[3] for point in part.curves(after=10, most=100)[0]]
    assert (steps[0], steps[-1]) == (11, 1000)
    assert len(set(steps)) == 100


def test_names_that_mlflow_refuses_are_kept_apart(workspace, tracked):
    names = ["<script>", "[script]", "=1+1", "a/../b", "x/", "ñ" * 300]
    scores = {f"miou_{name}": index / 10 for index, name in enumerate(names)}
    add_evaluation(add_run(workspace, "none"), scores | {"undefined": float("nan")}, "parts/partseg")
    sync(workspace)
    (run,) = tracked().values()
    assert sorted(run.data.metrics.values()) == list(scores.values())


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("record.json", "{"),
        ("record.json", '{"format": 1, "id": "a", "name": "a", "settings": 3}'),
        ("result.json", ""),
        ("result.json", '{"format": 1, "metrics": 3}'),
        ("result.json", '{"format": 99}'),
        ("metrics.jsonl", "\0\0\n"),
    ],
)
def test_a_damaged_run_is_named_and_stops_no_other(workspace, tracked, cli, file, content):
    add_run(workspace)
    damaged = add_run(workspace, seed=1).path / file
    damaged.write_text(content)
    for _ in range(2):
        (problem,) = cli("sync")["problems"]
        assert str(damaged) in problem
    assert tracked()[NAME].info.status == "FINISHED"


def test_a_damaged_ablation_or_deleted_experiment_stops_no_other(workspace, tracked):
    for name in ("damaged", "deleted", "sound"):
        add_ablation(workspace, name, [add_run(workspace, steps=0)])
    sync(workspace)
    (workspace.ablations / "damaged.json").write_text("[")
    tracked.client.delete_experiment(tracked.client.get_experiment_by_name("deleted").experiment_id)
    add_evaluation(add_run(workspace, steps=0), 0.9)
    damaged, deleted = sync(workspace).problems
    assert "damaged.json" in damaged and "'deleted'" in deleted
    assert tracked("sound")[NAME].data.metrics[SVM] == 0.9


def test_a_damaged_store_is_explained(workspace, cli):
    (workspace.root / "mlflow").mkdir(parents=True)
    (workspace.root / "mlflow" / "mlflow.db").write_text("not a database" * 100)
    assert f"delete {workspace.root / 'mlflow'}" in cli("sync", status=1)


def test_a_mistyped_workspace_is_not_created(workspace, cli):
    assert "no workspace" in cli("sync", status=2)
    assert not workspace.root.exists()


def test_pictures_follow_a_moved_workspace(workspace, tracked, tmp_path):
    from mlflow import MlflowClient

    add_evaluation(add_run(workspace), 0.9, picture=True)
    sync(workspace)
    moved = Workspace.at(workspace.root.rename(tmp_path / "100%20 é? #2"))
    add_evaluation(add_run(moved, seed=1), 0.9, picture=True)
    synced = sync(moved)

    assert synced.updated == 1
    assert [path.name for path in tmp_path.iterdir()] == [moved.root.name]
    assert len(list(moved.root.glob("mlflow/artifacts/*/artifacts/modelnet40/probe/tsne.png"))) == 2
    runs = MlflowClient(synced.tracking_uri).search_runs(["1"])
    assert [x.info.artifact_uri.startswith(moved.root.as_uri()) for x in runs] == [True, True]


def test_killed_and_simultaneous_syncs_end_in_one_whole_copy(workspace, spawn):
    for seed in range(12):
        add_evaluation(add_run(workspace, seed=seed), 0.9, picture=True)
    store = workspace.root / "mlflow"
    for sign in (".writer/*/.*.partial", "artifacts/*"):  # while it creates the tables, and among the runs
        process = spawn("sync")
        while not any(path.stat().st_size for path in store.glob(sign)):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        process.kill()
        process.wait()

    assert [process.wait() for process in [spawn("sync"), spawn("sync")]] == [0, 0]
    assert rows(workspace, "SELECT status, count(*) FROM runs GROUP BY status") == [("FINISHED", 12)]
    assert rows(workspace, "SELECT count(*) FROM metrics") == [(12 * (3 * 3 + 2),)]
    assert len(list(store.rglob("*.png"))) == 12
    assert not list(store.glob(".*"))


def test_neither_torch_nor_telemetry_is_loaded():
    script = (
        "import sys, ssl3d.report, ssl3d.tracking; from mlflow.telemetry import get_telemetry_client;"
        "assert 'torch' not in sys.modules and get_telemetry_client() is None"
    )
    # MLflow turns telemetry off by itself when it sees the variables of pytest or of CI.
    subprocess.run([sys.executable, "-c", script], env={"PATH": os.environ["PATH"]}, check=True)
