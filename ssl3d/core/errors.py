"""The ways in which a command ends early. Each message names the cause and the remedy."""

import signal
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path


class BadInput(ValueError):
    """What the user gave cannot work. Exit status 2."""


class WorkFailed(RuntimeError):
    """The input was sound, but the work could not be finished. Exit status 1."""


class Damaged(WorkFailed):
    """A stored file is not what was written."""


class Busy(WorkFailed):
    """Another process is the writer of that folder."""


class LockLost(WorkFailed):
    """Another process has taken the folder over, so this one must leave it alone."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.folder = folder

    def __str__(self) -> str:
        return f"Another process has taken over {self.folder}."


class Restart(WorkFailed):
    """The work can go on, but only in a fresh process."""


class Stopped(BaseException):
    """A signal ended the work, which the same command resumes. Like KeyboardInterrupt, it is no failure."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.signal = signal.Signals(number)

    def __str__(self) -> str:
        return f"Stopped by {self.signal.name}. The same command resumes the work."


def chain_of(error: BaseException) -> list[BaseException]:
    """Return `error` and the errors that led to it, the latest first."""
    chain = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) and earlier not in chain:
        chain.append(earlier)
    return chain


def unknown(kind: str, name: object, valid: Iterable[str]) -> BadInput:
    """Return the error for a name that is not among `valid`, with the nearest one that is."""
    choices = sorted(valid)
    in_a_group = [choice for choice in choices if choice.endswith(f".{name}")]
    nearest = in_a_group or get_close_matches(str(name).lower(), choices, n=1, cutoff=0.5)
    hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
    listing = f" Choose from: {', '.join(choices)}." if 0 < len(choices) <= 30 else ""
    return BadInput(f"Unknown {kind} '{name}'.{hint}{listing}")
