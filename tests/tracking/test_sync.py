import base64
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
from ssl3d.runs import find_folder
from ssl3d.runs.ablations import remove_study
from ssl3d.tracking import sync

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


def test_snapshots_scores_make_one_curve_in_whatever_order_they_come(workspace, tracked):
    folder = add_run(workspace)
    add_evaluation(folder, 0.9)
    for scores in ({}, {50: 0.8}, {25: 0.6, 75: 0.85}):
        for step, score in scores.items():
            add_evaluation(folder, score, f"modelnet40/probe@{step}", settings={"snapshot": step})
        sync(workspace)
    curve = [(25 * 128, 0.6), (50 * 128, 0.8), (75 * 128, 0.85), (100 * 128, 0.9)]
    assert history(tracked, tracked()[NAME], f"{SVM}_by_samples") == curve
    assert len(rows(workspace, "SELECT * FROM runs")) == 1


def test_a_run_carries_its_settings_curves_scores_and_pictures(workspace, tracked, cli):
    folder = add_run(workspace, collapsed=True)
    add_evaluation(folder, 0.9, picture=True)
    log_steps(add_evaluation(folder, {"accuracy": 0.8}, "modelnet40/finetune", picture=True), [1, 2])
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
    sheet = Path(tracked.client.download_artifacts(run.info.run_id, "trained.html")).read_text()
    assert "modelnet40/finetune/tsne.png" in sheet and base64.b64encode(PNG).decode() in sheet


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
    assert tracked("second")[NAME].data.tags["ssl3d.state"] == "folder deleted"

    remove_study(workspace, "first")
    sync(workspace)
    assert [len(tracked(name)) for name in ("first", "second", "single runs")] == [0, 2, 0]


def test_syncing_again_adds_nothing_even_without_the_ledger(workspace, tracked, monkeypatch):
    for seed in range(5):
        add_evaluation(add_run(workspace, seed=seed), 0.9)
    assert sync(workspace).updated == 5
    before = everything(workspace)

    with monkeypatch.context() as patch:
        patch.setattr("ssl3d.tracking.syncing.read_content", None)  # it must not even read them
        assert sync(workspace).updated == 0
    monkeypatch.setattr("ssl3d.tracking.store.RUNS_PER_PAGE", 2)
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
    assert tracked()[NAME].info.status == "KILLED"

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


def test_long_curves_are_thinned_but_keep_their_ends(workspace, tracked, monkeypatch):
    monkeypatch.setattr("ssl3d.tracking.syncing.POINTS", 1000)
    add_run(workspace, steps=1000)
    sync(workspace)
    loss, rate = ([step for step, _ in history(tracked, tracked()[NAME], key)] for key in ("loss", "lr"))
    assert (loss[0], loss[-1]) == (rate[0], rate[-1]) == (1, 1000)
    assert 10 <= len(rate) < len(loss) < 200


def test_a_failed_evaluation_fails_the_run_until_it_is_repeated(workspace, tracked):
    evaluation = add_evaluation(add_run(workspace), None)
    evaluation.write("failure", {"cause": "Out of memory."})
    sync(workspace)
    failed = tracked()[NAME]
    assert (failed.info.status, failed.data.tags["ssl3d.state"]) == ("FAILED", "done")
    assert failed.data.tags["ssl3d.failure"] == "modelnet40/probe: Out of memory."

    evaluation.forget_failure()
    finish(evaluation, {"svm_accuracy": 0.9})
    sync(workspace)
    assert (tracked()[NAME].info.status, tracked()[NAME].info.run_id) == ("FINISHED", failed.info.run_id)


def test_names_show_what_sets_runs_apart(workspace, tracked):
    add_run(workspace)
    sync(workspace)
    first = tracked()[NAME]
    add_run(workspace, hashed={"train.lr": 0.01})
    sync(workspace)
    assert set(tracked()) == {f"{NAME} train.lr=0.001", f"{NAME} train.lr=0.01"}
    assert tracked()[f"{NAME} train.lr=0.001"].info.run_id == first.info.run_id


def test_a_run_has_its_gains_its_floor_and_the_right_control(workspace, tracked):
    gain, run = "modelnet40/finetune/accuracy_gain", add_run(workspace)
    add_evaluation(run, 0.9, baselines={"twin": {"svm_accuracy": 0.5}, "surfels": {"svm_accuracy": 0.7}})
    add_evaluation(run, {"accuracy": 0.8}, "modelnet40/finetune")
    for wrong in ({"seed": 1}, {"hashed": {"encoder.width": 32}}):
        add_evaluation(add_run(workspace, "none", **wrong), {"accuracy": 0.1}, "modelnet40/finetune")
    sync(workspace)
    metrics = tracked()[NAME].data.metrics
    assert (metrics[f"{SVM}_gain"], metrics[f"{SVM}_floor"], gain in metrics) == (0.4, 0.7, False)

    control = add_run(workspace, "none")
    for scratch in (0.75, 0.5):
        add_evaluation(control, {"accuracy": scratch}, "modelnet40/finetune")
        sync(workspace)
        assert history(tracked, tracked()[NAME], gain) == [(0, 0.8 - scratch)]
    assert control.path.name in tracked()[NAME].data.tags["ssl3d.control"]


def test_a_score_on_earlier_data_moves_to_a_key_of_its_own(workspace, tracked):
    manifest = workspace.datasets / "modelnet40" / "manifest.json"
    manifest.parent.mkdir(parents=True)
    add_evaluation(add_run(workspace), 0.9, fingerprint="aaaaaa")
    for packed, key in (("aaaaaa", SVM), ("bbbbbb", "modelnet40/probe earlier data aaaaaa/svm_accuracy")):
        manifest.write_text(f'{{"format": 1, "fingerprint": "{packed}"}}')
        sync(workspace)
        assert [key for key in tracked()[NAME].data.metrics if key.endswith("svm_accuracy")] == [key]


def test_commands_take_the_run_id_even_of_a_run_that_has_changed_experiment(workspace, tracked, cli):
    folder = add_run(workspace)
    sync(workspace)
    first = tracked()[NAME].info.run_id
    add_ablation(workspace, "study", [folder])
    sync(workspace)
    assert find_folder(workspace, first) == folder
    assert cli("logs", tracked("study")[NAME].info.run_id)["id"] == folder.path.name
    assert "0" * 32 in cli("logs", "0" * 32, status=2)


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


def test_runs_follow_a_moved_workspace_with_all_that_users_did(workspace, tracked, tmp_path):
    from mlflow import MlflowClient

    add_evaluation(add_run(workspace), 0.9, picture=True)
    add_run(workspace, "byol")
    sync(workspace)
    kept, deleted = tracked()[NAME].info, tracked()[NAME.replace("mae", "byol")].info
    tracked.client.set_tag(kept.run_id, "verdict", "promising")
    tracked.client.log_text(kept.run_id, "mine", "notes.txt")
    tracked.client.delete_run(deleted.run_id)
    tracked.client.rename_experiment(kept.experiment_id, "mine")

    root = workspace.root
    for seed, place in enumerate([tmp_path / "100%20 é? #2", root], start=1):  # It moves away, and back.
        workspace = Workspace.at(workspace.root.rename(place))
        add_evaluation(add_run(workspace, seed=seed), 0.9, picture=True)
        client = MlflowClient(sync(workspace).tracking_uri)
        assert list(tmp_path.iterdir()) == [place]
        runs = client.search_runs(
            [x.experiment_id for x in client.search_experiments()], order_by=["run_name"]
        )
        assert [client.get_experiment(x.info.experiment_id).name for x in runs] == ["mine"] * (seed + 1)
        for run in runs:
            assert client.list_artifacts(run.info.run_id, "modelnet40/probe")[0].file_size == len(PNG)
        assert runs[0].data.tags["verdict"] == "promising"
        assert "notes.txt" in [x.path for x in client.list_artifacts(runs[0].info.run_id)]


def test_killed_and_simultaneous_syncs_end_in_one_whole_copy(workspace, spawn):
    for seed in range(12):
        add_evaluation(add_run(workspace, seed=seed), 0.9, picture=True)
    store = workspace.root / "mlflow"
    # It is killed while it creates the tables, among the runs, and among the pictures.
    for sign in (".writer/*/.*.partial", "sent/*.json", "artifacts/*"):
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
