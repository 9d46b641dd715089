"""The report's folder. It holds this run's report or says that there is none, and it loses nothing of the user's.

This module is light to import, so that the command can withdraw an earlier report before anything else can fail.
"""

import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from llava_trt.diagnosis.options import (
    BUG_REPORT_FILE,
    JUNIT_FILE,
    MEASUREMENTS_FILE,
    PRIVATE_DATA_FILE,
    REPORT_FILE,
    RESULT_FILE,
    SCRIPT_DATA_FILE,
    SCRIPT_FILE,
    SCRIPT_STEPS_FILE,
    SUMMARY_FILE,
    TRIGGER_STEM,
)
from llava_trt.diagnosis.report.junit import junit_without_result
from llava_trt.errors import UserError
from llava_trt.storage import write_text

logger = logging.getLogger(__name__)

# What CI shows comes first. It is the first to be withdrawn, and the last to be written.
_FILES = (
    *(SUMMARY_FILE, JUNIT_FILE, RESULT_FILE, REPORT_FILE, MEASUREMENTS_FILE),
    *(BUG_REPORT_FILE, SCRIPT_FILE, SCRIPT_STEPS_FILE, SCRIPT_DATA_FILE, PRIVATE_DATA_FILE),
)
_TRIGGER_FILE = re.compile(rf"{TRIGGER_STEM}\d+(\.py|(-passes|-check)?\.json)")
_LOCK_FILE = ".diagnosis.lock"
_DIGESTS_FILE = ".diagnosis.sha256"
"""Of the files as we wrote them, by which we know those that the user has not changed."""
_EARLIER = "earlier-report-"
_NO_RESULT = (
    "This diagnosis did not finish, so it has no result. It failed, was stopped or is still running; its log says "
    f"which. If there was a report here before, it is in a folder named {_EARLIER}N."
)
_UNFINISHED = {SUMMARY_FILE: f"### No result\n\n{_NO_RESULT}\n", JUNIT_FILE: junit_without_result(_NO_RESULT)}


def withdraw_report(folder: Path) -> None:
    """A run starts with this. A folder that is busy, read-only or not a diagnosis's is left for `claim_folder`."""
    with suppress(OSError):
        if _holds_a_diagnosis(folder):
            with FileLock(folder / _LOCK_FILE, blocking=False):  # Its time-out is an OSError.
                _mark_unfinished(folder)


@contextmanager
def claim_folder(folder: Path) -> Iterator[None]:
    """Find out now, and not after the run, that the report cannot be written. Keep other diagnoses out meanwhile."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Give -o a folder.")
    if (taken := _report_in(folder)) and not _holds_a_diagnosis(folder):
        raise UserError(f"{taken[0]} is not from a diagnosis, and would be lost. Give -o another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise UserError(f"Cannot write to {folder}. Give -o another folder.")
    try:
        lock = FileLock(folder / _LOCK_FILE).acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another diagnosis is writing to {folder}. Wait for it, or give -o another folder.") from None
    with lock:
        _mark_unfinished(folder)
        try:
            yield
        except BaseException:
            with suppress(OSError):  # Some of the report may have been written.
                _mark_unfinished(folder)
            raise


def write_report(folder: Path, files: Mapping[str, str], finished: bool = True) -> None:
    _set_aside(folder)  # The user may have put something here during the run.
    digests = (hashlib.sha256(text.encode()).hexdigest() for text in files.values())
    write_text(folder / _DIGESTS_FILE, "".join(f"{digest}\n" for digest in digests))
    for name in sorted(files, key=[*_FILES, *files].index, reverse=True):
        write_text(folder / name, files[name])
    if finished:
        _discard_unchanged_reports(folder)


def _holds_a_diagnosis(folder: Path) -> bool:
    """A copy may lack the hidden files, and older reports never had digests. Their measurements vouch for them."""
    if (folder / _DIGESTS_FILE).exists():
        return True
    try:
        return {"format_version", "checks"} <= json.loads((folder / MEASUREMENTS_FILE).read_bytes()).keys()
    except (OSError, ValueError, AttributeError, RecursionError):
        return False


def _report_in(folder: Path) -> list[Path]:
    def says_unfinished(path: Path) -> bool:
        return path.name in _UNFINISHED and path.is_file() and path.read_bytes() == _UNFINISHED[path.name].encode()

    triggers = sorted(path.name for path in folder.glob(f"{TRIGGER_STEM}*") if _TRIGGER_FILE.fullmatch(path.name))
    return [path for name in (*_FILES, *triggers) if (path := folder / name).exists() and not says_unfinished(path)]


def _mark_unfinished(folder: Path) -> None:
    _set_aside(folder)
    for name, text in _UNFINISHED.items():
        write_text(folder / name, text)


def _set_aside(folder: Path) -> None:
    (folder / _DIGESTS_FILE).touch()
    if not (paths := _report_in(folder)):
        return
    aside = next(path for number in count(1) if not os.path.lexists(path := folder / f"{_EARLIER}{number}"))
    aside.mkdir()
    for path in paths:
        # CI often collects test results by a pattern such as **/*.xml.
        path.rename(aside / (path.name + ".txt" * (path.name == JUNIT_FILE)))
    shutil.copyfile(folder / _DIGESTS_FILE, aside / _DIGESTS_FILE)
    if not _is_unchanged(aside):
        logger.info("The earlier report may hold changes of yours, so it is kept in %s.", aside)


def _discard_unchanged_reports(folder: Path) -> None:
    """A report with one changed file is kept whole, since a script is of no use without its data."""
    for aside in filter(_is_unchanged, folder.glob(f"{_EARLIER}*")):
        if aside.name.removeprefix(_EARLIER).isdecimal():
            shutil.rmtree(aside, ignore_errors=True)


def _is_unchanged(aside: Path) -> bool:
    try:
        written = (aside / _DIGESTS_FILE).read_text(errors="replace").split()
        paths = [path for path in aside.iterdir() if path.name != _DIGESTS_FILE]
        return all(path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() in written for path in paths)
    except OSError:
        return False
