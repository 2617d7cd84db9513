"""Telling the user how a launch goes."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live

from ssl3d.grid.watch.status import UNDER_WAY, RunStatus, has_failed, is_finished
from ssl3d.grid.watch.table import status_table, summary


@contextmanager
def watching(read_rows: Callable[[], list[RunStatus]]) -> Iterator[Callable[[], None]]:
    """Yield a function to call often. It prints each run that ends, and on a terminal those that work."""
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    told = {row["id"] for row in read_rows() if is_finished(row)}
    due = time.monotonic()

    def look() -> None:
        nonlocal due
        if (began := time.monotonic()) < due:
            return
        rows = read_rows()
        for row in rows:
            ended = is_finished(row) or (has_failed(row) and row["state"] not in UNDER_WAY)
            if ended and row["id"] not in told:
                told.add(row["id"])
                console.print(
                    f"[{len(told)}/{len(rows)}] {row['name']}: {row['cause'] or 'done'}", soft_wrap=True
                )
        working = [row for row in rows if row["state"] in ("running", "stalled", "evaluating")]
        live.update(f"{status_table(working[:20])}\n{summary(rows)}", refresh=True)
        due = began + max(1, 20 * (time.monotonic() - began))

    with Live(console=console, transient=True, auto_refresh=False) as live:
        yield look
