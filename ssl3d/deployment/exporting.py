"""Tracing a model into `model.onnx`, and checking that file against the model."""

import json
import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ssl3d import __version__
from ssl3d.core.errors import BadInput, WorkFailed
from ssl3d.core.fields import FIELDS
from ssl3d.core.files import PARTIAL, atomically
from ssl3d.data.shapes.sampling import check_up
from ssl3d.deployment.pipeline import Pipeline
from ssl3d.encoders.features import finite
from ssl3d.models import Model
from ssl3d.models.store import refuse_file

FILE = "model.onnx"
_TOLERANCE = 1e-3
"""How far a cloud's output may lie from the original's, as a share of that one's length."""
_FALLBACK = "Export it without --format, and load it with ssl3d."

log = logging.getLogger(__name__)


def export_onnx(model: Model, out: Path, up: str | None = None) -> Path:
    """Write `out/model.onnx`, for clouds whose `up` axis is by default that of the model's training files."""
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise BadInput("The export to ONNX is an extra; install it with: pip install 'ssl3d[onnx]'")
    check_up(up := up or model.card.up)
    refuse_file(out)
    if (path := out / FILE).exists() and _fingerprint(path) != model.fingerprint:
        raise BadInput(f"{path} holds other weights. Give another folder with --out, or remove it.")
    pipeline, head = Pipeline(model, up), model.card.head
    program = _traced(pipeline)
    described = {"fingerprint": model.fingerprint, "up": up, "points": str(model.card.points)}
    program.model.metadata_props.update(described)
    program.model.metadata_props.update(
        {x: json.dumps(head[x]) for x in ("classes", "class_parts") if x in head}
    )
    program.model.producer_name, program.model.producer_version = "ssl3d", __version__

    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(PARTIAL, ".", out) as folder:
        program.save(Path(folder, FILE))
        error = _check(Path(folder, FILE), pipeline)
        # Weights beyond 2 GB are a file of their own, which must be there first.
        for written in sorted(Path(folder).iterdir(), key=lambda file: file.name == FILE):
            with atomically(out / written.name) as scratch:
                written.rename(scratch)
    log.info("In onnxruntime, the outputs differ from the original's by %.0e of their length.", error)
    return path


def _fingerprint(path: Path) -> str | None:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        stored = onnx.load(path, load_external_data=False).metadata_props
    except DecodeError:
        return None
    return next((entry.value for entry in stored if entry.key == "fingerprint"), None)


@torch.no_grad()
def _traced(pipeline: Pipeline) -> Any:
    from onnx_ir.passes import common as passes
    from onnxscript import optimizer

    from ssl3d.deployment.searches import OPSET, TRANSLATIONS

    example = _clouds(pipeline, 3, pipeline.view.needs + 7)
    outputs = pipeline(*example)
    finite(outputs["features"])
    free = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    try:
        with _quiet():
            traced = torch.export.export(pipeline, example, dynamic_shapes=((free,) * len(example),))
            program = torch.onnx.export(
                traced,
                input_names=pipeline.fields,
                output_names=list(outputs),
                custom_translation_table=TRANSLATIONS,  # type: ignore[arg-type]
                opset_version=OPSET,
                # Its rewriting takes a guard such as `+ 1e-8` for `+ 0`, and drops it.
                optimize=False,
                verbose=False,
            )
            assert program is not None
            optimizer.inline(program.model)
            optimizer.fold_constants(program.model, onnx_shape_inference=True)
    except Exception as error:  # A plugin can fail in any way, in torch's tracer or in its translator.
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = " ".join(str(cause).split())[:400]
        raise WorkFailed(
            f"The encoder {pipeline.encoder.settings.name} cannot be traced. Its forward must not branch on "
            f"values, leave torch, or fix the batch size, as len(x) does and x.shape[0] does not. "
            f"{_FALLBACK} torch says: {reason}"
        ) from error
    names: dict[Any, str] = {}
    for value in program.model.graph.inputs:
        names |= {str(size): name for size, name in zip(value.shape or (), "BN", strict=False)}
    program.rename_axes(names)
    passes.RemoveUnusedNodesPass()(program.model)
    passes.ClearMetadataAndDocStringPass()(program.model)  # Nodes would name the source files' paths.
    return program


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide the tracer's warnings and log messages."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _clouds(pipeline: Pipeline, count: int, points: int) -> tuple[Tensor, ...]:
    """Return the fields of bent ellipsoids of various proportions, sizes and places."""
    random = torch.Generator().manual_seed(points)

    def uniform(*shape: int) -> Tensor:
        return torch.rand(count, *shape, generator=random)

    ball = torch.nn.functional.normalize(torch.randn(count, points, 3, generator=random), dim=-1)
    bent = (ball + uniform(1, 3) * ball.roll(1, -1).square()) * (0.2 + uniform(1, 3))
    values = {"points": 3 * uniform(1, 1).exp() * bent + uniform(1, 3), "normals": ball}
    return tuple(values.get(x, 255 * uniform(*FIELDS[x].shape(points))) for x in pipeline.fields)


@torch.no_grad()
def _check(path: Path, pipeline: Pipeline) -> float:
    """Compare the file with the original, on other sizes than were traced, and return their difference."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    sizes = (1, pipeline.view.points), (5, pipeline.view.points), (5, 2 * pipeline.view.needs)
    batches = [_clouds(pipeline, *size) for size in sizes]
    try:
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        answers = [
            session.run(None, dict(zip(pipeline.fields, map(Tensor.numpy, x), strict=True))) for x in batches
        ]
    except Exception as error:  # onnxruntime's errors have no base of their own.
        raise WorkFailed(f"onnxruntime cannot run the export. {_FALLBACK} It says: {error}") from error
    errors = list[float]()
    for clouds, answer in zip(batches, answers, strict=True):
        # A choice such as a label may go either way at a near tie, so the numbers behind it are compared.
        pairs = zip(answer, pipeline(*clouds).values(), strict=True)
        errors.extend(np.max([_distances(got, x.numpy()) for got, x in pairs if x.is_floating_point()], 0))
    # Rounding may decide a near tie between two neighbours otherwise, so a few may be further off.
    usual, *_, worst = np.sort(errors)[-4:]
    if not (usual <= _TOLERANCE and worst <= 100 * _TOLERANCE):
        raise WorkFailed(
            f"The export's outputs differ from the original's by {worst:.2g} of their length, so nothing "
            f"was written. {_FALLBACK}"
        )
    return float(worst)


def _distances(got: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return how far each cloud's output lies from the one that is `wanted`, as a share of its length."""
    if got.shape != wanted.shape:
        return np.full(len(wanted), np.inf)
    gaps, lengths = (np.linalg.norm(x.reshape(len(x), -1), axis=1) for x in (got - wanted, wanted))
    return gaps / lengths.clip(1e-12)
