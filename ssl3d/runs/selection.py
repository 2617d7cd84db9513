"""The ids in a study that a user means."""

from contextlib import suppress
from typing import Any

from ssl3d.core.errors import BadInput, Damaged, unknown
from ssl3d.core.notation import flatten
from ssl3d.core.workspace import Workspace
from ssl3d.runs.ablations import Listing
from ssl3d.runs.folder import Folder
from ssl3d.runs.mlflow_ids import run_id_for
from ssl3d.runs.naming import Values
from ssl3d.runs.outcomes import read_evaluations


def by_id(workspace: Workspace, listing: Listing, text: str) -> str:
    """Return the run, or else the evaluation, whose id starts with `text`. It need not have a folder."""
    start = run_id_for(workspace, text)
    for ids in ([run.id for run in listing.runs], [x.id for run in listing.runs for x in run.evaluations]):
        matches = [id for id in ids if start and id.startswith(start)]
        if len(matches) > 1:
            raise BadInput(f"'{text}' starts several ids ({', '.join(matches[:5])}). Give more of it.")
        if matches:
            return matches[0]
    raise BadInput(
        f"No id in {listing.name} starts with '{text}'. See `ssl3d status --ablation {listing.name}`."
    )


def by_values(workspace: Workspace, listing: Listing, only: Values) -> list[str]:
    """Return the runs that have, for every key, one of the values that `only` gives."""
    known = {}
    for run in listing.runs:
        known[run.id] = dict(run.axes)
        with suppress(Damaged):
            record = Folder(workspace.runs / run.id).record()
            known[run.id] |= flatten(record.identity) | flatten(record.settings)
    chosen, keys = list(known), {key for values in known.values() for key in values}
    for key, given in only.items():
        if key not in keys:
            raise unknown("setting", key, keys)
        options = given if isinstance(given, list) else str(given).split(",")
        chosen = [id for id in chosen if key in known[id] and any(_means(x, known[id][key]) for x in options)]
    if not chosen:
        raise BadInput(
            f"No run of {listing.name} has those values. See `ssl3d status --ablation {listing.name}`."
        )
    return chosen


def _means(text: Any, value: Any) -> bool:
    with suppress(ValueError, TypeError):
        if type(value) in (int, float):
            return float(text) == value
    return str(text) == str(value) or (isinstance(value, bool) and str(text) == str(value).lower())


def outdated(workspace: Workspace, listing: Listing) -> list[str]:
    """Return the runs, and the finished evaluations of the others, that are of earlier code or data."""
    chosen = []
    for run in listing.runs:
        if run.outdated:
            chosen.append(run.id)
        else:
            outcomes = read_evaluations(Folder(workspace.runs / run.id), run.ids, []).values()
            chosen += [x.record.id for x in outcomes if x.is_outdated and x.record.id in run.ids]
    return chosen
