"""Standard output and standard error, made so that a command carries on when nobody reads them any more."""

import errno
import os
import re
import sys
from collections.abc import Callable
from typing import Any, TextIO

# CI services obey a line that starts with `::`, and `##[...]` or `##vso[...]` anywhere.
_CI_COMMAND = re.compile(r"^\s*:(?=:)|#(?=#\w*\[)", re.MULTILINE)
# A closed pipe, a closed socket, a terminal that hung up, and a descriptor that is not open for writing.
_NO_READER = (errno.EPIPE, errno.ECONNRESET, errno.EIO, errno.EBADF)


def without_ci_commands(text: str) -> str:
    """The escape is also JSON's, so JSON keeps its meaning."""
    return _CI_COMMAND.sub(lambda match: f"{match[0][:-1]}\\u{ord(match[0][-1]):04x}", text)


class _Guarded:
    def __init__(self, stream: TextIO, clean: Callable[[str], str]) -> None:
        self._stream, self._clean, self.reader_left = stream, clean, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, self._clean(text))
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Callable[..., object], *arguments: str) -> None:
        try:
            action(*arguments)
        except OSError as error:
            if error.errno not in _NO_READER:
                raise
            self.reader_left = True
            with open(os.devnull, "w") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self._stream.fileno())


def guard_streams() -> None:
    """It is never undone, since a traceback and Python's last flush come after the command."""
    # Libraries and tracebacks quote outside text on standard error, and do not go through `note`.
    for name, clean in (("stdout", str), ("stderr", without_ci_commands)):
        stream = getattr(sys, name) or open(os.devnull, "w")  # noqa: PTH123, SIM115
        if not isinstance(stream, _Guarded):
            setattr(sys, name, _Guarded(stream, clean))


def stdout_reader_left() -> bool:
    return getattr(sys.stdout, "reader_left", False)
