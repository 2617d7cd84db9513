import json
import os
import shutil
import signal
import socket
import threading
import time
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

import psutil
import pytest
from made_up import add_ablation, add_evaluation, add_run, log_steps

from ssl3d.core.workspace import Workspace
from ssl3d.tracking import access, serving, sync

NAME = "pointnet/mae/simpleshape-10k/0"
SVM = "modelnet40/probe/svm_accuracy"
CREDENTIALS = "ada:hunter2%21"


def test_ui_keeps_current_on_loopback_and_ends_on_ctrl_c(workspace, tracked, start_ui):
    folder = add_run(workspace, done=False)
    process, reply = start_ui("--every", 0.2)
    port = urlsplit(reply["url"]).port
    assert reply["tunnel"].startswith(f"ssh -N -L {port}:127.0.0.1:{port} ")
    server = psutil.Process(process.pid)
    assert [x.laddr.ip for x in server.net_connections() if x.status == "LISTEN"] == ["127.0.0.1"]
    assert json.load(urlopen(f"{reply['url']}/ajax-api/3.0/mlflow/ui-telemetry"))["disable_ui_telemetry"]
    with pytest.raises(HTTPError, match="403"):
        urlopen(Request(reply["url"], headers={"Host": "elsewhere.example"}))

    log_steps(folder, [4])
    deadline = time.monotonic() + 120
    while tracked()[NAME].data.metrics["loss"] != 1 / 4:
        assert time.monotonic() < deadline
        time.sleep(0.1)

    assert server.children() == []
    process.send_signal(signal.SIGINT)
    assert (*process.communicate(timeout=60), process.returncode) == ("", "", 0)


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


def test_another_user_is_turned_away(monkeypatch):
    monkeypatch.setattr(serving, "is_another_user", lambda *_: True)
    with serving._bind(0) as server:
        threading.Thread(target=server.handle_request).start()
        with pytest.raises(HTTPError, match="another user"):
            urlopen(f"http://127.0.0.1:{server.server_port}")


def test_a_port_in_use_is_refused(tracked, cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in cli("ui", "--port", taken.getsockname()[1], status=2)


def test_two_workspaces_share_a_server_and_show_no_credentials(
    tracked, start_ui, tmp_path, monkeypatch, capfd
):
    url = start_ui("--every", 1000)[1]["url"]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", url.replace("//", f"//{CREDENTIALS}@"))
    colleagues = [Workspace.at(tmp_path / name) for name in ("ada", "grace")]
    for workspace, steps in zip(colleagues, (3, 400), strict=True):  # 400 need several batches
        add_evaluation(add_run(workspace, steps=steps), 0.9)
        synced = sync(workspace)
        assert (synced.tracking_uri, synced.updated) == (url, 1)
    shutil.rmtree(colleagues[0].root / "mlflow")
    assert sync(colleagues[0]).updated == 0

    runs = tracked.client.search_runs(["1"], f"metrics.`{SVM}` = 0.9")
    assert sorted(len(tracked.client.get_metric_history(x.info.run_id, "loss")) for x in runs) == [3, 400]
    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(b"hunter2" in content for content in [*written, "".join(capfd.readouterr()).encode()])


@pytest.mark.parametrize(
    ("uri", "is_slow"),
    [
        (f"http://{CREDENTIALS}@127.0.0.1:PORT", False),
        (f"http://{CREDENTIALS}@127.0.0.1:PORT", True),
        ("http://127.0.0.1:PORT/?token=hunter2", False),
        ("unheard-of://ada:hunter2/#@127.0.0.1:PORT", False),
    ],
)
def test_a_dead_or_slow_server_fails_without_credentials(workspace, cli, monkeypatch, caplog, uri, is_slow):
    add_run(workspace)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if is_slow:
            server.listen()
        address = f"127.0.0.1:{server.getsockname()[1]}"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri.replace("127.0.0.1:PORT", address))
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
        message = cli("sync", status=1)
    assert address in message and "MLFLOW_TRACKING_URI" in message
    assert "hunter2" not in message + caplog.text


@pytest.mark.browser
def test_a_user_ranks_and_compares_runs_in_the_real_ui(workspace, tracked, start_ui):
    from browsing import open_page

    scores = {"byol": 0.625, "mae": 0.875, "none": 0.5}
    runs = [add_run(workspace, pretext) for pretext in scores]
    for run, score in zip(runs, scores.values(), strict=True):
        add_evaluation(run, score, picture=True)
    add_ablation(workspace, "study", runs)
    _, reply = start_ui()

    with open_page(reply["pages"]["study"]) as page:
        page.get_by_role("link", name=NAME).wait_for()
        cells = [page.locator(f'[row-index="{row}"] [col-id*="{SVM}"]').inner_text() for row in range(3)]
        assert cells == ["0.875", "0.625", "0.5"]

        page.get_by_role("link", name=NAME).click()
        page.get_by_role("tab", name="Model metrics").click()
        page.locator(".js-plotly-plot").first.wait_for()
        page.get_by_role("tab", name="Artifacts").click()
        for name in ("modelnet40", "probe"):
            page.get_by_label(name, exact=True).click()
        with page.expect_response(
            lambda response: "tsne.png" in response.url and "get-artifact" in response.url
        ) as picture:
            page.get_by_label("tsne.png", exact=True).click()
        assert picture.value.ok

        page.goto(reply["pages"]["study"])
        for row in range(3):
            page.locator(f'[row-index="{row}"] .ag-selection-checkbox input:visible').check()
        page.get_by_role("button", name="Compare").click()
        page.get_by_text("Comparing 3 Runs").wait_for()
        assert {"mae", "byol", "none"} <= set(page.locator("tr", has_text="pretext").inner_text().split())
        assert page.get_by_text("Welcome to MLflow Assistant").count() == 0
