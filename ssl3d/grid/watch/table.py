"""The rows of `status` as text."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from ssl3d.core.wording import counted
from ssl3d.grid.watch.status import STATES, RunStatus, has_failed, total_hours


def summary(rows: Sequence[RunStatus]) -> str:
    def tally(noun: str, parts: Sequence[RunStatus]) -> str:
        counts = Counter(part["state"] for part in parts)
        states = ", ".join(f"{counts[state]} {state}" for state in STATES if counts[state])
        return f"{counted(len(parts), noun)}{': ' * bool(parts)}{states}."

    return (
        f"{tally('run', rows)} {tally('evaluation', [part for row in rows for part in row['evaluations']])}"
    )


def hours_lines(rows: Sequence[RunStatus]) -> list[str]:
    def shown(hours: float) -> str:
        return f"{hours:,.1f} h" if hours >= 1 else f"{60 * hours:.1f} min"

    unfinished = total_hours(rows, unfinished=True)
    return [
        f"Device time on {hardware}: {shown(hours)}"
        + (f", of which {shown(unfinished[hardware])} in unfinished work." if hardware in unfinished else ".")
        for hardware, hours in sorted(total_hours(rows).items())
    ]


def status_table(rows: Sequence[RunStatus]) -> str:
    """Return the runs as plain text, with failures last, next to the prompt. rich would take seconds."""
    headings = ["id", "run", "state", "steps", "clouds/s", "left", "probe", "evaluated", "note"]
    lines = [
        headings,
        *map(_cells, sorted(rows, key=lambda row: (has_failed(row), -STATES.index(row["state"])))),
    ]
    columns = [column for column in zip(*lines, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in zip(*columns, strict=True))


def _cells(row: RunStatus) -> list[str]:
    metrics, evaluations = row["metrics"], row["evaluations"]
    rate, left = metrics.get("clouds_per_second"), row.get("seconds_left")
    # A probe evaluation's test score, or else, in brackets, the periodic probe's.
    probes = [x for key, x in metrics.items() if re.search(r"/(?![^/]*-validation)[^/@]*/svm_accuracy$", key)]
    periodic = metrics.get("probe/linear_accuracy")
    probe = f"{probes[0]:.1%}" if probes else "" if periodic is None else f"({periodic:.1%})"
    done = sum(part["state"] == "done" for part in evaluations)
    return [
        row["id"],
        row["name"],
        row["state"],
        f"{row['step']}/{row['steps']}" if "step" in row else "",
        f"{rate:,.0f}" if rate else "",
        "" if left is None else str(timedelta(seconds=round(left))),
        probe,
        f"{done}/{len(evaluations)}" if evaluations else "",
        row["cause"] or _note(row),
    ]


def _note(row: RunStatus) -> str:
    notes = ["collapsed"] * row["collapsed"]
    if row.get("waits_for", "None") != "None":
        notes.append(row["waits_for"])
    if stalls := row.get("stalls"):
        notes.append(f"started again after a stall: {stalls[-1]}")
    left = {
        what: why for part in [row, *row["evaluations"]] for what, why in part.get("fallbacks", {}).items()
    }
    return "; ".join([*notes, *fallback_notes(left)])


def fallback_notes(fallbacks: Mapping[str, str]) -> list[str]:
    return [f"without {what}: {why}" for what, why in fallbacks.items()]


def left_out_lines(document: Mapping[str, Any]) -> list[str]:
    """Return one line for each reason, however many names share it."""
    lines = []
    for key, heading in (("waiting", "Waiting"), ("not_applicable", "Not applicable")):
        names = defaultdict(list)
        for entry in document[key]:
            names[entry["reason"]].append(entry["name"])
        for reason, (first, *others) in names.items():
            lines.append(f"{heading}: {first}{f' and {len(others)} more' * bool(others)}. {reason}")
    return lines
