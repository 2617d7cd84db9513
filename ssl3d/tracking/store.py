"""Where MLflow keeps its data: SQLite in the workspace, or whatever `MLFLOW_TRACKING_URI` names."""

import getpass
import logging
import os
import re
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import cast
from urllib.parse import quote, unquote

from mlflow import MlflowClient
from mlflow.entities import Run, ViewType
from mlflow.exceptions import MlflowException

from ssl3d.core.errors import BadInput, WorkFailed
from ssl3d.core.files import atomically, read_document, write_document
from ssl3d.core.locks import locked
from ssl3d.core.workspace import Workspace
from ssl3d.tracking import tags
from ssl3d.tracking.retrying import RetryingClient

log = logging.getLogger(__name__)
FORMAT = 1
RUNS_PER_PAGE = 500


class Store:
    """A workspace's MLflow. It is reached through MLflow's client alone."""

    def __init__(self, workspace: Workspace) -> None:
        if not workspace.root.is_dir():
            raise BadInput(f"There is no workspace at {workspace.root}. Give yours with --workspace.")
        self.workspace, self.folder = workspace, workspace.root / "mlflow"
        self.database = self.folder / "mlflow.db"
        self.uri = os.environ.get("MLFLOW_TRACKING_URI") or _sqlite_uri(self.database)
        self.is_default = self.uri == _sqlite_uri(self.database)
        self.is_server = self.uri.startswith(("http", "databricks"))

    @property
    def shown_uri(self) -> str:
        """The URI without its credentials, which may stand before the host or in the query."""
        return re.sub(r"://(?!/).*@", "://", self.uri, flags=re.DOTALL).partition("?")[0]

    @property
    def artifacts(self) -> str | None:
        """Where artifacts go, or None if a server decides that."""
        return None if self.is_server else (self.folder / "artifacts").as_uri()

    @property
    def login(self) -> str | None:
        """The name under which this user logs in to the server, if any."""
        in_uri = re.match(r"https?://([^:/@]+):[^@]+@", self.uri)
        return unquote(in_uri[1]) if in_uri else os.environ.get("MLFLOW_TRACKING_USERNAME")

    @property
    def user(self) -> str:
        return self.login or getpass.getuser()

    @cached_property
    def owner(self) -> str:
        """A name that tells this workspace's runs from a colleague's with the same ids."""
        if self.is_default:
            return "workspace"
        path = self.workspace.root / "tracking.json"
        if not path.exists():
            write_document(path, {"owner": uuid.uuid4().hex}, version=FORMAT)
        return read_document(path, version=FORMAT, remedy="Delete it to send all runs anew.")["owner"]

    @cached_property
    def client(self) -> MlflowClient:
        if self.is_default and not self.database.exists():
            log.info("Creating MLflow's database")
            for leftover in list(self.folder.glob("mlflow.db-*")):
                leftover.unlink()
            with atomically(self.database) as scratch:  # A migration that is cut off cannot be resumed.
                MlflowClient(_sqlite_uri(scratch)).search_experiments()
        client = MlflowClient(self.uri)
        return cast(MlflowClient, RetryingClient(client)) if self.is_server else client

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Open the store as the workspace's one writer to MLflow. Any failure becomes a `WorkFailed`."""
        for library in ("mlflow", "alembic", "urllib3"):  # They chatter, and they quote the URI.
            logging.getLogger(library).setLevel(logging.CRITICAL)
        with locked(self.folder):
            try:
                _ = self.owner, self.client  # Both may create a file, which takes the lock.
                yield
            except (BadInput, WorkFailed):
                raise
            except Exception as error:  # Each store and driver has errors of its own.
                raise WorkFailed(
                    f"Cannot update MLflow at {self.shown_uri}: {self.cause_of(error)}. {self._remedy()}"
                ) from None

    def cause_of(self, error: Exception) -> str:
        """Return an error's message, or only its kind if the URI has credentials, which it might repeat."""
        if self.uri != self.shown_uri:
            return getattr(error, "error_code", type(error).__name__)
        return str(error).strip().partition("\n")[0][:300].rstrip(".")

    def _remedy(self) -> str:
        if not self.is_default:
            return "Check MLFLOW_TRACKING_URI, your login and the server, then sync again. Nothing is lost."
        return (
            f"If another version of MLflow made it, run `mlflow db upgrade` on it. If it is damaged, delete "
            f"{self.folder}: sync rebuilds all but your edits and registered models."
        )

    def get_run(self, mlflow_id: str | None) -> Run | None:
        """Return the MLflow run, or None if there is none or it has been deleted."""
        try:
            run = self.client.get_run(mlflow_id) if mlflow_id else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run and run.info.lifecycle_stage == "active" else None

    def search_runs(
        self, experiment_ids: Sequence[str], query: str = "", view: int = ViewType.ACTIVE_ONLY
    ) -> Iterator[Run]:
        token = None
        while True:
            page = self.client.search_runs(list(experiment_ids), query, view, RUNS_PER_PAGE, page_token=token)
            yield from page
            if not (token := page.token):
                return

    @property
    def own_runs(self) -> str:
        """The query for this workspace's runs."""
        return f"tags.`{tags.OWNER}` = '{self.owner}'"


def id_of(run: Run) -> str:
    """Return the id that an MLflow run has in its workspace."""
    return run.data.tags.get(tags.ID) or run.data.tags.get(tags.SHOWN_ID, run.info.run_id)


def _sqlite_uri(path: Path) -> str:
    return "sqlite:///" + re.sub("[%?#]", lambda special: quote(special[0]), str(path))
