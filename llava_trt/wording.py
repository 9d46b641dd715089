"""Numbers and lists, as sentences give them."""

import math
import re
from collections.abc import Iterable


def amount(value: float) -> str:
    """A relative error: a percentage if it is large enough to picture."""
    if not math.isfinite(value):
        return "NaN or infinity"
    if value < 1e-3:
        return number(value)
    return f"{value:.0%}" if value >= 0.1 else f"{100 * value:.2g}%"


def number(value: float) -> str:
    if value == 0 or not math.isfinite(value):
        return f"{value:g}"
    if abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:.2g}" if abs(value) >= 1e-3 else f"{value:.1e}".replace("e-0", "e-")


def share(fraction: float) -> str:
    """A share of some values, which is never rounded to none."""
    return "under 0.01%" if 0 < fraction < 1e-4 else f"{fraction:.0%}" if fraction >= 0.1 else f"{100 * fraction:.2g}%"


def percent(probability: float) -> str:
    """It is never rounded to none or to all."""
    return "under 0.1%" if probability < 1e-3 else "over 99.9%" if probability > 0.999 else f"{probability:.1%}"


def count(total: int, noun: str, plural: str | None = None) -> str:
    return f"{total:,} {noun if total == 1 else plural or noun + 's'}"


def listed(words: Iterable[object], most: int = 12, joiner: str = "and") -> str:
    texts = list(map(str, words))
    if len(texts) > most:
        texts[most:] = [f"{len(texts) - most} more"]
    return f" {joiner} ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))


def place(index: int | str) -> str:
    return {"prompt": "the prompt", "probe": "a question of our own"}.get(str(index), f"prompt {index}")


def quoted(value: object, most: int = 60) -> str:
    text = repr(value)
    return text if len(text) <= most else text[:most] + "..."


def encodable(text: str) -> str:
    """JSON cannot hold a lone surrogate, as in a file's name or a careless detokeniser's text."""
    return re.sub("[\ud800-\udfff]", "\ufffd", text)


def printable(text: str) -> str:
    """Control characters are not valid in a page, and direction marks would reorder its text."""
    return re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]", "\ufffd", text)


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + "."
