"""The batch script of an array.

The script runs the cluster file's set-up, starts the ranks with srun, and then runs the watchdog. Only the
script calls SLURM's commands, so a container needs none of them.
"""

import shlex
import sys
from pathlib import Path
from typing import Any

import submitit

from ssl3d.core.internals import submitit_script
from ssl3d.grid.jobs.submissions import FAILS, STARTS, Submission
from ssl3d.grid.slurm.cluster import Cluster
from ssl3d.grid.slurm.watchdog import NOT_REQUEUED

_STALLS_FOR_SET_UP = 10
# BASH_SOURCE leaves what a sourced file does to that file.
_ON_ERROR = (
    f'[ ${{#BASH_SOURCE[@]}} -gt 1 ] || {{ echo "{FAILS}A setup line failed: $BASH_COMMAND"; exit 1; }}'
)


def executor(submission: Submission, asked: Cluster, code: Path) -> submitit.SlurmExecutor:
    made = submitit.SlurmExecutor(submission.path, python=_start_of_command(asked))
    made.update_parameters(**_parameters(submission, asked, code))
    return made


def script_text(submission: Submission, asked: Cluster, code: Path) -> str:
    """Return the script that `executor` would submit."""
    parameters = _parameters(submission, asked, code)
    return submitit_script(_start_of_command(asked), submission.path, len(submission.keys), parameters)


def _parameters(submission: Submission, asked: Cluster, code: Path) -> dict[str, Any]:
    """Return the arguments for submitit, which quotes them."""
    gpus = ":".join(filter(None, ["gpu", asked.gpu_type, str(asked.gpus)]))
    own_options = {
        # submitit makes a plain job of an array of one.
        "output": submission.log("%a" if len(submission.keys) > 1 else 0),
        "hold": True,
        "requeue": True,
        "kill-on-invalid-dep": "yes",
    }
    return {
        "job_name": submission.job_name,
        **{
            key: getattr(asked, key) for key in ("partition", "account", "qos", "constraint", "nodes", "time")
        },
        "ntasks_per_node": asked.ranks_per_node,
        "cpus_per_task": asked.cpus,
        "gres": gpus if asked.gpus else None,
        "mem": asked.memory and f"{round(1024 * asked.memory * asked.ranks_per_node)}M",
        "signal_delay_s": asked.warning_seconds,
        "array_parallelism": asked.parallel,
        "wckey": None,
        "stderr_to_stdout": True,
        "additional_parameters": {key: value or True for key, value in asked.options.items()} | own_options,
        "use_srun": False,
        "setup": [*_set_up(asked, code), *_supervision(submission, asked)],
    }


def _set_up(asked: Cluster, code: Path) -> list[str]:
    variables = {"SSL3D_STALL_SECONDS": asked.stall} | (
        {"SSL3D_SCRATCH": asked.scratch} if asked.scratch else {}
    )
    # Each line is evaluated as a whole, so that its status counts and its syntax cannot spoil the script.
    lines = [*asked.setup, f"ssl3d_wrapper=({asked.wrapper or ''})"]
    seconds = _STALLS_FOR_SET_UP * asked.stall
    hangs = f"{FAILS}The setup lines took over {seconds} s. Shorten them, or raise cluster.stall."
    return [
        f"echo {shlex.quote(STARTS)}",
        f"export OMP_NUM_THREADS=${{OMP_NUM_THREADS:-{asked.cpus}}}",
        shlex.join(["export", *(f"{key}={value}" for key, value in variables.items())]),
        # The watchdog can start only after the set-up. A line on its input ends this timer.
        f"exec 9> >(read -rt {seconds}; [ $? -le 128 ] || {{ echo {shlex.quote(hangs)}; kill $$; }})",
        f"trap {shlex.quote(_ON_ERROR)} ERR",
        *(f"eval {shlex.quote(line)}" for line in lines),
        "trap - ERR; set +eu; echo >&9; exec 9>&-",
        f"ssl3d_code={shlex.quote(str(code))}${{PYTHONPATH:+:$PYTHONPATH}}",
        # With -P the current folder, which may be the checkout, does not come before the frozen code.
        'ssl3d_python=("${ssl3d_wrapper[@]}" env "PYTHONPATH=$ssl3d_code" '
        f"{shlex.quote(asked.python or sys.executable)} -P)",
    ]


def _supervision(submission: Submission, asked: Cluster) -> list[str]:
    folder = shlex.quote(str(submission.path))
    return [
        "",
        "requeue() {",
        # The last element of an array has the array's own number, by which all of them would be requeued.
        "    local job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_JOB_ID:+_$SLURM_ARRAY_TASK_ID} now",
        "    unset ${!SQUEUE_@}",
        # On a node that SLURM has lost, this would revive a cancelled job, or end its next attempt.
        '    now=$(squeue --noheader --all --states=running --jobs="$job" --Format=restartcnt) &&',
        '        [ "${now// /}" != "${SLURM_RESTART_COUNT:-0}" ] && return',
        '    scontrol requeue "$job" || echo "$1"',
        "}",
        "supervised() {",
        f"    local running={folder}/$SLURM_JOB_ID.${{SLURM_RESTART_COUNT:-0}}.running status",
        '    touch "$running" || exit',
        '    { "$@"; status=$?; rm -f "$running"; exit $status; } &',
        f'    "${{ssl3d_python[@]}}" -m ssl3d.grid.slurm.watchdog {folder} {asked.ranks} "$running"',
        "    status=$?",
        "    [ $status != 0 ] || { wait $!; exit; }",
        *(
            f"    [ $status != {status} ] || requeue {shlex.quote(FAILS + cause)}"
            for status, cause in NOT_REQUEUED.items()
        ),
        "    exit $status",
        "}",
    ]


def _start_of_command(asked: Cluster) -> str:
    # srun does not always inherit the job's CPUs and environment.
    srun = f"srun --unbuffered --export=ALL --kill-on-bad-exit=1 --cpus-per-task={asked.cpus}"
    # SLURM signals a wrapper too, which must live until the ranks have saved.
    shield = """ bash -c 'trap "" USR2 TERM; exec "$@"' -""" if asked.wrapper else ""
    return f'supervised {srun}{shield} "${{ssl3d_python[@]}}"'
