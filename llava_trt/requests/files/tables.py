"""Records from TSV, CSV, xlsx, JSON Lines and Parquet files, one at a time."""

import csv
import itertools
import json
import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from llava_trt.errors import UserError, first_line
from llava_trt.requests.files.encoding import GIVE_ENCODING, detect_encoding, undecoded
from llava_trt.requests.files.records import (
    ALIASES,
    BadRow,
    Record,
    column_keys,
    holds_request,
    is_header,
    is_messages,
)

logger = logging.getLogger(__name__)

_HEADER_SEARCH_ROWS = 30
_SEPARATORS = "\t,;|"
_NO_HEADER = (
    "has no header row. Name the columns: question, A, B, ... (or options), answer and image, "
    "or for predictions index and prediction."
)
_UNDECODED = f"this line is damaged, or is in another encoding. {GIVE_ENCODING}"
_READ_COLUMNS = {"hint", "context", "category", "conversations", *itertools.chain(*ALIASES.values())}
# lmms-eval logs a sample's question and answer under these keys.
_NESTED = ("doc", "submission", "gpt_eval_score")
_JSON_START = re.compile(r"\s*+(?://.*+\s*+)*+(?:\{|\[\s*[{\]])")
_SPREAD_JSON = re.compile(r"\[\s*(?:\{(?!.*\]\s*$)|$)|\{\s*$")
_FENCE = re.compile(r"```\w*\s*")


def read_records(path: Path, encoding: str | None = None) -> Iterator[Record | BadRow]:
    """The format is told from the content, so a wrong extension does no harm."""
    if not path.is_file():
        raise UserError(f"{path} {'is not a file' if path.exists() else 'does not exist'}. Check the path.")
    with path.open("rb") as file:
        start = file.read(4)
    if binary := {b"PAR1": _parquet, b"PK\x03\x04": _workbook, b"\xd0\xcf\x11\xe0": _workbook}.get(start):
        if encoding:
            logger.warning("%s is not a text file, so --encoding does not apply to it.", path)
        return binary(path)
    if start.startswith(b"\x1f\x8b"):
        raise UserError(f"{path} is compressed. Unpack it first.")
    encoding = encoding or detect_encoding(path)
    head = [line[:4096] for line in itertools.islice(_lines(path, encoding), _HEADER_SEARCH_ROWS)]
    if not "".join(head).strip():
        raise UserError(f"{path} is empty. Save or download it again.")
    if _JSON_START.match("".join(head)):
        return _json(path, _lines(path, encoding))
    return _delimited(path, _lines(path, encoding), head)


def mapping_record(place: str, value: Mapping[str, Any], nan_is_absent: bool = False) -> Record:
    layers = [value, *(value[key] for key in _NESTED if isinstance(value.get(key), Mapping))]
    cells: dict[str, Any] = {}
    for layer in reversed(layers):
        cells.update(zip(column_keys(layer), layer.values(), strict=True))
    return Record(place, cells, nan_is_absent)


def _lines(path: Path, encoding: str) -> Iterator[str]:
    try:
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            first = file.readline().lstrip("\ufeff")
            if not _FENCE.fullmatch(first):
                yield first
                yield from file
            else:
                yield "\n"
                yield from (line for line in file if line.strip() != "```")
    except UnicodeError as error:
        raise UserError(f"Cannot read {path} as {encoding}: {first_line(error)}. {GIVE_ENCODING}") from None


def _delimited(path: Path, lines: Iterable[str], head: list[str]) -> Iterator[Record | BadRow]:
    csv.field_size_limit(2**31 - 1)
    for skipped, line in enumerate(head):
        splits = {mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True), []) for mark in _SEPARATORS}
        separator = max(splits, key=lambda mark: len(splits[mark]))
        if is_header(splits[separator]):
            body = itertools.islice(lines, skipped, None)
            return _under_header(path, _split(path, body, separator, f"{separator} " in line, skipped))
    if any(line.startswith('{"') for line in head):  # A log can start with a banner, or in the middle of a row.
        return _json(path, lines)
    if garbled := next((number for number, line in enumerate(head, 1) if undecoded(line)), None):
        raise UserError(f"{path}, line {garbled}: {_UNDECODED}")
    raise UserError(f"{path} {_NO_HEADER}")


def _split(
    path: Path, lines: Iterable[str], separator: str, padded: bool, skipped: int
) -> Iterator[tuple[int, list[str] | BadRow]]:
    """Rows are numbered as a spreadsheet shows them, whatever line breaks their cells hold."""
    taken: list[str] = []

    def remembered() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    reader = csv.reader(remembered(), delimiter=separator, skipinitialspace=padded, strict=True)
    width = 0
    for number in itertools.count(skipped + 1):
        taken.clear()
        place, line = f"{path}, row {number}", skipped + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            # A file joined by hand quotes nothing, yet a cell may start with a quotation.
            cells = taken[0].rstrip("\n").split(separator)
            if len(taken) > 1 or len(cells) != width or any(cell.count('"') % 2 for cell in cells if cell[:1] == '"'):
                problem = (
                    f"{place}: a cell's quotes do not pair up, or the file is cut short. "
                    "Put a cell that holds quotes inside quotes, and double the inner ones."
                )
                if len(taken) > 1:  # Nothing tells how many rows the open quote swallowed.
                    raise UserError(problem) from None
                yield number, BadRow(place, problem)
                continue
        width = width or len(cells)
        yield number, BadRow(place, f"{path}, line {line}: {_UNDECODED}") if any(map(undecoded, taken)) else cells


def _under_header(path: Path, rows: Iterator[tuple[int, Sequence[Any] | BadRow]]) -> Iterator[Record | BadRow]:
    header_row, header = next(rows)
    if isinstance(header, BadRow):
        raise UserError(header.message)
    keys = column_keys(header)
    for at, key in enumerate(keys):
        if key in keys[:at] and (len(key) == 1 or key in _READ_COLUMNS or key.startswith("image")):
            raise UserError(f"{path}, row {header_row}: two columns are named {header[at]!r}. Remove or rename one.")
    named = max(at for at, key in enumerate(keys) if key) + 1
    for number, cells in rows:
        if isinstance(cells, BadRow):
            yield cells
            continue
        filled = [at for at, cell in enumerate(cells) if cell != "" and not str(cell).isspace()]
        if not filled or (column_keys(cells[:1]) == keys[:1] and column_keys(cells) == keys):
            continue
        place = f"{path}, row {number}"
        if len(cells) > len(keys) and filled[-1] >= named:
            yield BadRow(
                place,
                f"{place}, column {filled[-1] + 1}: the row has more cells than the header. "
                "Put quotes around a cell that holds the separator.",
            )
        else:
            yield Record(place, dict(itertools.zip_longest(keys, cells[: len(keys)])))


def _workbook(path: Path) -> Iterator[Record | BadRow]:
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    tables = {}
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            for sheet in book.sheets_metadata:
                if sheet.visible == SheetVisibleEnum.Visible:
                    rows = list(enumerate(book.get_sheet_by_name(sheet.name).to_python(skip_empty_area=False), 1))
                    if starts := [at for at, (_, cells) in enumerate(rows[:_HEADER_SEARCH_ROWS]) if is_header(cells)]:
                        tables[sheet.name] = rows[starts[0] :]
    except CalamineError as error:
        raise UserError(f"Cannot read {path} as a workbook: {first_line(error)}. Save it again as xlsx.") from None
    if not tables:
        raise UserError(f"{path} {_NO_HEADER}")
    if len(tables) > 1:
        raise UserError(f"{path} has a table on several sheets ({', '.join(tables)}). Save the one you mean alone.")
    return _under_header(path, iter(*tables.values()))


def _json(path: Path, lines: Iterable[str]) -> Iterator[Record | BadRow]:
    """One object a line. An array, or objects spread over lines, are read whole."""
    numbered = enumerate(("\n" if line.lstrip().startswith("//") else line for line in lines), 1)
    for number, line in numbered:
        text = line.lstrip()
        if _SPREAD_JSON.match(text):
            text += "".join(rest for _, rest in numbered)
        try:
            values = _json_values(path, number, text)
        except UserError as error:
            if "\n" in text.strip():  # Nothing tells where the next row starts.
                raise
            yield BadRow(f"{path}, row {number}", str(error))
            continue
        for start, value in values:
            if (items := _rows_inside(value)) is not None:
                yield from (_json_row(f"{path}, row {row}", item) for row, item in enumerate(items, 1))
            else:
                yield _json_row(f"{path}, row {start}", value)


def _json_values(path: Path, number: int, text: str) -> list[tuple[int, Any]]:
    """Each with the line that it starts on. `text` starts on line `number`."""
    if undecoded(text):
        where = next(at for at, line in enumerate(text.split("\n"), number) if undecoded(line))
        raise UserError(f"{path}, line {where}: {_UNDECODED}")
    # Decimals stay as they were written: the option 1.50 is not 1.5.
    decoder = json.JSONDecoder(parse_float=str)
    values, at = [], 0
    while at < len(text):
        try:
            value, end = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            where = number + getattr(error, "lineno", 1) - 1 if "\n" in text.strip() else number
            problem = getattr(error, "msg", None) or first_line(error)
            raise UserError(f"{path}, line {where}: invalid JSON ({problem}). Correct that line.") from None
        values.append((number + text.count("\n", 0, at), value))
        at = len(text) - len(text[end:].lstrip(", \t\n"))
    return values


def _json_row(place: str, value: Any) -> Record | BadRow:
    if isinstance(value, Mapping) or _is_chat(value):
        return mapping_record(place, {"messages": value} if isinstance(value, list) else value)
    return BadRow(place, f"{place}: expected an object with named fields. Write one object for each row.")


def _is_chat(value: Any) -> bool:
    return is_messages(value) and "content" in value[0]


def _rows_inside(value: Any) -> list[Any] | None:
    """The rows of a JSON value that is a whole table, in any of pandas's layouts or under one key."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) and not _is_chat(value) else None
    if holds_request(value):
        return None
    parts = list(value.values())
    if parts and all(isinstance(part, dict) for part in parts):
        if not is_header(value):
            return parts
        labels = dict.fromkeys(label for column in parts for label in column)
        return [{name: column.get(label) for name, column in value.items()} for label in labels]
    names, rows = value.get("columns"), value.get("data")
    if isinstance(names, list) and isinstance(rows, list):
        return [dict(zip(map(str, names), row, strict=False)) if isinstance(row, list) else row for row in rows]
    tables = [part for part in parts if isinstance(part, list) and part and isinstance(part[0], dict)]
    is_row = not {"prompt", "messages", "contents", *_READ_COLUMNS}.isdisjoint(column_keys(value))
    return tables[0] if len(tables) == 1 and not is_row else None


def _parquet(path: Path) -> Iterator[Record]:
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield from arrow_records(str(path), file.iter_batches(batch_size=32, use_threads=False))
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise UserError(f"Cannot read {path} as Parquet: {first_line(error)}. Save or download it again.") from None


def arrow_records(source: str, batches: Iterable[Any]) -> Iterator[Record]:
    rows = (row for batch in batches for row in batch.to_pylist())
    return (mapping_record(f"{source}, row {number}", row, nan_is_absent=True) for number, row in enumerate(rows, 1))
