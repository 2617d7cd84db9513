"""How fast this site has been seen to pretrain: in its runs, and by `doctor` and `bench`."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ssl3d.core.errors import Damaged
from ssl3d.core.files import read_document, write_document
from ssl3d.core.settings import digest
from ssl3d.core.workspace import Workspace
from ssl3d.runs.folder import all_runs
from ssl3d.runs.outcomes import noting, read_outcome

FORMAT = 1


class Rate(NamedTuple):
    network: dict[str, Any]
    """The `encoder`, `pretext` and `points` of the run's settings."""
    hardware: str
    clouds_per_second: float
    """The rate on each device."""
    source: str
    """`runs`, `doctor` or `bench`."""

    @classmethod
    def of(cls, settings: Mapping[str, Any], hardware: str, clouds_per_second: float, source: str) -> "Rate":
        network = {key: settings[key] for key in ("encoder", "pretext", "points")}
        return cls(network, hardware, clouds_per_second, source)

    @property
    def is_on_gpu(self) -> bool:
        return not self.hardware.startswith("CPU")


def rates_of_runs(workspace: Workspace, source: str = "runs") -> list[Rate]:
    """Return the rate of each run that has taken steps, even if it has not finished."""
    rates = []
    for folder in all_runs(workspace):
        with noting([]):
            if run := read_outcome(folder, []):
                stored = run.result or folder.read("progress") or {}
                rate, machine = stored.get("metrics", {}).get("clouds_per_second"), run.environment or stored
                if rate and "hardware" in machine:
                    each = rate / machine.get("ranks", 1)
                    rates.append(Rate.of(run.record.settings, machine["hardware"], each, source))
    return rates


def site_rates(workspace: Workspace) -> list[Rate]:
    return _kept(workspace) + rates_of_runs(workspace)


def keep_rates(workspace: Workspace, rates: Iterable[Rate]) -> None:
    """Store the rates of trials whose runs are deleted. A trial's latest rate replaces its earlier one."""
    latest = {digest(x.network, x.hardware): x._asdict() for x in [*_kept(workspace), *rates]}
    if latest:
        with suppress(OSError):  # A trial is of use in a read-only workspace too.
            write_document(_file(workspace), {"rates": list(latest.values())}, version=FORMAT)


def _kept(workspace: Workspace) -> list[Rate]:
    with suppress(FileNotFoundError, Damaged, KeyError, TypeError):
        return [Rate(**x) for x in read_document(_file(workspace), version=FORMAT, remedy="")["rates"]]
    return []


def _file(workspace: Workspace) -> Path:
    return workspace.root / "rates.json"
