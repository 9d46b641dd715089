"""Results from a run's folder, or from a prediction file of any toolkit."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from llava_trt.errors import UserError
from llava_trt.multiple_choice.comparison import difference
from llava_trt.multiple_choice.run import PREDICTIONS_FILE, RECORD_FILE, is_run, read_run
from llava_trt.multiple_choice.scoring import Results
from llava_trt.multiple_choice.submission import FAILED_REPLY
from llava_trt.options import flag_for
from llava_trt.requests.benchmarks.data import QuestionFile, read_question_file, without_images
from llava_trt.requests.benchmarks.layouts import is_open
from llava_trt.requests.benchmarks.rows import read_indices, to_questions
from llava_trt.requests.files.records import Record, as_text, sound
from llava_trt.requests.files.tables import read_records
from llava_trt.requests.options import FileOptions
from llava_trt.requests.questions import Response, all_rows
from llava_trt.storage import expanded


def read_results(path: Path, data: str | None = None, file: FileOptions | None = None) -> Results:
    """With `data`, the questions and answers are that benchmark's, and a row without a prediction counts as wrong."""
    return read_all_results([path], data, file or FileOptions())[0]


def read_all_results(paths: Sequence[Path], data: str | None, file: FileOptions) -> list[Results]:
    paths = [expanded(path) for path in paths]
    paths = [
        path.parent if path.name in (PREDICTIONS_FILE, RECORD_FILE) and is_run(path.parent) else path for path in paths
    ]
    if data is None and all(map(is_run, paths)) and (given := file.model_dump(exclude_none=True)):
        raise UserError(f"{flag_for(next(iter(given)))} cannot apply to a run's folder. Give it to `eval`.")
    found = [read_run(path) if is_run(path) else _read_file(path, data is not None, file) for path in paths]
    if data is None:
        return found
    source = read_question_file(data, False, file)
    return [_against(results, path, source, data) for results, path in zip(found, paths, strict=True)]


def _read_file(path: Path, needs_index: bool, file: FileOptions) -> Results:
    if path.is_dir():
        if not (path / PREDICTIONS_FILE).is_file():
            raise UserError(f"{path} holds no run. Give the folder that `eval` wrote, or a prediction file.")
        path /= PREDICTIONS_FILE
    every = [without_images(record) for record in sound(read_records(path, file.encoding))]
    if not every:
        raise UserError(f"{path} has no predictions. Add rows under the header.")
    if not (records := [record for record in every if not is_open(record)]):
        raise UserError(f"{path} has only open questions. Give predictions for questions with options.")
    if needs_index and records[0].value("index") is None:
        raise records[0].error("index", "--data needs an index to find each question by. Add that column")
    responses = dict(zip(read_indices(records), map(_response, records), strict=True))
    questions = to_questions(records, askable=False, answers_from=file.answers_from)
    return Results(questions, responses, len(every) - len(records))


def _response(record: Record) -> Response:
    if record.column("prediction") is None:
        raise record.error("prediction", "there is no such column. Put the model's replies in it, or run `eval`")
    reply = record.value("prediction")
    while isinstance(reply, list) and len(reply) == 1:  # lmms-eval wraps a reply in lists.
        reply = reply[0]
    if isinstance(reply, list | dict):
        raise record.error("prediction", "expected one reply as text. Put plain text there")
    text, error = as_text(reply), record.value("error")
    if FAILED_REPLY.rstrip(".") in text or (error and not text):
        return Response(error=as_text(error or text))
    return Response(text, _logprobs(record.value("logprobs")), finish_reason=record.label("finish_reason") or None)


def _logprobs(value: Any) -> dict[str, float] | None:
    """Ours, by letter. Other toolkits use the name for other things."""
    try:
        logprobs = {letter: float(logprob) for letter, logprob in value.items()}
    except (AttributeError, TypeError, ValueError, OverflowError):
        return None
    return logprobs if all(len(letter) == 1 and math.isfinite(logprobs[letter]) for letter in logprobs) else None


def _against(results: Results, path: Path, source: QuestionFile, data: str) -> Results:
    rows = {row.index: row for row in all_rows(source.questions)}
    unscored = source.open_indices - rows.keys()
    fix = "Give the version and language of the data that the predictions were made on."
    for row in all_rows(results.questions):
        if row.index in unscored:
            continue
        if row.index not in rows:
            raise UserError(f"{path} has the index {row.index!r}, and {data} does not. {fix}")
        if what := difference(row, rows[row.index]):
            raise UserError(f"{path} and {data} differ in the {what} of index {row.index!r}. {fix}")
    responses = {index: response for index, response in results.responses.items() if index in rows}
    return Results(source.questions, responses, results.open_questions + len(results.responses) - len(responses))
