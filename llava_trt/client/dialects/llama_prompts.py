"""The token ids of llama-server's prompts, which it shows only as text.

It tokenises each text between images alone, and adds tokens of its own around each image. A reply spells out all of
those tokens, but not the image rows among them.
"""

import base64
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from llava_trt.client.chat import chat_request
from llava_trt.client.completion import PromptIds
from llava_trt.client.dialects.base import Unsupported, attempt
from llava_trt.client.replies import reading, text_of, token_ids, whole_number
from llava_trt.client.server import Server
from llava_trt.prompt.conversation import Conversation
from llava_trt.vision.pixels import ImageFile

_FIXED_MARKER = "<__media__>"  # In releases that do not name theirs.


class Text(NamedTuple):
    token_ids: tuple[int, ...]
    spelling: str
    image_rows: int = 0


class LlamaPrompts:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._tokenize = lru_cache(1024)(self._ask_tokens)
        self._markups: dict[str, Text] = {}
        properties = attempt(lambda: server.request("/props", probing=True))
        marker = properties.get("media_marker") if isinstance(properties, dict) else None
        self.marker = text_of(marker) if marker and isinstance(marker, str) else _FIXED_MARKER

    def render(self, conversation: Conversation) -> list[str]:
        """The texts before, between and after the images."""
        reply = self._post("/apply-template", chat_request(conversation))
        with reading("a prompt"):
            return text_of(reply["prompt"]).split(self.marker)

    def spell(self, around: list[list[int]]) -> list[str]:
        """Texts that the server will turn into these ids, as nearly as text can."""
        start = list(self._start().token_ids)
        first = around[0][len(start) :] if around[0][: len(start)] == start else around[0]
        return [self._spell(ids) for ids in (first, *around[1:])]

    def ids(self, texts: Sequence[str], images: Sequence[ImageFile], ran: str, count: int) -> PromptIds | None:
        """None unless the ids spell `ran`, and with the image rows come to `count`."""
        if len(texts) != len(images) + 1:
            return None
        parts = [self._start(), self._tokenize(texts[0])]
        for image, text in zip(images, texts[1:], strict=True):
            after = self._tokenize(text)
            if len(images) == 1 and image.digest not in self._markups:
                self._learn(image, parts, after, ran, count)
            parts += [self.markup(image), after]
        ids = tuple(token for part in parts for token in part.token_ids)
        rows = sum(part.image_rows for part in parts)
        return PromptIds(ids, rows) if len(ids) + rows == count and re.fullmatch(_pattern(parts), ran) else None

    def markup(self, image: ImageFile) -> Text:
        """What the server makes of an image. Unless an earlier reply showed that, the image is run alone."""
        if image.digest not in self._markups:
            prompt = {"prompt_string": self.marker, "multimodal_data": [base64.b64encode(image.data).decode()]}
            reply = self._post("/completion", {"prompt": prompt, "n_predict": 1})
            with reading():
                ran, count = text_of(reply["prompt"]), whole_number(reply["tokens_evaluated"]) or 0
            self._learn(image, [self._start()], Text((), ""), ran, count)
        return self._markups[image.digest]

    def _learn(self, image: ImageFile, before: list[Text], after: Text, ran: str, count: int) -> None:
        if found := re.fullmatch(f"{_pattern(before)}(.*?){_pattern([after])}", ran, re.DOTALL):
            markup = self._tokenize(text_of(found[1]))
            rows = count - sum(len(part.token_ids) for part in (*before, markup, after))
            if rows > 0 and markup.spelling == found[1]:
                self._markups[image.digest] = markup._replace(image_rows=rows)
                return
        raise Unsupported("llama-server does not show which tokens it puts around an image")

    def _start(self) -> Text:
        """The token, if any, that the server puts before every text."""
        return self._tokenize("", True)

    def _spell(self, ids: list[int]) -> str:
        reply = self._post("/detokenize", {"tokens": ids})
        with reading("a text"):
            text = text_of(reply["content"])
        # A SentencePiece vocabulary puts a space before each text by itself.
        bare = text.removeprefix(" ")
        return bare if bare != text and list(self._tokenize(bare).token_ids) == ids else text

    def _ask_tokens(self, text: str, add_special: bool = False) -> Text:
        reply = self._post("/tokenize", {"content": text, "add_special": add_special, "with_pieces": True})
        with reading("a list of tokens"):
            pieces = [token["piece"] for token in reply["tokens"]]
            data = b"".join(piece.encode() if isinstance(piece, str) else bytes(list(piece)) for piece in pieces)
            if (ids := token_ids([token["id"] for token in reply["tokens"]])) is None:
                raise ValueError
            return Text(ids, data.decode(errors="replace"))

    def _post(self, route: str, body: dict[str, Any]) -> Any:
        return self._server.request(route, self._server.named(body))


def _pattern(parts: Sequence[Text]) -> str:
    """For some vocabularies, the server drops a space at the start or before punctuation when it spells a prompt."""
    return " ?+".join(map(re.escape, "".join(part.spelling for part in parts).split(" ")))
