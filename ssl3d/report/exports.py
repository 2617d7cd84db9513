"""The tables for spreadsheets and for papers."""

import csv
import io
import re
from collections.abc import Iterable

from ssl3d.core.spreadsheets import as_text
from ssl3d.report.tables import Cell, Table

_COLUMNS = (
    "evaluation,metric,encoder,pretext,dataset,variant,steps,batch_size,mean,deviation,seeds,"
    "gain,gain_margin,gain_pairs,within_noise,collapsed,thesis,thesis_table,runs"
)
_TEX = {char: "\\" + char for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "\n": " ",
}
_TEX_KEY = (
    r"Mean $\pm$ deviation over $n$ seeds, and the gain over the untrained control. "
    r"$\approx$: within noise (paired $t$-test, 95\%). $\dagger$: collapsed."
)


def as_csv(tables: Iterable[Table]) -> str:
    """One line for each cell, with scores as fractions."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_COLUMNS.split(","))
    for table in tables:
        for arm, cell in table.cells.items():
            if cell.sample:
                seeds = table.evaluation.scores(arm, table.metric)
                names = (
                    table.evaluation.title,
                    table.metric,
                    arm.encoder,
                    arm.pretext,
                    arm.dataset,
                    arm.variant,
                )
                writer.writerow(
                    [
                        *(as_text(str(name)) for name in names),
                        *(
                            None if arm.is_control else arm.settings.get(f"train.{x}")
                            for x in ("steps", "batch_size")
                        ),
                        *cell.sample,
                        *([*cell.gain, cell.gain.is_noise] if cell.gain else [None] * 4),
                        cell.collapsed,
                        *(reversed(cell.thesis) if cell.thesis else [None] * 2),
                        " ".join(f"runs/{arm.runs[seed].folder.path.name}" for seed in sorted(seeds)),
                    ]
                )
    return text.getvalue()


def as_latex(tables: Iterable[Table]) -> str:
    return "% Needs \\usepackage{adjustbox,booktabs}\n" + "".join(map(_latex_table, tables))


def _latex_table(table: Table) -> str:
    def line(*cells: str) -> str:
        return " & ".join(f"{{{cell}}}" for cell in cells) + r" \\"  # or a leading [ would be an option of \\

    lines = [
        r"\begin{table}\centering\small",
        rf"\caption{{{_tex(table.evaluation.title)}: {_tex(table.metric)}. {_TEX_KEY}}}",
        rf"\label{{tab:{re.sub('[^A-Za-z0-9]+', '-', f'{table.evaluation.title} {table.metric}')}}}",
        r"\begin{adjustbox}{max width=\linewidth, max totalheight=0.9\textheight}",
        rf"\begin{{tabular}}{{ll{'c' * (1 + len(table.columns))}}}",
        r"\toprule",
        line("Data", "Encoder", "untrained", *map(_tex, table.columns)),
    ]
    for dataset, rows in table.groups.items():
        lines.append(r"\midrule")
        for row in rows:
            controls = (
                _latex_cell(table, x) + _tex(x.arm.variant and f" ({x.arm.variant})") for x in row.controls
            )
            cells = (_latex_cell(table, row.cells.get(column)) for column in table.columns)
            lines.append(line(_tex(dataset), _tex(row.label), " / ".join(controls) or "--", *cells))
    return (
        "\n"
        + "\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{adjustbox}", r"\end{table}"])
        + "\n"
    )


def _latex_cell(table: Table, cell: Cell | None) -> str:
    if not (cell and cell.sample):
        return "--"
    mean, deviation, seeds = cell.sample
    text = rf"\mathbf{{{table.text(mean)}}}" if cell is table.best else table.text(mean)
    text += r"^\dagger" if cell.collapsed else ""
    text += "" if deviation is None else rf" \pm {table.text(deviation)}"
    gain = (
        (r",\ \approx" if cell.gain.is_noise else r",\ ") + f"{{{table.text(cell.gain.mean, '+')}}}"
        if cell.gain
        else ""
    )
    return rf"${text}$ {{\scriptsize $(n{{=}}{seeds}{gain})$}}"


def _tex(text: object) -> str:
    return "".join(_TEX.get(char, char) for char in str(text))
