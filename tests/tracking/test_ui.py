"""`ssl3d ui` as a process of its own, seen through a real browser."""

import json
import os
import shutil
import signal
import socket
import stat
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

import psutil
import pytest
from made_up import add_ablation, add_evaluation, add_run
from mlflow import MlflowClient

from ssl3d.core.locks import locked
from ssl3d.core.workspace import Workspace
from ssl3d.tracking import access, serving
from ssl3d.tracking.saved_view import SAVED_VIEW

NAME = "pointnet/mae/simpleshape-10k/0"


@pytest.fixture(scope="module")
def ui(tmp_path_factory, empty_store):
    """One `ssl3d ui` for all tests, started before there is any run. Ctrl-C must end all of it."""
    workspace = Workspace.at(tmp_path_factory.mktemp("espacio ñ"))
    shutil.copytree(empty_store, workspace.root / "mlflow")
    line = [sys.executable, "-m", "ssl3d", "ui", "--port", "0", "--every", "1", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*line, "--workspace", workspace.root], **pipes) as process:
        try:
            answer = "".join(iter(lambda: process.stdout.readline() or "}\n", "}\n"))
            assert answer, process.stderr.read()
            reply, own = json.loads(answer + "}"), psutil.Process(process.pid)
            family = [own, *own.children(recursive=True)]
            (address,) = {Path(x.laddr) for p in family for x in p.net_connections("unix") if x.laddr}
            yield SimpleNamespace(**reply, workspace=workspace, family=family, address=address)
            process.send_signal(signal.SIGINT)
            assert (*process.communicate(timeout=300), process.returncode) == ("", "", 0)
        finally:
            process.kill()
    until(lambda: not any(map(is_alive, family)) and not address.parent.exists())


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def test_ui_has_one_door_which_is_on_the_loopback(ui):
    port = urlsplit(ui.url).port
    assert ui.tunnel.startswith(f"ssh -N -L {port}:127.0.0.1:{port} ")
    listening = [x.laddr for process in ui.family for x in process.net_connections() if x.status == "LISTEN"]
    assert listening == [("127.0.0.1", port)]
    assert stat.S_IMODE(ui.address.parent.stat().st_mode) == 0o700
    assert json.load(urlopen(f"{ui.url}/ajax-api/3.0/mlflow/ui-telemetry"))["disable_ui_telemetry"]
    assert MlflowClient(ui.url).get_experiment("0").name == "Default"
    for path in ("/", "/mlflow/"):
        with pytest.raises(HTTPError, match="403"):
            urlopen(Request(ui.url + path, headers={"Host": "elsewhere.example"}))


def test_the_owner_of_a_connection_is_read_from_the_kernels_table(tmp_path, monkeypatch):
    def row(port, state, user):
        return f"0: 0100007F:{port:04X} 0100007F:1388 {state} 0:0 00:0 0 {user} 0 1\n"

    table = tmp_path / "tcp"
    monkeypatch.setattr(access, "_TABLES", [table])
    assert not access.is_another_user(1, 5000)
    # A socket that has been closed is listed as root's.
    table.write_text(
        "heading\n" + row(1, "01", os.geteuid()) + row(2, "01", os.geteuid() + 1) + row(3, "05", 0)
    )
    assert [access.is_another_user(port, 5000) for port in (1, 2, 3, 4)] == [False, True, True, True]


@pytest.mark.parametrize("path", ["/", "/mlflow/", "/api/2.0/mlflow/runs/search"])
def test_another_user_is_turned_away(monkeypatch, path):
    monkeypatch.setattr(serving, "is_another_user", lambda *_: True)
    with serving._bind(0) as server:
        threading.Thread(target=server.handle_request).start()
        with pytest.raises(HTTPError, match="another user"):
            urlopen(f"http://127.0.0.1:{server.server_address[1]}{path}")


def test_a_port_in_use_is_refused(tracked, cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in cli("ui", "--port", taken.getsockname()[1], status=2)


def add_study(workspace):
    runs = []
    for pretext, score in {"byol": 0.62512, "mae": 0.87549, "none": 0.5}.items():
        runs.append(add_run(workspace, pretext))
        twin = {} if pretext == "none" else {"twin": {"svm_accuracy": 0.55}}
        add_evaluation(runs[-1], score, picture=True, baselines=twin | {"surfels": {"svm_accuracy": 0.7}})
    add_evaluation(runs[0], None, "modelnet40/finetune").write("failure", {"cause": "<b>Out of memory.</b>"})
    for run, score in zip(runs[1:], (0.8, 0.81), strict=True):
        add_evaluation(run, {"miou": score}, "shapenetpart/partseg", picture=True)
    runs[1].model.mkdir()
    add_ablation(workspace, "study", runs)
    return runs


@pytest.mark.browser
def test_a_user_ranks_opens_and_compares_runs_and_always_gets_back(ui):
    from browsing import open_page

    def ranking():
        page.get_by_text("floor 70.0").wait_for()
        page.wait_for_load_state()
        return [
            [cell.strip() for cell in row.locator("td").all_inner_texts()]
            for row in page.locator("tbody tr").all()
        ]

    expected = [["87.5 +32.5", "80.0 -1.0"], ["62.5 +7.5", ""], ["50.0", "81.0"]]
    with open_page(ui.url) as page:
        page.get_by_text("No run has begun yet").wait_for()
        with locked(ui.workspace.root / "mlflow"):  # No sync sees half of the study.
            best = add_study(ui.workspace)[1]
        until(lambda: len(list(ui.workspace.root.glob("mlflow/artifacts/*/*/trained.html"))) == 2)
        page.get_by_role("button", name="Compare").wait_for()  # The empty page renews itself.
        page.reload()
        assert ranking() == expected
        assert (
            "failed: modelnet40/finetune: <b>Out of memory.</b>"
            in page.locator("tbody tr").nth(1).inner_text()
        )
        page.reload()
        assert ranking() == expected

        page.get_by_role("link", name=NAME).click()
        page.get_by_text(f"ssl3d register {best.path.name}").wait_for()
        page.get_by_text("ssl3d.weights", exact=True).nth(1).wait_for()
        page.go_back()
        assert ranking() == expected

        page.get_by_role("link", name=NAME).click()
        page.get_by_role("tab", name="Artifacts").click()
        for name in ("modelnet40", "probe"):
            page.get_by_label(name, exact=True).click()
        with page.expect_response(lambda x: "tsne.png" in x.url and "get-artifact" in x.url) as picture:
            page.get_by_label("tsne.png", exact=True).click()
        assert picture.value.ok
        page.get_by_label("trained.html", exact=True).click()
        page.frame_locator("iframe").get_by_text("shapenetpart/partseg/tsne.png").wait_for()
        assert page.get_by_text("Welcome to MLflow Assistant").count() == 0
        page.get_by_role("tab", name="Overview").click()
        with page.expect_popup() as tab:
            page.get_by_role("link", name="Open the ranking").click()
        tab.value.get_by_text("floor 70.0").wait_for()
        page.goto(ui.url)

        for box in page.get_by_role("checkbox").all():
            box.check()
        page.get_by_role("button", name="Compare").click()
        page.get_by_text("Comparing 3 Runs").wait_for()
        assert {"mae", "byol", "none"} <= set(page.locator("tr", has_text="pretext").inner_text().split())
        page.goto(ui.url)

        page.get_by_role("link", name="Search and chart in MLflow").click()
        assert page.locator('[row-index="0"] [col-id*="svm_accuracy"]').inner_text() == "0.87549"

        client = MlflowClient(ui.url)
        (run,) = client.search_runs(["1"], f"run_name = '{NAME}'")
        client.update_run(run.info.run_id, name="<i>mine</i>")
        add_ablation(ui.workspace, "later", [best])
        until(lambda: (later := client.get_experiment_by_name("later")) and later.tags.keys() >= {SAVED_VIEW})
        page.goto(ui.url)
        assert ranking() == [["87.5 +32.5", "80.0"]]
        page.get_by_role("link", name="study", exact=True).click()
        page.get_by_role("link", name="<i>mine</i>").wait_for()
        assert ranking() == expected
