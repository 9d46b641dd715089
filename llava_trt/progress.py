"""Progress on standard error: live bars on a terminal, and elsewhere a line at least every few seconds.

A task that starts within another joins its display.
"""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

SECONDS_BETWEEN_LINES = 8

Advance = Callable[[int], None]
Display = Callable[[str, int | None], AbstractContextManager[Advance]]
_outermost: ContextVar[tuple[Display, Advance] | None] = ContextVar("outermost", default=None)


@contextmanager
def progress(label: str, total: int | None = None, announced: bool = True, counts: bool = False) -> Iterator[Advance]:
    """Show a task while the block runs. Call the yielded function with each amount of work done.

    With `counts`, that work advances the outermost task too.
    """
    one_line = " ".join(label.split())  # It may hold a model's name or a file's.
    with ExitStack() as stack:
        outer = _outermost.get()
        display = outer[0] if outer else stack.enter_context(_bars() if sys.stderr.isatty() else _lines())
        if announced and not sys.stderr.isatty():
            print(f"{one_line}...", file=sys.stderr, flush=True)
        own = stack.enter_context(display(one_line, total))
        if not outer:
            _outermost.set((display, own))
            stack.callback(_outermost.set, None)

        def advance(amount: int) -> None:
            own(amount)
            if outer and counts:
                outer[1](amount)

        yield advance


@contextmanager
def _bars() -> Iterator[Display]:
    from rich import progress as bars
    from rich.console import Console

    label = bars.TextColumn("{task.description}", markup=False)
    columns = label, bars.BarColumn(), bars.TaskProgressColumn(), bars.TimeElapsedColumn(), bars.TimeRemainingColumn()

    @contextmanager
    def show(label: str, total: int | None) -> Iterator[Advance]:
        task = live.add_task(label, total=total)
        try:
            yield lambda amount: live.advance(task, amount)
        finally:
            live.remove_task(task)

    with bars.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as live:
        yield show


@dataclass(eq=False)
class _Task:
    label: str
    total: int | None
    done: int = 0
    started: float = field(default_factory=time.monotonic)

    def advance(self, amount: int) -> None:
        self.done += amount

    def __str__(self) -> str:
        seconds = time.monotonic() - self.started
        if not (self.total and 0 < self.done < self.total):
            return f"{self.label}: {seconds:.0f} s so far"
        left = seconds * (self.total - self.done) / self.done
        return f"{self.label}: {self.done / self.total:.0%}, about {left:.0f} s left"


@contextmanager
def _lines() -> Iterator[Display]:
    """A thread prints them, since one step of a large model can take minutes."""
    tasks, finished = list[_Task](), threading.Event()

    @contextmanager
    def show(label: str, total: int | None) -> Iterator[Advance]:
        tasks.append(task := _Task(label, total))
        try:
            yield task.advance
        finally:
            tasks.remove(task)

    def report() -> None:
        while not finished.wait(SECONDS_BETWEEN_LINES):
            print("".join(f"{task}. " for task in list(tasks)).rstrip() + "\n", end="", file=sys.stderr, flush=True)

    threading.Thread(target=report, daemon=True).start()
    try:
        yield show
    finally:
        finished.set()
