"""The front page of `ssl3d ui`: an experiment's runs in the order of a score, with links into MLflow.

MLflow's own table neither rounds, nor keeps its columns over a reload. The page is read from MLflow and not
from the files, so that it shows what users have renamed and deleted.
"""

from collections.abc import Mapping
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from mlflow.entities import Run

from ssl3d.tracking import tags
from ssl3d.tracking.content import FLOOR, GAIN
from ssl3d.tracking.experiments import Experiments
from ssl3d.tracking.saved_view import VIEW_KEY, column_order
from ssl3d.tracking.store import Store

_TEMPLATES = Environment(loader=PackageLoader("ssl3d.tracking"), autoescape=True, undefined=StrictUndefined)


class Column(NamedTuple):
    key: str
    dataset: str
    task: str
    metric: str
    floor: float | None
    """The best score that any run's twin, `surfels` or an untrained run has."""


def ranking_path(experiment_id: str) -> str:
    return f"/?experiment={experiment_id}"


def ranking_page(store: Store, mlflow_url: str, query: Mapping[str, str]) -> str:
    """Return the HTML for the `experiment`, or else the newest study, sorted `by` a metric's key."""
    experiments = Experiments(store).in_use()
    asked = [x for x in experiments if x.experiment_id == query.get("experiment")]
    experiment, runs = None, []
    for experiment in asked or experiments:
        if runs := list(store.search_runs([experiment.experiment_id])):
            break
    columns = _columns(runs)
    by = query.get("by") or (columns[0].key if columns else "")
    runs.sort(key=lambda run: (by not in run.data.metrics, -run.data.metrics.get(by, 0), run.info.run_name))
    runs.sort(key=lambda run: tags.OUTDATED in run.data.tags)
    return _TEMPLATES.get_template("ranking.html").render(
        experiments=sorted(experiments, key=lambda x: x.name),
        experiment=experiment,
        runs=runs,
        columns=columns,
        by=by,
        has_several_users=len({run.data.tags.get(tags.USER) for run in runs}) > 1,
        mlflow=mlflow_url,
        tags=tags,
        GAIN=GAIN,
        VIEW_KEY=VIEW_KEY,
        ranking_path=ranking_path,
    )


def _columns(runs: list[Run]) -> list[Column]:
    columns = []
    keys = {key for run in runs for key in run.data.tags.get(tags.HEADLINES, "").splitlines()}
    for key in sorted(keys, key=column_order):
        evaluation, _, metric = key.rpartition("/")
        dataset, _, task = evaluation.rpartition("/")
        floors = [run.data.metrics[key + FLOOR] for run in runs if key + FLOOR in run.data.metrics]
        columns.append(Column(key, dataset, task, metric, max(floors, default=None)))
    return columns
