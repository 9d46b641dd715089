"""A run's folder: what was asked, under which settings, and every reply so far."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import TypeAdapter

from llava_trt.errors import UserError
from llava_trt.multiple_choice.letters import margin
from llava_trt.multiple_choice.scoring import Results, choice_of, outcome_of
from llava_trt.requests.questions import Index, Question, Response, Row, all_rows
from llava_trt.storage import atomic_file, write_text, writing

FORMAT_VERSION = 1
RECORD_FILE = "run.json"
QUESTIONS_FILE = "questions.jsonl"
PREDICTIONS_FILE = "predictions.jsonl"
SCORE_FILE = "score.json"
SUBMISSION_FILE = "submission.xlsx"

_RESPONSE = TypeAdapter(Response)
_QUESTION = TypeAdapter(Question)
_SETTING_NAMES = {"data_sha256": "other questions (--data, --limit or --rotate)", "engine": "another model or engine"}


def is_run(folder: Path) -> bool:
    return (folder / RECORD_FILE).is_file()


def read_run(folder: Path) -> Results:
    """A finished or unfinished run."""
    record, path = _read_record(folder), folder / QUESTIONS_FILE
    content = path.read_bytes().replace(b"\r\n", b"\n") if path.exists() else b""
    if hashlib.sha256(content).hexdigest() != record["settings"].get("data_sha256"):
        fate = "changed" if path.exists() else "deleted"
        raise UserError(f"{path} was {fate} after the run started. Restore it, or run again into a new folder.")
    questions = [_QUESTION.validate_json(line) for line in content.splitlines()]
    return Results(questions, _read_responses(folder / PREDICTIONS_FILE, questions))


class Run:
    """A run that this process may write. Get one from `open_run`."""

    def __init__(self, folder: Path, questions: list[Question]) -> None:
        self.folder = folder
        self.responses: dict[Index, Response] = {}
        self.failed_before = 0
        self._questions = questions
        self._groups = {row.index: question.index for question in questions for row in question.rows}
        digest = hashlib.sha256()
        for question in questions:
            digest.update(_question_line(question))
        self._data_sha256 = digest.hexdigest()

    def check(self, settings: Mapping[str, Any]) -> None:
        """Refuse to go on with a run that had other values for these settings."""
        if not self._has_replies():
            return
        earlier = _read_record(self.folder)["settings"]
        for name, value in {"data_sha256": self._data_sha256, **settings}.items():
            if name not in earlier or earlier[name] != value:
                was = f"{name} {json.dumps(earlier.get(name))}, not {json.dumps(value)}"
                raise UserError(
                    f"{self.folder} holds a run with {_SETTING_NAMES.get(name, was)}. "
                    "Resume it with the same settings, or choose another folder with -o."
                )

    def start(self, settings: Mapping[str, Any], about: Mapping[str, Any]) -> None:
        """Begin, or take up the replies so far. Failed requests are dropped, to be tried again."""
        self.check(settings)
        if self._has_replies():
            earlier = read_run(self.folder).responses
            self.responses = {index: response for index, response in earlier.items() if not response.error}
            self.failed_before = len(earlier) - len(self.responses)
        else:
            (self.folder / PREDICTIONS_FILE).unlink(missing_ok=True)
            with atomic_file(self.folder / QUESTIONS_FILE) as scratch, scratch.open("wb") as file:
                file.writelines(map(_question_line, self._questions))
            settings = {"data_sha256": self._data_sha256, **settings}
            record = {"format_version": FORMAT_VERSION, **about, "settings": settings}
            write_text(self.folder / RECORD_FILE, json.dumps(record, indent=1) + "\n")
        for stale in (SCORE_FILE, SUBMISSION_FILE):
            (self.folder / stale).unlink(missing_ok=True)
        self.rewrite()

    def add(self, row: Row, response: Response) -> None:
        self.responses[row.index] = response
        with writing(path := self.folder / PREDICTIONS_FILE), path.open("ab") as file:
            file.write(self._prediction_line(row))

    def rewrite(self) -> None:
        """Write the replies again in the questions' order, without any line that a kill cut short."""
        with atomic_file(self.folder / PREDICTIONS_FILE) as scratch, scratch.open("wb") as file:
            file.writelines(
                self._prediction_line(row) for row in all_rows(self._questions) if row.index in self.responses
            )
            file.flush()
            os.fsync(file.fileno())

    def _has_replies(self) -> bool:
        """A run without any has nothing to lose, and may start afresh once its settings are corrected."""
        if not is_run(self.folder):
            return False
        _read_record(self.folder)
        # Without this file, a fresh start was cut short, and the record may not match the questions yet.
        started = (self.folder / PREDICTIONS_FILE).exists()
        return started and not all(reply.error for reply in read_run(self.folder).responses.values())

    def _prediction_line(self, row: Row) -> bytes:
        response = self.responses[row.index]
        choice = choice_of(row, response)
        return _line(
            {
                "index": row.index,
                "prediction": response.text,
                "choice": choice,
                "answer": row.answer,
                "outcome": outcome_of(row, response, choice),
                "logprobs": response.logprobs,
                "margin": margin(response.logprobs),
                "prompt_tokens": response.prompt_tokens,
                "finish_reason": response.finish_reason,
                "error": response.error,
                # With these, the file can be scored away from its folder.
                "g_index": self._groups[row.index],
                "options": row.options,
                "category": row.category,
                "l2_category": row.l2_category,
            }
        )


@contextmanager
def open_run(folder: Path, questions: list[Question]) -> Iterator[Run]:
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Give -o a folder.")
    run = Run(folder, questions)
    if not is_run(folder):
        for name in (QUESTIONS_FILE, PREDICTIONS_FILE, SCORE_FILE, SUBMISSION_FILE):
            if (folder / name).exists() and not _left_by_a_killed_start(folder / name, questions):
                raise UserError(f"{folder} is not a run, and its {name} would be lost. Choose another folder with -o.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another run is writing to {folder}. Wait for it, or choose another folder with -o.") from None
    with lock:
        yield run


def _left_by_a_killed_start(path: Path, questions: list[Question]) -> bool:
    return path.name == QUESTIONS_FILE and path.read_bytes() == b"".join(map(_question_line, questions))


def _line(value: Mapping[str, Any]) -> bytes:
    """Readable Chinese, but none of the characters at which some readers split lines."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    for separator in "\x85\u2028\u2029":
        text = text.replace(separator, f"\\u{ord(separator):04x}")
    return text.encode(errors="replace") + b"\n"


def _question_line(question: Question) -> bytes:
    rows = [
        {field.name: getattr(row, field.name) for field in fields(row) if field.name != "images"}
        | {"image_sha256": [image.digest for image in row.images]}
        for row in question.rows
    ]
    return _line({"index": question.index, "passes": question.passes, "rows": rows})


def _read_record(folder: Path) -> dict[str, Any]:
    path = folder / RECORD_FILE
    try:
        record = json.loads(path.read_bytes())
        version, whole = record["format_version"], isinstance(record.get("settings"), dict)
        if version > FORMAT_VERSION:
            raise UserError(
                f"{folder} has run format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade llava-trt."
            )
    except (ValueError, LookupError, TypeError, RecursionError):
        whole = False
    if not whole:
        raise UserError(f"{path} is damaged, or is not llava-trt's. Restore it, or use another folder.")
    return record


def _read_responses(path: Path, questions: list[Question]) -> dict[Index, Response]:
    responses: dict[Index, Response] = {}
    if not path.exists():
        return responses
    asked = {row.index for row in all_rows(questions)}
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                value = json.loads(line)
                index, response = value["index"], _RESPONSE.validate_python({**value, "text": value["prediction"]})
                stray = index not in asked or index in responses
            except (ValueError, LookupError, TypeError, RecursionError):
                if line.isspace() or not line.endswith(b"\n"):  # A kill can cut the last line short.
                    continue
                raise UserError(f"{path}, line {number}: this is not a prediction. Remove the line.") from None
            if stray:
                raise UserError(f"{path}, line {number}: index {index!r} is repeated or unknown. Remove the line.")
            responses[index] = response
    return responses
