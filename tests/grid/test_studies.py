"""A study over days: it keeps its work, and shows no result as another's."""

import csv
import shutil
from pathlib import Path

import pytest
from plugin_files import HELPER, NET, TASK
from tiny_studies import pack

from ssl3d import evaluation, training
from ssl3d.core.errors import Busy
from ssl3d.grid.jobs.submissions import Submission
from ssl3d.grid.local.launcher import LocalLauncher
from ssl3d.runs import Folder
from ssl3d.runs.ablations import read_listing
from ssl3d.training import pretraining
from ssl3d.training.run_settings import RunSettings

TRAINED, CONTROL = "net, simsiam on source", "net, untrained"
REAL_LAUNCH = LocalLauncher.launch


def names(workspace, study="study"):
    return sorted(run.name for run in read_listing(workspace, study).runs)


def trained(reply):
    (run,) = (run for run in reply["runs"] if run["pretext"] != "none")
    return Folder(Path(run["path"]))


def changed(before, after):
    return {id for id in before if after.get(id) != before[id]}


def test_seeds_and_overrides_stay_after_the_plain_launch(studies, workspace, cli):
    studies.launch("seed=[0,1,2]")
    studies.launch("train.steps=3")
    reply = studies.launch()
    assert (reply["jobs"], reply["runs"][0]["name"]) == (0, "net/simsiam/source/0 train.steps=2")
    with Path(cli("report", "--ablation", "study")["path"]).with_name("scores.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["encoder"] == "net"]
    assert sorted(row["seeds"] for row in rows) == ["1", "3", "3"]
    assert {arm for _, arm, _ in studies.scores()} == {
        CONTROL,
        *(f"net, simsiam (train.steps={steps}) on source" for steps in (2, 3)),
    }


def test_forgetting_takes_out_what_is_named_and_deletes_nothing(studies, workspace, cli):
    def forget(*words, status=0):
        return cli("forget", "--ablation", "study", *words, status=status)

    studies.launch("seed=[0,1]")
    studies.launch("train.lr=1e-2")
    studies.launch("evaluate.limit=4")
    stored = studies.results()
    for words, message in [
        ((), "Say what to forget"),
        (("zzz",), "No id in study"),
        (("--only", "train.lrr=1"), "Did you mean 'train.lr'"),
        (("--only", "train.lr=7"), "Nothing in study"),
    ]:
        assert message in forget(*words, status=2)

    assert len(forget("--only", "train.lr=1e-2")["forgotten"]) == 1
    assert len(forget("--only", "evaluation=target/mean-limit4")["forgotten"]) == 2
    forget(*(run.id[:8] for run in read_listing(workspace, "study").runs if run.axes["seed"] == 1))
    assert names(workspace) == ["net/none/none/0", "net/simsiam/source/0"]
    assert studies.scores().keys() == {("target/mean", arm, 0) for arm in (TRAINED, CONTROL)}

    assert studies.launch("evaluate.limit=4")["jobs"] == 0 and len(studies.scores()) == 4
    forget("--all")
    assert not list(workspace.ablations.glob("*.json")) and studies.results() == stored


def test_a_rerun_takes_nothing_from_another_study(studies):
    studies.launch()
    scores, stored = studies.scores(), studies.results()
    trial = trained(studies.launch("train.steps=3", name="trial"))
    before = studies.results()
    reply = studies.launch("train.steps=3", "--rerun", name="trial")
    assert changed(before, studies.results()) == {x.path.name for x in [trial, *trial.evaluations()]}
    assert list(reply["spared"].values()) == [["study"]] * 2
    assert studies.launch("--rerun", name="trial")["jobs"] == 0
    assert studies.scores() == scores and not changed(stored, studies.results())


def test_a_rerun_touches_only_what_was_selected(studies):
    studies.launch("evaluate.limit=4")
    run = trained(studies.launch())
    scores, before = studies.scores(), studies.results()
    reply = studies.launch("--only", "task=mean", "--rerun")
    assert changed(before, studies.results()) == {
        x["id"] for run in reply["runs"] for x in run["evaluations"]
    }

    before = studies.results()
    studies.launch("--only", "pretext=simsiam", "--rerun")
    assert changed(before, studies.results()) == {x.path.name for x in [run, *run.evaluations()]}
    assert studies.scores() == scores and len(scores) == 4


def test_a_rerun_repeats_the_scores_made_by_hand_but_none_that_was_forgotten(studies, plugins, cli):
    run = trained(studies.launch())

    def by_hand(limit):
        return cli("evaluate", run.path.name, "task=mean", "dataset=target", f"limit={limit}")["id"]

    by_hand(4)
    cli("forget", "--ablation", "study", by_hand(6))
    scores = studies.scores()
    plugins.edit(users_helper=HELPER.format(1))
    by_hand(4)  # Its name tells of other code than the rerun has.
    plugins.edit(users_helper=HELPER.format(0))
    studies.launch("--rerun")
    assert studies.scores() == scores and len(scores) == 3 and len(run.evaluations()) == 2


def test_a_run_that_is_trained_afresh_by_hand_keeps_its_scores_in_every_study(studies, cli):
    run = trained(studies.launch())
    studies.launch("evaluate.limit=4", name="other")
    scores, before = [studies.scores(name) for name in ("study", "other")], studies.results()
    words = "encoder=net pretext=simsiam pretext.preset=tiny dataset=source points=16 monitor.every=0"
    cli("pretrain", *words.split(), "train.steps=2", "train.batch_size=4", "--rerun")
    assert changed(before, studies.results()) == {x.path.name for x in [run, *run.evaluations()]}
    assert [studies.scores(name) for name in ("study", "other")] == scores


def test_removing_a_study_takes_no_score_from_anothers_report(studies, cli):
    studies.launch()
    studies.launch("evaluate.limit=4", name="other")
    scores = studies.scores()
    cli("clean", "--ablation", "other")
    assert studies.scores() == scores and len(scores) == 4


def test_a_launch_mends_a_damaged_listing_whole(studies, workspace):
    studies.launch("seed=1")
    (workspace.ablations / "study.json").write_text("[")
    studies.launch()
    assert {seed for _, _, seed in studies.scores()} == {0, 1}


def test_a_rerun_extracts_features_afresh(studies, plugins, monkeypatch):
    plugins.edit(users_helper="import os\n" + HELPER.format("int(os.environ['BEND'])"))
    monkeypatch.setenv("BEND", "0")
    (run,) = studies.launch("pretext=none")["runs"]
    monkeypatch.setenv("BEND", "1")
    assert studies.launch("pretext=none", "--rerun")["runs"][0]["metrics"] != run["metrics"]
    monkeypatch.setenv("BEND", "0")
    again = studies.cli("evaluate", run["id"], "task=mean", "dataset=target", "--rerun")
    assert again["metrics"]["mean"] == run["metrics"]["target/mean/mean"]


def test_an_edited_encoder_is_a_new_run_beside_the_old_and_a_comment_is_none(
    studies, plugins, workspace, cli
):
    old = trained(studies.launch())
    before = studies.scores()
    plugins.edit(users_net=f"# A comment.\n{NET}")
    assert studies.launch()["jobs"] == 0

    plugins.edit(users_helper=HELPER.format(1))
    assert studies.launch()["jobs"] == 2
    after = studies.scores()
    assert len(set(after.values())) == 4
    assert sorted(x for (_, arm, _), x in after.items() if "outdated" in arm) == sorted(before.values())
    assert all("encoder.code_hash=" in name for name in names(workspace))

    through_new_code = cli("evaluate", old.path.name, "task=mean", "dataset=target")
    assert through_new_code["metrics"]["mean"] not in after.values()
    assert through_new_code["name"].startswith("target/mean-encoder")

    plugins.edit(users_helper=HELPER.format(0))
    assert studies.launch()["jobs"] == 0
    cli("forget", "--ablation", "study", "--outdated")
    assert {key: x for key, x in studies.scores().items() if key[0] == "target/mean"} == before


def test_an_edited_task_is_scored_again_and_trains_nothing(studies, plugins):
    studies.launch()
    scores, stored = studies.scores(), studies.results()
    plugins.edit(users_task=TASK.format(1))
    studies.launch()
    after = studies.scores()
    assert {key: after[key] - 1 for key in scores} == pytest.approx(scores)
    assert sorted(x for key, x in after.items() if "(earlier code" in key[0]) == sorted(scores.values())
    assert not changed(stored, studies.results())


def test_the_present_packing_has_the_plain_name_whichever_was_scored_last(studies, workspace, cli):
    run = trained(studies.launch("evaluate=[]"))
    scored = {}
    for version in (0, 1, 0):
        fingerprint = pack(workspace, "target", version)
        reply = cli("evaluate", run.path.name, "task=mean", "dataset=target")
        scored[version] = reply["metrics"]["mean"]
        assert reply["fingerprint"] == fingerprint
        assert studies.scores() == {("target/mean", TRAINED, 0): scored[version]}
    pack(workspace, "target", 1)
    assert studies.scores() == {("target/mean", TRAINED, 0): scored[1]} and scored[0] != scored[1]
    pack(workspace, "target", 2)
    assert [title.startswith("target/mean (earlier data") for title, _, _ in studies.scores()] == [True] * 2


def test_a_run_of_an_earlier_packing_is_outdated_without_a_launch(studies, workspace):
    studies.launch()
    for version, remark in [(1, " (outdated)"), (0, "")]:
        pack(workspace, "source", version)
        assert names(workspace) == ["net/none/none/0", f"net/simsiam/source/0{remark}"]
        assert any("outdated" in arm for _, arm, _ in studies.scores()) == bool(remark)


def test_a_run_of_an_earlier_revision_stays_in_its_study(studies, workspace, monkeypatch):
    studies.launch()
    with monkeypatch.context() as upgraded:
        identity = RunSettings.identity
        revised = lambda run: identity(run) | ({"revision": 2} if run.dataset == "source" else {})  # noqa: E731
        upgraded.setattr(RunSettings, "identity", revised)
        studies.launch()
    assert names(workspace)[1:] == [f"net/simsiam/source/0 revision={x}" for x in ("1 (outdated)", "2")]
    assert len(studies.scores()) == 3


def test_a_run_is_not_replaced_under_its_evaluation(studies, workspace, monkeypatch):
    run = trained(studies.launch("evaluate=[]"))
    record = evaluation.plan_evaluation(workspace, run.record(), {"task": "mean", "dataset": "target"})
    task, refusals = type(evaluation.records.task_of(record)), []
    score = task.run

    def interrupted(self, *arguments):
        with pytest.raises(Busy) as refusal:
            training.pretrain(workspace, run.record(), rerun=True)
        refusals.append(refusal)
        return score(self, *arguments)

    monkeypatch.setattr(task, "run", interrupted)
    evaluation.evaluate(workspace, record)
    assert refusals and not (workspace.root / "replaced").exists()


@pytest.mark.parametrize("way", ["swapped", "lost"])
def test_a_score_does_not_pass_to_other_weights(studies, workspace, way):
    run = trained(studies.launch())
    other = trained(studies.launch("seed=1", name="other"))
    (scored,) = run.evaluations()
    before = scored.result()
    shutil.rmtree(run.model)
    if way == "swapped":
        shutil.copytree(other.model, run.model)
    else:
        run.file("result").unlink()
        training.pretrain(workspace, run.record())
    assert [arm for _, arm, _ in studies.scores()] == [CONTROL]
    studies.launch()
    assert (scored.result()["metrics"] == before["metrics"]) == (way == "lost")


def test_the_model_is_saved_although_its_dataset_has_gone(studies, workspace, monkeypatch):
    def train_and_rename(*arguments, train=pretraining.train, **options):
        train(*arguments, **options)
        (workspace.datasets / "source").rename(workspace.datasets / "renamed")

    monkeypatch.setattr(pretraining, "train", train_and_rename)
    run = trained(studies.launch())
    assert run.state() == "done" and run.model.exists()


def test_a_local_job_runs_the_plugins_as_they_were_at_its_launch(studies, plugins, workspace, monkeypatch):
    def write_and_edit(submission, write=Submission.write):
        write(submission)
        for name in ("users_net", "users_helper"):
            (plugins.folder / f"{name}.py").write_text("raise ImportError")

    monkeypatch.setattr(LocalLauncher, "launch", REAL_LAUNCH)
    monkeypatch.setattr(Submission, "write", write_and_edit)
    monkeypatch.setenv("PYTHONPATH", str(plugins.folder), prepend=":")
    (run,) = studies.launch("pretext=none")["runs"]
    assert "target/mean/mean" in run["metrics"]
