"""Where MLflow keeps its data: SQLite in the workspace, or whatever `MLFLOW_TRACKING_URI` names."""

import logging
import os
import re
import sqlite3
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import quote

from mlflow import MlflowClient
from mlflow.entities import Metric

from ssl3d.core.errors import BadInput, WorkFailed
from ssl3d.core.files import atomically, read_document, write_document
from ssl3d.core.locks import locked
from ssl3d.core.workspace import Workspace

log = logging.getLogger(__name__)
FORMAT = 1
Point = tuple[str, float, int, int]
"""A metric's name, its value, the time in milliseconds and the step."""


class Store:
    """A server or a database of the user's choice. It is reached through MLflow's client alone."""

    remedy = "Check MLFLOW_TRACKING_URI and the server, then sync again. Nothing is lost."

    def __init__(self, workspace: Workspace, uri: str) -> None:
        self.workspace, self.uri = workspace, uri
        self.folder = workspace.root / "mlflow"

    @property
    def is_server(self) -> bool:
        """Whether it shows its own UI and keeps its own artifacts."""
        return self.uri.startswith(("http", "databricks"))

    @property
    def shown_uri(self) -> str:
        """Without the credentials, which may stand before the host or in the query."""
        return re.sub(r"://(?!/).*@", "://", self.uri, flags=re.DOTALL).partition("?")[0]

    @property
    def artifacts(self) -> str | None:
        return None if self.is_server else (self.folder / "artifacts").as_uri()

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Be the workspace's one sync, with `client` and `owner` ready. Any failure is a `WorkFailed`."""
        for library in ("mlflow", "alembic", "urllib3"):  # they chatter, and they quote the URI
            logging.getLogger(library).setLevel(logging.CRITICAL)
        with locked(self.folder):
            self.owner = self._owner()
            try:
                self.client = self._connect()
                yield
            except (BadInput, WorkFailed):
                raise
            except Exception as error:  # each store and driver has errors of its own
                # A message can hold any piece of the URI, in any encoding.
                secret = self.uri != self.shown_uri
                kind = getattr(error, "error_code", type(error).__name__)
                cause = kind if secret else str(error).strip().partition("\n")[0].rstrip(".")
                raise WorkFailed(
                    f"Cannot update MLflow at {self.shown_uri}: {cause}. {self.remedy}"
                ) from None

    def _owner(self) -> str:
        """Tells this workspace's runs from a colleague's with the same ids, on a shared server."""
        path = self.workspace.root / "tracking.json"
        if not path.exists():
            write_document(path, {"owner": uuid.uuid4().hex}, version=FORMAT)
        return read_document(path, version=FORMAT, remedy="Delete it to send all runs anew.")["owner"]

    def _connect(self) -> MlflowClient:
        return MlflowClient(self.uri)

    def add_history(self, run_id: str, points: Sequence[Point]) -> None:
        """Add points that are not the latest of their curves. Repeating it adds nothing."""
        self.client.log_batch(run_id, [Metric(*point) for point in points], synchronous=True)


class OwnStore(Store):
    """SQLite in the workspace."""

    def __init__(self, workspace: Workspace) -> None:
        self.database = workspace.root / "mlflow" / "mlflow.db"
        super().__init__(workspace, _sqlite_uri(self.database))
        self.remedy = f"If it is damaged or of another version, delete {self.folder}: sync rebuilds it."

    def _owner(self) -> str:
        return "workspace"

    def _connect(self) -> MlflowClient:
        if not self.database.exists():
            log.info("Creating MLflow's database")
            for leftover in list(self.folder.glob("mlflow.db-*")):
                leftover.unlink()
            with atomically(self.database) as scratch:  # a migration that is cut off cannot be resumed
                MlflowClient(_sqlite_uri(scratch)).search_experiments()
        self._follow_move()
        return super()._connect()

    def _follow_move(self) -> None:
        """MLflow stores absolute paths of artifacts, and has no call to change them."""
        here = self.artifacts
        with self._transaction() as database:
            moved = "SELECT DISTINCT artifact_location FROM experiments WHERE artifact_location LIKE ?"
            for (old,) in database.execute(moved, ["file:%/mlflow/artifacts"]).fetchall():
                if old != here:
                    for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
                        database.execute(
                            f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (old, here)
                        )

    def add_history(self, run_id: str, points: Sequence[Point]) -> None:
        """Curves are nearly all of the data, and the client spends most of its time on making objects."""
        with self._transaction() as database:
            database.executemany(
                "INSERT OR IGNORE INTO metrics (key, value, timestamp, step, run_uuid, is_nan) "
                "VALUES (?, ?, ?, ?, ?, 0)",
                [(*point, run_id) for point in points],
            )

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with closing(sqlite3.connect(self.database, timeout=20)) as database, database:
            yield database


def choose_store(workspace: Workspace) -> Store:
    if not workspace.root.is_dir():
        raise BadInput(f"There is no workspace at {workspace.root}. Give yours with --workspace.")
    own, uri = OwnStore(workspace), os.environ.get("MLFLOW_TRACKING_URI")
    # MLflow's server sets the variable to the store that it serves.
    return Store(workspace, uri) if uri and uri != own.uri else own


def _sqlite_uri(path: Path) -> str:
    return "sqlite:///" + re.sub("[%?#]", lambda special: quote(special[0]), str(path))
