"""A saved view of MLflow's run table, which by default shows no score and cuts every name short."""

import json
from collections.abc import Iterable

from mlflow import MlflowClient
from mlflow.entities import Experiment

_KEY = "scores"
_TAG = f"mlflow.sharedViewState.{_KEY}"
_MOST_COLUMNS = 24  # a tag's length is limited


def ranking_page(experiment: Experiment) -> str:
    """Return the part of the ranking's link that follows the server's address."""
    query = f"workflowType=machine_learning&viewStateShareKey={_KEY}"
    return f"#/experiments/{experiment.experiment_id}/runs?{query}"


def extend_ranking(
    client: MlflowClient, experiment: Experiment, scores: Iterable[str], run_names: Iterable[str]
) -> None:
    """Add columns for `scores`. The first probe sorts the table."""
    saved = experiment.tags.get(_TAG, "{}")
    columns = {*json.loads(saved).get("selectedColumns", []), *(f"metrics.`{name}`" for name in scores)}
    shown = sorted(columns, key=lambda column: ("/probe" not in column, column))[:_MOST_COLUMNS]
    letters = {"attributes.`Run Name`": max([40, *map(len, run_names)])} | {x: len(x) - 6 for x in shown}
    view = {
        "selectedColumns": shown,
        "columnOrder": list(letters),
        "columnWidths": {column: 30 + 7 * count for column, count in letters.items()},
        **({"orderByKey": shown[0], "orderByAsc": False} if shown else {}),
    }
    if json.dumps(view) != saved:
        client.set_experiment_tag(experiment.experiment_id, _TAG, json.dumps(view))
