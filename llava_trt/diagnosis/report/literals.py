"""The parts of a sentence that must be shown letter for letter: quotations, flags, URLs and names from code."""

import re

_QUOTATION = r"""(?<![\w'"])(?:'(?:[^'\\\n]|\\.){0,220}'|"(?:[^"\\\n]|\\.){0,220}")(?!\w)"""
_FLAG_WITH_VALUE = r"(?<![\w-])--[a-z][\w-]* (?=[a-z.]*[\d/])"
_WORD = re.compile(rf"(?:{_QUOTATION}|{_FLAG_WITH_VALUE}|\S)+")
# This covers all that GitHub would turn into markup, a link, a mention or an emoji.
_LITERAL = re.compile(r"""^['"]|^--?[a-z]|[\\`*_\[\]<>|~&$#@]|:\S|\bwww\.|\bGH-\d|\w\.[a-z]{2}|\s""", re.IGNORECASE)


def split(text: str) -> list[tuple[str, bool]]:
    """Pieces that join to the text, each with whether it is literal. Two literal pieces are never neighbours."""
    pieces, done = [], 0
    for word in _WORD.finditer(text):
        core = word[0].lstrip("(").rstrip(".,;:)")
        if _LITERAL.search(core):
            start = word.end() - len(word[0].lstrip("("))
            pieces += [(text[done:start], False), (core, True)]
            done = start + len(core)
    return [*pieces, (text[done:], False)]
