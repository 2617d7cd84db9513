"""Starting from other weights, snapshots, and continuing to another budget."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from tiny import RUN, ending, folder_of

from ssl3d.core.errors import BadInput
from ssl3d.core.notation import read_assignments
from ssl3d.models import open_model
from ssl3d.runs import Folder
from ssl3d.training import TrainSettings, plan_run
from ssl3d.training.engine import Engine

QUIET = [*RUN, "monitor.every=0"]
BYOL = ["encoder=transformer", "pretext=byol", *QUIET]
HOLD = [*BYOL, "train.schedule=hold", "train.warmup_steps=2"]
PROBE = ["task=probe", "dataset=simpleshape-100", "limit=40", "--no-floor"]


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch):
    monkeypatch.setattr("ssl3d.training.pretraining._draw", lambda *_: None)


@pytest.fixture
def steps_taken(monkeypatch):
    taken, real_step = [], Engine.step

    def step(self, step, batches):
        taken.append(step + 1)
        return real_step(self, step, batches)

    monkeypatch.setattr(Engine, "step", step)
    return taken


def snapshots(folder):
    return {path.name: open_model(path).sha256 for path in folder.snapshots.iterdir()}


def test_another_budget_continues_from_the_decay_and_ends_bit_for_bit_the_same(cli, workspace, steps_taken):
    longer = [*HOLD, "train.steps=10", "train.snapshots=5"]
    shorter = [*HOLD, "train.steps=7", "train.decay=0.1"]
    alone = []
    for words in (longer, shorter):
        cli("pretrain", *words)
        alone.append(
            (ending(folder_of(workspace, words)), words is longer and snapshots(folder_of(workspace, words)))
        )
        shutil.rmtree(workspace.runs)

    cli("pretrain", *HOLD, "train.steps=8", "train.snapshots=4")
    for words, expected, steps in zip((longer, shorter), alone, ([7, 8, 9, 10], [7]), strict=True):
        steps_taken.clear()
        cli("pretrain", *words)
        folder = folder_of(workspace, words)
        assert steps_taken == steps
        assert (ending(folder), words is longer and snapshots(folder)) == expected

    for other in (["seed=1"], ["train.snapshots=9"]):  # The second would lack a snapshot of step 1.
        steps_taken.clear()
        cli("pretrain", *HOLD, "train.steps=9", *other)
        assert steps_taken[0] == 1


def test_the_hold_schedule():
    train = TrainSettings(steps=10, schedule="hold", warmup_steps=2, decay=0.4, lr=1, final_lr=0)
    assert [train.learning_rate(step) for step in range(10)] == [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]
    assert [train.progress(steps) for steps in (1, 6, 8, 10)] == [0, 0, 0.5, 1]
    for values, cause in [
        ({"schedule": "hold", "warmup": 0.5}, "warmup_steps=N"),
        ({"decay": 0.5}, "need train.schedule=hold"),
        ({"schedule": "hold"}, "within the 200 steps"),
    ]:
        with pytest.raises(BadInput, match=cause):
            TrainSettings.from_recipe({}, {"steps": 100, **values}).resolved(None)


def test_snapshots_and_checkpoints_are_models_and_outlast_a_resume(cli, workspace, stop_at):
    words = [*BYOL, "train.steps=6"]
    run = cli("pretrain", *words, "train.snapshots=6")["id"]
    folder = folder_of(workspace, words)
    assert folder.path.name == run
    expected = snapshots(folder)
    assert len(set(expected.values())) == 5
    shutil.rmtree(folder.path)

    stop_at(3)
    cli("pretrain", *words, "train.snapshots=3", status=1)
    assert open_model(f"{run[:6]}@latest", workspace).sha256 == expected["3"]
    scored = cli("evaluate", f"{run}@3", *PROBE)
    assert scored["name"].endswith("@3")
    assert "twin" in scored["baselines"]
    cli("pretrain", *words, "train.snapshots=3")
    assert snapshots(folder) == {step: expected[step] for step in "234"}
    assert Folder(Path(scored["path"])).result()
    assert open_model(f"{run}@6", workspace).folder == folder.model
    with pytest.raises(BadInput, match="Its steps are: 2, 3, 4, 6"):
        open_model(f"{run}@5", workspace)


def test_a_run_starts_from_a_model_and_then_stands_alone(cli, workspace, tmp_path, monkeypatch):
    first = cli("pretrain", "encoder=transformer", "pretext=mae", *QUIET, "train.steps=2", "seed=3")["id"]
    cli("export", first, "--out", str(out := tmp_path / "exported"))
    words = ["pretext=byol", *QUIET, "train.steps=3"]
    folder = folder_of(workspace, [*words, f"init={out}"])
    assert folder == folder_of(workspace, [*words, f"init={first[:5]}"])
    assert folder != folder_of(workspace, [*words, "encoder=transformer", "encoder.pooling=mean"])
    for wrong, cause in [("encoder=dgcnn", "not a dgcnn"), ("encoder.heads=4", "encoder.heads=2, not 4")]:
        with pytest.raises(BadInput, match=cause):
            folder_of(workspace, [*words, f"init={out}", wrong])

    start, real_step, checked = dict(open_model(out).encoder().named_parameters()), Engine.step, []

    def step(self, step, batches):
        for network in (self.objective.encoder, self.objective.target.network[0]) if step == 0 else ():
            checked.append(all(torch.equal(x, start[name]) for name, x in network.named_parameters()))
        return real_step(self, step, batches)

    monkeypatch.setattr(Engine, "step", step)
    cli("pretrain", *words, f"init={out}")
    assert checked == [True, True]

    shutil.rmtree(out)
    shutil.rmtree(folder.twin)
    assert "twin" in cli("evaluate", folder.path.name, *PROBE)["baselines"]
    for model, is_same in ((folder.twin, True), (folder.model, False)):
        named = open_model(model).encoder().named_parameters()
        assert all(torch.equal(x, start[name]) for name, x in named) == is_same


def test_a_model_from_outside_becomes_a_run_when_it_is_evaluated(cli, workspace):
    outside = Path(__file__).parents[1] / "released" / "0.1.0" / "exported"
    scored = cli("evaluate", str(outside), *PROBE)
    (run,) = cli("status")["runs"]
    assert run["name"].endswith("/given/exported/0")
    assert [x["id"] for x in run["evaluations"]] == [scored["id"]]
    assert "seen_shapes" not in scored
    assert (
        open_model(run["id"], workspace).sha256 == json.loads((outside / "model.json").read_text())["sha256"]
    )


def test_a_snapshot_of_a_run_that_learns_nothing_equals_its_twin(cli, workspace):
    words = [*BYOL, "train.steps=4", "train.snapshots=2", "train.lr=1e-30"]
    scored = cli("evaluate", cli("pretrain", *words)["id"] + "@2", *PROBE)
    folder = folder_of(workspace, words)
    weights = open_model(folder.snapshot(2)).weights
    torch.testing.assert_close(open_model(folder.twin_at(2)).weights, weights)
    assert scored["baselines"]["twin"] == scored["metrics"]
    with pytest.raises(AssertionError):
        torch.testing.assert_close(open_model(folder.twin).weights, weights)


@pytest.mark.parametrize("is_folder", [True, False])
def test_the_same_command_resumes_and_repeats_a_run_whose_start_is_gone(
    cli, workspace, tmp_path, monkeypatch, stop_at, steps_taken, is_folder
):
    monkeypatch.chdir(tmp_path)
    first = cli("pretrain", "encoder=pointnet-plain", "pretext=none", "encoder.preset=tiny")["id"]
    cli("export", first, "--out", "published")
    words = [f"init={'published' if is_folder else first[:6]}", "pretext=byol", *QUIET, "train.steps=3"]
    run = plan_run(workspace, read_assignments(words))
    (folder := Folder.of(workspace, run)).declare(run)
    with folder.locked():  # It has no copy yet.
        assert is_folder or "queued or running" in cli("clean", "--run", first, status=2)
    stop_at(2)
    cli("pretrain", *words, status=1)
    shutil.rmtree("published")
    cli("clean", "--run", first)

    steps_taken.clear()
    assert cli("pretrain", *words)["id"] == run.id
    assert steps_taken == [3]
    stop_at(99)
    expected = ending(folder)
    cli("pretrain", *words, "--rerun")
    assert ending(folder) == expected
    assert "Unknown" in cli("pretrain", *words[1:], "init=unpublished", status=2)


def test_shapes_that_a_classifier_has_learnt_count_as_seen(cli):
    control = cli("pretrain", "encoder=pointnet-plain", "pretext=none", "encoder.preset=tiny")["id"]
    tuning = ["task=finetune", "dataset=simpleshape-100", "train.steps=1", "train.batch_size=4", "votes=0"]
    for split, seen in (("all", 20), ("test", None)):
        classifier = cli("evaluate", control, *tuning, f"split={split}")["id"]
        later = cli("pretrain", f"init={classifier}", "pretext=byol", *QUIET, "train.steps=1")["id"]
        for model in (classifier, later):
            assert cli("evaluate", model, *PROBE).get("seen_shapes") == seen
