"""The MLflow UI on this machine. It runs in this process, so nothing can outlive the command."""

import logging
import os
import threading
import time
import warnings
from pathlib import Path
from socketserver import ThreadingMixIn
from typing import NoReturn
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from ssl3d.core.errors import BadInput, WorkFailed
from ssl3d.core.workspace import Workspace
from ssl3d.tracking.access import is_another_user
from ssl3d.tracking.store import choose_store
from ssl3d.tracking.syncing import sync

log = logging.getLogger(__name__)
LOOPBACK, USUAL_PORT = "127.0.0.1", 5000
# On a first visit the UI would open its tools for chatbots, and an assistant that is not served here.
_DEFAULTS = """<script>
localStorage["mlflow.workflowType_v1"] ??= '"machine_learning"';
localStorage["mlflow.assistant.fab.autoOpenedOnFirstLoad_v1"] ??= "true";
</script>"""


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True
    request_queue_size = 128


class _Handler(WSGIRequestHandler):
    def parse_request(self) -> bool:
        if not super().parse_request():
            return False
        host, port = self.client_address
        if host == LOOPBACK and not is_another_user(port, self.connection.getsockname()[1]):
            return True
        self.send_error(403, "This MLflow belongs to another user")
        return False

    def log_message(self, *_: object) -> None:
        pass


def serve(workspace: Workspace, port: int | None = None) -> int | None:
    """Serve the workspace's store in the background, and return the port. None if it is a server already.

    Without a `port` it takes MLflow's usual one or, where that is in use, any that is free.
    """
    store = choose_store(workspace)
    if store.is_server:
        return None
    server = _bind(port)
    with store.opened():  # MLflow's server must not be the one to create the database
        pass
    # How `mlflow server` configures its workers. The import reads it, and starts checking the Host header.
    os.environ.update(_MLFLOW_SERVER_FILE_STORE=store.uri, _MLFLOW_SERVER_ARTIFACT_ROOT=str(store.artifacts))
    warnings.filterwarnings("ignore", module="mlflow")
    from mlflow.server import app

    page = (Path(app.static_folder or "") / "index.html").read_text().replace("<head>", f"<head>{_DEFAULTS}")
    app.view_functions["serve"] = lambda: page
    server.set_app(app)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_port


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
