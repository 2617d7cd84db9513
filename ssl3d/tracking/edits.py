"""What a user has renamed, tagged, annotated or deleted on a run. ssl3d never writes over it."""

import json
from collections.abc import Mapping

from mlflow import MlflowClient
from mlflow.entities import Run, RunTag
from mlflow.exceptions import MlflowException

from ssl3d.core.settings import digest
from ssl3d.tracking import tags


def edits_of(run: Run) -> dict[str, str | None]:
    """Return the tags that a user has changed, name and description included. A deleted one is None."""
    present, written = run.data.tags, _written(run)
    keys = [key for key in present | written if not key.startswith(tags.HIDDEN)]
    return {key: present.get(key) for key in keys if _hash(present.get(key)) != written.get(key)}


def with_hashes(ours: Mapping[str, str]) -> dict[str, str]:
    """Return ssl3d's tags, and the one by which `edits_of` will know them."""
    hashes = {key: _hash(value) for key, value in ours.items() if not key.startswith(tags.HIDDEN)}
    return {**ours, tags.WRITTEN: json.dumps(hashes, sort_keys=True)}


def tag_changes(run: Run, ours: Mapping[str, str]) -> dict[str, str | None]:
    """Return the tags to set, or to delete, so that the run has `ours` wherever no user has edited it."""
    edited = edits_of(run)
    wanted: dict[str, str | None] = dict.fromkeys(_written(run)) | with_hashes(ours)
    return {key: x for key, x in wanted.items() if key not in edited and run.data.tags.get(key) != x}


def set_tags(client: MlflowClient, mlflow_id: str, changes: Mapping[str, str | None]) -> None:
    for key in [key for key, value in changes.items() if value is None]:
        try:
            client.delete_tag(mlflow_id, key)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":  # It may be our own request, repeated.
                raise
    new = [RunTag(key, value) for key, value in changes.items() if value is not None]
    client.log_batch(mlflow_id, tags=new, synchronous=True)


def hand_on(client: MlflowClient, source: Run, heir: Run) -> bool:
    """Copy a user's edits to another run. Where both were edited, the heir's description gets the source's.

    It returns False, and copies nothing, if that description would be too long for MLflow.
    """
    given, own = edits_of(source), edits_of(heir)
    changes = {key: value for key, value in given.items() if key not in own or (value and not own[key])}
    description = (own | changes).get(tags.DESCRIPTION) or ""
    for key, value in given.items():
        if value and key not in changes and value != own[key]:
            line = {tags.DESCRIPTION: value, tags.NAME: f"Also named: {value}"}.get(key, f"{key}: {value}")
            if line not in description:
                description = changes[tags.DESCRIPTION] = f"{description}\n\n{line}".lstrip()
    if len(description) > tags.LONGEST_VALUE:
        return False
    set_tags(client, heir.info.run_id, changes)
    return True


def _written(run: Run) -> dict[str, str | None]:
    present = run.data.tags
    if tags.WRITTEN in present:
        return json.loads(present[tags.WRITTEN])
    # Version 0.1.0 kept no hashes. Its names were the four axes, and then any others as `key=value`.
    main = "/".join(run.data.params.get(axis, "") for axis in ("encoder", "pretext", "dataset", "seed"))
    first, *others = present.get(tags.NAME, "").split(" ")
    is_ours = first == main and all("=" in word for word in others)
    ours = [key for key in present if key.startswith("ssl3d.") or (key == tags.NAME and is_ours)]
    return {key: _hash(present[key]) for key in ours}


def _hash(value: str | None) -> str | None:
    return None if value is None else digest(value)
