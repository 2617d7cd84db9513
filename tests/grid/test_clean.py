"""`ssl3d clean`, on folders as jobs leave them."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest
from made_up import add_ablation, add_evaluation, add_run

from ssl3d.core.files import write_document
from ssl3d.core.heartbeat import heartbeat
from ssl3d.core.locks import locked
from ssl3d.grid.jobs.submissions import Submission
from ssl3d.runs.ablations import ablation_names

KINDS = "caches", "drafts", "replaced", "jobs"


def put(path, size=1000):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(size))
    return path


def files(folder):
    return {path for path in folder.rglob("*") if path.is_file()}


def add_dataset(folder):
    return put(folder / "manifest.json", 10).parent, put(folder / "train-000000.tar", 5000)


def add_job(workspace, kind, *folders):
    submission = Submission.new(workspace, kind, [[folder.path.name for folder in folders]])
    submission.write()
    put(submission.log(0))
    return submission


@contextmanager
def queued(workspace, *folders):
    submission = add_job(workspace, "local", *folders)
    write_document(submission.states, {"queued": [0], "running": []}, version=1)
    heartbeat.write(submission.launcher_beat)
    yield submission
    submission.launcher_beat.unlink()


@pytest.fixture(autouse=True)
def without_slurm(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))


@pytest.fixture
def run(workspace):
    add_dataset(workspace.datasets / "simpleshape-10k")
    run = add_run(workspace)
    add_evaluation(run, 0.5)
    add_ablation(workspace, "study", [run])
    return run


@pytest.fixture
def litter(workspace, run):
    root = workspace.root
    return {
        "caches": {put(root / "cache/features/3/a.f32"), put(root / "cache/compiled/b/c")},
        "drafts": {
            put(root / "datasets/.drafts/scans/packed/train-000000.tar"),
            put(root / "doctor/0123abcd/runs/x/record.json"),
            put(run.path / ".writer/dead/.0a.partial"),
            put(root / "runs/.0b.removed/model/model.json"),
        },
        "replaced": {put(root / "replaced/abc-17/result.json")},
        "jobs": {*files(add_job(workspace, "pretrain", run).path), put(root / "jobs/code/0.2/ssl3d/a.py")},
    }


def test_alone_it_only_shows_what_takes_the_space(cli, workspace, litter):
    before = files(workspace.root)
    shown = cli("clean")
    sizes = {row["what"]: (row["removable_bytes"], row["how"]) for row in shown["parts"]}
    assert sizes["dataset simpleshape-10k"] == (5010, "--dataset simpleshape-10k")
    assert sizes["caches"] == (2000, "caches") and sizes["study study"][1] == "--ablation study"
    assert shown["total"] == {
        "bytes": sum(path.stat().st_size for path in before),
        "files": 1 + len(list(workspace.root.rglob("*"))),
    }
    assert cli("clean", *KINDS, "--ablation", "study", "--dry-run")["bytes"] > 8000
    assert files(workspace.root) == before


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_takes_its_own_files_and_no_result(cli, workspace, run, litter, kind):
    stopped = add_run(workspace, seed=1, done=False)
    put(stopped.checkpoints / "000000002.safetensors")
    put(workspace.root / "doctor/report-1.txt")
    before, size = files(workspace.root), sum(path.stat().st_size for path in litter[kind])
    assert cli("clean", kind)["bytes"] == size
    assert files(workspace.root) == before - litter[kind]


def test_what_a_lock_or_a_queued_job_uses_stays(cli, workspace, run, litter):
    waiting = add_evaluation(run, None, "scans/finetune")
    add_dataset(workspace.datasets / "scans")
    for using in (waiting.locked(), queued(workspace, waiting)):
        with using as held, locked(workspace.datasets / ".drafts" / "scans"):
            with locked(workspace.root / "doctor/0123abcd"):
                assert cli("clean", "caches", "drafts", "jobs")["kept"]
            assert all(path.exists() for path in litter["caches"])
            assert sum(path.exists() for path in litter["drafts"]) == 3
            assert "queued or running" in cli("clean", "replaced", "--ablation", "study", status=2)
            for name in ("scans", "simpleshape-10k"):  # The twin and the check for leaks read the second.
                assert "in use" in cli("clean", "replaced", "--dataset", name, status=2)
    assert held.path.exists() and all(path.exists() for path in litter["replaced"])
    shutil.rmtree(run.path / ".writer")  # A silent lock would be watched for a while.
    assert len(cli("clean", "--dataset", "scans", "--ablation", "study")["removed"]) == 2


def test_a_mixtures_members_are_in_use(cli, workspace, run):
    with add_run(workspace, dataset="other:2+simpleshape-10k", done=False).locked():
        assert "in use" in cli("clean", "--dataset", "simpleshape-10k", status=2)


def test_without_an_answer_from_slurm_its_unfinished_jobs_may_be_queued(cli, workspace, litter):
    job = add_job(workspace, "pretrain", add_run(workspace, seed=1, done=False))
    assert len(cli("clean", "caches", "jobs")["removed"]) == 1
    assert job.path.exists() and (workspace.root / "jobs/code/0.2").exists()


def test_the_log_of_the_last_attempt_at_unfinished_work_stays(cli, workspace):
    failed = add_run(workspace, done=False)
    first, last = (add_job(workspace, "local", failed) for _ in range(2))
    cli("clean", "jobs")
    assert last.log(0).exists() and not first.path.exists()


def test_a_study_takes_only_what_is_its_alone(cli, workspace, run):
    control, by_hand = add_run(workspace, "none"), add_run(workspace, "byol")
    shared = add_evaluation(control, 0.4)
    add_ablation(workspace, "other", [control])
    own = add_evaluation(control, 0.4, "modelnet40/retrieval")
    add_ablation(workspace, "study", [run, control, by_hand])
    unasked = add_evaluation(by_hand, 0.9, "scans/finetune")
    report = put(workspace.root / "reports/study/report.html")

    assert "ssl3d forget" in cli("clean", "--run", run.path.name, status=2)
    cli("clean", "--ablation", "study")
    assert not (run.path.exists() or own.path.exists() or report.exists())
    assert (
        shared.result() and control.result() and unasked.result() and ablation_names(workspace) == ["other"]
    )
    cli("clean", "--run", by_hand.path.name[:6])
    assert [path.name for path in workspace.runs.iterdir()] == [control.path.name]


def test_a_damaged_listing_might_share_any_run(cli, workspace, run):
    put(workspace.ablations / "other.json")
    assert "damaged" in cli("clean", "--ablation", "study", status=1)
    assert run.result()


def test_no_link_is_followed_and_no_shared_dataset_is_touched(cli, workspace, run, tmp_path, monkeypatch):
    outside = tmp_path / "outside"
    add_dataset(outside / "datasets/shared")
    put(outside / "cache/features/a")
    monkeypatch.setenv("SSL3D_DATASETS", str(outside / "datasets"))
    workspace.cache.symlink_to(outside / "cache")
    (run.path / "link").symlink_to(outside)
    (workspace.datasets / "linked").symlink_to(outside / "datasets/shared")
    (workspace.datasets / "alias").symlink_to("simpleshape-10k")
    put(add_dataset(workspace.datasets / "mine")[0] / "notes.txt")
    before = files(outside)

    refusals = {"shared": "SSL3D_DATASETS", "simpleshape-10k": "'alias'", "mine": "notes.txt"}
    for name, reason in (refusals | {"../runs": "cannot name", "mien": "Did you mean"}).items():
        assert reason in cli("clean", "--dataset", name, status=2)
    reply = cli("clean", "caches", "--dataset", "linked", "--ablation", "study")
    assert len(reply["removed"]) == 2 and "symbolic link" in reply["kept"][0]["reason"]
    assert files(outside) == before


def test_a_folder_that_is_no_workspace_is_left_alone(cli, workspace):
    own = put(workspace.cache / "thesis.tex")
    assert "no workspace" in cli("clean", "caches", status=2) and own.exists()
    workspace.runs.mkdir()
    assert "Did you mean 'caches'" in cli("clean", "cache", status=2)


def test_it_works_on_a_full_disk(cli, workspace):
    workspace.root.mkdir()
    mount = ["/bin/mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", workspace.root]
    if subprocess.run(mount, capture_output=True).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the right to mount a tmpfs")
    try:
        add_ablation(workspace, "study", [run := add_run(workspace)])
        put(run.path / "filler", shutil.disk_usage(workspace.root).free)
        assert cli("clean", "--ablation", "study")["bytes"] > 900_000 and not ablation_names(workspace)
    finally:
        subprocess.run(["/bin/umount", "--lazy", workspace.root], check=True)
