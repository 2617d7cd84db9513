"""An exported folder's README.md: a model card in the Hugging Face Hub's form."""

import io
import logging
import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from ssl3d import __version__
from ssl3d.core.errors import BadInput
from ssl3d.core.files import atomically
from ssl3d.core.settings import digest
from ssl3d.encoders import ENCODERS
from ssl3d.models.provenance import Provenance, TaskScores, provenance_of
from ssl3d.models.store import Model, refuse_file

README = "README.md"
_LOADING, _FORMAT = "\n## How to load it\n", "\n### "
_SEAL = re.compile(r"\n<!-- ssl3d: model (\w+), text (\w+) -->\n")
"""It tells which model a card is about, and whether someone has edited the card."""
_CLASSES_LISTED = 50

log = logging.getLogger(__name__)


def export_with_readme(
    model: Model, out: Path, format: str, write: Callable[[Model, Path], Path], up: str | None = None
) -> Path:
    """Have `write` put the model into `out`, add its card, and return the path that `write` names.

    A folder may hold one model in several formats. A README that someone wrote or edited is kept.
    """
    refuse_file(out)
    subject, earlier = _read(out)
    if subject not in (None, model.fingerprint):
        raise BadInput(f"{out} holds other weights. Give another folder with --out, or remove it.")
    ways = dict(way.split("\n", 1) for way in earlier.partition(_LOADING)[2].split(_FORMAT)[1:])
    ways[format] = _loading(model, format, up or model.card.up)
    text = _about(model) + _LOADING + "".join(f"{_FORMAT}{name}\n{way}" for name, way in ways.items())
    with nullcontext(out) if out.exists() else atomically(out) as folder:
        written = write(model, folder)
        if (folder / README).exists() and not earlier:
            log.warning(
                "%s was written or edited by hand, so it is kept. Remove it for a new card.", out / README
            )
        else:
            with atomically(folder / README) as scratch:
                scratch.write_text(
                    f"{text}\n<!-- ssl3d: model {model.fingerprint}, text {digest(text)} -->\n", "utf-8"
                )
    return out / written.relative_to(folder)


def _read(folder: Path) -> tuple[str | None, str]:
    """Return the fingerprint of the model that a folder's card is about, and its text if it is unedited."""
    content = (folder / README).read_text("utf-8", "replace") if (folder / README).is_file() else ""
    if not (seal := _SEAL.search(content)):
        return None, ""
    text = content[: seal.start()] + content[seal.end() :]
    return seal[1], text if digest(text) == seal[2] else ""


def _about(model: Model) -> str:
    """Return all but the ways to load it. A model that has left its workspace has this from its own card."""
    subject, own = _read(model.folder)
    if own and subject == model.fingerprint:
        return own.partition(_LOADING)[0]
    card, provenance = model.card, provenance_of(model)
    kind = card.head.get("kind", "encoder")
    title = f"{card.encoder.name} {kind}"
    what = (
        f"A point-cloud {kind}, exported by ssl3d {__version__}. Its network is {_text(card.encoder.name)}, "
        f"which takes {card.encoder.inputs} of {card.points:,} points a cloud."
    )
    if classes := card.head.get("classes"):
        listed = ", ".join(map(_text, classes[:_CLASSES_LISTED])) + ", …" * (len(classes) > _CLASSES_LISTED)
        what += f" Its {len(classes):,} classes are, from 0 on: {listed}."
    front = _front_matter(title, kind, provenance.scores if provenance else [])
    parts = [f"---\n{front}---", f"# {_text(title)}", what, "## Data", _data(provenance)]
    return "\n\n".join([*parts, "## Scores", _scores(provenance)]) + "\n"


def _front_matter(title: str, kind: str, scores: Sequence[TaskScores]) -> str:
    """Return the card's YAML header. It names no licence, which is the author's to choose."""
    front: dict[str, Any] = {"library_name": "ssl3d", "tags": ["point-cloud", "3d", kind]}
    if kind == "encoder":
        front["pipeline_tag"] = "feature-extraction"
    results = [
        {
            "task": {"type": x.task},
            "dataset": {"type": x.dataset, "name": x.dataset, "split": x.split},
            "metrics": [{"type": name, "value": round(value, 4)} for name, value in x.metrics.items()],
        }
        for x in scores
    ]
    if results:
        front["model-index"] = [{"name": title, "results": results}]
    yaml, text = YAML(), io.StringIO()
    yaml.dump(front, text)
    return text.getvalue()


def _data(provenance: Provenance | None) -> str:
    if provenance is None:
        return (
            "These weights came without a record of their data. Ask their author for it, and for its terms."
        )
    if not provenance.lessons:
        return "It has learnt from no data."
    table = _table(["Use", "Name", "Source", "Terms"], provenance.lessons)
    return f"{table}\n\nThe terms may bind these weights too. The datasets' own texts govern."


def _scores(provenance: Provenance | None) -> str:
    rows = [
        (x.dataset, x.split, x.task, ", ".join(f"{name} {value:.4g}" for name, value in x.metrics.items()))
        for x in (provenance.scores if provenance else [])
    ]
    return _table(["Dataset", "Split", "Task", "Scores"], sorted(rows)) if rows else "None are on record."


def _loading(model: Model, format: str, up: str) -> str:
    head, note = model.card.head, ""
    if format == "onnx":
        code, note = _onnx(model, up)
    elif format == "point-mae":
        code = 'import torch\n\nweights = torch.load("point-mae.pth")["base_model"]'
        note = "It holds the encoder alone. Give it to Point-MAE's fine-tuning code with `--ckpts`."
    elif format == "mlflow":
        code = 'import mlflow\n\nfeatures = mlflow.pyfunc.load_model(".").predict(clouds)  # (B, N, C)'
        note = "It needs ssl3d installed."
    else:
        code = 'import ssl3d\n\nfeatures = ssl3d.embed(".", "shape.ply").features'
        code += '\n(prediction,) = ssl3d.predict(".", "shape.ply")' * ("kind" in head)
        note = f"Files are taken to have {up.upper()} up, unless `up=` says otherwise."
    if format != "onnx" and (plugin := ENCODERS.plugins.get(model.card.encoder.name)):
        note += (
            f" It needs the plugin {_text(plugin)}, which is not in this folder. A model never runs code by "
            f"itself: get that module, and if you trust it, set SSL3D_PLUGINS={_text(shlex.quote(plugin))}."
        )
    return f"\n```python\n{code}\n```\n\n{note}\n"


def _onnx(model: Model, up: str) -> tuple[str, str]:
    card, kind = model.card, model.card.head.get("kind")
    fields = [x for x in card.encoder.channels.per_point.fields if (x, kind) != ("colors", "colorizer")]
    outputs = {
        "classifier": "features, logits, probabilities, label",
        "segmenter": "features, logits, parts, probabilities, label",
        "colorizer": "features, predicted_colors",
    }.get(kind or "", "(features,)")
    given = ", ".join(f'"{field}": {field}' for field in fields)
    code = 'import onnxruntime\n\nsession = onnxruntime.InferenceSession("model.onnx")\n'
    code += f"{outputs} = session.run(None, {{{given}}})"
    shapes = {"colors": "(B, N, 3), from 0 to 255", "intensity": "(B, N)"}
    inputs = "; ".join(f"`{field}` {shapes.get(field, '(B, N, 3)')}" for field in fields)
    note = f"It takes float32: {inputs}. {up.upper()} is up, and B and N are free. "
    if card.head.get("normalised", True):
        note += "It centres, scales and samples each cloud itself."
    else:
        note += "It samples each cloud itself, and takes the coordinates as they are."
    note += " Every point counts, so remove missing points and far strays first."
    if cube := card.head.get("cube"):
        note += f" It has learnt from cubes of scans, with an edge of {cube:g}, so cut a scan into those."
    return code, note


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *([_text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _text(words: str) -> str:
    """Return one line that Markdown shows as it is: without markup, HTML, formulas or links."""
    markup = r"[\\`*\[\]<>|&#~$@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\."
    return re.sub(markup, lambda found: f"&#{ord(found[0])};", " ".join(words.split()))
