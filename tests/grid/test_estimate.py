"""What a dry run expects, and what `status` and the report say that the work has taken."""

import signal
import subprocess
import sys

import pytest
import torch
from made_up import add_ablation, add_evaluation, add_run, finish

from ssl3d.core.files import write_document
from ssl3d.encoders import ENCODERS, Encoder, EncoderSettings, Encoding, Level
from ssl3d.grid.plan.ablation import Ablation
from ssl3d.grid.plan.estimate import estimate, estimate_lines
from ssl3d.grid.plan.operations import Workload, count_operations
from ssl3d.grid.plan.plan import Plan
from ssl3d.grid.plan.remaining import jobs_left
from ssl3d.grid.watch.table import hours_lines
from ssl3d.report import write_report
from ssl3d.runs import Folder
from ssl3d.runs.device_time import device_seconds
from ssl3d.runs.rates import Rate, keep_rates
from ssl3d.training import RunSettings, perform

GRID = {"encoder": "transformer", "pretext": "mae", "dataset": "simpleshape-endless", "train.steps": 28_125}
"""At a batch of 128 that is 3.6 million clouds, or an hour at 1,000 a second."""


def planned(workspace, **changes):
    return Plan(workspace, Ablation.parse({"name": "a"} | GRID | changes, {}, {}))


def cost(workspace, on_gpu=True, **changes):
    plan = planned(workspace, **changes)
    return estimate(plan, jobs_left(plan, (), afresh=()), on_gpu=on_gpu)


def declared(workspace, **changes):
    (record,) = planned(workspace, **changes).records.values()
    (folder := Folder.of(workspace, record)).declare(record)
    return folder


def test_a_network_costs_the_same_under_any_name(workspace):
    large = ENCODERS.resolve("transformer-large").dump()
    named, overridden = (
        cost(workspace, encoder=x) for x in ("transformer-large", large | {"name": "transformer"})
    )
    usual = cost(workspace)
    assert named == overridden and named.gpu_hours > 4 * usual.gpu_hours
    assert named.disk_bytes == pytest.approx(2 * 4 * 303e6, rel=0.01)
    assert cost(workspace, pretext={"name": "mae", "depth": 24}).gpu_hours > 1.5 * usual.gpu_hours


@pytest.mark.parametrize(
    ("encoder", "target"), [("transformer", 5000), ("pointnet", 11_000), ("dgcnn", 2000), ("pointmlp", 800)]
)
def test_unmeasured_rates_are_near_the_documented_targets(encoder, target):
    run = RunSettings.read({"encoder": encoder, "pretext": "byol", "pretext.mask": "dropout", "dataset": "x"})
    assert 0.6 < target * count_operations(Workload.of(run.dump() | {"points": 1024})).h100_seconds < 1.7


class WideSettings(EncoderSettings):
    does: str = "nothing odd"

    def build(self):
        return Wide(self)


class Wide(Encoder):
    def __init__(self, settings):
        super().__init__(settings, pooled_width=500, level_widths=(500,))
        self.layer = torch.nn.Linear(3, 500)

    def forward(self, points):
        assert self.settings.does != "fail"
        if self.settings.does == "read values":
            points = points / float(points.max())
        if self.settings.does == "reshape in place":
            points = (points + 1).unsqueeze_(0)[0]
        return Encoding((features := self.layer(points)).mean(1), (Level(points, features),))


def test_a_plugin_is_counted_even_if_it_reads_values(monkeypatch, caplog):
    monkeypatch.setitem(ENCODERS._entries, "wide", (WideSettings, {}))
    monkeypatch.setattr("ssl3d.grid.plan.operations.log.handlers", [caplog.handler])
    state = torch.get_rng_state()

    def counted(does):
        run = {"encoder": {"name": "wide", "does": does}, "pretext": {}, "points": 1000}
        return count_operations(Workload.of(run).with_head(1000))

    head = 500 * 256 + 256 * 256 + 256 * 50
    for does in ("reshape in place", "nothing odd", "read values"):
        assert counted(does).flops == pytest.approx(3 * 2 * (1000 * 3 * 500 + head), rel=0.15)
        assert counted(does).weight_bytes == 4 * 4 * 500
    assert not counted("fail").flops and "leaves out wide" in caplog.text
    assert torch.equal(torch.get_rng_state(), state)


def test_the_sites_own_rates_replace_the_targets(workspace):
    target, other_target = cost(workspace), cost(workspace, pretext="jepa")
    assert (target.hardware, target.rates_from) == ("H100", [])
    toy = declared(workspace, **{"encoder.preset": "tiny", "pretext.preset": "tiny", "points": 64})
    finish(toy, {"clouds_per_second": 3000}, environment={"hardware": "V100", "ranks": 1})
    trial = declared(workspace, seed=1)
    keep_rates(workspace, [Rate.of(trial.record().settings, "CPU (x86_64, threads: 1)", 10, "bench")])
    assert cost(workspace) == target and cost(workspace, on_gpu=False).gpu_hours == pytest.approx(100)

    finish(trial, {"clouds_per_second": 2000}, environment={"hardware": "V100", "ranks": 4})
    measured, scaled = cost(workspace), cost(workspace, pretext="jepa")
    assert (measured.gpu_hours, measured.measured_share) == (pytest.approx(2), 1)
    assert scaled.gpu_hours == pytest.approx(2 * other_target.gpu_hours / target.gpu_hours)
    said = " ".join(estimate_lines(scaled._asdict() | {"waiting": []}))
    assert all(text in said for text in ("on V100", "measured here, by runs", "100% of the hours are scaled"))


def test_a_stopped_run_costs_what_is_left_at_its_own_rate(workspace):
    progress = {"step": 3, "steps": 4, "hardware": "A40", "ranks": 1, "metrics": {"clouds_per_second": 1000}}
    declared(workspace).write("progress", progress)
    assert cost(workspace).gpu_hours == pytest.approx(0.25)


def test_work_that_waits_for_its_dataset_counts(workspace):
    tuning = {"task": "finetune", "train.epochs": 10}
    ready = cost(workspace, evaluate=tuning | {"dataset": "simpleshape-9843"})
    waits = cost(workspace, evaluate=tuning | {"dataset": "modelnet40"})
    assert waits.gpu_hours == pytest.approx(ready.gpu_hours) and ready.waiting_gpu_hours == 0
    assert waits.waiting_gpu_hours == pytest.approx(ready.gpu_hours - cost(workspace).gpu_hours)
    both = cost(workspace, dataset="shapenet55", evaluate=tuning | {"dataset": "modelnet40"})
    assert (both.waiting_gpu_hours, both.files) == (pytest.approx(waits.gpu_hours), waits.files)
    assert not workspace.root.exists()


def test_hours_include_unfinished_work(workspace, cli):
    done = add_run(workspace, device_seconds={"V100": 3600, "H100": 7200})
    failed, released = add_evaluation(done, None), add_run(workspace, seed=1, done=False)
    failed.write("failure", {"cause": "Out of memory."})
    write_document(failed.path / "seconds.json", {"device_seconds": {"H100": 3 * 3600}}, version=1)
    released.write("progress", {"step": 1, "steps": 2, "metrics": {"seconds": 4 * 3600}})
    add_ablation(workspace, "study", [done, released])
    add_evaluation(done, 0.5, "not-in-the-study/probe")

    status = cli("status", "--ablation", "study")
    assert status["device_hours"] == {"H100": 5, "V100": 1, "unknown": 4}
    assert hours_lines(status["runs"])[0] == "Device time on H100: 5.0 h, of which 3.0 h in unfinished work."
    page = write_report(workspace, "study").read_text()
    assert all(f">{hours}.0 h<" in page for hours in (1, 2, 3, 4))


_KILLED = """
import os, sys, time
from pathlib import Path
from ssl3d.runs import Folder
from ssl3d.runs.device_time import device_seconds, metered
with metered(folder := Folder(Path(sys.argv[1])), "V100", 4):
    while not device_seconds(folder, {}):
        time.sleep(0.01)
    os.kill(os.getpid(), 9)
"""


def test_attempts_that_were_killed_or_failed_count_in_the_result(workspace, monkeypatch):
    def fail(*_):
        raise ValueError

    folder = declared(workspace)
    with monkeypatch.context() as patch:
        patch.setenv("SSL3D_STALL_SECONDS", "0.5")
        killed = subprocess.run([sys.executable, "-c", _KILLED, folder.path], timeout=300)
    assert killed.returncode == -signal.SIGKILL and device_seconds(folder, {})["V100"] >= 4 * 0.09
    with pytest.raises(ValueError):
        perform(workspace, folder.record(), fail)
    before = device_seconds(folder, {})
    (cpu,) = before.keys() - {"V100"}
    after = perform(workspace, folder.record(), lambda *_: {"metrics": {}})["device_seconds"]
    assert after["V100"] == before["V100"] and after[cpu] > before[cpu] > 0
    assert {path.name for path in folder.path.iterdir()} == {"record.json", "result.json"}
