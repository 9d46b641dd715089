"""Loading a benchmark, from a file or by name."""

import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from llava_trt.errors import UserError
from llava_trt.options import LoadOptions
from llava_trt.requests.benchmarks.circular import with_rotations
from llava_trt.requests.benchmarks.layouts import as_question, is_open, name_unused, unused_columns
from llava_trt.requests.benchmarks.rows import read_indices, to_questions
from llava_trt.requests.files import catalogue
from llava_trt.requests.files.images import ImageStore, check_images, image_columns
from llava_trt.requests.files.records import BadRow, Record, sound
from llava_trt.requests.files.tables import read_records
from llava_trt.requests.options import FileOptions
from llava_trt.requests.questions import Index, Question, StoredImage, all_rows
from llava_trt.storage import expanded

logger = logging.getLogger(__name__)

Images = tuple[StoredImage, ...]


class Table(NamedTuple):
    records: Iterable[Record | BadRow]
    folder: Path
    """Where its images' paths start."""


@dataclass(frozen=True)
class QuestionFile:
    questions: list[Question]
    open_indices: frozenset[Index]
    """The questions that were left out because they have no options."""


def load_questions(
    data: str | os.PathLike[str],
    limit: int | None = None,
    rotate: bool = False,
    *,
    images: bool = True,
    options: LoadOptions | None = None,
    file: FileOptions | None = None,
    table: Table | None = None,
) -> list[Question]:
    """The first `limit` whole questions, checked. Images stay on disk until `StoredImage.load`.

    `options` gives the limits on an image's size. `table` is the data, if it is open already.
    """
    if limit is not None and limit < 1:
        raise UserError(f"--limit is {limit}. Give a number of questions, 1 or more.")
    questions = read_question_file(data, images, file or FileOptions(), table).questions
    questions = (with_rotations(questions) if rotate else questions)[:limit]
    options = options or LoadOptions()
    pictures = (image for row in all_rows(questions) for image in row.images)
    check_images(pictures, options.max_image_bytes, options.max_image_pixels)
    return questions


def read_question_file(
    data: str | os.PathLike[str], images: bool, file: FileOptions, table: Table | None = None
) -> QuestionFile:
    source, folder = table or open_table(os.fspath(data), file.encoding)
    store = ImageStore(folder) if images else None
    records, cells, unused = _set_images_aside(map(as_question, sound(source)), store)
    kept = [at for at, record in enumerate(records) if not is_open(record)]
    if not kept:
        fix = "Give one with options to choose from." if records else "Add rows under the header."
        raise UserError(f"{data} has no {'multiple-choice ' if records else ''}questions. {fix}")
    # An open question may hold the image of another.
    pictures = _follow_references(records, cells, store) if store else None
    questions = to_questions(
        [records[at] for at in kept], pictures and [pictures[at] for at in kept], answers_from=file.answers_from
    )
    name_unused(data, unused)
    left_out = frozenset(index for index, record in zip(read_indices(records), records, strict=True) if is_open(record))
    if left_out:
        logger.warning("Questions in %s that are left out because they have no options: %d.", data, len(left_out))
    return QuestionFile(questions, left_out)


def without_images(record: Record) -> Record:
    return replace(record, cells={**record.cells, **dict.fromkeys(image_columns(record))})


def open_table(data: str, encoding: str | None) -> Table:
    if not os.path.exists(data) and data.startswith(catalogue.HUB_PREFIX):  # noqa: PTH110  (Path raises on a long name)
        if encoding:
            raise UserError("--encoding cannot apply to a data set on the hub. Leave it out.")
        return Table(catalogue.hub_records(data.removeprefix(catalogue.HUB_PREFIX)), Path())
    path = expanded(data)
    if not os.path.isfile(path) and (benchmark := catalogue.find(data)):  # noqa: PTH113
        path = catalogue.download(benchmark)
    elif not os.path.exists(path):  # noqa: PTH110
        raise catalogue.unknown(data)
    return Table(read_records(path, encoding), path.parent)


def _set_images_aside(
    source: Iterable[Record], store: ImageStore | None
) -> tuple[list[Record], list[Images | Index], list[str]]:
    """Also gives the names of the columns that are not used."""
    records: list[Record] = []
    images: list[Images | Index] = []
    unused: dict[str, None] = {}
    videos = 0
    for record in source:
        if record.cells.get("data_type") == "video":
            videos += 1
            continue
        images.append(store.add(record) if store else ())
        unused |= dict.fromkeys(unused_columns(record))
        records.append(without_images(record))
    if videos:
        logger.info("Left out %d video questions.", videos)
    return records, images, list(unused)


def _follow_references(records: list[Record], cells: list[Images | Index], store: ImageStore) -> list[Images]:
    if all(cell == () for cell in cells):
        logger.warning("The data has no images, so its questions are asked as text alone.")
        return [()] * len(cells)
    by_index = dict(zip(read_indices(records), cells, strict=True))
    resolved = []
    for record, cell in zip(records, cells, strict=True):
        target, seen = cell, set()
        while not isinstance(target, tuple):
            if target in seen or by_index.get(target, ()) == ():
                raise store.not_an_image(record.at("image"), cell)
            seen.add(target)
            target = by_index[target]
        resolved.append(target)
    if bare := [record for record, images in zip(records, resolved, strict=True) if not images]:
        logger.warning(
            "%d of %d rows have no image, and are asked as text alone. The first is %s.",
            len(bare),
            len(records),
            bare[0].place,
        )
    return resolved
