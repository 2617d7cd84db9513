"""`ssl3d pretrain` from shards to model, and all that can happen on the way."""

import json
import shutil
import signal

import pytest
import torch
from signalling import signalled
from tiny import RUN, boxes, ending, folder_of, pretext_over, started

from ssl3d.core.errors import Stopped, WorkFailed
from ssl3d.core.notation import read_assignments
from ssl3d.core.workspace import Workspace
from ssl3d.data import InMemory
from ssl3d.runs import Folder
from ssl3d.training import EngineSettings, TrainSettings, World, perform, plan_run, train
from ssl3d.training.checkpoints import Checkpoints

BYOL = ["encoder=transformer", "pretext=byol", *RUN]
ALONE = World(0, 1, torch.device("cpu"))


def test_a_run_leaves_its_model_curves_and_picture_and_is_not_repeated(cli, workspace):
    words = [*BYOL, "train.steps=6"]
    answer = cli("pretrain", *words)
    folder = folder_of(workspace, words)
    assert (answer["path"], folder.state()) == (str(folder.path), "done")
    assert -1 < answer["loss"] < 1
    assert answer["clouds_per_second"] > 0
    assert {"lr", "grad_norm", "memory_gib", "feature_spread", "probe/knn_accuracy"} <= answer[
        "metrics"
    ].keys()
    assert [entry.step for entry in folder.log.read()] == [1, 2, 3, 4, 5, 6]
    assert (folder.pictures / "pretext.png").stat().st_size > 10_000
    assert not folder.checkpoints.exists()
    assert cli("pretrain", *words, "engine=deepspeed") == answer

    first = ending(folder)
    assert cli("pretrain", *words, "--rerun")["id"] == answer["id"]
    assert ending(folder) == ending(Folder(*workspace.root.glob("replaced/*"))) == first


def test_a_killed_run_ends_bit_for_bit_like_an_uninterrupted_one(cli, spawn, workspace):
    words = [
        *BYOL,
        "train.steps=14",
        "train.micro_batch_size=4",
        "train.checkpoint_every=2",
        "engine=deepspeed",
    ]
    folder = folder_of(workspace, words)
    for number, status in [(signal.SIGINT, 1), (signal.SIGKILL, -9)]:
        process = spawn("pretrain", *words, env=signalled(number, after_steps=5))
        out, err = process.communicate()
        assert (out, process.returncode, folder.state()) == ("", status, "stopped")
        assert "Traceback" not in err
    assert len(list(folder.checkpoints.glob("*.safetensors"))) in (2, 3)
    out, err = spawn("pretrain", *words).communicate()
    assert "Resuming at step" in err
    assert json.loads(out)["path"] == str(folder.path)

    interrupted = ending(folder)
    cli("pretrain", *words, "--rerun")
    assert ending(folder) == interrupted


@pytest.mark.parametrize("damage", ["none", "cut", "flipped", "both"])
def test_a_signal_saves_and_a_damaged_checkpoint_falls_back(cli, workspace, stop_at, damage):
    words = [*BYOL, "train.steps=9", "train.checkpoint_every=2"]
    folder = folder_of(workspace, words)
    stop_at(5, signal.SIGUSR2)
    assert "SIGUSR2" in cli("pretrain", *words, status=1)
    older, newest = sorted(folder.checkpoints.iterdir())
    assert (int(older.stem), int(newest.stem), folder.read("progress")["step"]) == (4, 5, 5)

    content = newest.read_bytes()
    flipped = content[:-9] + bytes([content[-9] ^ 1]) + content[-8:]
    newest.write_bytes({"none": content, "cut": content[:5000], "flipped": flipped, "both": b""}[damage])
    if damage == "both":
        older.write_bytes(b"")
    with folder.log.path.open("a") as log:
        log.write('{"step": 6, "time": 1')
    assert Checkpoints(folder.checkpoints, None, ALONE).newest_whole() == {"none": 5, "both": 0}.get(
        damage, 4
    )

    cli("pretrain", *words)
    resumed = ending(folder)
    cli("pretrain", *words, "--rerun")
    assert ending(folder) == resumed


def test_a_stopped_run_resumes_in_a_moved_workspace_under_another_engine(cli, workspace, stop_at, tmp_path):
    from ssl3d.training import pretrain

    words = [*BYOL, "train.steps=6"]
    stop_at(3)
    cli("pretrain", *words, "engine.zero=1", status=1)
    moved = Workspace.at(shutil.copytree(workspace.root, tmp_path / "elsewhere"))
    cli("pretrain", *words, "engine.zero=1")
    pretrain(moved, plan_run(moved, read_assignments([*words, "engine=ddp"])))
    assert ending(folder_of(moved, words)) == ending(folder_of(workspace, words))


@pytest.mark.parametrize("document", ["result", "record", "progress"])
def test_a_damaged_document_is_rebuilt_without_training_again(cli, workspace, document):
    words = [*BYOL, "train.steps=2"]
    loss = cli("pretrain", *words)["loss"]
    folder = folder_of(workspace, words)
    log = folder.log.path.read_bytes()
    folder.file(document).write_text('{"format": 1, "met')
    assert cli("pretrain", *words)["loss"] == loss
    assert (folder.state(), folder.record().id, folder.log.path.read_bytes()) == (
        "done",
        folder.path.name,
        log,
    )


def test_a_run_that_lost_its_weights_is_not_reported_as_done(cli, workspace):
    words = [*BYOL, "train.steps=2"]
    cli("pretrain", *words)
    model = folder_of(workspace, words).model
    (model / "model.safetensors").write_bytes(b"")
    assert "--rerun" in cli("pretrain", *words, status=1)
    shutil.rmtree(model)
    assert "--rerun" in cli("pretrain", *words, status=1)
    cli("pretrain", *words, "--rerun")


def test_formats_of_a_newer_version_are_refused_and_left_alone(cli, workspace, stop_at, monkeypatch):
    words = [*BYOL, "train.steps=4"]
    folder = folder_of(workspace, words)
    with monkeypatch.context() as future:
        future.setattr("ssl3d.training.checkpoints.FORMAT", 99)
        stop_at(2)
        cli("pretrain", *words, status=1)
    assert "Upgrade ssl3d" in cli("pretrain", *words, status=2)
    assert [path.suffix for path in folder.checkpoints.iterdir()] == [".safetensors"]
    folder.file("result").write_text('{"format": 2}')
    assert "Upgrade ssl3d" in cli("pretrain", *words, status=2)


def test_two_processes_never_write_one_run(cli, workspace):
    words = [*BYOL, "train.steps=2"]
    folder = folder_of(workspace, words)
    with folder.locked():
        assert "Another process" in cli("pretrain", *words, status=1)
    assert folder.state() == "planned"


def train_on(batch, folder, objective=None, **values):
    objective = objective or pretext_over("pointnet-plain", "simsiam")
    settings = TrainSettings(batch_size=4, **values)
    where = {"workspace": Workspace.at(folder.path), "folder": folder, "world": ALONE}
    train(objective, InMemory(batch), settings, engine=EngineSettings(), seed=0, **where)
    return folder.log.latest()


def test_rare_non_finite_steps_are_counted(tmp_path):
    batch = boxes(40)
    batch["points"][3] = torch.nan
    assert train_on(batch, Folder(tmp_path), steps=20)["skipped_steps"] == 2


@pytest.mark.parametrize(("spoilt", "steps"), [(40, 3), (40, 1000), (4, 1000)])
def test_persistent_non_finite_steps_fail_the_run(tmp_path, spoilt, steps):
    batch = boxes(40)
    batch["points"][:spoilt] = torch.inf
    with pytest.raises(WorkFailed, match="not finite"):
        train_on(batch, Folder(tmp_path), steps=steps)
    assert len(Folder(tmp_path).log.read()) < 6


def test_a_collapsed_representation_is_flagged(tmp_path):
    """Identical BatchNorm outputs are the collapse that a dying network shows."""
    objective = pretext_over("pointnet-plain", "simsiam")
    for name, parameter in objective.encoder.named_parameters():
        if "norm." in name:
            parameter.requires_grad_(False).fill_(name.endswith("bias"))
    folder = Folder(tmp_path)
    train_on(boxes(), folder, objective, steps=2)
    assert folder.read("progress")["collapsed"]
    train_on(boxes(), folder, steps=2)
    assert not folder.read("progress")["collapsed"]


@pytest.mark.parametrize(
    "dataset", ["simpleshape-endless", "simpleshape-20+composite-20:3", "composite-endless:2+simpleshape-20"]
)
def test_endless_and_mixed_data_train_and_resume_exactly(cli, workspace, stop_at, dataset):
    words = [
        *(word for word in BYOL if not word.startswith("dataset")),
        f"dataset={dataset}",
        "train.steps=5",
    ]
    stop_at(2)
    cli("pretrain", *words, status=1)
    cli("pretrain", *words)
    resumed = ending(folder_of(workspace, words))
    cli("pretrain", *words, "--rerun")
    assert ending(folder_of(workspace, words)) == resumed


def test_a_dataset_smaller_than_the_batch_trains(cli):
    words = [word for word in BYOL if not word.startswith("dataset")]
    assert cli("pretrain", *words, "dataset=simpleshape-3", "train.steps=2")["metrics"]["skipped_steps"] == 0


def test_running_out_of_memory_outside_of_training_says_what_to_lower(workspace):
    record = plan_run(workspace, read_assignments(BYOL))
    with pytest.raises(WorkFailed, match="Lower points"):
        perform(workspace, record, lambda *_: torch.empty(2**60, dtype=torch.uint8))
    folder = Folder.of(workspace, record)
    assert (folder.state(), folder.cause()[:13]) == ("failed", "Out of memory")


def test_a_full_disk_keeps_the_last_good_checkpoint(cli, workspace, stop_at):
    import resource

    words = [*BYOL, "train.steps=8", "train.checkpoint_every=2"]
    stop_at(3)
    cli("pretrain", *words, status=1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))  # writes fail as on a full disk
    try:
        message = cli("pretrain", *words, status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Cannot write" in message
    folder = folder_of(workspace, words)
    assert sorted(path.name[8] for path in folder.checkpoints.iterdir()) == ["2", "3"]
    cli("pretrain", *words)
    assert folder.state() == "done"


def test_a_job_that_was_given_gpus_and_sees_none_fails(cli, monkeypatch):
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "sees none" in cli("pretrain", *BYOL, status=1)


def test_bf16_keeps_weights_statistics_and_averages_in_fp32():
    losses = []
    for precision in ("bf16", "fp32", "mixed"):
        settings = TrainSettings(steps=2, batch_size=8, precision=precision)
        with started(pretext_over("transformer", "byol"), settings) as engine:
            losses.append(engine.step(0, [boxes()])["loss"].item())
            assert {value.dtype for value in engine.state().values()} == {torch.float32, torch.int64}
    assert losses[0] != losses[1] == losses[2]
    assert losses[0] == pytest.approx(losses[1], abs=0.05)


def test_a_signal_outside_the_loop_stops_at_once_and_is_no_failure(workspace):
    record = plan_run(workspace, read_assignments(BYOL))
    with pytest.raises(Stopped):
        perform(workspace, record, lambda *_: signal.raise_signal(signal.SIGTERM))
    assert Folder.of(workspace, record).state() == "planned"
