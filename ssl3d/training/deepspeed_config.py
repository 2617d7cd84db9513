"""DeepSpeed's configuration: what ssl3d needs of it, and what a user's JSON file may change."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, TypeAdapter, ValidationError

from ssl3d.core.errors import BadInput
from ssl3d.core.notation import flatten, merge, nest

_ZERO = "zero_optimization"
_DEVICE = Literal["none", "cpu"]
_FLAGS = "overlap_comm contiguous_gradients reduce_scatter allgather_partitions round_robin_gradients"
_SIZES = "stage3_prefetch_bucket_size stage3_max_live_parameters stage3_max_reuse_distance"

_TUNING: dict[str, Any] = {
    f"{_ZERO}.stage": Annotated[int, Field(ge=0, le=3)],
    f"{_ZERO}.reduce_bucket_size": PositiveInt,
    f"{_ZERO}.allgather_bucket_size": PositiveInt,
    f"{_ZERO}.use_multi_rank_bucket_allreduce": bool,
    **{f"{_ZERO}.{key}": bool for key in _FLAGS.split()},
    **{f"{_ZERO}.{key}": NonNegativeInt for key in _SIZES.split()},
    **{f"{_ZERO}.offload_{what}.device": _DEVICE for what in ("optimizer", "param")},
    **{f"{_ZERO}.offload_{what}.pin_memory": bool for what in ("optimizer", "param")},
    "communication_data_type": Literal["fp32", "bf16"],
    "steps_per_print": PositiveInt,
    "wall_clock_breakdown": bool,
    **{f"comms_logger.{key}": bool for key in ("enabled", "verbose", "prof_all", "debug")},
}
"""The keys that change only speed, memory or logging, and the values that each takes."""

_WITHOUT_EFFECT = {
    "zero_allow_untested_optimizer",
    "zero_force_ds_cpu_optimizer",
    f"{_ZERO}.sub_group_size",
    f"{_ZERO}.stage3_param_persistence_threshold",
    f"{_ZERO}.stage3_gather_16bit_weights_on_model_save",
}
"""Common keys for what ssl3d's own optimiser, gathering and saving replace."""

_EXPERIMENT = {
    "train_batch_size": "train.batch_size",
    "train_micro_batch_size_per_gpu": "train.micro_batch_size",
    "gradient_accumulation_steps": "train.micro_batch_size",
    "gradient_clipping": "train.clip",
    "optimizer": "train.lr and train.weight_decay",
    "scheduler": "train.schedule and train.warmup",
    **dict.fromkeys(("fp16", "bf16", "amp", "torch_autocast", "data_types"), "train.precision"),
}
"""The keys that a run's own settings decide."""


def read_config(given: Any) -> dict[str, Any]:
    """Return the tuning keys of a JSON file or of its content. Refuse all that could change the result."""
    try:
        content = json.loads(Path(given).expanduser().read_bytes()) if isinstance(given, str) else given
    except (OSError, ValueError) as error:
        raise BadInput(f"engine.config={given} cannot be read as JSON: {error}.") from None
    if not isinstance(content, Mapping):
        raise BadInput(f"engine.config={given} must be a JSON object of DeepSpeed's keys.")
    tuning = {}
    for key, value in flatten({name: x for name, x in content.items() if not _defers(name, x)}).items():
        if value in ("auto", None, {}) or key in _WITHOUT_EFFECT:
            continue
        if setting := _EXPERIMENT.get(key.partition(".")[0]):
            raise BadInput(
                f"'{key}' in engine.config would change the experiment. Remove it, or make it \"auto\", "
                f"and use {setting}."
            )
        if key not in _TUNING:
            raise BadInput(
                f"'{key}' in engine.config is not known to leave the experiment as it is. Remove it. "
                f"These are: {', '.join(_TUNING)}."
            )
        try:
            tuning[key] = TypeAdapter(_TUNING[key]).validate_python(value)
        except ValidationError as error:
            raise BadInput(
                f"Bad value {value!r} for '{key}' in engine.config. {error.errors()[0]['msg']}."
            ) from None
    return nest(tuning)


def _defers(name: str, section: Any) -> bool:
    """Tell whether a section leaves its matter to the program, as files for other trainers often do."""
    if not isinstance(section, Mapping):
        return False
    if name in ("optimizer", "scheduler"):
        is_ours = name == "scheduler" or str(section.get("type")).lower() == "adamw"
        values = section.get("params")
        return is_ours and isinstance(values, Mapping) and list(set(map(str, values.values()))) == ["auto"]
    return section.get("enabled") in (False, "auto")


def choices_in(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the engine's settings that a checked config decides."""
    keys = flatten(config)
    device = keys.get(f"{_ZERO}.offload_optimizer.device")
    choices = {
        "zero": keys.get(f"{_ZERO}.stage"),
        "exchange": keys.get("communication_data_type"),
        "offload": device and device != "none",
    }
    return {name: value for name, value in choices.items() if value is not None}


def full_config(
    users: Mapping[str, Any],
    *,
    zero: int,
    flat: bool,
    exchange: str,
    offload: bool,
    passes: int,
    gathered: int,
) -> dict[str, Any]:
    """Return the configuration for a step of that many backward `passes`.

    Stage 3 fetches ahead until that many parameters are `gathered`.
    """
    tuning: dict[str, Any] = {"contiguous_gradients": False}  # A bucket would only copy the flat gradient.
    if not flat:
        # DeepSpeed's own sizes exceed most networks, so nothing would overlap or stay sharded.
        tuning = {"overlap_comm": True, "reduce_bucket_size": 10_000_000, "stage3_max_reuse_distance": 0}
        tuning |= {"stage3_prefetch_bucket_size": gathered, "stage3_max_live_parameters": gathered}
    fixed: dict[str, Any] = {
        "stage": zero,
        "parameter_alignment": not flat,
        "sub_group_size": 2**62,  # The optimiser clips, so it must get its whole shard in one call.
        "stage3_param_persistence_threshold": 0,  # A teacher's gathered weights would go stale.
        "memory_efficient_linear": False,  # It would replace torch's function for the whole process.
    }
    if offload:
        fixed["offload_optimizer"] = {"device": "cpu"}
    elif zero in (1, 2):
        fixed["compute_grad_norm"] = False  # It would wait for the GPU.
    required = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": passes,
        "gradient_clipping": 0.0,
        "communication_data_type": exchange,
        _ZERO: fixed,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,  # That one needs a C++ compiler.
        "timers": {"throughput": {"enabled": False}},  # It would wait for the GPU twice a step.
    }
    return merge({_ZERO: tuning}, users, required)
