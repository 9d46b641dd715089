"""Progress on standard error: a live bar on a terminal, an occasional line elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

SECONDS_BETWEEN_LINES = 15


@contextmanager
def progress(label: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Show a task while the block runs. Call the yielded function with each amount of work done."""
    one_line = " ".join(label.split())  # It may hold a model's name or a file's.
    with (_bar if sys.stderr.isatty() else _lines)(one_line, total) as advance:
        yield advance


@contextmanager
def _bar(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn() if total else bars.TimeElapsedColumn(),
    )
    with bars.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as display:
        task = display.add_task(label, total=total)
        yield lambda amount: display.advance(task, amount)


@contextmanager
def _lines(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    started = reported = time.monotonic()
    done = 0

    def advance(amount: int) -> None:
        nonlocal done, reported
        done += amount
        now = time.monotonic()
        if total and 0 < done < total and now - reported >= SECONDS_BETWEEN_LINES:
            reported = now
            left = (now - started) * (total - done) / done
            print(f"{label}: {done / total:.0%}, about {left:.0f} s left", file=sys.stderr, flush=True)

    print(f"{label}...", file=sys.stderr, flush=True)
    yield advance
