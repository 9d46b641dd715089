"""A PNG file's compressed metadata, which editors fill with megabytes and Pillow refuses past one."""

import struct
import zlib
from contextlib import suppress

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_CHUNK_HEADER = struct.Struct(">I4s")
_CHECKSUM_BYTES = 4
# The texts that can say which way up the picture is.
_ORIENTING = (b"XML:com.adobe.xmp", b"Raw profile type exif")
_LONGEST_TEXT = 2**25


def split_metadata(data: bytes) -> tuple[bytes, dict[str, str]]:
    """The file without that metadata, and the part that `Image.info` needs. Other formats pass through."""
    if not data.startswith(_SIGNATURE):
        return data, {}
    kept, info, unread = [], {}, set(_ORIENTING)
    start, at = 0, len(_SIGNATURE)
    while at + _CHUNK_HEADER.size <= len(data):
        length, kind = _CHUNK_HEADER.unpack_from(data, at)
        if kind == b"IEND" or not kind.isalpha():
            break
        body = at + _CHUNK_HEADER.size
        end = body + length + _CHECKSUM_BYTES
        if kind in (b"iCCP", b"zTXt", b"iTXt"):
            kept.append(data[start:at])
            start = end
            keyword, _, content = data[body : body + length].partition(b"\0")
            if keyword in unread:
                unread.remove(keyword)
                with suppress(zlib.error, IndexError):  # Viewers show a picture whose metadata is damaged.
                    info[keyword.decode()] = _text(kind, content)
        at = end
    return b"".join([*kept, data[start:]]), info


def _text(kind: bytes, content: bytes) -> str:
    compressed, text = (content[0], content[2:].split(b"\0", 2)[2]) if kind == b"iTXt" else (True, content[1:])
    return (zlib.decompressobj().decompress(text, _LONGEST_TEXT) if compressed else text).decode("latin-1")
