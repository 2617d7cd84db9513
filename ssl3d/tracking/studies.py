"""Which runs each experiment holds."""

from collections.abc import Iterable

from ssl3d.core.notation import flatten
from ssl3d.core.settings import digest
from ssl3d.core.workspace import Workspace
from ssl3d.runs import Record, all_runs
from ssl3d.runs.ablations import ListedRun, ablation_names, read_listing
from ssl3d.runs.naming import name_runs
from ssl3d.runs.outcomes import noting, read_outcome

SINGLE_RUNS = "single runs"  # No study has a space in its name.


def read_studies(
    workspace: Workspace, known: Iterable[str], problems: list[str]
) -> dict[str, dict[str, ListedRun]]:
    """Return each study's runs by id, and under `SINGLE_RUNS` those of no study.

    A `known` study that has been removed has no runs. One whose listing is damaged is left out.
    """
    # Damage is named when a run is sent.
    outcomes = {folder.path.name: read_outcome(folder, []) for folder in all_runs(workspace)}
    records = {run_id: outcome.record for run_id, outcome in outcomes.items() if outcome}
    names = ablation_names(workspace)
    studies: dict[str, list[ListedRun]] = {name: [] for name in sorted(known) if name not in names}
    for name in names:
        with noting(problems):
            studies[name] = read_listing(workspace, name).runs
    listed = {run.id for runs in studies.values() for run in runs}
    named = name_runs(record for run_id, record in records.items() if run_id not in listed)
    studies[SINGLE_RUNS] = [
        ListedRun(id=x, name=named.get(x, ""), axes={}) for x in outcomes if x not in listed
    ]
    for runs in studies.values():
        _add_controls([(run, records[run.id]) for run in runs if run.id in records])
    return {name: {run.id: run for run in runs} for name, runs in studies.items()}


def _add_controls(runs: list[tuple[ListedRun, Record]]) -> None:
    """Give a run that was launched without a control the untrained run of its network and seed, if any."""
    untrained = {run.id: _network(x) for run, x in runs if x.settings["pretext"]["name"] == "none"}
    controls = {network: run_id for run_id, network in untrained.items()}
    for run, record in runs:
        if not run.control and run.id not in untrained:
            run.control = controls.get(_network(record))


def _network(record: Record) -> str:
    settings = flatten(record.identity or record.settings)
    return digest({key: x for key, x in settings.items() if key.startswith(("encoder", "points", "seed"))})
