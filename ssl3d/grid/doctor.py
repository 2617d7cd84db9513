"""Proving an installation and a cluster file, by a short run of each encoder that an ablation uses."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from datetime import datetime
from functools import cache
from typing import Any

from ssl3d.core.devices import visible_gpus
from ssl3d.core.errors import BadInput, WorkFailed
from ssl3d.core.files import atomically
from ssl3d.core.locks import locked
from ssl3d.core.notation import flatten
from ssl3d.core.workspace import Workspace
from ssl3d.grid.launchers import LauncherName, choose_launcher
from ssl3d.grid.plan.ablation import Ablation, Values
from ssl3d.grid.plan.plan import Plan, is_control
from ssl3d.grid.slurm import commands as slurm
from ssl3d.grid.slurm.arrays import Site
from ssl3d.grid.slurm.cluster import Cluster
from ssl3d.grid.watch.cancelling import cancel
from ssl3d.grid.watch.logs import log_files, tail
from ssl3d.grid.watch.status import RunStatus, is_finished
from ssl3d.runs import Folder
from ssl3d.runs.environment import software
from ssl3d.runs.rates import keep_rates, rates_of_runs
from ssl3d.training import RunSettings
from ssl3d.training.start import open_start, starting_from

_DATASET = "composite-256"
_MINUTES = 30
"""A trial's time limit. It is enough for a cold compile, and a short job starts sooner."""
_LOG_LINES = 200
# A bug report shows these, and no other variable, since those may hold secrets.
_VARIABLES = ("CUDA_", "NCCL_", "GLOO_", "TORCH", "TRITON_", "OMP_", "SSL3D_", "SBATCH_", "LOADEDMODULES")


def examine(
    workspace: Workspace, ablation: Ablation, cluster: Cluster, launcher: LauncherName
) -> dict[str, Any]:
    """Generate, pretrain under DeepSpeed and probe. Return the findings, and store them as `report`."""
    on_slurm = launcher == "slurm" or (launcher == "auto" and slurm.answers())
    site = Site.ask() if on_slurm and slurm.answers() else Site()
    grids = list(_trials(workspace, ablation, cluster, site if on_slurm else None))
    if not grids:
        raise BadInput(f"The ablation {ablation.name} trains nothing. Choose another with --ablation.")
    grids[0]["evaluate"] = {"task": "probe", "dataset": _DATASET, "limit": 128}

    scratch = Workspace(workspace.root / "doctor" / uuid.uuid4().hex[:8])
    plan = Plan(scratch, Ablation.parse({"name": "doctor", "grids": grids}, {}, {}))
    trials = choose_launcher(launcher, plan, _brief(cluster, site))
    refusal = None
    try:
        with locked(scratch.root):  # By this `clean` tells it from what a killed doctor has left.
            trials.launch(wait=True)
    except WorkFailed as error:  # SLURM's refusal belongs in the report too.
        refusal = str(error)
    finally:
        cancel(scratch, [], None)

    keep_rates(workspace, rates_of_runs(scratch, "doctor"))
    rows = trials.statuses()
    findings: dict[str, Any] = {"healthy": all(map(is_finished, rows)), "launcher": trials.name, **software()}
    findings["free_gigabytes"] = round(shutil.disk_usage(scratch.root).free / 1e9)
    runs = findings["runs"] = [_finding(scratch, row) for row in rows]
    findings |= {"hardware": runs[0]["hardware"], "ranks": max(run["ranks"] or 0 for run in runs)}
    findings["cause"] = refusal or next((run["cause"] for run in runs if run["cause"]), None)
    findings["report"] = workspace.root / "doctor" / f"report-{datetime.now():%Y%m%d-%H%M%S}.txt"
    with atomically(findings["report"]) as file:
        file.write_text(_report(findings, cluster, scratch))
    shutil.rmtree(scratch.root, ignore_errors=True)
    return findings


def _trials(
    workspace: Workspace, ablation: Ablation, cluster: Cluster, site: Site | None
) -> Iterator[Values]:
    """Yield each encoder's first run, and its first whose step has collectives inside, where there is one."""
    tried = set()

    @cache
    def request(encoder: str) -> Cluster:
        asked = cluster.for_encoder(encoder)
        return site.fit(asked) if site else Cluster(gpus=min(asked.ranks, len(visible_gpus())))

    for values in (x.own_values for x in ablation.combinations if not (is_control(x) or "model" in x.values)):
        if init := values.get("init"):  # The trial needs that network, and not its weights.
            started = starting_from(open_start(workspace, str(init)), values)
            values = flatten(started | {"init": None})
        run = RunSettings.read(values)
        asked = request(run.encoder.name)
        kind = run.encoder.name, run.pretext.whole_batch and asked.ranks > 1
        if kind not in tried:
            tried.add(kind)
            yield _trial(run, values, asked.ranks, on_gpu=asked.gpus > 0)


def _trial(run: RunSettings, values: Values, ranks: int, *, on_gpu: bool) -> Values:
    """Return the settings of a short run: on a GPU the ablation's own, and on a CPU tiny networks."""
    if on_gpu:
        trial = {key: value for key, value in values.items() if not key.startswith("monitor")}
        trial |= {"train.epochs": None, "train.steps": 60, "train.log_every": 10}
        trial |= {"train.warmup_steps": 0} if run.train.schedule == "hold" else {}
        trial["train.compile_from"] = 1  # It climbs the ladder as a long run does.
        trial["points"] = min(run.cloud_points, 2048)
        if "intensity" in run.encoder.inputs:  # Generated shapes have none.
            trial["encoder.inputs"] = run.encoder.inputs.replace("+intensity", "")
    else:
        trial = {key: values[key] for key in ("encoder", "pretext")}
        trial |= {"encoder.preset": "tiny", "pretext.preset": "tiny", "points": 128}
        trial |= {"engine": "deepspeed", "train.steps": 10, "train.batch_size": 4 * ranks}
    # In an ablation a list is an axis.
    trial = {key: [value] if isinstance(value, list) else value for key, value in trial.items()}
    return trial | {"dataset": _DATASET, "monitor.every": 0}


def _brief(cluster: Cluster, site: Site) -> Cluster:
    short = {"time": _MINUTES, "warning": None} if site.fit(cluster).time > _MINUTES else {}
    encoders = {name: own | short for name, own in cluster.encoders.items()}
    return cluster.replace(encoders=encoders, **short)


def _finding(scratch: Workspace, row: RunStatus) -> dict[str, Any]:
    environment = (Folder(scratch.runs / row["id"]).result() or {}).get("environment", {})
    no_trace = "The job left no trace. Can the compute nodes write to the workspace?"
    return {
        **{key: row.get(key) for key in ("id", "encoder", "pretext", "rung")},
        **{key: environment.get(key) for key in ("hardware", "ranks", "engine")},
        **{key: row["metrics"].get(key) for key in ("clouds_per_second", "memory_gib")},
        "fallbacks": row.get("fallbacks", {}),
        "cause": None if is_finished(row) else row["cause"] or no_trace,
    }


def _report(findings: dict[str, Any], cluster: Cluster, scratch: Workspace) -> str:
    variables = {key: value for key, value in sorted(os.environ.items()) if key.startswith(_VARIABLES)}
    # Set-up lines may hold secrets too.
    request = {key: value for key, value in cluster.dump().items() if key not in ("setup", "encoders")}
    sections = {"findings": findings, "cluster file": request, "variables": variables}
    parts = [f"==> {title}\n{json.dumps(part, indent=1, default=str)}\n" for title, part in sections.items()]
    for run in findings["runs"]:
        for path in log_files(scratch, Folder(scratch.runs / run["id"])):
            parts.append(f"==> log of {run['encoder']}\n{tail(path, _LOG_LINES)}")
    return "\n".join(parts)
