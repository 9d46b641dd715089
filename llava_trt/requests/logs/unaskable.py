"""Why a row of a file of requests is left out."""

from collections.abc import Iterator
from contextlib import contextmanager

from llava_trt.errors import UserError
from llava_trt.requests.files.images import NoRoomError


class Unaskable(Exception):
    """`reason` says what the row holds. It goes into the report, so only `detail` may quote the row's content."""

    def __init__(self, reason: str, detail: str = "") -> None:
        self.reason, self.detail = reason, detail

    @property
    def has_picture(self) -> bool:
        return "picture" in self.reason or "image" in self.reason


class NoRequest(Unaskable):
    """The row is known to ask no model for a reply, so nothing is missed without it."""

    def __init__(self) -> None:
        super().__init__("a call that asks for no reply")


@contextmanager
def unaskable_as(reason: str, place: str = "") -> Iterator[None]:
    """A mistake inside costs one row. `place` is for messages that do not name it."""
    try:
        yield
    except NoRoomError:
        raise
    except UserError as error:
        raise Unaskable(reason, f"{place}: {error}" if place else str(error)) from None
