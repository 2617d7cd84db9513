"""The ids in a study that a user means."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from ssl3d.core.errors import BadInput, Damaged, unknown
from ssl3d.core.notation import flatten
from ssl3d.core.workspace import Workspace
from ssl3d.runs.ablations import ListedRun, Listing
from ssl3d.runs.folder import Folder
from ssl3d.runs.mlflow_ids import run_id_for
from ssl3d.runs.naming import Values
from ssl3d.runs.outcomes import Outcome, read_evaluations


def members(workspace: Workspace, listing: Listing) -> dict[str, str]:
    """Return the name of each run and evaluation that the study shows, by id."""
    names = {run.id: run.name for run in listing.runs}
    for run in listing.runs:
        names |= {each.id: f"{run.name}: {each.name}" for each in run.evaluations}
        names |= {each.record.id: f"{run.name}: {each.name}" for each in _evaluations(workspace, run)}
    return names


def by_ids(workspace: Workspace, listing: Listing, texts: Iterable[str]) -> list[str]:
    """Return the run, or else the evaluation, whose id starts with each text. It need not have a folder."""
    runs, everything, chosen = [run.id for run in listing.runs], members(workspace, listing), []
    for text in texts:
        start = run_id_for(workspace, text)
        matches = [id for id in runs if id.startswith(start)] or [
            id for id in everything if id.startswith(start)
        ]
        if not (matches and start):
            raise BadInput(f"No id in {listing.name} starts with '{text}'. {_hint(listing)}")
        if len(matches) > 1:
            raise BadInput(f"'{text}' starts several ids ({', '.join(matches[:5])}). Give more of it.")
        chosen += matches
    return chosen


def by_values(workspace: Workspace, listing: Listing, only: Values) -> list[str]:
    """Return the runs that have, for every key, one of the values that `only` gives.

    With the key `evaluation`, return those runs' evaluations of these names instead.
    """
    options = {
        key: given if isinstance(given, list) else str(given).split(",") for key, given in only.items()
    }
    names = options.pop("evaluation", None)
    known = {run.id: _values(workspace, run) for run in listing.runs}
    runs, keys = listing.runs, {key for values in known.values() for key in values}
    for key, texts in options.items():
        if key not in keys:
            raise unknown("setting", key, {*keys, "evaluation"})
        runs = [
            x for x in runs if key in known[x.id] and any(_means(text, known[x.id][key]) for text in texts)
        ]
    chosen = [] if names else [run.id for run in runs]
    for run in runs if names else []:
        named = {x.id: x.name for x in run.evaluations} | {
            x.record.id: x.name for x in _evaluations(workspace, run)
        }
        chosen += [id for id, name in named.items() if name in (names or ())]
    if not chosen:
        raise BadInput(f"Nothing in {listing.name} has those values. {_hint(listing)}")
    return chosen


def outdated(workspace: Workspace, listing: Listing) -> list[str]:
    """Return the runs, and the evaluations of the other runs, that are of earlier code or data."""
    others = (run for run in listing.runs if not run.outdated)
    scores = [each.record.id for run in others for each in _evaluations(workspace, run) if each.is_outdated]
    return [run.id for run in listing.runs if run.outdated] + scores


def _evaluations(workspace: Workspace, run: ListedRun) -> Iterable[Outcome]:
    return read_evaluations(Folder(workspace.runs / run.id), run.ids, [], run.forgotten).values()


def _values(workspace: Workspace, run: ListedRun) -> Values:
    with suppress(Damaged):
        record = Folder(workspace.runs / run.id).record()
        return run.axes | flatten(record.identity) | flatten(record.settings)
    return run.axes


def _hint(listing: Listing) -> str:
    return f"See `ssl3d status --ablation {listing.name}`."


def _means(text: Any, value: Any) -> bool:
    with suppress(ValueError, TypeError):
        if type(value) in (int, float):
            return float(text) == value
    return str(text) == str(value) or (isinstance(value, bool) and str(text) == str(value).lower())
