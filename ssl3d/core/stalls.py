"""Finding, from the beats of a job's ranks, that the job is stuck and which rank holds it up."""

import faulthandler
import logging
import os
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ssl3d.core import restarts
from ssl3d.core.heartbeat import Beat, beat_seconds, heartbeat, stall_seconds

log = logging.getLogger(__name__)

_SHOWN_FROM = 1 / 3
"""The share of its limit from which a pause is called a stall."""
_RANKS_NAMED = 4


class Stall(NamedTuple):
    cause: str
    is_hopeless: bool
    """Whether it has lasted long enough to give up."""


def read_beats(group: Path) -> dict[int, Beat]:
    # NFS may remember that a name was missing, but a listing is fresh.
    return {beat.rank: beat for path in group.glob("*.beat") if (beat := Beat.read(path))}


def find_stall(beats: Mapping[int, Beat], silences: Mapping[int, float]) -> Stall | None:
    """Judge a job by its `beats`, and by the seconds since each of its ranks was heard of."""
    if causes := [beat.gave_up for beat in beats.values() if beat.gave_up]:
        return Stall(causes[0], is_hopeless=True)
    limit = max((beat.limit for beat in beats.values()), default=stall_seconds())

    def named(ranks: list[int]) -> str:
        names = [f"rank {rank} on {beats[rank].host}" if rank in beats else f"rank {rank}" for rank in ranks]
        return ", ".join(names[:_RANKS_NAMED]) + f" and {len(names) - _RANKS_NAMED} more" * (
            len(names) > _RANKS_NAMED
        )

    if silent := sorted(rank for rank, seconds in silences.items() if seconds >= _SHOWN_FROM * limit):
        seconds = max(silences.values())
        return Stall(f"No sign of life for {seconds:.0f} s from {named(silent)}.", seconds >= limit)
    seconds = min((beat.idle for beat in beats.values()), default=0)
    if seconds < _SHOWN_FROM * limit:
        return None
    if stuck := sorted(rank for rank, beat in beats.items() if beat.ranks == 1 or not beat.waiting):
        return Stall(f"No progress for {seconds:.0f} s by {named(stuck)}.", seconds >= limit)
    cause = f"No progress for {seconds:.0f} s: {named(sorted(beats))} wait for each other."
    return Stall(f"{cause} The link between them, or a GPU, hangs.", seconds >= limit)


def present_stall(beats: Mapping[int, Beat]) -> Stall | None:
    """Return a job's stall, if any, from one reading of its beats. This trusts the hosts' clocks."""
    return find_stall(beats, {rank: beat.silence for rank, beat in beats.items()})


class StallWatch:
    """A watch that reads a job's beats repeatedly, so that no wrong clock or suspended job misleads it."""

    def __init__(self, group: Path, ranks: int) -> None:
        self.group, self.ranks = group, ranks
        self.beats: dict[int, Beat] = {}
        self.seconds = 0.0
        """How long it has watched."""
        self._silences: dict[int, float] = defaultdict(float)

    def look(self, elapsed: float) -> Stall | None:
        """Read the beats, and return any stall. `elapsed` seconds have passed since the last look."""
        before, self.beats = self.beats, self.beats | read_beats(self.group)
        self.seconds += elapsed
        for rank in range(self.ranks):
            heard = self.beats.get(rank) != before.get(rank)
            self._silences[rank] = 0 if heard else self._silences[rank] + elapsed
        return find_stall(self.beats, self._silences)

    def crash(self) -> Stall | None:
        """Return the cause of a job's death if a rank was trying a rung, which the next attempt skips."""
        for beat in read_beats(self.group).values():
            if beat.trying:
                return Stall(f"Rank {beat.rank} on {beat.host} died while trying {beat.trying}.", True)
        return None


def join_group(group: Path, rank: int, ranks: int) -> None:
    """Publish this process's beat among those of its job's ranks, and watch theirs.

    A rank that waits says for whom, and ends its process when the wait is hopeless. It also follows a rank
    that restarts. A thread does both, since a collective cannot be interrupted.
    """
    watch, told = StallWatch(group, ranks), False

    def look() -> None:
        nonlocal told
        stall = None if heartbeat.stepped else watch.look(beat_seconds())
        restarts.follow(watch.beats.values())
        if stall and not told:
            log.warning("Rank %d is held up. %s", rank, stall.cause)
            faulthandler.dump_traceback(2)
        told = bool(stall)
        if stall and stall.is_hopeless and ranks > 1:
            heartbeat.announce(gave_up=stall.cause)
            log.error("Rank %d gives up. %s The same command resumes the work.", rank, stall.cause)
            os._exit(1)

    def look_if_readable() -> None:
        with suppress(OSError):
            look()

    leave_group()
    group.mkdir(parents=True, exist_ok=True)
    heartbeat.facts |= {"group": str(group), "rank": rank, "ranks": ranks, "restarts": restarts.count()}
    heartbeat.publish(group / f"{rank}.beat")
    heartbeat.on_beat = look_if_readable


def own_group() -> Path | None:
    group = heartbeat.beat().group
    return Path(group) if group else None


def follow_restarts() -> None:
    """Restart if another rank has, which explains any error in a collective."""
    if group := own_group():
        restarts.follow(read_beats(group).values())


def leave_group() -> None:
    heartbeat.on_beat = None
    if group := own_group():
        path = group / f"{heartbeat.beat().rank}.beat"
        heartbeat.withdraw(path)
        with suppress(OSError):  # The last rank to leave removes the folder.
            path.unlink()
            group.rmdir()
        del heartbeat.facts["group"]
