"""MLflow's Run IDs as other names of runs. `tracking/ledger.py` writes them, so reading needs no MLflow."""

from contextlib import suppress
from pathlib import Path

from ssl3d.core.errors import Damaged
from ssl3d.core.files import read_document
from ssl3d.core.workspace import Workspace

FORMAT = 1


def ledger_folder(workspace: Workspace) -> Path:
    return workspace.root / "mlflow" / "sent"


def run_id_for(workspace: Workspace, text: str) -> str:
    """Return the id of the run whose MLflow Run ID is `text`, or else `text` itself."""
    for path in ledger_folder(workspace).glob("*.json"):
        with suppress(Damaged, OSError):  # The next sync rebuilds it.
            ledger = read_document(path, version=FORMAT, remedy="")
            current = {mlflow_id: run_id for run_id, (mlflow_id, _) in ledger.get("runs", {}).items()}
            if run_id := (ledger.get("former", {}) | current).get(text):
                return run_id
    return text
