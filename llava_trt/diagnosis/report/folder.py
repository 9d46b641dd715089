"""The report's folder."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from llava_trt.diagnosis.asking.settings import (
    BUG_REPORT_FILE,
    JUNIT_FILE,
    MEASUREMENTS_FILE,
    REPORT_FILE,
    RESULT_FILE,
    SCRIPT_DATA_FILE,
    SCRIPT_FILE,
    SCRIPT_STEPS_FILE,
    SUMMARY_FILE,
)
from llava_trt.diagnosis.gate import gate
from llava_trt.diagnosis.measurements import Measurements
from llava_trt.diagnosis.report.junit import junit
from llava_trt.diagnosis.report.markdown import bug_report, markdown
from llava_trt.errors import UserError
from llava_trt.storage import write_text

_BUG_FILES = (BUG_REPORT_FILE, SCRIPT_FILE, SCRIPT_STEPS_FILE, SCRIPT_DATA_FILE)


@contextmanager
def claim_folder(folder: Path) -> Iterator[None]:
    """Find out now, and not after the run, that the report cannot be written. Keep other diagnoses out meanwhile."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Give -o a folder.")
    names = (MEASUREMENTS_FILE, RESULT_FILE, REPORT_FILE, JUNIT_FILE, SUMMARY_FILE, *_BUG_FILES)
    taken = [path for name in names if (path := folder / name).exists()]
    if taken and not _holds_a_diagnosis(folder):
        raise UserError(f"{taken[0]} is not from a diagnosis, and would be lost. Give -o another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise UserError(f"Cannot write to {folder}. Give -o another folder.")
    try:
        lock = FileLock(folder / ".diagnosis.lock").acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another diagnosis is writing to {folder}. Wait for it, or give -o another folder.") from None
    with lock:
        yield


def _holds_a_diagnosis(folder: Path) -> bool:
    """The measurements are written first, so they vouch for the other files."""
    try:
        return {"format_version", "checks"} <= json.loads((folder / MEASUREMENTS_FILE).read_bytes()).keys()
    except (OSError, ValueError, AttributeError, RecursionError):
        return False


def write_report(folder: Path, found: Measurements, fields: dict[str, Any], page: str, script: dict[str, str]) -> None:
    write_text(folder / MEASUREMENTS_FILE, found.model_dump_json(indent=1) + "\n")
    write_text(folder / RESULT_FILE, json.dumps(fields, indent=1) + "\n")
    write_text(folder / REPORT_FILE, page)
    write_text(folder / JUNIT_FILE, junit(fields, gate(found)))
    write_text(folder / SUMMARY_FILE, markdown(fields))
    for name in _BUG_FILES:  # An earlier diagnosis's would pass for this one's.
        (folder / name).unlink(missing_ok=True)
    for name, text in (script and script | {BUG_REPORT_FILE: bug_report(found)}).items():
        write_text(folder / name, text)
