"""Where each run stands, from its own files and the queue."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any

from ssl3d.core.wording import counted
from ssl3d.core.workspace import Workspace
from ssl3d.grid.jobs.submissions import Ticket, latest_by_key, tickets
from ssl3d.grid.watch.causes import cause_of_end
from ssl3d.runs import all_runs
from ssl3d.runs.ablations import LeftOut, ablation_names, read_listing
from ssl3d.runs.outcomes import Outcome, noting, read_evaluations, read_outcome

Row = dict[str, Any]
STATES = ("failed", "running", "evaluating", "stopped", "queued", "planned", "done")
# SLURM's reasons for a wait that will never end.
_HOPELESS = re.compile("Partition(Config|NodeLimit|TimeLimit)|PerJob|BadConstraints|Invalid")


def survey(workspace: Workspace, ablation: str | None = None) -> dict[str, list[Any]]:
    """The `runs` of one ablation or of all, what is `waiting` or `not_applicable`, and unreadable files."""
    problems: list[str] = []
    listings = [read_listing(workspace, ablation)] if ablation else []
    for name in [] if ablation else ablation_names(workspace):
        with noting(problems):
            listings.append(read_listing(workspace, name))
    listed = {run.id: run for listing in listings for run in listing.runs}
    jobs = latest_by_key(tickets(workspace))
    reasons = {job.entry.reason for job in jobs.values() if job.entry and _HOPELESS.search(job.entry.reason)}
    problems += [
        f"SLURM will not start some jobs ({reason}). "
        "Run `ssl3d cancel`, correct the cluster file and launch again."
        for reason in sorted(reasons)
    ]

    rows = []
    for folder in all_runs(workspace):
        entry = listed.get(folder.path.name)
        if (entry or not ablation) and (run := read_outcome(folder, problems)):
            wanted = {evaluation.id for evaluation in entry.evaluations} if entry else set()
            evaluations = read_evaluations(folder, wanted, problems).values()
            shown = [outcome for outcome in evaluations if not ablation or outcome.record.id in wanted]
            rows.append(run_row(entry.name if entry else run.record.name, run, shown, jobs))
    return {
        "runs": sorted(rows, key=lambda row: row["name"]),
        "waiting": _left_out(entry for listing in listings for entry in listing.waiting),
        "not_applicable": _left_out(entry for listing in listings for entry in listing.not_applicable),
        "problems": problems,
    }


def _left_out(entries: Iterable[LeftOut]) -> list[Row]:
    return list({entry.name: entry.model_dump() for entry in entries}.values())


def run_row(name: str, run: Outcome, evaluations: Iterable[Outcome], jobs: Mapping[str, Ticket]) -> Row:
    settings, ticket = run.record.settings, jobs.get(run.record.id)
    row: Row = {"id": run.record.id, "name": name, "path": str(run.folder.path)}
    row |= {key: settings[key]["name"] for key in ("encoder", "pretext")}
    row |= {key: settings[key] for key in ("dataset", "seed")}
    row |= _standing(run, ticket) | _progress(run) | {"evaluations": []}
    for evaluation in evaluations:
        ticket = jobs.get(evaluation.record.id)
        if ticket and ticket.state == "ended" and run.state != "done":
            ticket = None  # how that job ended is the run's story
        part = {"id": evaluation.record.id, "name": evaluation.record.name, **_standing(evaluation, ticket)}
        row["evaluations"].append(part | {"headline": next(iter(evaluation.scores), None)})
        row["metrics"] |= {f"{part['name']}/{metric}": score for metric, score in evaluation.scores.items()}
        if part["cause"] and not row["cause"]:
            row["cause"] = f"{part['name']}: {part['cause']}"
        if run.state == "done" and part["state"] in ("queued", "running"):
            row["state"] = "evaluating"
    return row


def _standing(outcome: Outcome, ticket: Ticket | None) -> Row:
    if outcome.state == "done":
        return {"state": "done", "cause": None}
    if ticket and ticket.state != "ended":
        row = {"state": "running" if outcome.state == "running" else ticket.state, "cause": None}
        return row | ({"job": ticket.entry.id, "waits_for": ticket.entry.reason} if ticket.entry else {})
    if outcome.state == "running":
        return {"state": "running", "cause": None}
    cause = cause_of_end(ticket, outcome.cause) if ticket else outcome.cause
    return {"state": "failed" if cause else outcome.state, "cause": cause}


def _progress(run: Outcome) -> Row:
    row: Row = {"metrics": dict(run.scores), "collapsed": run.result.get("collapsed", False)}
    if run.state not in ("planned", "done"):
        with noting([]):
            row |= run.folder.read("progress") or {}
    if run.state == "running" and (rate := row["metrics"].get("clouds_per_second")):
        row["seconds_left"] = (row["steps"] - row["step"]) * row["batch_size"] / rate
    return row


def has_failed(row: Row) -> bool:
    return any(part["state"] == "failed" for part in [row, *row["evaluations"]])


def is_finished(row: Row) -> bool:
    return all(part["state"] == "done" for part in [row, *row["evaluations"]])


def summary(rows: Sequence[Row]) -> str:
    def tally(noun: str, parts: Sequence[Row]) -> str:
        counts = Counter(part["state"] for part in parts)
        states = ", ".join(f"{counts[state]} {state}" for state in STATES if counts[state])
        return f"{counted(len(parts), noun)}{': ' * bool(parts)}{states}."

    return (
        f"{tally('run', rows)} {tally('evaluation', [part for row in rows for part in row['evaluations']])}"
    )


def status_table(rows: Sequence[Row]) -> str:
    """Failures come last, next to the prompt. Plain text, since rich takes seconds for a large grid."""
    headings = ["id", "run", "state", "steps", "clouds/s", "left", "probe", "evaluated", "note"]
    lines = [
        headings,
        *map(_cells, sorted(rows, key=lambda row: (has_failed(row), -STATES.index(row["state"])))),
    ]
    columns = [column for column in zip(*lines, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in zip(*columns, strict=True))


def _cells(row: Row) -> list[str]:
    metrics, evaluations = row["metrics"], row["evaluations"]
    rate, left = metrics.get("clouds_per_second"), row.get("seconds_left")
    # A probe evaluation's score, or else, in brackets, the periodic probe's.
    probes = [value for key, value in metrics.items() if key.endswith("/svm_accuracy")]
    periodic = metrics.get("probe/linear_accuracy")
    probe = f"{probes[0]:.1%}" if probes else "" if periodic is None else f"({periodic:.1%})"
    done = sum(part["state"] == "done" for part in evaluations)
    reason = row.get("waits_for") if row.get("waits_for") != "None" else None
    return [
        row["id"],
        row["name"],
        row["state"],
        f"{row['step']}/{row['steps']}" if "step" in row else "",
        f"{rate:,.0f}" if rate else "",
        "" if left is None else str(timedelta(seconds=round(left))),
        probe,
        f"{done}/{len(evaluations)}" if evaluations else "",
        row["cause"] or ("collapsed" if row.get("collapsed") else reason or ""),
    ]


def left_out_lines(document: Mapping[str, Any]) -> list[str]:
    """One line for each reason, however many names share it."""
    lines = []
    for key, heading in (("waiting", "Waiting"), ("not_applicable", "Not applicable")):
        names = defaultdict(list)
        for entry in document[key]:
            names[entry["reason"]].append(entry["name"])
        for reason, (first, *others) in names.items():
            lines.append(f"{heading}: {first}{f' and {len(others)} more' * bool(others)}. {reason}")
    return lines
