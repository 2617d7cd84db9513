"""`ssl3d ui`: our ranking at `/`, and behind it MLflow's own server.

That server has no login, so it listens on a socket in a private folder. Only the handler here reaches it,
which first checks whose connection it is.
"""

import logging
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import NoReturn
from urllib.parse import parse_qsl

from ssl3d.core.errors import BadInput, WorkFailed
from ssl3d.core.workspace import Workspace
from ssl3d.tracking.access import is_another_user
from ssl3d.tracking.ranking import ranking_page
from ssl3d.tracking.store import Store
from ssl3d.tracking.syncing import sync

log = logging.getLogger(__name__)
LOOPBACK, USUAL_PORT = "127.0.0.1", 5000
_MLFLOW_PAGES = "/mlflow/"
# The shell ends the server and removes its folder once its input closes, even if this process is killed.
_LIFELINE = """trap 'rm -rf "$0"; exit' TERM; { "$@"; kill 0; } & read _; kill 0"""


class _Mlflow:
    """`mlflow server` on the store, for as long as this process lives."""

    def __init__(self, store: Store) -> None:
        folder = tempfile.mkdtemp(prefix="ssl3d-")
        self.address = f"{folder}/socket"
        command = [sys.executable, "-m", "mlflow", "server", "--workers", "1", "--no-serve-artifacts"]
        command += ["--default-artifact-root", str(store.artifacts)]
        command += ["--uvicorn-opts", f"--no-access-log --uds {shlex.quote(self.address)}"]
        # Other users can read a command line, and the URI may hold a password.
        settings = {"MLFLOW_BACKEND_STORE_URI": store.uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        with tempfile.TemporaryFile("w+") as output:
            self.shell = subprocess.Popen(
                ["sh", "-c", _LIFELINE, folder, *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=os.environ | settings,
                start_new_session=True,
            )
            while not self._is_listening():
                if self.shell.poll() is not None:
                    output.seek(0)
                    cause = store.cause_of(RuntimeError(output.read().strip().rpartition("\n")[2]))
                    raise WorkFailed(f"MLflow's server did not start: {cause}.")
                time.sleep(0.1)

    def connect(self) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(self.address)
        except OSError:
            connection.close()
            raise
        return connection

    def _is_listening(self) -> bool:
        with suppress(OSError), self.connect():
            return True
        return False


class _Server(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 128
    store: Store
    mlflow: _Mlflow | None = None
    """The local MLflow server, or None if the store is a server itself."""


class _Handler(BaseHTTPRequestHandler):
    server: _Server

    def _answer(self) -> None:
        host, port = self.client_address
        path, _, query = self.path.partition("?")
        with suppress(ConnectionError):  # The browser has moved on.
            if host != LOOPBACK or is_another_user(port, self.connection.getsockname()[1]):
                self.send_error(403, "This MLflow belongs to another user")
            elif path == "/" and self.command == "GET":
                self._send_ranking(dict(parse_qsl(query)))
            elif self.server.mlflow:
                self._pass_on(self.server.mlflow)
            else:
                self.send_error(404)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = _answer

    def _send_ranking(self, query: dict[str, str]) -> None:
        store = self.server.store
        # A web site can point its own name at the loopback. MLflow checks this for its pages itself.
        if re.sub(r":\d+$", "", self.headers.get("Host", "")) not in (LOOPBACK, "localhost", "[::1]"):
            self.send_error(403, f"Open this page as {LOOPBACK} or localhost")
            return
        try:
            mlflow_url = _MLFLOW_PAGES if self.server.mlflow else store.shown_uri.rstrip("/") + "/"
            page = ranking_page(store, mlflow_url, query).encode()
        except Exception as error:  # Each store and driver has errors of its own.
            self.send_error(502, "Cannot read MLflow", store.cause_of(error))
            return
        self.send_response(200)
        self.send_header("Content-Type", "text/html; charset=utf-8")
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        self.wfile.write(page)

    def _pass_on(self, mlflow: _Mlflow) -> None:
        """Relay the request and its answer. MLflow's links are relative, so they work under a prefix."""
        try:
            upstream = mlflow.connect()
        except OSError:
            self.send_error(502, "MLflow's server has ended. Start ssl3d ui again")
            return
        del self.headers["Connection"]
        path = re.sub(f"^{_MLFLOW_PAGES}", "/", self.path)
        lines = [f"{self.command} {path} HTTP/1.1", *(f"{key}: {x}" for key, x in self.headers.items())]

        def send_body() -> None:
            with suppress(OSError, ValueError):
                while chunk := self.rfile.read1():
                    upstream.sendall(chunk)

        with upstream, upstream.makefile("rb", buffering=0) as answer:
            upstream.sendall("\r\n".join([*lines, "Connection: close", "", ""]).encode("latin-1"))
            threading.Thread(target=send_body, daemon=True).start()
            try:
                shutil.copyfileobj(answer, self.wfile)
            finally:
                with suppress(OSError):
                    self.connection.shutdown(socket.SHUT_RDWR)  # This ends `send_body`.

    def log_message(self, *_: object) -> None:
        pass


def serve(workspace: Workspace, port: int | None = None) -> int:
    """Serve the ranking and the store in the background, and return the port.

    Without a `port` it takes MLflow's usual one or, where that is in use, any that is free.
    """
    store = Store(workspace)
    server = _bind(port)
    with store.opened():  # MLflow's server must not be the one to create the database.
        server.store = store
    if not store.is_server:
        server.mlflow = _Mlflow(store)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_address[1]


def _bind(port: int | None) -> _Server:
    try:
        return _Server((LOOPBACK, USUAL_PORT if port is None else port), _Handler)
    except OSError as error:
        if port is None:
            return _bind(0)
        raise BadInput(
            f"Cannot listen on port {port}: {error.strerror}. Choose another with --port."
        ) from None


def keep_current(workspace: Workspace, every: float, known_problems: list[str]) -> NoReturn:
    """Sync until interrupted. A failure is told once, and the next round tries again."""
    while True:
        time.sleep(every)
        try:
            problems = sync(workspace, quiet=True).problems
        except (WorkFailed, OSError) as error:
            problems = [str(error)]
        for problem in problems:
            if problem not in known_problems:
                log.warning("%s", problem)
        known_problems = problems
