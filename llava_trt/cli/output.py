"""Exit statuses, and printing in which outside text stays text."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Any

from llava_trt.cli.streams import without_ci_commands

# Escape sequences in a reply or a file name could redraw the terminal, and direction marks reorder a line.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_LINE_BREAK = re.compile("[\n\u2028\u2029]")
# With a left edge, no cell starts a line, even where it folds.
_TABLE_BOX = "    \n|   \n|-- \n|   \n    \n    \n|   \n    \n"


class Status(IntEnum):
    DONE = 0
    FAILED = 1
    MISTAKE = 2
    INCONCLUSIVE = 3
    INTERRUPTED = 130


def _escaped(match: re.Match[str]) -> str:
    return ascii(match.group())[1:-1]


def printable(text: str) -> str:
    return _CONTROL.sub(_escaped, text)


def _one_line(text: str) -> str:
    return without_ci_commands(_LINE_BREAK.sub(_escaped, printable(text)))


def _encodable(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def say(*lines: str) -> None:
    """A result, on standard output. Each argument is one line, whatever it holds."""
    print(_encodable("\n".join(map(_one_line, lines))), flush=True)


def say_reply(piece: str) -> None:
    """A model's text as the whole result, with its own lines."""
    print(_encodable(printable(piece)), end="", flush=True)


def note(text: str) -> None:
    """Anything else, as one line on standard error."""
    print(_one_line(text), file=sys.stderr, flush=True)


def say_json(result: dict[str, Any]) -> None:
    print(without_ci_commands(json.dumps(result, allow_nan=False)), flush=True)


def say_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.box import Box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    def text(cell: object) -> Text:
        return Text(_encodable(_one_line(str(cell))))

    table = Table(*(Column(text(title), overflow="fold") for title in header), box=Box(_TABLE_BOX, ascii=True))
    for row in rows:
        table.add_row(*map(text, row))
    console = Console(width=None if sys.stdout.isatty() else 160)
    with console.capture() as drawn:
        console.print(table)
    print(*(line.rstrip() for line in drawn.get().splitlines() if line.strip()), sep="\n", flush=True)
