"""Which encoding a text file was saved in."""

import codecs
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from charset_normalizer import from_bytes

from llava_trt.errors import UserError

logger = logging.getLogger(__name__)

_CANDIDATES = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "gb18030", "cp1252"]
_LONG_ASCII = re.compile(rb"[\x00-\x7f]{80,}")
_FOREIGN = re.compile(r"[ -~]{0,10}[^\x00-\x7f\ufeff].{0,10}")
GIVE_ENCODING = "Give the file's encoding with --encoding, such as cp1252, cp1251 or shift_jis, or save it as UTF-8."


def detect_encoding(path: Path, given: str | None = None) -> str:
    """A byte-order mark may still start the text, and rows may be damaged, which `undecoded` finds."""
    # UTF-8 is not left to a guess: the library takes a short file with "£5, €6" for cp1252.
    if _is_utf8(path):
        if given and "é".encode().decode(given, "replace") != "é" and not all(map(bytes.isascii, _blocks(path))):
            logger.warning("%s looks like UTF-8, so --encoding %s may garble it.", path, given)
        return given or "utf-8"
    if given:
        return given
    match = from_bytes(_without_bulk(path), cp_isolation=_CANDIDATES, preemptive_behaviour=False).best()
    if match is None:
        raise UserError(
            f"{path} is not valid UTF-8, and its encoding is unclear. {GIVE_ENCODING} "
            "If only some rows are damaged, --encoding utf-8 finds them."
        )
    if not match.encoding.startswith("utf"):
        example = _FOREIGN.search(str(match))
        message = "%s is not valid UTF-8. Reading it as %s, in which it has %r. If that is wrong, give --encoding."
        logger.warning(message, path, match.encoding, example[0] if example else str(match)[:20])
    return match.encoding


def undecoded(text: str) -> bool:
    """Whether text that was read with `surrogateescape` had bytes that did not decode."""
    return not text.isascii() and bool(re.search("[\udc80-\udcff]", text))


def _blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(2**20), b"")


def _is_utf8(path: Path) -> bool:
    """Even with damaged rows, as any other reading would garble the rest. Zero bytes at the start are UTF-16."""
    decoder, sound, foreign = codecs.getincrementaldecoder("utf-8")("ignore"), 0, 0
    for block in _blocks(path):
        plain = len(block.decode("ascii", "ignore"))
        sound, foreign = sound + len(decoder.decode(block).encode()) - plain, foreign + len(block) - plain
    foreign -= len(decoder.getstate()[0])  # A log may end within a character.
    return sound >= 0.65 * foreign and 0 not in next(_blocks(path), b"")[:64]


def _without_bulk(path: Path) -> bytes:
    """Inline images can be gigabytes of a file, and say nothing of its encoding."""
    return b"".join(_LONG_ASCII.sub(_ends, block) for block in _blocks(path))


def _ends(run: re.Match[bytes]) -> bytes:
    """Bytes go in fours, which keeps UTF-16 and UTF-32 in step."""
    return run[0][:32] + run[0][-32 - len(run[0]) % 4 :]
