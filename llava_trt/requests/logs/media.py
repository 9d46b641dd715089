"""Pictures and other media in places that are not read. Asked without them, a request would be another one."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from llava_trt.requests.logs.fields import Fields, is_reply, plain, walk
from llava_trt.requests.logs.unaskable import Unaskable

_NAME = re.compile(
    r"(input_?|user_?)?(image|img|picture|photo|screenshot|video|audio|media|attachment|pdf)s?"
    r"_?\d*(_?(url|uri|path|file|data|base64|b64|bytes|embed)s?)?"
    r"|files|file_?ids?|multi_?modal_?data|(prompt|inputs?)_embeds"
)
_FILE = re.compile(
    r"[^\n]{1,2000}\.(png|jpe?g|webp|gif|bmp|tiff?|avif|hei[cf]|pdf|mp[34]|m4a|mov|avi|mkv|webm|wav|flac|ogg)(\?\S*)?",
    re.IGNORECASE,
)
_EMBEDDED = r"data:(?:image|video|audio|application)/[\w.+-]+;base64,[\w+/-]{16}|@@@langfuseMedia:"
# After those, how PNG, JPEG, GIF, WebP or WAV, and PDF files start in base64.
_INLINE = re.compile(rf"{_EMBEDDED}|iVBORw0KGgo|/9j/[\w+/]{{16}}|R0lGOD[dl]|UklGR[\w+/]{{16}}|JVBERi0")
_IN_TEXT = re.compile(rf"{_EMBEDDED}|<img>[^<]+</img>|<__media__>|<\|(?:image|video|audio)(?:_pad|_\d+)?\|>")
# Within a sentence, such a mark is more likely an HTML tag.
_MARK = re.compile(r"^<(image|video|audio)>|<(image|video|audio)>$", re.MULTILINE)


def names_a_file(value: Any) -> bool:
    return isinstance(value, str) and bool(_FILE.fullmatch(value.strip()))


def refuse_media(fields: Fields, read: Collection[Any] = ()) -> None:
    """`read` are the sources of the request's pictures. A row may hold a copy of one, or its former name."""

    def is_medium(value: Any) -> bool:
        inline = isinstance(value, bytes) or (isinstance(value, str) and _INLINE.match(value))
        return value not in read if inline else not read and names_a_file(value)

    for key, value in fields.items():
        named = _NAME.fullmatch(key) and not isinstance(plain(value), int | float)
        if named or (not is_reply(key) and any(is_medium(inner) for _, inner in walk(key, value))):
            raise Unaskable(f"a picture or other medium under {key[:40]!r}, which is not read")


def refuse_media_in_text(texts: Iterable[str]) -> None:
    """The marks that stood for the row's pictures have been replaced by now."""
    if any(_IN_TEXT.search(text) or _MARK.search(text) for text in texts):
        raise Unaskable("a picture or other medium that is only written or marked in the text")
