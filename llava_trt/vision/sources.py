"""The ways in which a caller can hand over an image. Nothing here uses the network."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

import pybase64
from PIL.Image import Image

from llava_trt.errors import UserError
from llava_trt.vision.decode import check_file_size, pack_image
from llava_trt.vision.pixels import ImageFile

ImageSource = str | os.PathLike[str] | bytes | Image

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_REMOTE_URL = re.compile(r"[a-z][a-z0-9+.-]{1,20}://", re.IGNORECASE)


def read_image(source: object, max_bytes: int, name: str) -> ImageFile:
    """A path, a data URL, a file's bytes or a Pillow image. Errors call it `name`, unless it has a path."""
    if isinstance(source, ImageFile):
        return source
    if isinstance(source, Image):
        return pack_image(source, name)
    if isinstance(source, bytes | bytearray | memoryview):
        check_file_size(name, len(source), max_bytes)
        return ImageFile(bytes(source), name)
    if isinstance(source, str) and source[:5].lower() == "data:":
        return parse_data_url(source, max_bytes, name)
    if isinstance(source, str) and _REMOTE_URL.match(source):
        raise UserError(f"Cannot read {name}: URLs are not fetched. Download it, and give its path or a data URL.")
    if isinstance(source, str | os.PathLike):
        return _read_file(Path(source), max_bytes)
    raise UserError(
        f"Cannot read {name}, which is of type {type(source).__name__}. "
        "Give a path, a data URL, a file's bytes or a Pillow image."
    )


def parse_data_url(url: str, max_bytes: int, name: str = "the image") -> ImageFile:
    """The file in a base64 data URL. Its content decides the format, whatever media type the URL states."""
    header = _DATA_URL.match(url)
    if not header:
        raise UserError(f"Cannot read {name}: it is not a base64 data URL. Send data:image/png;base64,<the file>.")
    payload = url[header.end() :]
    # Encoders wrap lines, escape or leave out the padding, and use the URL-safe alphabet.
    payload = "".join(unquote(payload).split()).rstrip("=").replace("-", "+").replace("_", "/")
    check_file_size(name, len(payload) * 3 // 4, max_bytes)
    try:
        return ImageFile(pybase64.b64decode(payload + "=" * (-len(payload) % 4), validate=True), name)
    except ValueError:
        raise UserError(f"Cannot read {name}: its data URL is not valid base64. Encode the file again.") from None


def _read_file(path: Path, max_bytes: int) -> ImageFile:
    name = str(path)[:300]
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            check_file_size(name, size, max_bytes)
            # A pipe or a device has no size.
            data = file.read() if size else file.read(max_bytes + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot read the image {name}: {reason}. Check the path.") from None
    check_file_size(name, len(data), max_bytes)
    return ImageFile(data, name)
