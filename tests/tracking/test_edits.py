"""What a user renames, tags, annotates or deletes in MLflow stays so."""

import lzma
import shutil
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
from made_up import add_ablation, add_evaluation, add_run
from mlflow import MlflowClient

from ssl3d.runs import find_folder
from ssl3d.runs.ablations import read_listing, remove_study, write_listing
from ssl3d.tracking import sync
from ssl3d.tracking.ranking import ranking_page
from ssl3d.tracking.store import Store

NAME = "pointnet/mae/simpleshape-10k/0"
SVM = "modelnet40/probe/svm_accuracy"
NOTE = "mlflow.note.content"


def annotate(client, run):
    client.update_run(run.info.run_id, name="the good one")
    client.set_tag(run.info.run_id, NOTE, "Try it for longer.")
    client.set_tag(run.info.run_id, "verdict", "promising")
    client.delete_tag(run.info.run_id, "ssl3d.hardware")


def assert_annotated(runs):
    tags = runs["the good one"].data.tags
    assert (tags[NOTE], tags["verdict"], "ssl3d.hardware" in tags) == (
        "Try it for longer.",
        "promising",
        False,
    )
    assert not any(name.startswith(NAME) and "0.01" not in name for name in runs)


def test_an_outdated_run_says_so_and_comes_last_whatever_it_is_called(workspace, tracked):
    old, new = add_run(workspace), add_run(workspace, "byol")
    add_evaluation(old, 0.9)
    add_evaluation(new, 0.5)
    add_ablation(workspace, "study", [old, new])
    sync(workspace)
    annotate(tracked.client, tracked("study")[NAME])
    for is_outdated in (True, False):
        listing = read_listing(workspace, "study")
        listing.runs[0].outdated = is_outdated
        write_listing(workspace, listing)
        sync(workspace)
        page = ranking_page(Store(workspace), "/", {})
        assert ("outdated" in page) == (page.index("/byol/") < page.index("the good one")) == is_outdated


def test_edits_outlive_changes_reruns_and_moves_between_experiments(workspace, tracked):
    folder = add_run(workspace)
    sync(workspace)
    annotate(tracked.client, tracked()[NAME])

    add_evaluation(folder, 0.9)
    add_run(workspace, hashed={"train.lr": 0.01})  # Our own name for it changes.
    sync(workspace)
    assert_annotated(tracked())

    add_ablation(workspace, "study", [folder])
    sync(workspace)
    assert_annotated(tracked("study"))
    assert "the good one" not in tracked()

    folder.set_aside(workspace)
    add_evaluation(add_run(workspace), 0.5)
    shutil.rmtree(workspace.root / "mlflow" / "sent")
    sync(workspace)
    assert_annotated(tracked("study"))

    remove_study(workspace, "study")
    sync(workspace)
    assert_annotated(tracked())
    assert (tracked()["the good one"].data.metrics[SVM], tracked("study")) == (0.5, {})


def test_notes_on_two_copies_of_a_run_are_joined(workspace, tracked):
    folder = add_run(workspace)
    for study in ("first", "second"):
        add_ablation(workspace, study, [folder])
        sync(workspace)
        for key in (NOTE, "verdict"):
            tracked.client.set_tag(tracked(study)[NAME].info.run_id, key, f"{study} thought")
    remove_study(workspace, "first")
    sync(workspace)
    tags = tracked("second")[NAME].data.tags
    assert set(tags[NOTE].split("\n\n")) == {"second thought", "first thought", "verdict: first thought"}
    assert tags["verdict"] == "second thought"


def test_a_run_with_notes_stays_until_another_can_take_them(workspace, tracked):
    runs = [add_run(workspace), add_run(workspace, seed=1)]
    add_ablation(workspace, "study", runs)
    sync(workspace)
    annotate(tracked.client, tracked("study")[NAME])
    remove_study(workspace, "study")
    shutil.rmtree(workspace.runs)
    sync(workspace)
    assert list(tracked("study")) == ["the good one"]

    add_run(workspace)
    sync(workspace)
    assert_annotated(tracked())
    assert tracked("study") == {}


@pytest.mark.parametrize("call", ["create_run", "log_batch", "set_terminated", "set_tag", "delete_run"])
def test_a_sync_that_is_cut_off_while_it_replaces_a_run_loses_nothing(workspace, tracked, monkeypatch, call):
    folder = add_run(workspace)
    add_evaluation(folder, 0.9)
    sync(workspace)
    annotate(tracked.client, tracked()[NAME])
    add_evaluation(folder, 0.5)
    real = getattr(MlflowClient, call)

    def then_interrupt(*arguments, **options):
        real(*arguments, **options)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(MlflowClient, call, then_interrupt)
        sync(workspace)
    sync(workspace)
    assert_annotated(tracked())
    (run,) = tracked().values()
    assert [x.value for x in tracked.client.get_metric_history(run.info.run_id, SVM)] == [0.5]


def test_a_deleted_run_stays_deleted_and_catches_up_once_restored(workspace, tracked):
    folder = add_run(workspace)
    sync(workspace)
    run_id = tracked()[NAME].info.run_id
    tracked.client.delete_run(run_id)
    add_evaluation(folder, 0.9)
    sync(workspace)
    shutil.rmtree(workspace.root / "mlflow" / "sent")
    sync(workspace)
    assert tracked() == {}

    tracked.client.restore_run(run_id)
    sync(workspace)
    assert tracked()[NAME].data.metrics[SVM] == 0.9


def test_a_renamed_experiment_keeps_its_runs_even_from_a_study_of_its_new_name(workspace, tracked):
    first, second = add_run(workspace), add_run(workspace, seed=1)
    add_ablation(workspace, "study", [first])
    number = sync(workspace).experiments["study"]
    tracked.client.rename_experiment(number, "paper")
    add_ablation(workspace, "study", [first, second])
    add_ablation(workspace, "paper", [second])
    experiments = sync(workspace).experiments
    assert experiments["study"] == number and len(tracked("paper")) == 2
    assert len(tracked.client.search_runs([experiments["paper"]])) == 1
    assert tracked.client.get_experiment_by_name("study") is None


@pytest.mark.parametrize("has_moved", [False, True])
def test_a_store_of_the_released_version_keeps_its_runs_and_notes(workspace, has_moved):
    """Version 0.1.0 made the store of its test workspace, and then a run and an experiment were edited."""
    here = Path(__file__).parent
    shutil.copytree(here.parent / "released" / "0.1.0", workspace.root)
    with tarfile.open(here / "store-0.1.0.tar.xz") as archive:
        archive.extractall(workspace.root, filter="data")
    database = workspace.root / "mlflow" / "mlflow.db"
    with closing(sqlite3.connect(database)) as connection, connection:
        for table, column in (
            [] if has_moved else [("experiments", "artifact_location"), ("runs", "artifact_uri")]
        ):
            places = "file:///tmp/study", workspace.root.as_uri()
            connection.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", places)
    client = MlflowClient(f"sqlite:///{database}")

    def runs():
        names = {x.experiment_id: x.name for x in client.search_experiments()}
        return {(names[x.info.experiment_id], x.info.run_name): x for x in client.search_runs(list(names))}

    before = runs()
    assert (
        find_folder(workspace, before["first trial", "best so far"].info.run_id).path.name == "0fe9e82ef892"
    )
    assert sync(workspace).problems == []
    after = runs()
    assert after.keys() == before.keys() and len(after) == 3
    for key, run in before.items():
        assert run.data.metrics.items() <= after[key].data.metrics.items()
        assert (after[key].info.run_id != run.info.run_id) == has_moved
    best = after["first trial", "best so far"].data.tags
    assert (best[NOTE], best["verdict"]) == ("Try a longer schedule.", "keep")
    assert after["single runs", "pointnet-plain/simsiam/packed/0"].info.status == "KILLED"
    assert sync(workspace).updated == 0


def test_a_database_of_an_older_mlflow_is_upgraded(workspace):
    """MLflow 3.16.1 made it, with one run that has a note."""
    add_run(workspace)
    database = workspace.root / "mlflow" / "mlflow.db"
    database.parent.mkdir()
    database.write_bytes(lzma.decompress(Path(__file__).with_name("mlflow-3.16.db.xz").read_bytes()))
    synced = sync(workspace)
    (run,) = MlflowClient(synced.tracking_uri).search_runs(["0"])
    assert (synced.updated, run.data.tags[NOTE]) == (1, "Keep me.")
