"""MLflow as a view of the run folders. Jobs never talk to it: `sync` replays their files. No torch."""

import os

# MLflow reads some of these when it is imported.
os.environ.update(
    MLFLOW_DISABLE_TELEMETRY="true",
    DO_NOT_TRACK="true",
    MLFLOW_DISABLE_AGENT_HINT="true",
    MLFLOW_MODEL_CATALOG_URI="",
    MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT="true",  # that URL holds the credentials
)
# By default one call waits four minutes for a dead server. The next sync is our retry.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")

from ssl3d.tracking.serving import keep_current, serve
from ssl3d.tracking.syncing import Synced, sync

__all__ = ["Synced", "keep_current", "serve", "sync"]
