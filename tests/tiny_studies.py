"""Tiny studies of a user's plugins, launched within the test's own process."""

import json
from dataclasses import replace

import numpy as np

from ssl3d.data import write_dataset
from ssl3d.grid.jobs.execution import do_job
from ssl3d.grid.launch import Launched
from ssl3d.grid.local.launcher import LocalLauncher
from ssl3d.grid.plan.remaining import jobs_left
from ssl3d.report.study import read_study

STUDY = {
    "encoder": "net",
    "pretext": [{"name": "simsiam", "preset": "tiny"}, "none"],
    "dataset": "source",
    "points": 16,
    "train": {"steps": 2, "batch_size": 4},
    "monitor": {"every": 0},
    "evaluate": [{"task": "mean", "dataset": "target"}],
}


def pack(workspace, name, version):
    """Store a few random clouds under `name`, in place of any other version."""

    def clouds(split):
        random = np.random.default_rng([version, *f"{name}{split}".encode()])
        for index in range(8):
            points = random.uniform(-0.5, 0.5, (64, 3))
            yield {
                "name": f"{split}{index}",
                "points": points,
                "centre": [0, 0, 0],
                "scale": 1,
                "label": index % 2,
            }

    splits = {split: clouds(split) for split in ("train", "test")}
    return write_dataset(workspace, name, splits, classes=["a", "b"], replace=True).fingerprint


class Studies:
    """It does a launch's jobs here, since a worker's imports take far longer than they."""

    def __init__(self, workspace, cli, folder, monkeypatch):
        self.workspace, self.cli, self.file, self.cancel_after = workspace, cli, folder / "study.yaml", None
        self.file.write_text(json.dumps(STUDY))
        for name in ("source", "target"):
            pack(workspace, name, 0)

        def launch(launcher, wait):
            jobs = jobs_left(launcher.plan, (), afresh=launcher.rerun)
            launcher.enter_plan()
            parts = [replace(job, records=[record]) for job in jobs for record in job.records]
            for part in parts[: self.cancel_after]:
                do_job(launcher.workspace, part)
            return Launched(len(jobs))

        monkeypatch.setattr(LocalLauncher, "launch", launch)
        monkeypatch.setattr("ssl3d.cli.grid._publish", lambda *_: [])
        monkeypatch.setattr("ssl3d.core.pictures.draw_clouds", lambda *_: None)

    def launch(self, *words, name="study", status=0):
        return self.cli(
            "grid", "--ablation", self.file, "--launcher=local", f"name={name}", *words, status=status
        )

    def scores(self, name="study"):
        """The report's scores, by evaluation, arm and seed."""
        return {
            (protocol.title, str(arm), seed): outcome.scores["mean"]
            for protocol in read_study(self.workspace, name).protocols
            for arm, seeds in protocol.done.items()
            for seed, outcome in seeds.items()
        }

    def results(self):
        """Each stored result, by id. One that was made again differs at least in its seconds."""
        return {path.parent.name: path.read_text() for path in self.workspace.runs.rglob("result.json")}
