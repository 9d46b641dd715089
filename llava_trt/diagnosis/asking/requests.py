"""A file of open prompts or logged requests. Its rows have no options, so their replies are compared as text."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from llava_trt.diagnosis.asking.cases import Case, images_in_place
from llava_trt.diagnosis.asking.logs import LIMITS, SETTINGS, Body, Unaskable, find_request, read_chat, reply_limit
from llava_trt.diagnosis.asking.request_images import RequestImages
from llava_trt.diagnosis.asking.settings import DiagnoseOptions
from llava_trt.diagnosis.wording import count, listed
from llava_trt.errors import UserError
from llava_trt.multiple_choice.cells import read_options
from llava_trt.multiple_choice.data import Table
from llava_trt.multiple_choice.images import check_images, used_image_columns
from llava_trt.multiple_choice.layouts import as_question, name_unused
from llava_trt.multiple_choice.questions import Index, Row, StoredImage
from llava_trt.multiple_choice.records import Record, as_index
from llava_trt.options import LoadOptions
from llava_trt.prompt.conversation import Conversation
from llava_trt.prompt.messages import to_conversation
from llava_trt.vision.pixels import ImageFile

_PROMPTS = ("prompt", "question", "text")
_BESIDE_A_PROMPT = {"system", "system_prompt", "instructions", "hint", "context", *LIMITS, *SETTINGS}
_FORM = 'Write a row as {"image": "cat.jpg", "prompt": "..."}, or as a chat request, {"messages": [...]}.'


@dataclass(frozen=True)
class Requests:
    cases: list[Case] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """How they differ from what the file holds."""


def is_benchmark(first: Sequence[Record]) -> bool:
    """Whether a file that starts with these rows holds multiple-choice questions."""

    def has_options(record: Record) -> bool:
        # A `prompt` that has no answer is asked as it stands, whatever it ends in.
        if record.column("prompt") and not (record.column("question") or record.column("answer")):
            return False
        with suppress(UserError):
            return bool(read_options(as_question(record))[1])
        return False

    prompted = [record for record in first if any(map(record.column, _PROMPTS))]
    if not first or any(record.value(name) is not None for record in prompted for name in ("a", "options")):
        return True
    return 2 * sum(map(has_options, first)) > len(first)


def read_requests(name: str, table: Table, settings: DiagnoseOptions, options: LoadOptions) -> Requests:
    """The first `settings.limit` that can be asked. Images stay on disk until they are needed."""
    reader = _Reader(RequestImages(table.folder, settings, options.max_image_bytes), settings.max_new_tokens)
    for record in table.records:
        reader.add(record)
        if len(reader.cases) == settings.limit:
            break
    if not reader.cases:
        reason, (place, *_) = next(iter(reader.left_out.items()))
        raise UserError(f"{name} has no request that can be asked: {place} holds {reason}. {_FORM}")
    images = (image for case in reader.cases for image in case.row.images)
    check_images(images, options.max_image_bytes, options.max_image_pixels)
    name_unused(name, reader.unused)
    # Only requests with the same limit share a batch.
    cases = sorted(reader.numbered(), key=lambda case: case.max_new_tokens or settings.max_new_tokens)
    return Requests(cases, reader.notes())


class _Reader:
    def __init__(self, images: RequestImages, max_new_tokens: int) -> None:
        self._images, self._max_new_tokens = images, max_new_tokens
        self.cases: list[Case] = []
        self.left_out: dict[str, list[str]] = {}
        """By what they hold."""
        self.unused: dict[str, None] = {}
        self._places: list[str] = []
        self._by_id: dict[Index, tuple[StoredImage, ...]] = {}
        self._set_aside = Counter[str]()
        self._cut = self._replies = 0

    def add(self, record: Record) -> None:
        place = record.place.rpartition(", ")[2]
        try:
            body = find_request(record)
            self._images.confined = body is not None
            self.cases.append(self._case(record, body or self._prompt(record)))
            self._places.append(place)
        except Unaskable as reason:
            self.left_out.setdefault(str(reason), []).append(place)

    def _prompt(self, record: Record) -> Body:
        if any(record.value(name) is not None for name in ("a", "options")):
            raise UserError(f"{record.place} has options, and the first rows have none. Give each kind its own file.")
        column = next(filter(None, map(record.column, _PROMPTS)), None)
        if column is None or (record.value(column) is None and not used_image_columns(record)):
            if column and "messages" not in record.cells:
                raise record.error(column, "the prompt is missing. Fill it in, or remove the row")
            raise Unaskable("no chat request")
        used = {column, *_id_columns(record), *used_image_columns(record), *_BESIDE_A_PROMPT, ""}
        self.unused |= {key: None for key in record.cells if key not in used and record.value(key) is not None}
        text = "\n".join(filter(None, [record.text("hint") or record.text("context"), record.text(column)]))
        return {**record.cells, "messages": [{"role": "user", "content": text}]}

    def _case(self, record: Record, body: Body) -> Case:
        chat = read_chat(body)
        images = self._images_of(record, chat.sources)
        try:
            limit = reply_limit(body)
            outline = _conversation(chat.messages, [ImageFile(b"")] * len(images))
        except UserError as error:
            raise UserError(f"{record.place}: {error}") from None
        self._set_aside.update(chat.settings)
        self._replies += chat.had_reply
        self._cut += (limit or 0) > self._max_new_tokens
        index = next((as_index(record.cells[key]) for key in _id_columns(record)), "")
        self._by_id[index] = images
        return Case(
            Row(index, _transcript(outline), {}, images=images),
            load=partial(_loaded, chat.messages, images),
            max_new_tokens=limit and min(limit, self._max_new_tokens),
        )

    def _images_of(self, record: Record, sources: list[Any]) -> tuple[StoredImage, ...]:
        own = [
            source if source is None else self._images.store(source, f"{record.place}, image {number}")
            for number, source in enumerate(sources, 1)
        ]
        if own and None not in own:
            return tuple(filter(None, own))
        beside = self._images.add(record)
        if not isinstance(beside, tuple):  # VLMEvalKit's files name an earlier row that has the image.
            if not self._by_id.get(beside):
                raise self._images.not_an_image(record.at("image"), beside)
            beside = self._by_id[beside]
        if own and own.count(None) != len(beside):
            raise UserError(
                f"{record.place}: the messages have {count(own.count(None), 'image part')} with no source, and the "
                f"row has {count(len(beside), 'image')}. Give one image for each."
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
            names = listed((f"{name} (in {total:,})" for name, total in self._set_aside.items()), len(SETTINGS) + 1)
            notes.append(f"Both sides take the likeliest token, so the requests' own settings were set aside: {names}.")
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
        for reason, places in self.left_out.items():
            notes.append(f"Left out for holding {reason}: {listed(places, 3)}.")
        return notes


def _id_columns(record: Record) -> list[str]:
    keys = ("custom_id", "request_id", record.column("index") or "index")
    return [key for key in keys if isinstance(record.value(key), str | int | float)]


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
