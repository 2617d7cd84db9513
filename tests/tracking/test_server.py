"""Syncing to a real MLflow server with logins, behind a relay that injects errors."""

import http.client
import itertools
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.request import urlopen

import mlflow
import numpy as np
import pytest
import requests
from made_up import PNG, add_ablation, add_evaluation, add_run
from mlflow import MlflowClient

from ssl3d.core.workspace import Workspace
from ssl3d.tracking import register, retrying, serve, sync

SVM = "modelnet40/probe/svm_accuracy"
PASSWORD = "hunter2-and-more"
CONFIGURATION = f"""[mlflow]
default_permission = READ
database_uri = sqlite:///logins.db
admin_username = admin
admin_password = {PASSWORD}
auth_cache_ttl_seconds = 3600
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory, empty_store):
    """The port of MLflow's server, which knows the users `ada` and `grace`."""
    folder = tmp_path_factory.mktemp("server")
    shutil.copy(empty_store / "mlflow.db", folder)
    (folder / "logins.ini").write_text(CONFIGURATION)
    settings = {
        "MLFLOW_AUTH_CONFIG_PATH": "logins.ini",
        "MLFLOW_FLASK_SERVER_SECRET_KEY": "made up for the tests",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    # The socket is made here, so that no other test can take its port first.
    with socket.create_server(("127.0.0.1", 0)) as listener, (folder / "log").open("w") as log:
        line = [sys.executable, "-m", "mlflow", "server", "--app-name", "basic-auth", "--workers", "1"]
        line += ["--backend-store-uri", "sqlite:///mlflow.db", "--uvicorn-opts", "--fd 0"]
        process = subprocess.Popen(
            line,
            cwd=folder,
            env=os.environ | settings,
            stdin=listener,
            stdout=log,
            stderr=log,
            process_group=0,
        )
        port = listener.getsockname()[1]
    try:
        for user in ("ada", "grace"):
            requests.post(
                f"http://127.0.0.1:{port}/api/2.0/mlflow/users/create",
                json={"username": user, "password": PASSWORD},
                auth=("admin", PASSWORD),
                timeout=600,
            ).raise_for_status()
        yield port
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print((folder / "log").read_text()[-3000:])


@pytest.fixture
def log_in(server, monkeypatch):
    """Return a function that makes a user's server the tracking URI, and returns their client."""
    monkeypatch.setattr(retrying, "PAUSES", [0] * len(retrying.PAUSES))

    def log_in(user, port=server):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", user)
        monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", PASSWORD)
        return MlflowClient(f"http://127.0.0.1:{server}")

    return log_in


@contextmanager
def relay(server, fault):
    """Yield a port that passes requests on. `fault(path)` may give a status, and whether to ask anyway."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, is_asked = fault(self.path) or (None, True)
            content = b"Injected"
            if is_asked:
                connection = http.client.HTTPConnection("127.0.0.1", server)
                connection.request(self.command, self.path, body, dict(self.headers))
                response = connection.getresponse()
                status, content = (status, content) if status else (response.status, response.read())
                connection.close()
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = do_PUT = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=[0.01]).start()
        try:
            yield listener.server_port
        finally:
            listener.shutdown()


def add_study(workspace, name, runs=1, steps=3):
    folders = [add_run(workspace, seed=seed, steps=steps) for seed in range(runs)]
    for folder in folders:
        add_evaluation(folder, 0.9, picture=True)
    add_ablation(workspace, name, folders)


def picture_of(client, run):
    return Path(client.download_artifacts(run.info.run_id, "modelnet40/probe/tsne.png")).read_bytes()


@pytest.mark.parametrize("places", [("ada", "grace"), ("lab", "lab")], ids=["apart", "together"])
def test_two_users_sync_a_study_of_one_name(log_in, tmp_path, places):
    study = f"study-{places[0]}"
    for place in set(places):
        add_study(Workspace.at(tmp_path / place), study)
    for updated in (1, 0):
        for user, place, name in zip(("ada", "grace"), places, (study, f"{study} (grace)"), strict=True):
            client, synced = log_in(user), sync(Workspace.at(tmp_path / place))
            assert (synced.updated, synced.problems) == (updated, [])
            assert client.get_experiment(synced.experiments[study]).name == name
            (run,) = client.search_runs([synced.experiments[study]])
            assert (run.info.user_id, run.data.metrics[SVM], picture_of(client, run)) == (user, 0.9, PNG)


def test_workspaces_share_an_experiment_where_they_may_and_show_no_password(
    server, log_in, tmp_path, monkeypatch, capfd
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://ada:{PASSWORD}@127.0.0.1:{server}")
    workspaces = [Workspace.at(tmp_path / name) for name in ("laptop", "cluster")]
    for workspace, steps in zip(workspaces, (3, 400), strict=True):  # 400 need several batches.
        add_study(workspace, "shared", steps=steps)
        synced = sync(workspace)
        assert (synced.tracking_uri, synced.updated) == (f"http://127.0.0.1:{server}", 1)
    shutil.rmtree(workspaces[0].root / "mlflow")
    assert sync(workspaces[0]).updated == 0

    page = urlopen(f"http://127.0.0.1:{serve(workspaces[0], 0)}").read()
    assert f'href="http://127.0.0.1:{server}/#/experiments/'.encode() in page and b"2 runs" in page
    written = [page, *(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())]
    assert not any(b"hunter2" in content for content in [*written, "".join(capfd.readouterr()).encode()])
    client = log_in("ada")
    runs = client.search_runs([synced.experiments["shared"]])
    assert sorted(len(client.get_metric_history(x.info.run_id, "loss")) for x in runs) == [3, 400]


def test_a_wrong_password_is_named(workspace, log_in, cli, monkeypatch):
    add_run(workspace)
    log_in("ada")
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", "mistyped")
    message = cli("sync", status=1)
    assert "401" in message and "your login" in message


@pytest.mark.parametrize("is_asked", [False, True], ids=["refused", "answer-lost"])
def test_one_sync_outlasts_a_503_on_every_eighth_request(workspace, server, log_in, is_asked):
    study, count, seen = f"flaky-{is_asked}", itertools.count(1), set()

    def fault(path):
        is_first = path not in seen  # Every kind of request fails at least once.
        seen.add(path)
        if is_first or next(count) % 8 == 0:
            return 503, is_asked
        return None

    add_study(workspace, study, runs=3)
    with relay(server, fault) as port:
        client, synced = log_in("ada", port), sync(workspace)
    assert (synced.updated, synced.problems) == (3, [])
    client = log_in("ada")
    assert client.get_experiment_by_name(study).experiment_id == synced.experiments[study]
    runs = client.search_runs([synced.experiments[study]])
    assert [(x.info.status, x.data.metrics[SVM], picture_of(client, x)) for x in runs] == [
        ("FINISHED", 0.9, PNG)
    ] * 3
    assert len(client.get_metric_history(runs[0].info.run_id, "loss")) == 3


@pytest.mark.parametrize("status", [413, 500])
def test_a_refused_picture_holds_up_no_metric_and_comes_later(workspace, server, log_in, status):
    add_study(workspace, f"pictures-{status}", runs=2)
    refusing = [status]
    with relay(
        server, lambda path: (status, False) if refusing and "mlflow-artifacts" in path else None
    ) as port:
        client, synced = log_in("ada", port), sync(workspace)
        runs = client.search_runs(list(synced.experiments.values()))
        assert [(x.info.status, x.data.metrics[SVM]) for x in runs] == [("FINISHED", 0.9)] * 2
        (problem,) = synced.problems
        assert "tsne.png" in problem

        refusing.clear()
        assert sync(workspace).problems == []
        assert [picture_of(client, run) for run in runs] == [PNG, PNG]


def test_a_refused_run_stops_no_other(workspace, server, log_in):
    add_study(workspace, "refusing", runs=2)
    batches = itertools.count()
    with relay(
        server, lambda path: (400, False) if "log-batch" in path and not next(batches) else None
    ) as port:
        client, synced = log_in("ada", port), sync(workspace)
        assert (synced.updated, len(synced.problems), sync(workspace).updated) == (1, 1, 1)
    assert [x.data.metrics[SVM] for x in client.search_runs([synced.experiments["refusing"]])] == [0.9, 0.9]


def test_a_colleague_loads_a_registered_encoder(workspace, log_in):
    shutil.copytree(Path(__file__).parents[1] / "released" / "0.1.0" / "runs", workspace.runs)
    log_in("ada")
    uri = register(workspace, "0fe9", "chairs").model_uri
    shutil.rmtree(workspace.root)
    log_in("grace")
    assert len(mlflow.pyfunc.load_model(uri).predict(np.random.default_rng(0).normal(size=(2, 64, 3)))) == 2


@pytest.mark.parametrize(
    ("uri", "is_slow"),
    [
        ("http://ada:hunter2%21@127.0.0.1:PORT", False),
        ("http://ada:hunter2%21@127.0.0.1:PORT", True),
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
        monkeypatch.setattr(retrying, "PAUSES", ())
        message = cli("sync", status=1)
    assert address in message and "MLFLOW_TRACKING_URI" in message
    assert "hunter2" not in message + caplog.text
