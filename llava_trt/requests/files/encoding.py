"""Which encoding a text file was saved in."""

import logging
import re
from contextlib import suppress
from pathlib import Path

from charset_normalizer import from_bytes

from llava_trt.errors import UserError

logger = logging.getLogger(__name__)

_CANDIDATES = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "gb18030", "cp1252"]
_LONG_ASCII = re.compile(rb"[\x00-\x7f]{80,}")
_FOREIGN = re.compile(r"[ -~]{0,10}[^\x00-\x7f\ufeff].{0,10}")
_FIX = "Give its encoding with --encoding, such as cp1252, cp1251, gb18030 or shift_jis, or save it as UTF-8."
NOT_UTF8 = f"this is not UTF-8, and its encoding is unclear. {_FIX}"


def detect_encoding(path: Path, given: str | None = None) -> str:
    """A byte-order mark may still start the text. UTF-8 may have damaged rows, which `undecoded` finds."""
    if not given and _is_utf8(path):
        return "utf-8"
    sample = _without_bulk(path)
    # Valid UTF-8 is no guess, and the library can take a short one for another. UTF-16 can be valid UTF-8 too.
    utf8 = None if 0 in sample[:64] else _decoded(sample, "utf-8")
    if given:
        if (text := _decoded(sample, given)) is None:
            raise UserError(f"{path} is not {given} text, or is cut short. Correct --encoding, or leave it out.")
        if utf8 and utf8.lstrip("\ufeff") != text.lstrip("\ufeff"):
            logger.warning("%s looks like UTF-8. As --encoding %s, it has %s.", path, given, _example(text))
        return given
    if utf8 is not None or not sample:
        return "utf-8"
    match = from_bytes(sample, cp_isolation=_CANDIDATES, preemptive_behaviour=False).best()
    if match is None or (not match.encoding.startswith("utf") and _is_mostly_utf8(sample)):
        return "utf-8"
    if not match.encoding.startswith("utf"):
        logger.warning(
            "%s is not UTF-8. Reading it as %s, in which it has %s. If that is wrong, give --encoding.",
            path,
            match.encoding,
            _example(str(match)),
        )
    return match.encoding


def undecoded(text: str) -> bool:
    """Whether text that was read with `surrogateescape` had bytes that did not decode."""
    return not text.isascii() and bool(re.search("[\udc80-\udcff]", text))


def _is_utf8(path: Path) -> bool:
    """The usual case, in memory that does not grow with the file. UTF-16 can be valid UTF-8 too."""
    with suppress(UnicodeError), path.open(encoding="utf-8", newline="") as file:
        is_wide = "\0" in file.read(64)
        while file.read(2**20):
            pass
        return not is_wide
    return False


def _without_bulk(path: Path) -> bytes:
    """Inline images can be gigabytes of a file, and say nothing of its encoding."""
    with path.open("rb") as file:
        return b"".join(_LONG_ASCII.sub(_ends, block) for block in iter(lambda: file.read(2**20), b""))


def _ends(run: re.Match[bytes]) -> bytes:
    """Bytes go in fours, which keeps UTF-16 and UTF-32 in step."""
    return run[0][:32] + run[0][-32 - len(run[0]) % 4 :]


def _decoded(sample: bytes, encoding: str) -> str | None:
    with suppress(UnicodeError):
        return sample.decode(encoding)
    return None


def _is_mostly_utf8(sample: bytes) -> bool:
    """Then it is damaged, or joined from two encodings, and any other reading would garble the sound part."""
    plain = len(sample.decode("ascii", "ignore"))
    return len(sample.decode(errors="ignore").encode()) - plain > 0.65 * (len(sample) - plain)


def _example(text: str) -> str:
    return repr(found[0] if (found := _FOREIGN.search(text)) else text[:20])
