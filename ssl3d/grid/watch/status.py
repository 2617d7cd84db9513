"""Where each run stands, from its own files and the queue."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ssl3d.core.stalls import present_stall, read_beats
from ssl3d.core.workspace import Workspace
from ssl3d.grid.watch.causes import cause_of_end
from ssl3d.grid.watch.queue import Queue, SubmittedJob
from ssl3d.runs import all_runs
from ssl3d.runs.ablations import LeftOut, ablation_names, read_listing
from ssl3d.runs.device_time import device_hours
from ssl3d.runs.naming import name_runs
from ssl3d.runs.outcomes import Outcome, noting, read_evaluations, read_outcome

RunStatus = dict[str, Any]
"""A run as `status --json` gives it."""
STATES = ("failed", "stalled", "running", "evaluating", "stopped", "queued", "planned", "done")
UNDER_WAY = ("stalled", "running", "evaluating", "queued")


def survey(workspace: Workspace, ablation: str | None = None) -> dict[str, Any]:
    """Return the runs of one ablation or of all, what is left out, any problems, and the hours taken."""
    problems: list[str] = []
    listings = [read_listing(workspace, ablation)] if ablation else []
    for name in [] if ablation else ablation_names(workspace):
        with noting(problems):
            listings.append(read_listing(workspace, name))
    listed = {run.id: run.name for listing in listings for run in listing.runs}
    wanted = {id for listing in listings for run in listing.runs for id in run.ids}
    forgotten = {id for run in listings[0].runs for id in run.forgotten} if ablation else ()
    queue = Queue(workspace)
    problems += hopeless_waits(queue.live)

    folders = (folder for folder in all_runs(workspace) if folder.path.name in listed or not ablation)
    runs = [run for folder in folders if (run := read_outcome(folder, problems))]
    names = name_runs(run.record for run in runs if run.record.id not in listed) | listed
    rows = []
    for run in runs:
        evaluations = read_evaluations(run.folder, wanted, problems, forgotten).values()
        shown = [outcome for outcome in evaluations if not ablation or outcome.record.id in wanted]
        rows.append(run_status(names[run.record.id], run, shown, queue))
    return {
        "runs": sorted(rows, key=lambda row: row["name"]),
        "waiting": _left_out(entry for listing in listings for entry in listing.waiting),
        "not_applicable": _left_out(entry for listing in listings for entry in listing.not_applicable),
        "problems": problems,
        "device_hours": total_hours(rows),
    }


def total_hours(rows: Iterable[RunStatus], *, unfinished: bool = False) -> dict[str, float]:
    """Return the hours on each kind of device, of all runs and evaluations or of the `unfinished` ones."""
    hours = Counter[str]()
    for part in (part for row in rows for part in [row, *row["evaluations"]]):
        if not (unfinished and part["state"] in ("done", "evaluating")):
            hours.update(part["device_hours"])
    return dict(hours)


def hopeless_waits(jobs: Iterable[SubmittedJob]) -> list[str]:
    reasons = {job.in_slurm.reason for job in jobs if job.in_slurm and job.in_slurm.is_hopeless}
    return [
        f"SLURM will not start some jobs ({reason}). Correct the cluster file and launch again."
        for reason in sorted(reasons)
    ]


def _left_out(entries: Iterable[LeftOut]) -> list[dict[str, str]]:
    return list({entry.name: entry.model_dump() for entry in entries}.values())


def run_status(name: str, run: Outcome, evaluations: Iterable[Outcome], queue: Queue) -> RunStatus:
    settings = run.record.settings
    row: RunStatus = {"id": run.record.id, "name": name, "path": str(run.folder.path)}
    row |= {key: settings[key]["name"] for key in ("encoder", "pretext")}
    row |= {key: settings[key] for key in ("dataset", "seed")}
    row |= _standing(run, queue.by_key.get(run.record.id), queue)
    row |= _progress(run, row["state"]) | {"evaluations": [], "device_hours": _hours(run)}
    for evaluation in evaluations:
        job = queue.by_key.get(evaluation.record.id)
        if job and job.state == "ended" and run.state != "done":
            job = None  # That job never came to this evaluation, so its end says nothing about it.
        part: RunStatus = {
            "id": evaluation.record.id,
            "name": evaluation.name,
            "fingerprint": evaluation.fingerprint,
        }
        part |= _standing(evaluation, job, queue) | {"device_hours": _hours(evaluation)}
        row["evaluations"].append(part | {"headline": next(iter(evaluation.scores), None)})
        row["metrics"] |= {f"{part['name']}/{metric}": score for metric, score in evaluation.scores.items()}
        if part["cause"] and not row["cause"]:
            row["cause"] = f"{part['name']}: {part['cause']}"
        if run.state == "done" and part["state"] in UNDER_WAY and row["state"] != "stalled":
            row["state"] = "stalled" if part["state"] == "stalled" else "evaluating"
    return row


def _standing(outcome: Outcome, job: SubmittedJob | None, queue: Queue) -> dict[str, Any]:
    """Return the `state` and `cause` of a run or evaluation, and what else is known of its job."""
    if outcome.state == "done":
        how = {key: x for key, x in outcome.environment.items() if key in ("engine", "rung", "fallbacks")}
        return {"state": "done", "cause": None, **how}
    about: dict[str, Any] = {}
    if job and job.in_slurm:
        about = {"job": job.in_slurm.id, "waits_for": job.in_slurm.reason}
    if job and job.state != "ended" and outcome.state != "planned":
        about["stalls"] = job.submission.stalls(job.index)

    writer = outcome.folder.writer() if outcome.state == "running" else None
    if job and job.state == "running":
        stall = job.stall
    elif writer and not queue.has_dropped(writer):
        stall = present_stall(read_beats(Path(writer.group)) if writer.group else {0: writer})
    elif job and job.state == "queued":
        return {"state": "queued", "cause": None, **about}
    else:
        cause = cause_of_end(job.log, outcome.cause) if job else outcome.cause
        state = "stopped" if outcome.state == "running" else outcome.state
        return {"state": "failed" if cause else state, "cause": cause}
    return {"state": "stalled" if stall else "running", "cause": stall and stall.cause, **about}


def _hours(outcome: Outcome) -> dict[str, float]:
    has_begun = outcome.state != "planned" or outcome.folder.path.exists()
    return dict(+device_hours(outcome.folder, outcome.result)) if has_begun else {}


def _progress(run: Outcome, state: str) -> dict[str, Any]:
    row: dict[str, Any] = {"metrics": dict(run.scores), "collapsed": run.result.get("collapsed", False)}
    if run.state not in ("planned", "done"):
        with noting([]):
            row |= run.folder.read("progress") or {}
    if state == "stalled":
        row["metrics"].pop("clouds_per_second", None)
    if state == "running" and "step" in row and (rate := row["metrics"].get("clouds_per_second")):
        row["seconds_left"] = (row["steps"] - row["step"]) * row["batch_size"] / rate
    return row


def has_failed(row: RunStatus) -> bool:
    return any(part["state"] == "failed" for part in [row, *row["evaluations"]])


def is_finished(row: RunStatus) -> bool:
    return all(part["state"] == "done" for part in [row, *row["evaluations"]])
