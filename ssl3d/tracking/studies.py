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
    present, names = all_runs(workspace), ablation_names(workspace)
    studies: dict[str, dict[str, ListedRun]] = {name: {} for name in sorted(known) if name not in names}
    for name in names:
        with noting(problems):
            studies[name] = {run.id: run for run in read_listing(workspace, name).runs}
    listed = {run_id for runs in studies.values() for run_id in runs}
    single = {x.path.name: read_outcome(x, []) for x in present if x.path.name not in listed}
    return studies | {SINGLE_RUNS: _listing({id: run and run.record for id, run in single.items()})}


def _listing(records: dict[str, Record | None]) -> dict[str, ListedRun]:
    """List runs as a study would, with names that tell them apart and with their controls."""
    sound = [record for record in records.values() if record]
    names = name_runs(sound)
    untrained = {
        _network(record): record.id for record in sound if record.settings["pretext"]["name"] == "none"
    }
    controls = {x.id: untrained.get(_network(x)) for x in sound if x.id not in untrained.values()}
    return {id: ListedRun(id=id, name=names.get(id, ""), axes={}, control=controls.get(id)) for id in records}


def _network(record: Record) -> str:
    settings = flatten(record.identity or record.settings)
    return digest({key: x for key, x in settings.items() if key.startswith(("encoder", "points", "seed"))})
