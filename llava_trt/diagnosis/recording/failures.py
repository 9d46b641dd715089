"""Whose fault an exception is. Only an engine's failure is a finding."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from llava_trt.errors import UserError, first_line
from llava_trt.requests.cases import Scorer
from llava_trt.wording import encodable

# Code that is written wrongly raises these. Code that is written rightly and fails raises the others.
_SLIPS = (TypeError, NameError, AttributeError, ImportError, SyntaxError)


class Slip(UserError):
    """A mistake in the caller's code."""


class Failed(Exception):
    """A stage raised an error. The message starts with the error's type."""


def describe(error: BaseException) -> str:
    return encodable(f"{type(error).__name__}: {first_line(error)}")


def blame(error: Exception, callers_code: bool) -> Exception:
    """What to raise for an error that came out of a stage. A slip in our own code stays as it is, and crashes."""
    if isinstance(error, Slip | Failed) or (isinstance(error, _SLIPS) and not callers_code):
        return error
    return slip(error) if isinstance(error, _SLIPS) else Failed(describe(error))


def slip(error: Exception) -> Slip:
    frames = traceback.extract_tb(error.__traceback__)
    where = f" at line {frames[-1].lineno} of {frames[-1].filename}" if frames else ""
    return Slip(f"The code that you supplied raised {describe(error)}{where}. Correct it, and diagnose again.")


@contextmanager
def stage_code(callers_code: bool) -> Iterator[None]:
    """Put nothing in this block but the call of a stage, or a bug of ours would be reported as the engine's."""
    try:
        yield
    except Exception as error:
        if (blamed := blame(error, callers_code)) is error:
            raise
        raise blamed from error


def guarded(scorer: Scorer) -> Scorer:
    """Whatever the caller's scorer raises is a slip."""

    def score(text: str, options: dict[str, str]) -> str | None:
        try:
            return scorer(text, options)
        except Exception as error:
            raise slip(error) from error

    return score
