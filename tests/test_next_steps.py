"""Commands print a short id and a next step, and that step works as it is printed."""

import shlex

import pytest

from ssl3d.cli.main import main
from ssl3d.runs import all_runs, find_folder, short_id


@pytest.fixture
def shell(capfd):
    """Run a command for people: its standard output, its standard error, and the words of its next step."""

    def run(*words):
        with pytest.raises(SystemExit) as ending:
            main(list(map(str, words)))
        out, err = capfd.readouterr()
        assert ending.value.code == 0, err
        return out, err, shlex.split((out + err).partition("Next: ssl3d ")[2].partition("\n")[0])

    return run


def test_each_step_leads_to_the_next_in_the_same_workspace(shell, workspace, cli):
    *_, step = shell(
        "data",
        "generate",
        "simpleshape",
        "--count",
        80,
        "points=32",
        "--name",
        "mine",
        "--workspace",
        workspace.root,
    )
    assert step[:2] == ["pretrain", "dataset=mine"]
    short = [word.replace("steps=500", "steps=2") for word in step]
    out, err, step = shell(*short, "encoder.preset=tiny", "pretext.preset=tiny", "--id")
    (run,) = cli("status")["runs"]
    assert out == run["id"][:6] + "\n" and f"Run {out.strip()} " in err

    out, _, step = shell(*step, "--no-floor")
    assert "svm_accuracy" in out and step == ["report", "--workspace", str(workspace.root)]
    assert cli("logs", out.split()[1])["id"] == cli("status")["runs"][0]["evaluations"][0]["id"]

    status = "status", "--workspace", workspace.root
    assert shell(*status)[2][0] == "report"
    (folder,) = all_runs(workspace)
    folder.file("result").unlink()
    folder.record_failure(RuntimeError("It broke."))
    assert shell(*status)[2][:2] == ["logs", run["id"][:6]]


def test_a_short_id_grows_until_it_names_one_folder(workspace):
    ids = {"runs/abcdef012345": 8, "runs/abcdef012345/evaluations/abcdef099999": 8, "runs/abcde9999999": 6}
    for path in ids:
        (workspace.root / path).mkdir(parents=True)
    for path, length in ids.items():
        short = short_id(workspace, path[-12:])
        assert (len(short), find_folder(workspace, short).path) == (length, workspace.root / path)
