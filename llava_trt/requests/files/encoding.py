"""Which encoding a text file was saved in."""

import logging
import re
from pathlib import Path

import chardet

logger = logging.getLogger(__name__)

_CANDIDATES = [
    "ascii",
    "utf-8",
    "utf-8-sig",
    "utf-16",
    "utf-16-le",
    "utf-16-be",
    "utf-32",
    "gb18030",
    "cp1251",
    "cp1252",
]
# A few Western words in cp1252 score just above this, and UTF-8 with a damaged row mostly scores below it.
_LEAST_CONFIDENCE = 0.01
_LONG_ASCII = re.compile(rb"[\x00-\x7f]{80,}")
_FOREIGN = re.compile(r"[ -~]{0,10}[^\x00-\x7f\ufeff].{0,10}")
GIVE_ENCODING = "Give the file's encoding with --encoding, such as cp1252, cp1251 or shift_jis, or save it as UTF-8."


def detect_encoding(path: Path) -> str:
    """A byte-order mark may still start the text, and rows may be damaged, which `undecoded` finds."""
    sample = _without_bulk(path)
    guess = chardet.detect(sample, include_encodings=_CANDIDATES, no_match_encoding="utf-8", max_bytes=len(sample) + 1)
    # Where the library is unsure, each row that is not UTF-8 is refused by itself, with a message that names the fix.
    encoding = guess["encoding"] if guess["encoding"] and guess["confidence"] >= _LEAST_CONFIDENCE else "utf-8"
    if not encoding.lower().startswith("utf") and (example := _FOREIGN.search(sample.decode(encoding, "replace"))):
        message = "%s is not valid UTF-8. Reading it as %s, in which it has %r. If that is wrong, give --encoding."
        logger.warning(message, path, encoding, example[0])
    return encoding


def undecoded(text: str) -> bool:
    """Whether text that was read with `surrogateescape` had bytes that did not decode."""
    return not text.isascii() and bool(re.search("[\udc80-\udcff]", text))


def _without_bulk(path: Path) -> bytes:
    """Inline images can be gigabytes of a file, and say nothing of its encoding."""
    with path.open("rb") as file:
        blocks = [_LONG_ASCII.sub(_ends, block) for block in iter(lambda: file.read(2**20), b"")]
    return _LONG_ASCII.sub(_ends, b"".join(blocks))


def _ends(run: re.Match[bytes]) -> bytes:
    """Bytes go in fours, which keeps UTF-16 and UTF-32 in step."""
    return run[0][:32] + run[0][-32 - len(run[0]) % 4 :]
