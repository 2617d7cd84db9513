"""MLflow as a view of the run folders. Jobs never talk to it: `sync` replays their files. No torch.

syncing       the order of a sync: it opens the `store`, and gives the `studies` their `experiments`
ledger        which runs have changed since they were sent
content       what one run's folder has to show, with its `pictures`
mirror        sends that content to one MLflow run, and respects the user's `edits`
serving       `ssl3d ui`: the `ranking` in front of MLflow's server, for this user alone (`access`)
registry      an encoder as an MLflow model
"""

import os

# MLflow reads some of these when it is imported.
os.environ.update(
    MLFLOW_DISABLE_TELEMETRY="true",
    DO_NOT_TRACK="true",
    MLFLOW_DISABLE_AGENT_HINT="true",
    MLFLOW_MODEL_CATALOG_URI="",
    MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT="true",  # That URL holds the credentials.
)
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # `retrying.py` does that.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")

from ssl3d.tracking.ranking import ranking_path
from ssl3d.tracking.registry import export_mlflow, register
from ssl3d.tracking.serving import keep_current, serve
from ssl3d.tracking.syncing import Synced, sync

__all__ = ["Synced", "export_mlflow", "keep_current", "ranking_path", "register", "serve", "sync"]
