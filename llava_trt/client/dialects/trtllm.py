"""trtllm-serve. It refuses any field that it does not know."""

import re
import secrets
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from llava_trt.client.chat import RequestFailed
from llava_trt.client.completion import Completion, Position
from llava_trt.client.dialects.base import Dialect, Unsupported, attempt
from llava_trt.client.dialects.tensors import NO_TENSOR, encoded_rows
from llava_trt.client.replies import read_chat, read_text_completion, reading, with_ids
from llava_trt.client.server import GREETING
from llava_trt.dtypes import Array
from llava_trt.prompt.conversation import Conversation
from llava_trt.vision.pixels import ImageFile

_FEWER_RIVALS = (8, 4, 2)


class TrtllmServe(Dialect):
    name = "trtllm-serve"
    version_at = ("/version", "version")
    shows_ids_with_images = False

    def _probe(self) -> None:
        self.hints = {
            "shows input_ids": "start it with TRTLLM_ENABLE_RENDER_ENDPOINTS=1, if its release has that",
            "takes inputs_embeds": "start it with --enable_prompt_embeds, if its release and the model have that",
            "takes image_embeds": "upgrade to a release that takes image_embeds parts",
        }
        self.advice = {
            "prompt": "Compare its chat template with the checkpoint's. Start it with --chat_template to replace that. "
            "Newer releases take a request's chat_template only with --allow_request_chat_template.",
            "image": "Send it upright RGB pictures, since it ignores EXIF rotation. "
            "--media_io_kwargs sets how it loads them.",
        }
        self._renders = attempt(lambda: self._rendered(GREETING)) is not None
        self._probe_tokens()
        routes = {"inputs_embeds": self._reads_embeddings, "image_embeds": self._reads_features}
        self.takes |= {value for value, reads in routes.items() if reads()}

    def _reads_embeddings(self) -> bool:
        """It checks the width before the model, and names the right one. Only some models take them."""

        def refusal(width: int) -> str | None:
            rows = encoded_rows(np.full((1, width), 0.01, np.float32))
            return self._refusal("completions", self.server.named({"prompt_embeds": rows, "max_tokens": 1}))

        width = re.search(r"the model expects (\d{1,5})\b", refusal(1) or "")
        return width is not None and refusal(int(width[1])) is None

    def _reads_features(self) -> bool:
        """A release that has such parts fails only when it reads the tensor."""
        fields = _with_features([{"role": "user", "content": [{"type": "image_url"}]}], [NO_TENSOR])
        refusal = self._refusal("chat/completions", self.server.named({"max_tokens": 1, **fields}))
        return refusal is not None and not re.search("image_embeds|cache_salt|Unknown modality", refusal)

    def _refusal(self, route: str, body: dict[str, Any]) -> str | None:
        try:
            self.server.request(route, body, probing=True)
        except RequestFailed as error:
            return str(error)
        return None

    def _rendered(self, conversation: Conversation) -> Any:
        reply = self.server.request("chat/completions/render", self.server.body(conversation, 1))
        with reading("a rendered request"):
            return reply["token_ids"]

    def _chat(self, conversation: Conversation, max_new_tokens: int, prompt_odds: bool) -> Completion:
        completion = super()._chat(conversation, max_new_tokens, prompt_odds)
        if self._renders and not conversation.images:
            return with_ids(completion, attempt(lambda: self._rendered(conversation)), None)
        return completion

    def _from_ids(
        self, token_ids: list[int], images: Sequence[ImageFile], max_new_tokens: int, prompt_odds: bool
    ) -> Completion:
        """As a chat, since /v1/completions refuses log-probabilities up to release 1.2."""
        if images:
            raise Unsupported(f"{self.name} is given token ids only for a prompt without images")
        return read_chat(self.server.complete(GREETING, max_new_tokens, prompt_token_ids=token_ids))

    def _from_features(self, conversation: Conversation, features: Sequence[Array], max_new_tokens: int) -> Completion:
        messages = self.server.body(conversation, max_new_tokens)["messages"]
        fields = _with_features(messages, list(map(encoded_rows, features)))
        return read_chat(self.server.complete(conversation, max_new_tokens, **fields))

    def _from_embeds(self, embeds: Array, token_ids: Sequence[int], max_new_tokens: int) -> Completion:
        """This route lists the likeliest tokens by their text, where two with one spelling overwrite each other.

        So a step's list counts only if it is as long as was asked, and otherwise a shorter one is asked for.
        """
        rows, top = encoded_rows(embeds), self.server.top_logprobs
        # A `prompt` beside the rows would be a second request.
        first = read_text_completion(self._completions(max_new_tokens, prompt_embeds=rows))
        whole = {at: place for at, place in enumerate(first.positions) if len(place.top) >= top}
        for fewer in (fewer for fewer in _FEWER_RIVALS if fewer < top and len(whole) < len(first.positions)):
            again = read_text_completion(self._completions(max_new_tokens, prompt_embeds=rows, logprobs=fewer))
            if again.text == first.text:
                whole = {at: place for at, place in enumerate(again.positions) if len(place.top) >= fewer} | whole
        positions = (whole.get(at) or Position(place.chosen, ()) for at, place in enumerate(first.positions))
        return replace(first, positions=tuple(positions))


def _with_features(messages: list[dict[str, Any]], tensors: Sequence[str]) -> dict[str, Any]:
    """Its cache of KV blocks cannot tell one tensor from another, so each request gets a cache of its own."""
    parts = iter({"type": "image_embeds", "image_embeds": {"data": data}} for data in tensors)

    def content(given: Any) -> Any:
        return (
            given if isinstance(given, str) else [next(parts) if one["type"] == "image_url" else one for one in given]
        )

    swapped = [{**message, "content": content(message["content"])} for message in messages]
    return {"messages": swapped, "cache_salt": secrets.token_hex(16)}
