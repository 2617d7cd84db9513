"""Random histories of two studies that share runs, checked after every step."""

import itertools
import json
import random
import re
import shutil

import pytest
from mlflow import MlflowClient
from plugin_files import HELPER, TASK
from tiny_studies import STUDY, pack

from ssl3d import evaluation, tracking, training
from ssl3d.core.notation import flatten
from ssl3d.core.workspace import Workspace
from ssl3d.report.study import read_study
from ssl3d.runs import Folder
from ssl3d.runs.ablations import ablation_names, read_listing
from ssl3d.runs.outcomes import read_evaluations

ACTIONS = ["launch", "override", "rerun", "repack", "cancel", "edit", "sync"]
OVERRIDES = [["seed=[0,1]"], ["train.steps=3"], ["evaluate.limit=4"]]
SELECTIONS = [[], ["--only", "pretext=simsiam"], ["--only", "task=mean"]]
NOTE = "mlflow.note.content"


class History:
    """It acts as a user would, and keeps its own account of what each study must show."""

    def __init__(self, studies, plugins, seed):
        self.studies, self.plugins, self.workspace = studies, plugins, studies.workspace
        self.random, self.counter = random.Random(seed), itertools.count()
        self.world = {"source": 0, "target": 0, "users_helper": 0, "users_task": 0}
        self.last_task = {}
        """For each evaluation's name and packing, the version of the task at its last launch."""
        self.fresh, self.origins, self.notes = {}, {}, {}
        self.finished = {"a": set(), "b": set()}

    def launch(self, *words):
        study = self.random.choice("ab")
        # The dry run names the work even where the launch is cancelled.
        runs = self.studies.launch(*words, "--dry-run", name=study)["runs"]
        status = 0
        if self.studies.cancel_after is not None:
            undone = [x for run in runs for x in [run, *run["evaluations"]] if x["state"] != "done"]
            status = int(len(undone) > self.studies.cancel_after)
        self.studies.launch(*words, name=study, status=status)
        for run in runs:
            for each in run["evaluations"]:
                self.last_task[each["name"], self.world["target"]] = self.world["users_task"]
                steps = 3 if "train.steps=3" in words else 2
                if each["id"] not in self.origins or "--rerun" not in words:
                    self.expect(each, run, steps)
        return study, runs

    def expect(self, evaluated, run, steps):
        """Compute a score from nothing, in a workspace of its own."""
        asked = {key: STUDY[key] for key in ("encoder", "dataset", "points", "train", "monitor")}
        asked = flatten(asked) | {"pretext": run["pretext"], "seed": run["seed"], "train.steps": steps}
        asked |= {"pretext.preset": "tiny"}
        task = STUDY["evaluate"][0] | ({"limit": 4} if "limit" in evaluated["name"] else {})
        unread = {"source": 0, "train.steps": 0} if run["pretext"] == "none" else {}
        if (key := json.dumps([asked | self.world | unread, task])) not in self.fresh:
            empty = Workspace(self.plugins.folder.parent / f"fresh{next(self.counter)}")
            shutil.copytree(self.workspace.datasets, empty.datasets)
            record = training.plan_run(empty, asked)
            training.pretrain(empty, record)
            result = evaluation.evaluate(empty, evaluation.plan_evaluation(empty, record, task), floor=False)
            self.fresh[key] = result["metrics"]["mean"]
        origin = {"score": self.fresh[key], "run": run["id"]}
        origin |= {key: self.world[key] for key in ("target", "users_task")}
        assert self.origins.setdefault(evaluated["id"], origin) == origin

    def override(self):
        self.launch(*self.random.choice(OVERRIDES))

    def rerun(self):
        selection = self.random.choice(SELECTIONS)
        study, runs = self.launch(*selection, "--rerun")
        # Scores of earlier data or code cannot be made again, and go with the weights of a run of its own.
        if "task=mean" not in selection:
            others = {x.id for name in self.names() if name != study for x in self.listed(name)}
            retrained = {run["id"] for run in runs if not (selection and run["pretext"] == "none")} - others
            present = self.world["target"], self.world["users_task"]
            self.finished[study] -= {
                id
                for id, origin in self.origins.items()
                if origin["run"] in retrained and (origin["target"], origin["users_task"]) != present
            }

    def repack(self):
        name = self.random.choice(["source", "target"])
        self.world[name] ^= 1
        pack(self.workspace, name, self.world[name])

    def cancel(self):
        self.studies.cancel_after = self.random.randrange(3)
        self.launch(*self.random.choice([[], *OVERRIDES]))
        self.studies.cancel_after = None

    def edit(self):
        name, text = self.random.choice([("users_helper", HELPER), ("users_task", TASK)])
        self.world[name] ^= self.random.random() < 0.7
        self.plugins.edit(**{name: f"# Edit {next(self.counter)}.\n{text.format(self.world[name])}"})

    def sync(self):
        synced = tracking.sync(self.workspace, quiet=True)
        assert synced.problems == []
        client = MlflowClient(synced.tracking_uri)
        for study in self.names():
            found = client.search_runs([synced.experiments[study]]) if study in synced.experiments else []
            runs = {run.data.tags["ssl3d.id"]: run for run in found}
            assert len(runs) == len(found)
            assert runs.keys() >= {
                self.origins[id]["run"] for id in self.finished[study] & self.origins.keys()
            }
            for (name, id), note in self.notes.items():
                assert name != study or runs[id].data.tags[NOTE] == note
            for id, run in runs.items():
                (listed,) = (each for each in self.listed(study) if each.id == id)
                outcomes = read_evaluations(Folder(self.workspace.runs / id), listed.ids, []).values()
                keys = {re.sub("[(),]", "", f"{x.name}/mean"): x.record.id for x in outcomes if x.result}
                shown = {key: x for key, x in run.data.metrics.items() if key.endswith("/mean")}
                assert shown == pytest.approx({key: self.origins[id]["score"] for key, id in keys.items()})
            for id in self.random.sample(sorted(runs), min(2, len(runs))):
                self.notes[study, id] = f"note {next(self.counter)}"
                client.set_tag(runs[id].info.run_id, NOTE, self.notes[study, id])

    def names(self):
        return ablation_names(self.workspace)

    def listed(self, study):
        return read_listing(self.workspace, study).runs

    def check(self):
        for study in self.names():
            report, shown = read_study(self.workspace, study), set()
            for protocol, outcome in ((x, outcome) for x in report.protocols for outcome in x.outcomes):
                origin = self.origins[outcome.record.id]
                assert outcome.scores["mean"] == origin["score"]
                present = self.world["target"], self.last_task[protocol.name, origin["target"]]
                assert (protocol.title == protocol.name) == (
                    (origin["target"], origin["users_task"]) == present
                )
                shown.add(outcome.record.id)
            asked = {id for run in self.listed(study) for id in run.ids}
            done = {path.parent.name for path in self.workspace.runs.glob("*/*/*/result.json")}
            self.finished[study] |= asked & done
            assert self.finished[study] <= shown
            for labelled in (
                report.arms,
                [x.title for x in report.protocols],
                [x.name for x in self.listed(study)],
            ):
                assert len(set(map(str, labelled))) == len(labelled)


@pytest.mark.parametrize("seed", [0, 6])
def test_no_history_loses_a_result_or_a_note_or_shows_a_stale_score(studies, plugins, seed):
    history = History(studies, plugins, seed)
    for action in ["launch", "sync", *history.random.sample(ACTIONS * 2, 2 * len(ACTIONS)), "launch", "sync"]:
        getattr(history, action)()
        history.check()
