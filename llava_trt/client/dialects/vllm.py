"""vLLM's server."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from llava_trt.client.chat import RequestFailed, chat_request, data_url
from llava_trt.client.completion import Completion, Position, Token
from llava_trt.client.dialects.base import Dialect, Unsupported, attempt
from llava_trt.client.dialects.image_runs import joined, placeholder_in, text_around_images
from llava_trt.client.dialects.tensors import NO_TENSOR, encoded_rows
from llava_trt.client.dialects.vllm_fields import asking, with_fields
from llava_trt.client.replies import read_chat, read_choice, read_positions, read_text_completion, reading, text_of
from llava_trt.client.server import GREETING
from llava_trt.dtypes import Array
from llava_trt.prompt.conversation import Conversation, Message
from llava_trt.vision.pixels import ImageFile

_NO_IMAGES = "this vLLM takes token ids only for a prompt without images"
_AS_ID = "token_id:"


class Vllm(Dialect):
    name = "vLLM"
    version_at = ("/version", "version")

    def _probe(self) -> None:
        self.hints = {
            "shows input_ids": "upgrade to a vLLM that has return_token_ids",
            "shows output_ids": "upgrade to a vLLM that has return_token_ids",
            "takes inputs_embeds": "start it with --enable-prompt-embeds",
        }
        self.advice = {
            "prompt": "Check --chat-template, --chat-template-content-format and --tokenizer.",
            "preprocess": "Give it the reference's image settings with --mm-processor-kwargs.",
            "config": "See what --hf-overrides sets, and the config.json that it loads.",
            "vision": "Try another --mm-encoder-attn-backend.",
            "language": "Check --dtype and --kv-cache-dtype, and try --enforce-eager.",
            "batching": "Start it with --no-enable-prefix-caching, and see whether the difference goes.",
            "sampling": "Check --generation-config, which decides where its sampling defaults come from, "
            "and --override-generation-config.",
        }
        self._spelling = cache(self._detokenize)
        self._defaults: dict[str, Any] | None = None
        self._markups: dict[str, list[int]] = {}
        self._placeholder: int | None = None
        self._probe_tokens(prompt_odds=True)
        if self._reads_embeddings():
            self.takes |= {"inputs_embeds"}

    def spell(self, token_id: int) -> str | None:
        return attempt(lambda: self._spelling(token_id))

    def _reads_embeddings(self) -> bool:
        body = {"prompt_embeds": NO_TENSOR, "max_tokens": 1}
        try:
            self.server.request("completions", self.server.named(body), probing=True)
        except RequestFailed as error:
            return error.status in (400, 500) and "enable-prompt-embeds" not in str(error)
        return False

    def _chat(self, conversation: Conversation, max_new_tokens: int, prompt_odds: bool) -> Completion:
        top = self.server.top_logprobs
        fields = asking(top, prompt_odds)
        reply = self.server.complete(conversation, max_new_tokens, return_tokens_as_token_ids=False, **fields)
        return with_fields(read_chat(reply), reply, top)

    def _from_ids(
        self, token_ids: list[int], images: Sequence[ImageFile], max_new_tokens: int, prompt_odds: bool
    ) -> Completion:
        if not images:
            return self._continue(max_new_tokens, prompt_odds, prompt=token_ids)
        self._penalties()  # Its refusal says how to turn the route on.
        placeholder = self._placeholder_for(images[0])
        texts = text_around_images(token_ids, [self._markup(image, placeholder) for image in images])
        return self._generate(joined(texts, placeholder), images, max_new_tokens, prompt_odds)

    def _from_embeds(self, embeds: Array, token_ids: Sequence[int], max_new_tokens: int) -> Completion:
        # A `prompt` beside them, even an empty one, would be a second request. The ids that it shows are filler.
        return replace(self._continue(max_new_tokens, False, prompt_embeds=encoded_rows(embeds)), prompt=None)

    def _continue(self, max_new_tokens: int, prompt_odds: bool, **fields: Any) -> Completion:
        """This route lists tokens by their text, where two with one spelling collide. So it is asked for ids."""
        top = self.server.top_logprobs
        reply = self._completions(max_new_tokens, return_tokens_as_token_ids=True, **asking(top, prompt_odds), **fields)
        completion = with_fields(read_text_completion(reply), reply, top)
        positions = [Position(self._spelt(at.chosen), tuple(map(self._spelt, at.top))) for at in completion.positions]
        return replace(completion, positions=tuple(positions))

    def _spelt(self, token: Token) -> Token:
        digits = token.text.removeprefix(_AS_ID)
        if not (token.text.startswith(_AS_ID) and digits.isdecimal() and len(digits) < 10):
            return token
        return replace(token, id=int(digits), text=self._spelling(int(digits)))

    def _detokenize(self, token_id: int) -> str:
        reply = self.server.request("/detokenize", self.server.named({"tokens": [token_id]}))
        with reading("a text"):
            return text_of(reply["prompt"])

    def _placeholder_for(self, image: ImageFile) -> int:
        if self._placeholder is None:
            if (prompt := self._chat(Conversation((Message("user", (image,)),)), 1, False).prompt) is None:
                raise Unsupported(_NO_IMAGES)
            self._placeholder = placeholder_in(prompt.token_ids)
        return self._placeholder

    def _markup(self, image: ImageFile, placeholder: int) -> list[int]:
        if image.digest not in self._markups:
            alone = self._generate([placeholder], [image], 1, False).prompt
            if alone is None or len(alone.token_ids) == 1:
                raise Unsupported(_NO_IMAGES)
            self._markups[image.digest] = [token for token in alone.token_ids if token != placeholder]
        return self._markups[image.digest]

    def _penalties(self) -> dict[str, Any]:
        """Those that a chat gets by default. The route for token ids would leave them out."""
        if self._defaults is None:
            body = self.server.named({**chat_request(GREETING), "temperature": 0, "max_tokens": 1})
            try:
                reply = self.server.request("chat/completions/render", body)
            except RequestFailed as error:
                if error.refused:
                    raise Unsupported(f"{_NO_IMAGES} ({error})") from None
                raise
            with reading("a rendered request"):
                self._defaults = {name: value for name, value in reply["sampling_params"].items() if "penalty" in name}
        return self._defaults

    def _generate(
        self, token_ids: list[int], images: Sequence[ImageFile], max_new_tokens: int, prompt_odds: bool
    ) -> Completion:
        top = self.server.top_logprobs
        odds = {"logprobs": top or None, "prompt_logprobs": top if prompt_odds else None}
        body = {
            "token_ids": token_ids,
            "content_parts": [{"type": "image_url", "url": data_url(image)} for image in images],
            "sampling_params": {**self._penalties(), "temperature": 0, "max_tokens": max_new_tokens, **odds},
            "return_token_ids": True,
            "output_mode": "text",
        }
        reply = self.server.request("/inference/v1/generate", self.server.named(body))
        with reading():
            choice = reply["choices"][0]
            completion = read_choice(reply, choice["text"], read_positions(lambda: choice["logprobs"]["content"]))
        return with_fields(completion, reply, top)
