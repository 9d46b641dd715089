"""A question file's images. Inline ones go to a temporary file as they are read, and come back on demand."""

import base64
import binascii
import hashlib
import os
import re
import tempfile
import threading
import unicodedata
import weakref
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from llava_trt.errors import UserError
from llava_trt.requests.files.lists import as_list
from llava_trt.requests.files.records import ALIASES, Record, as_index, excerpt
from llava_trt.requests.questions import Index, StoredImage
from llava_trt.vision.decode import decode_image

# MMBench's rule: a cell this short is the index of the row that holds the image.
_LONGEST_REFERENCE = 64
_NUMBERED_COLUMN = re.compile(r"([a-z_]+?)_?(\d{1,3})(_[a-z0-9]+)?", re.ASCII)
_DATA_URL = re.compile(r"data:[^,]{0,100};base64,")
_EXCEL_CELL_LIMIT = 32767


class NoRoomError(UserError):
    """The machine is at fault, and no row."""


def image_columns(record: Record) -> list[str]:
    return [key for key in record.cells if _place_of(key)]


def used_image_columns(record: Record) -> list[str]:
    """In order of number. Names with one number are alternatives, such as an image's data and its former path."""
    filled = sorted(
        (place, key)
        for key in image_columns(record)
        if (place := _place_of(key)) and not record.is_absent(record.cells[key])
    )
    best: dict[int, str] = {}
    for (number, _), key in filled:
        best.setdefault(number, key)
    return list(best.values())


@lru_cache(maxsize=1024)
def _place_of(key: str) -> tuple[int, int] | None:
    """An image column's number, or -1, and its name's rank. `image_2_path` is the second `image_path`."""
    numbered = None if key in ALIASES["image"] else _NUMBERED_COLUMN.fullmatch(key)
    name, number = (numbered[1] + (numbered[3] or ""), int(numbered[2])) if numbered else (key, -1)
    return (number, ALIASES["image"].index(name)) if name in ALIASES["image"] else None


class ImageStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115  (open for as long as any image is referred to)
        weakref.finalize(self, self._spool.close)
        self._lock = threading.Lock()
        self._known: dict[str, StoredImage] = {}

    def add(self, record: Record) -> tuple[StoredImage, ...] | Index:
        """A row's images, or the index of the row that holds them."""
        columns = used_image_columns(record)
        found = []
        for column in columns:
            value, place = record.cells[column], f"{record.place}, column {column}"
            cells = as_list(value)
            if cells is None and isinstance(value, str | int | float) and self._is_reference(str(value)):
                if len(columns) > 1:
                    raise UserError(
                        f"{place}: there is no file {excerpt(value)} under {self._folder.resolve()}. Correct the cell."
                    )
                return as_index(value)
            found.append([self.store(cell, place) for cell in ([value] if cells is None else cells)])
        # Beside `image_1` and `image_2`, some files repeat them as `image`.
        if [place[0] for place in map(_place_of, columns[:2]) if place] in ([-1, 0], [-1, 1]):
            numbered = [image for images in found[1:] for image in images]
            if found[0] == numbered[: len(found[0])]:
                return tuple(numbered)
        return tuple(image for images in found for image in images)

    def _is_reference(self, text: str) -> bool:
        return len(text) <= _LONGEST_REFERENCE and not self._file(text) and "://" not in text

    def _file(self, text: str) -> Path | None:
        if len(text) > 4096:
            return None
        name = text.strip()
        spellings = (name, name.replace("\\", "/"), *(unicodedata.normalize(form, name) for form in ("NFC", "NFD")))
        # Path.is_file raises on a name that is too long.
        return next(filter(os.path.isfile, (self._folder / spelling for spelling in spellings)), None)

    def store(self, cell: Any, place: str) -> StoredImage:
        if isinstance(cell, Mapping):
            cell = cell.get("bytes") or cell.get("path")
        if isinstance(cell, str) and (path := self._file(cell)):
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            return self._known.setdefault(digest, StoredImage(digest, f"{place} ({path.name})", path.read_bytes))
        data = cell if isinstance(cell, bytes) else self._decode(str(cell), place)
        digest = hashlib.sha256(data).hexdigest()
        if digest not in self._known:
            self._known[digest] = StoredImage(digest, place, partial(self._read, self._append(data), len(data)))
        return self._known[digest]

    def _append(self, data: bytes) -> int:
        with self._lock:
            try:
                offset = self._spool.seek(0, os.SEEK_END)
                self._spool.write(data)
                self._spool.flush()
            except OSError as error:
                with suppress(OSError):  # Left for later, closing would fail again, with a traceback.
                    self._spool.close()
                raise NoRoomError(
                    f"Cannot keep the questions' images in {tempfile.gettempdir()} ({error.strerror}). "
                    "Free some space, or set TMPDIR to another folder."
                ) from None
        return offset

    def _decode(self, text: str, place: str) -> bytes:
        if re.match(r"\s*https?://", text):
            raise UserError(f"{place}: {excerpt(text)} is a URL. Download the image, and give its path.")
        if len(text) == _EXCEL_CELL_LIMIT:
            raise UserError(f"{place}: a spreadsheet cut the image short. Use the original file, or image paths.")
        compact = "".join(text.split())
        if prefix := _DATA_URL.match(compact):
            compact = compact[prefix.end() :]
        try:
            return base64.b64decode(compact + "=" * (-len(compact) % 4), altchars=b"-_", validate=True)
        except (binascii.Error, ValueError):
            raise self.not_an_image(place, text) from None

    def not_an_image(self, place: str, value: Any) -> UserError:
        return UserError(
            f"{place}: {excerpt(value)} is not base64, the index of a row with an image, or a file under "
            f"{self._folder.resolve()}. Correct the cell."
        )

    def _read(self, offset: int, size: int) -> bytes:
        with self._lock:
            self._spool.seek(offset)
            return self._spool.read(size)


def check_images(images: Iterable[StoredImage], max_bytes: int, max_pixels: int) -> None:
    """Find a damaged image now, rather than hours into a run."""

    def check(image: StoredImage) -> None:
        decode_image(image.load(), max_bytes, max_pixels)

    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 8))
    try:
        list(pool.map(check, dict.fromkeys(images)))
    finally:
        pool.shutdown(cancel_futures=True)
