"""A log's requests with their replies, one at a time. Nothing is kept of a row once the next is read."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from llava_trt.errors import UserError
from llava_trt.options import LoadOptions
from llava_trt.requests.cases import Case
from llava_trt.requests.files.records import BadRow, Record, as_index
from llava_trt.requests.files.tables import read_records
from llava_trt.requests.logs.chat import Chat
from llava_trt.requests.logs.drawing import read_drawing
from llava_trt.requests.logs.fields import decoded, spelt
from llava_trt.requests.logs.pictures import RequestImages
from llava_trt.requests.logs.reader import RequestReader
from llava_trt.requests.logs.replies import EMPTY, Reply, find_replies
from llava_trt.requests.logs.shapes import find_request
from llava_trt.requests.logs.unaskable import NoRequest, Unaskable
from llava_trt.requests.options import DataOptions
from llava_trt.requests.questions import Index
from llava_trt.storage import expanded
from llava_trt.wording import count, listed

logger = logging.getLogger(__name__)

_FORM = 'Write a row as {"request": {"messages": [...], "temperature": 0}, "response": {"choices": [...]}}.'
_MOST_KINDS, _PLACES_NAMED = 40, 3


@dataclass(frozen=True)
class Exchange:
    index: Index
    """The row, as an editor numbers it."""
    choice: int
    """Which of the row's replies it is."""
    case: Case | None
    """None for a rollout that has only its prompt's token ids."""
    settings: dict[str, Any]
    """The fields of `Sampling` that the request gives."""
    reply: Reply
    model: str
    is_chat: bool
    """It holds messages. A bare prompt may have been through the chat template already."""


class Exchanges:
    def __init__(self, name: str, settings: DataOptions, options: LoadOptions, quiet: bool = False) -> None:
        self._quiet = quiet
        self._path, self._settings, self._options = expanded(name), settings, options
        self._left_out, self._unknown = Counter[str](), Counter[str]()
        self._places: dict[str, list[Index]] = {}
        self.missed = 0
        """The rows that were left out, but for those that ask for no reply."""
        self.pictures_left_out = False

    @property
    def empty(self) -> int:
        """The rows whose reply is blank."""
        return self._left_out[EMPTY]

    def __iter__(self) -> Iterator[Exchange]:
        for record in read_records(self._path, self._settings.encoding):
            index = as_index(record.place.rpartition(", row ")[2])
            try:
                yield from self._read(index, record)
            except Unaskable as why:
                self.leave_out(index, why)

    def leave_out(self, index: Index, why: Unaskable, has_picture: bool = False) -> None:
        has_room = why.reason in (*self._left_out, EMPTY) or len(self._left_out) < _MOST_KINDS
        reason = why.reason if has_room else "something else"
        if why.detail and reason not in self._left_out and not self._quiet:
            logger.warning("A row is left out. %s", why.detail)
        self._left_out[reason] += 1
        self._places[reason] = [*self._places.get(reason, []), index][:_PLACES_NAMED]
        self.missed += not isinstance(why, NoRequest)
        self.pictures_left_out |= has_picture or why.has_picture

    def nothing_to_replay(self) -> UserError:
        return UserError(" ".join([f"{self._path} has no reply that can be replayed.", *self.notes()[:3], _FORM]))

    def notes(self) -> list[str]:
        notes = []
        for reason, total in self._left_out.most_common():
            places = [f"row {index}" for index in self._places[reason]]
            places += [f"{total - len(places):,} more"] * (total > len(places))
            notes.append(f"Left out {count(total, 'row')} for holding {reason}: {listed(places)}.")
        if self._unknown:
            notes.append(f"These fields were taken to change nothing: {listed(self._unknown, _MOST_KINDS)}.")
        return notes

    def _read(self, index: Index, record: Record | BadRow) -> list[Exchange]:
        if isinstance(record, BadRow):
            raise Unaskable("text that cannot be read as a row", record.message)
        case, last_turn, fields, is_chat = None, None, spelt(record.cells), False
        if not _has_only_ids(record):
            # A reader of its own, since one remembers every picture that it has seen.
            images = RequestImages(self._path.parent, self._settings, self._options)
            case = RequestReader(images, self._settings.max_new_tokens).case(record)
            logged = find_request(record)
            chat = Chat(logged.turns, logged.fields)
            fields, last_turn = chat.rest, logged.turns[-1] if chat.had_reply else None
            is_chat = not logged.open_prompt
        replies, (settings, unknown) = find_replies(record.cells, last_turn), read_drawing(fields)
        self._unknown.update(name for name in unknown if len(self._unknown) <= _MOST_KINDS)
        model = str(fields.get("model", ""))
        return [Exchange(index, at, case, settings, reply, model, is_chat) for at, reply in enumerate(replies)]


def _has_only_ids(record: Record) -> bool:
    cells = spelt(record.cells)
    has_ids = any(isinstance(decoded(cells.get(key)), list) for key in ("prompt_ids", "prompt_token_ids"))
    return has_ids and cells.keys().isdisjoint({"prompt", "messages", "conversations", "request", "body"})
