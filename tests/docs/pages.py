"""Reading the manual's code blocks, and telling whether the output on a page is still what is printed."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
RECIPES = ROOT / "docs" / "recipes"

_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
_SAVED = re.compile(r"as `([\w.]+)`:\n\n```\w+\n(.*?)^```", re.MULTILINE | re.DOTALL)
_CUT = re.compile(r"(?<!\S)\.\.\.(?!\S)")
# What depends on the model and the data: text in quotes, and numbers. The digits in a name such as int4 are kept.
_VARIABLE = re.compile(r"""(?<!\w)(?:(['"])(?:\\.|[^\\])*?\1|\d+(?:,\d{3})*(?:\.\d+)?(?:e-?\d+)?)""")


def blocks(page, *languages):
    return [code for language, code in _BLOCK.findall(page.read_text(encoding="utf-8")) if language in languages]


def commands(code):
    """The words of each line that runs llava-trt or a Python script."""
    lines = code.replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True) for line in lines if line.startswith(("llava-trt ", "python "))]


def saved_files(page):
    """The blocks that follow the words "as `NAME`:", by that name."""
    return dict(_SAVED.findall(page.read_text(encoding="utf-8")))


def steps(page):
    """Each command with the output that the page shows. A text block belongs to the command before it."""
    found = []
    for language, code in _BLOCK.findall(page.read_text(encoding="utf-8")):
        if language == "sh":
            found += [(words, "") for words in commands(code)]
        elif language == "text":
            found[-1] = found[-1][0], code
    return found


def wording(text):
    """The text without its figures and its line breaks. A report says "both" for "all 2"."""
    return _VARIABLE.sub("#", " ".join(text.split())).replace(" both ", " all # ")


def missing(shown, printed, key=wording):
    """The passages between the page's cuts that are not in what was printed, in that order."""
    rest, lost = key(printed), []
    for passage in filter(None, map(key, _CUT.split(shown))):
        _, found, after = rest.partition(passage)
        if found:
            rest = after
        else:
            lost.append(passage)
    return lost
