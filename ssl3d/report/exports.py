"""The tables for spreadsheets and for papers."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any
from unicodedata import normalize

from ssl3d.core.spreadsheets import as_text
from ssl3d.report.arms import Label
from ssl3d.report.intervals import Interval
from ssl3d.report.tables import Cell, Table
from ssl3d.runs.naming import grouped
from ssl3d.runs.shape_scores import SURFELS

_SCORE_COLUMNS = (
    "evaluation,metric,encoder,pretext,dataset,variant,steps,batch_size,mean,deviation,seeds,"
    "gain,gain_margin,gain_pairs,within_noise,collapsed,thesis,thesis_table,runs,"
    "gain_model_margin,twin,floor,clears_floor,validation,chosen,leader,whole_split_mean,unseen_shapes,seen_shapes,"
    "fingerprint"
)
_EFFECT_COLUMNS = "evaluation,metric,axis,level,effect,margin,seeds,within_noise"
_ONE_SEED = "One seed ranks models, not methods."
_MOST_ROWS = 16
_MOST_FLOATS = 16
"""LaTeX gives up when too many tables wait for a page."""
_PLAIN = re.compile("[ -~][\u0300-\u0304\u0306-\u0308\u030a-\u030c\u0327]?|[ßøØæÆłŁ]")
"""The characters, decomposed, that pdfLaTeX can set with its own fonts."""
_TEX = {char: "\\" + char for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "\n": " ",
    "×": r"$\times$",
}


def scores_csv(tables: Iterable[Table]) -> str:
    """Return a line for each cell, with scores as fractions."""
    return _as_csv(_SCORE_COLUMNS, ((table, line) for table in tables for line in _score_lines(table)))


def effects_csv(tables: Iterable[Table]) -> str:
    """Return a line for each level of each axis, with effects as fractions."""
    lines = (
        (table, {"axis": axis, "level": level, "effect": x.mean, "within_noise": x.is_noise} | x._asdict())
        for table in tables
        for axis, level, x in table.effects
    )
    return _as_csv(_EFFECT_COLUMNS, lines)


def _as_csv(columns: str, lines: Iterable[tuple[Table, Mapping[str, Any]]]) -> str:
    text = io.StringIO()
    writer, names, escaped = csv.writer(text), columns.split(","), cache(as_text)
    writer.writerow(names)
    for table, line in lines:
        values = map({"evaluation": table.protocol.title, "metric": table.metric, **line}.get, names)
        writer.writerow([escaped(x) if isinstance(x, str) else x for x in values])
    return text.getvalue()


def _score_lines(table: Table) -> Iterator[dict[str, Any]]:
    shared = {
        "fingerprint": table.protocol.example.fingerprint,
        "floor": table.floor and table.floor.sample.mean,
        "unseen_shapes": table.leak.unseen if table.leak and table.leak.is_avoided else None,
    }
    swept = {
        arm: (x, sweep.chosen and arm is sweep.chosen)
        for sweep in table.sweeps
        for arm, x in sweep.validation.items()
    }
    for arm, cell in table.cells.items():
        if not (cell.sample and cell.whole):
            continue
        line = shared | cell.sample._asdict() | {"collapsed": cell.collapsed, "leader": cell is table.leader}
        line |= {"encoder": str(arm.encoder), "pretext": str(arm.pretext), "dataset": arm.dataset}
        line |= {"variant": ", ".join(filter(None, [arm.variant, table.protocol.choices.get(arm)]))}
        line |= {"whole_split_mean": cell.whole.mean, "seen_shapes": None if cell.is_unchecked else cell.seen}
        clears = cell.over_floor and cell.over_floor.is_positive
        # Without surfels the true floor may be far higher.
        line["clears_floor"] = None if clears and not table.surfels else clears
        line["twin"] = cell.twin and cell.twin.mean
        seeds = sorted(table.protocol.scores(arm, table.metric))
        line["runs"] = " ".join(f"runs/{arm.runs[seed].folder.path.name}" for seed in seeds)
        if arm.is_pretrained:
            line |= {key: arm.settings.get(f"train.{key}") for key in ("steps", "batch_size")}
        if gain := cell.gain:
            line |= {"gain": gain.mean, "gain_margin": gain.margin, "gain_pairs": gain.seeds}
            line |= {"within_noise": gain.is_noise, "gain_model_margin": gain.model_margin}
        if cell.thesis:
            line |= {"thesis": cell.thesis.score, "thesis_table": cell.thesis.table}
        if arm in swept:
            validation, is_chosen = swept[arm]
            line |= {"validation": validation and validation.mean, "chosen": is_chosen}
        yield line
    if table.surfels and not any(arm.encoder.name == SURFELS for arm in table.cells):
        yield shared | table.surfels._asdict() | {"encoder": SURFELS, "pretext": "none", "dataset": "none"}


def as_latex(tables: Iterable[Table]) -> str:
    floats = [x for table in tables for x in (*_score_tables(table), _effect_table(table)) if x]
    batches = ("".join(floats[x : x + _MOST_FLOATS]) for x in range(0, len(floats), _MOST_FLOATS))
    return "% Needs \\usepackage{booktabs,graphicx}\n" + "\\clearpage\n".join(batches)


def _score_tables(table: Table) -> Iterator[str]:
    """Yield the table in parts that each fit a page."""
    parts = []
    for columns, subtables in grouped(table.subtables, lambda subtable: subtable.columns).items():
        rows = [(subtable.title("pretrained on"), row) for subtable in subtables for row in subtable.rows]
        parts += [(columns, rows[x : x + _MOST_ROWS]) for x in range(0, len(rows), _MOST_ROWS)]
    key = " ".join(_key(table))
    for number, (columns, rows) in enumerate(parts, 1):
        lines, above = [_line("Encoder", "untrained", *map(_heading, columns))], None
        for title, row in rows:
            controls = " / ".join(_cell(table, cell) for cell in row.controls) or "--"
            cells = (_cell(table, row.cells.get(column)) for column in columns)
            if title != above:
                lines += [
                    r"\midrule",
                    rf"\multicolumn{{{2 + len(columns)}}}{{l}}{{\emph{{{_tex(title)}}}}} \\",
                ]
            lines += [r"\addlinespace[2pt]", _line(_heading(row.label), controls, *cells)]
            above = title
        suffix = f", part {number}" * (number > 1)
        yield _float(table, suffix, key, "l" + "c" * (1 + len(columns)), lines)


def _heading(label: Label) -> str:
    return _stacked(_tex(label.name), *map(_tex, label.settings.split(", ")), align="l")


def _stacked(first: str, *smaller: str, align: str = "c") -> str:
    below = "".join(rf"\\[-2pt]{{\scriptsize {line}}}" for line in smaller if line)
    return rf"\begin{{tabular}}[t]{{@{{}}{align}@{{}}}}{first}{below}\end{{tabular}}" if below else first


def _key(table: Table) -> Iterator[str]:
    baseline = "run's untrained twin" if table.protocol.example.is_frozen else "from-scratch control"
    seeds = f"n={table.shared_seeds}" if table.shared_seeds else "n"
    yield rf"Mean $\pm$ deviation over ${seeds}$ seeds, and the gain over the {baseline} with its interval."
    yield r"$\approx$: within noise (95\%, corrected for the number of cells)."
    if any(x and x.seeds == 1 for cell in table.scored for x in (cell.sample, cell.gain)):
        yield _ONE_SEED
    if fingerprint := table.protocol.example.fingerprint:
        yield f"Data version {_tex(fingerprint)}."
    if table.usual_budget:
        yield rf"Budgets differ: {_tex(table.usual_budget)} (steps $\times$ batch), unless stated."
    if any(cell.collapsed for cell in table.scored):
        yield r"$\dagger$: collapsed."
    if table.floor:
        yield rf"$\downarrow$: does not clear the floor of {table.text(table.floor.sample.mean)}"
        yield f"({_tex(table.floor.name)}{'' if table.surfels else '; surfels has not been scored'})."
    if table.chosen or table.protocol.choices:
        yield "Settings were chosen on validation shapes."
    if table.leak and table.leak.is_avoided:
        yield f"Scores are on the {table.leak.unseen} of {table.leak.shapes} shapes that no run has seen,"
        yield "and in square brackets on all."
    elif any(cell.seen for cell in table.scored):
        yield r"$\ast$: pretrained on test shapes."
    if any(cell.is_unchecked for cell in table.scored):
        yield "?: not checked for pretraining on test shapes."


def _cell(table: Table, cell: Cell | None) -> str:
    if not (cell and cell.sample and cell.whole):
        return "--"
    mean, deviation, seeds = cell.sample
    is_avoided = table.leak and table.leak.is_avoided
    marks = r"\dagger " * bool(cell.collapsed) + r"\ast " * bool(cell.seen and not is_avoided)
    marks += "?" * cell.is_unchecked
    marks += r"\downarrow" if cell.over_floor and not cell.over_floor.is_positive else ""
    text = rf"\mathbf{{{table.text(mean)}}}" if cell is table.leader else table.text(mean)
    text += f"^{{{marks}}}" if marks else ""
    text += "" if deviation is None else rf" \pm {table.text(deviation)}"
    text += rf"\ [{table.text(cell.whole.mean)}]" if is_avoided else ""
    gain = f"${_signed(table, cell.gain)}$" if cell.gain else ""
    count = "" if table.shared_seeds else f"$n{{=}}{seeds}$"
    remarks = [*table.remark(cell.arm).split(", "), table.odd_budget(cell.arm)]
    return _stacked(f"${text}$", gain, count, *map(_tex, remarks))


def _effect_table(table: Table) -> str:
    if not table.effects:
        return ""
    lines = [_line("Axis", "Level", "Effect"), r"\midrule"]
    for axis, level, interval in table.effects:
        lines.append(_line(axis, _tex(level), f"${_signed(table, interval)}$"))
    key = r"Each level against the mean of its axis, averaged over the other axes, with its 95\% interval."
    key += f" Only the cells of {_tex(table.usual_budget)} count." * bool(table.usual_budget)
    key += f" {_ONE_SEED}" * any(effect.interval.seeds == 1 for effect in table.effects)
    return _float(table, " effects", key, "llr", lines)


def _signed(table: Table, interval: Interval) -> str:
    margin = "" if interval.margin is None else rf" \pm {table.text(interval.margin)}"
    return r"\approx" * interval.is_noise + f"{{{table.text(interval.mean, '+')}}}{margin}"


def _float(table: Table, suffix: str, key: str, alignment: str, lines: list[str]) -> str:
    title = f"{table.protocol.title}: {table.metric}{suffix}"
    opening = [
        r"\begin{table}[tbp]\centering\small\setlength{\tabcolsep}{3pt}",
        rf"\caption{{{_tex(title)}. {key}}}",
        rf"\label{{tab:{re.sub('[^A-Za-z0-9]+', '-', title)}}}\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
    ]
    closing = [r"\bottomrule", r"\end{tabular}}", r"\end{table}"]
    return "\n".join(["", *opening, *lines, *closing, ""])


def _line(*cells: str) -> str:
    # Without the braces, a leading [ would be an option of the line break before it.
    return " & ".join(f"{{{cell}}}" for cell in cells) + r" \\"


def _tex(text: object) -> str:
    return "".join(map(_character, str(text)))


@cache
def _character(char: str) -> str:
    if char in _TEX or (char <= "ž" and _PLAIN.fullmatch(normalize("NFD", char))):
        return _TEX.get(char, char)
    # XeLaTeX and LuaLaTeX, which alone know \Umathchar, take any character.
    return rf"\ifdefined\Umathchar {char}\else U+{ord(char):04X}\fi{{}}" if char.isprintable() else " "
