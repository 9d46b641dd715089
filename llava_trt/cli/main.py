"""The entry point: finds the command, and turns errors into exit statuses."""

import logging
import os
import re
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path

from cyclopts import App, CycloptsError, Parameter
from pydantic import ValidationError

from llava_trt import __version__
from llava_trt.cli.output import Status, note
from llava_trt.cli.streams import guard_streams
from llava_trt.errors import UserError
from llava_trt.options import flag_for
from llava_trt.storage import expanded, explain

# Each is `cli/<name>.py` with a function `run`, which returns a status and imports its heavy modules when called.
COMMANDS = {
    "build": "Build an engine folder from a checkpoint.",
    "convert": "Write a checkpoint in transformers' format.",
    "generate": "Answer one prompt.",
    "eval": "Run a multiple-choice benchmark such as MMBench.",
    "score": "Score a run or a prediction file.",
    "compare": "Pair two runs, and test whether they differ.",
    "diagnose": "Find the stage at which an engine parts from transformers.",
    "serve": "Serve a model over the OpenAI API.",
    "cache": "List and prune cached engines, traces and data sets.",
    "doctor": "Show what this machine can build and run.",
    "demo": "Try everything on a small real model.",
}


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


def _app() -> App:
    app = App(
        name="llava-trt",
        help="Run LLaVA-style models on compiled engines, and find out why their answers differ from transformers.",
        version=__version__,
        default_parameter=Parameter(negative_iterable=(), negative_none=()),
        result_action="return_value",
        suppress_keyboard_interrupt=False,
    )
    for order, (name, summary) in enumerate(COMMANDS.items()):
        app.command(f"llava_trt.cli.{name}:run", name=name, help=summary, sort_key=order)
    return app


@contextmanager
def _sigterm_as_ctrl_c() -> Iterator[None]:
    """Any command may be building an engine. Told to stop, it should remove its gigabytes of unfinished files."""
    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            undo.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        yield


def _about_a_flag(error: CycloptsError) -> str:
    if isinstance(error.__cause__, ValidationError) and (problem := error.__cause__.errors()[0])["loc"]:
        return f"Invalid {flag_for(str(problem['loc'][0]))}: {problem['msg'].removeprefix('Value error, ')}."
    error.verbose = False
    return " ".join(str(error).split())


def _withdraw_earlier_report(app: App, words: Sequence[str]) -> None:
    """Before the flags are parsed: after a mistake in them too, CI must not show the last run's result."""
    if words[:1] != ["diagnose"] or {*app.help_flags, *app.version_flags} & set(words):
        return
    from llava_trt.diagnosis.report.folder import withdraw_report

    def folders(flag: str) -> set[Path]:
        given = ((re.fullmatch(f"(?:{flag})(.*)", word), following) for word, following in pairwise([*words, ""]))
        names = (found[1] or following for found, following in given if found)
        return {Path(os.path.realpath(expanded(name))) for name in names if name}

    for folder in folders("--output(?:=|$)|-o=?") - folders("--recheck(?:=|$)"):
        withdraw_report(folder)


def main(arguments: Sequence[str] | None = None) -> int:
    guard_streams()
    warnings.filterwarnings("ignore", module=r"PIL\.")  # They are about metadata that the picture does without.
    logger = logging.getLogger("llava_trt")
    handler = _NoteHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with _sigterm_as_ctrl_c():
            app, words = _app(), list(sys.argv[1:] if arguments is None else arguments)
            _withdraw_earlier_report(app, words)
            return int(app(words, exit_on_error=False, print_error=False) or Status.DONE)
    except CycloptsError as error:
        note(f"error: {_about_a_flag(error)} See --help.")
    except UserError as error:
        note(f"error: {' '.join(str(error).splitlines())}")
    except OSError as error:
        note(f"error: {explain(error)}")
    except MemoryError:
        note("error: Out of memory. Free some, or use a smaller model, input or --max-seq-len.")
    except KeyboardInterrupt:
        note("Interrupted.")
        return Status.INTERRUPTED
    finally:
        logger.removeHandler(handler)
    return Status.MISTAKE
