"""A file of open prompts or logged requests. Its rows have no options, so their replies are compared as text."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from llava_trt.errors import UserError
from llava_trt.options import LoadOptions
from llava_trt.prompt.conversation import Conversation
from llava_trt.prompt.messages import to_conversation
from llava_trt.requests.benchmarks.cells import read_options
from llava_trt.requests.benchmarks.data import Table
from llava_trt.requests.benchmarks.layouts import as_question
from llava_trt.requests.cases import Case, images_in_place
from llava_trt.requests.files.images import image_columns
from llava_trt.requests.files.records import BadRow, Record, as_index
from llava_trt.requests.logs.chat import Chat
from llava_trt.requests.logs.media import names_a_file, refuse_media, refuse_media_in_text
from llava_trt.requests.logs.pictures import RequestImages
from llava_trt.requests.logs.settings import read_settings
from llava_trt.requests.logs.shapes import PROMPTS, find_request, has_choices
from llava_trt.requests.logs.unaskable import NoRequest, Unaskable, unaskable_as
from llava_trt.requests.options import DataOptions
from llava_trt.requests.prompt_size import MAX_PROMPT_CHARACTERS, check_prompt_size, texts_of
from llava_trt.requests.questions import Index, Row, StoredImage
from llava_trt.vision.pixels import ImageFile
from llava_trt.wording import count, listed

logger = logging.getLogger(__name__)

_FORM = 'Write a row as {"image": "cat.jpg", "prompt": "..."}, or as a chat request, {"messages": [...]}.'
_FIELDS_NAMED = 100


@dataclass(frozen=True)
class Requests:
    cases: list[Case] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """How they differ from what the file holds."""
    left_out: int = 0
    """The rows that could not be asked. Those that ask for no reply, and those past --limit, do not count."""
    pictures_left_out: bool = False


def is_benchmark(first: Sequence[Record]) -> bool:
    """Whether a file that starts with these rows holds multiple-choice questions."""

    def has_options(record: Record) -> bool:
        # A `prompt` that has no answer is asked as it stands, whatever it ends in.
        if record.column("prompt") and not (record.column("question") or record.column("answer")):
            return False
        with suppress(UserError):
            return bool(read_options(as_question(record))[1])
        return False

    prompted = [record for record in first if any(map(record.column, PROMPTS))]
    if not first or (2 * len(prompted) > len(first) and any(map(has_choices, prompted))):
        return True
    return 2 * sum(map(has_options, first)) > len(first)


def read_requests(name: str, table: Table, settings: DataOptions, options: LoadOptions) -> Requests:
    """The first `settings.limit` that can be asked. Images stay on disk until they are needed."""
    reader = RequestReader(RequestImages(table.folder, settings, options), settings.max_new_tokens)
    for record in table.records:
        reader.add(record)
        if len(reader.cases) == settings.limit:
            break
    firsts = [rows[0] for rows in reader.left_out.values()]
    if not reader.cases:
        place, why = min(firsts, key=lambda first: isinstance(first[1], NoRequest))
        cause = why.detail or f"Its {place} holds {why.reason}. {_FORM}"
        raise UserError(f"{name} has no request that can be asked. {cause}")
    for detail in filter(None, (why.detail for _, why in firsts)):
        logger.warning("A row is left out. %s", detail)
    # Only requests with the same limit share a batch.
    cases = sorted(reader.numbered(), key=lambda case: case.max_new_tokens or settings.max_new_tokens)
    missed = sum(not isinstance(why, NoRequest) for rows in reader.left_out.values() for _, why in rows)
    return Requests(cases, reader.notes(), missed, any(why.has_picture for _, why in firsts))


class RequestReader:
    def __init__(self, images: RequestImages, max_new_tokens: int) -> None:
        self._images, self._max_new_tokens = images, max_new_tokens
        self.cases: list[Case] = []
        self.left_out: dict[str, list[tuple[str, Unaskable]]] = {}
        """By what they hold."""
        self._places: list[str] = []
        self._by_id: dict[Index, tuple[StoredImage, ...]] = {}
        self._set_aside = Counter[str]()
        self._cut = self._replies = 0

    def add(self, record: Record | BadRow) -> None:
        place = record.place.rpartition(", ")[2]
        try:
            self.cases.append(self.case(record))
            self._places.append(place)
        except Unaskable as why:
            why.__traceback__ = why.__context__ = None  # They would keep the whole row in memory.
            self.left_out.setdefault(why.reason, []).append((place, why))

    def case(self, record: Record | BadRow) -> Case:
        """Raises `Unaskable`."""
        if isinstance(record, BadRow):
            raise Unaskable("text that cannot be read as a row", record.message)
        logged = find_request(record)
        chat = Chat(logged.turns, logged.fields)
        row = Record(record.place, logged.around | chat.rest)
        # A logger writes the name of its own source file under `filename`.
        pictured = {
            key: row.cells[key]
            for key in image_columns(row)
            if logged.open_prompt or not key.startswith("file") or names_a_file(row.cells[key])
        }
        unread = {key: value for key, value in row.cells.items() if key not in pictured}
        refuse_media(unread, [*chat.sources, *pictured.values()])
        settings = {key: value for key, value in chat.rest.items() if key not in pictured}
        limit, stop, stream, set_aside = read_settings(settings)
        self._images.confined = not logged.open_prompt
        with unaskable_as("a picture that cannot be read"):
            images = self._images_of(Record(record.place, pictured), chat.sources)
        index = next((as_index(record.cells[key]) for key in _id_columns(record)), "")
        self._by_id[index] = images
        outline = _outline(record.place, chat.messages, len(images))
        self._set_aside.update(list(dict.fromkeys([*set_aside, *chat.set_aside])))
        self._replies += chat.had_reply
        self._cut += (limit or 0) > self._max_new_tokens
        return Case(
            Row(index, _transcript(outline), {}, images=images),
            load=partial(_loaded, chat.messages, images),
            max_new_tokens=limit and min(limit, self._max_new_tokens),
            stop=stop,
            stream=stream,
        )

    def _images_of(self, record: Record, sources: list[Any]) -> tuple[StoredImage, ...]:
        own = [
            source if source is None else self._images.store(source, f"{record.place}, image {number}")
            for number, source in enumerate(sources, 1)
        ]
        beside = self._images.add(record)
        if not isinstance(beside, tuple):  # VLMEvalKit's files name an earlier row that has the image.
            if not self._by_id.get(beside):
                raise self._images.not_an_image(record.at("image"), beside)
            beside = self._by_id[beside]
        if own and None not in own and set(beside) <= set(own):
            return tuple(filter(None, own))
        if own and own.count(None) != len(beside):
            raise Unaskable(
                "pictures that do not match the messages' image parts",
                f"{record.place}: the messages have {count(own.count(None), 'image part')} with no source, and the "
                f"row has {count(len(beside), 'image')}. Give one image for each.",
            )
        rest = iter(beside)
        return tuple(image or next(rest) for image in own) or beside

    def numbered(self) -> list[Case]:
        """By the file's ids if each row has its own, and otherwise as an editor numbers the rows."""
        choices: list[list[Index]] = [[case.index for case in self.cases]]
        choices += [[as_index(place.removeprefix("row ")) for place in self._places], [*range(1, len(self.cases) + 1)]]
        indices = next(ids for ids in choices if len(set(ids) - {""}) == len(ids))
        return [replace(case, row=replace(case.row, index=at)) for case, at in zip(self.cases, indices, strict=True)]

    def notes(self) -> list[str]:
        notes = []
        if self._set_aside:
            names = listed((f"{name} (in {total:,})" for name, total in self._set_aside.items()), _FIELDS_NAMED)
            notes.append(
                "Only a request's messages, token limit, stop and stream count, and the likeliest token is taken. "
                f"These fields were set aside: {names}."
            )
        if self._cut:
            notes.append(
                f"The limit of {count(self._cut, 'request')} was cut to {self._max_new_tokens:,} tokens. "
                "Raise --max-new-tokens to compare more."
            )
        if self._replies:
            notes.append(
                f"In {count(self._replies, 'request')} the last message is the assistant's. It was taken for the "
                "logged reply and left out, as continue_final_message is not set."
            )
        for reason, rows in self.left_out.items():
            places = listed((place for place, _ in rows), 3)
            notes.append(f"Left out {count(len(rows), 'row')} for holding {reason}: {places}.")
        return notes


def _id_columns(record: Record) -> list[str]:
    keys = ("custom_id", "request_id", record.column("index") or "index")
    return [key for key in keys if isinstance(record.value(key), str | int | float)]


def _outline(place: str, messages: list[dict[str, Any]], images: int) -> Conversation:
    """The request with blank pictures, checked."""
    with unaskable_as("a message that is empty or malformed", place):
        outline = _conversation(messages, [ImageFile(b"")] * images)
    with unaskable_as(f"over {MAX_PROMPT_CHARACTERS:,} characters of text"):
        check_prompt_size(place, texts_of(outline))
    refuse_media_in_text(texts_of(outline))
    return outline


def _conversation(messages: list[dict[str, Any]], images: Sequence[ImageFile]) -> Conversation:
    """Files made for LLaVA's trainer mark each image's place, whichever model they are then given to."""
    return images_in_place(to_conversation(messages, images, max_image_bytes=0), "<image>")  # type: ignore[arg-type]


def _loaded(messages: list[dict[str, Any]], images: Sequence[StoredImage]) -> Conversation:
    return _conversation(messages, [image.load() for image in images])


def _transcript(conversation: Conversation) -> str:
    """For the report. One turn with one image needs no labels."""
    turns, several, lines, seen = conversation.messages, len(conversation.images) > 1, [], 0
    for turn in turns:
        words = [f"{turn.role}:"] * (len(turns) > 1)
        for part in turn.parts:
            seen += not isinstance(part, str)
            words += [part.strip()] if isinstance(part, str) else [f"[image {seen}]"] * (several or len(turns) > 1)
        lines.append(" ".join(words))
    return "\n".join(lines)
