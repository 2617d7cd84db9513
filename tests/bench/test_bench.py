import tempfile
from contextlib import nullcontext
from functools import partial

import compare_geometry
import pytest

from ssl3d.bench import benchmark, kernels, timing
from ssl3d.bench.cases import pretraining_cases, task_cases
from ssl3d.bench.processes import alone
from ssl3d.bench.steps import describe_case, summarise, time_step
from ssl3d.bench.throughput import time_generators, time_inference, time_loader
from ssl3d.core.errors import WorkFailed
from ssl3d.core.workspace import checked_name
from ssl3d.data import GENERATORS, open_dataset
from ssl3d.runs import LoggedStep
from ssl3d.runs.rates import site_rates
from ssl3d.training import RunSettings

TINY = {"encoder": "pointnet-plain", "encoder.preset": "tiny", "points": 64, "dataset": "composite-32"}
WORDS = [f"{key}={value}" for key, value in TINY.items()]


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(timing, "LEAST_SECONDS", 0)


def test_training_is_timed_on_the_users_dataset_and_leaves_nothing(cli, workspace, tmp_path, monkeypatch):
    open_dataset(workspace, "composite-32")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before = sorted(tmp_path.rglob("*"))
    report = cli(
        "bench", "--part", "training", *WORDS, "pretext=mae", "train.steps=20", "train.compile=false"
    )
    (row,) = report["parts"]["training"]
    assert (row["encoder"], row["pretext"], row["points"], row["steps"]) == ("pointnet-plain", "mae", 64, 20)
    assert row["counts"] and row["last_loss"] < row["first_loss"]
    assert min(row["clouds_per_second"], row["eager"], row["memory_gib"]) > 0
    assert {"hardware", "torch", "code"} <= report["environment"].keys()
    assert set(tmp_path.rglob("*")) - set(before) == {workspace.root / "rates.json"}
    assert [x.clouds_per_second for x in site_rates(workspace)] == [row["clouds_per_second"]]


def test_the_exchange_is_timed_on_two_ranks(cli, monkeypatch):
    report = cli(
        "bench", "--part", "exchange", *WORDS, "pretext.preset=tiny", "train.steps=3", "train.compile=false"
    )
    whole, halved = report["parts"]["exchange"]
    assert [(row["ranks"], row["step"], row["exchange"]) for row in (whole, halved)] == [
        (2, "module", "fp32"),
        (2, "module", "bf16"),
    ]
    assert whole["gradient_mib"] == 2 * halved["gradient_mib"]
    assert min(whole[key] for key in ("sent_mb", "scaling_efficiency", "of_plain_ddp", "share")) > 0


@pytest.mark.parametrize("task", ["finetune", "partseg"])
def test_tasks_that_train_are_timed(workspace, task):
    (case,) = task_cases(task, TINY | {"train.steps": 3}, gpu=False)
    assert time_step(workspace, case)["clouds_per_second"] > 0


def test_a_compiled_step_is_followed_by_an_eager_one(workspace, monkeypatch):
    compiled = []
    monkeypatch.setattr("torch.compile", lambda forward, **options: compiled.append(forward) or forward)
    (case,) = pretraining_cases("training", TINY | {"train.steps": 3, "train.compile": True}, gpu=False)
    row = time_step(workspace, case)
    assert len(compiled) == 1 and row["speed_up"] == row["clouds_per_second"] / row["eager"] != 1


def test_a_gpu_compiles_and_times_one_network_at_a_time(workspace, monkeypatch):
    started = []

    class Process(nullcontext):
        """Fails at once. Until it is waited for, it counts as running."""

        returncode = None

        def __init__(self, *_, **__):
            super().__init__(self)
            assert all(process.returncode for process in started)
            started.append(self)

        def wait(self):
            self.returncode = 1

        terminate = wait

    monkeypatch.setattr(benchmark, "visible_gpus", lambda: ["0"])
    measure = benchmark._plan("training", workspace, {})
    monkeypatch.setattr("subprocess.Popen", Process)
    assert len(measure()) == len(started) > 1


def test_a_gpu_gets_every_family_compiled_with_whole_views(workspace):
    cases = pretraining_cases("training", {}, gpu=True)
    rows = [describe_case(workspace, case) for case in cases]
    assert [(row["pretext"], row["encoder"]) for row in rows[:1]] == [("mae", "transformer")]
    assert [(row["encoder"], row["mask"]) for row in rows if row["pretext"] == "byol"] == [
        ("transformer", "dropout"),
        ("transformer", "token"),
        *(
            (name, "dropout")
            for name in ("pointnet", "pointnet-plain", "dgcnn", "pointmlp", "pointmlp-elite")
        ),
    ]
    assert {(row["points"], row["batch"]) for row in rows} == {(1024, 128)}
    assert all(case.train(workspace).compile for case in cases)


@pytest.mark.parametrize("gpu", [False, True])
def test_every_other_default_can_be_planned(workspace, gpu):
    masks = {describe_case(workspace, case)["mask"] for case in pretraining_cases("views", {}, gpu)}
    assert masks == {"patch"}
    cases = (
        pretraining_cases("methods", {}, gpu)
        + task_cases("finetune", {}, gpu)
        + task_cases("partseg", {}, gpu)
    )
    assert {describe_case(workspace, case)["batch"] for case in cases} == ({128, 32, 16} if gpu else {8})


@pytest.mark.parametrize(
    ("losses", "skipped", "counts"),
    [([3, 2, 1], 0, True), ([1, 1, 1], 0, False), ([1, 2, 3], 0, False), ([3, 2, 1], 1, False)],
)
def test_a_rate_leaves_out_the_warm_up_and_counts_only_if_the_loss_falls(losses, skipped, counts):
    entries = [
        LoggedStep(0, 0, {"loss": loss, "clouds_per_second": rate, "memory_gib": 1, "skipped_steps": skipped})
        for loss, rate in zip(losses, [1, 30, 60], strict=True)
    ]
    row = summarise(entries)
    assert (row["clouds_per_second"], row["counts"]) == (pytest.approx(40), counts)


def test_kernels_are_timed_beside_their_best_peer(monkeypatch):
    monkeypatch.setattr(kernels, "SAMPLINGS", [(256, 8)])
    monkeypatch.setattr(kernels, "SEARCHES", [(256, 8, 4, 3), (64, 8, 4, 16)])
    sampling, _, _ = kernels.time_kernels()
    _, _, wide = map(compare_geometry.compare, kernels.searches())
    assert sampling["kernel"] == "farthest 8 of 256" and sampling["ms"] > 0
    assert wide["speed_up"] == wide["cdist+topk_ms"] / wide["ms"]


def test_inference_the_loader_and_the_generators_have_rates(workspace):
    generators = time_generators()
    assert {row["generator"] for row in generators} == set(GENERATORS)
    inference = time_inference([RunSettings.read(TINY | {"pretext": "none"})])
    assert all(
        row["clouds_per_second"] > 0
        for row in generators + inference + time_loader(workspace, "simpleshape-256")
    )


def test_work_in_other_processes_gives_its_effects_and_its_errors(tmp_path):
    assert alone(partial((tmp_path / "a").write_text, "text")) == 4
    assert (tmp_path / "a").read_text() == "text"
    with pytest.raises(WorkFailed, match="cannot name a run"):
        alone(partial(checked_name, "a run", ""))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--part", "geometri"], "Did you mean 'geometry'"),
        (["encoder=dgcn"], "Did you mean 'dgcnn'"),
        (["--part", "geometry", "trian.steps=4"], "Did you mean 'train"),
        (["pretext=none"], "no step to time"),
        (["train.steps=1"], "2 or more"),
        (["train.steps=many"], "train.steps"),
        (["train.log_every=500"], "Lower train.log_every"),
        (["--part", "loader", "dataset=nowhere"], "nowhere"),
    ],
)
def test_bad_input_is_refused_before_any_work(cli, words, message):
    error = cli("bench", *words, status=2)
    assert message in error and "Timing" not in error


@pytest.mark.gpu
def test_the_graphed_step_is_timed_beside_the_eager_one(workspace):
    (case,) = pretraining_cases("training", TINY | {"pretext": "mae", "train.compile": False}, gpu=True)
    row = time_step(workspace, case)
    assert row["counts"] and row["eager"] != row["clouds_per_second"]
