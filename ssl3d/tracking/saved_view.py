"""A saved view of MLflow's own table of runs, which by default shows no score and cuts every name short."""

import json
from collections.abc import Iterable

from mlflow import MlflowClient
from mlflow.entities import Experiment

VIEW_KEY = "scores"
SAVED_VIEW = f"mlflow.sharedViewState.{VIEW_KEY}"
_MOST_COLUMNS = 24  # A tag's length is limited.


def extend_saved_view(
    client: MlflowClient, experiment: Experiment, scores: Iterable[str], run_names: Iterable[str]
) -> None:
    """Add columns for `scores`. The first probe sorts the table."""
    saved = experiment.tags.get(SAVED_VIEW, "{}")
    try:
        columns = json.loads(saved)["selectedColumns"] if SAVED_VIEW in experiment.tags else []
    except (ValueError, KeyError):
        return  # A user has saved a view over ours.
    shown = sorted({*columns, *(f"metrics.`{name}`" for name in scores)}, key=column_order)[:_MOST_COLUMNS]
    letters = {"attributes.`Run Name`": max([40, *map(len, run_names)])} | {x: len(x) - 6 for x in shown}
    view = {
        "selectedColumns": shown,
        "columnOrder": list(letters),
        "columnWidths": {column: 30 + 7 * count for column, count in letters.items()},
        **({"orderByKey": shown[0], "orderByAsc": False} if shown else {}),
    }
    if json.dumps(view) != saved:
        client.set_experiment_tag(experiment.experiment_id, SAVED_VIEW, json.dumps(view))


def column_order(key: str) -> tuple[bool, bool, str]:
    """Sort probes first, and outdated evaluations last."""
    return " earlier " in key, "/probe" not in key, key
