"""SGLang's server."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from llava_trt.client.chat import data_url
from llava_trt.client.completion import IMAGE, Completion, Position
from llava_trt.client.dialects.base import Dialect, Unsupported, attempt, label
from llava_trt.client.dialects.image_runs import joined, placeholder_in, text_around_images
from llava_trt.client.replies import (
    MALFORMED,
    finish_reason,
    read_chat,
    read_positions,
    read_top,
    reading,
    text_of,
    whole_number,
    with_ids,
)
from llava_trt.dtypes import Array
from llava_trt.prompt.conversation import Conversation, Message
from llava_trt.vision.pixels import ImageFile

_DTYPES = {"half": "float16", "float": "float32", **{name: name for name in ("float16", "bfloat16", "float32")}}
_UPGRADE = "upgrade to an SGLang that has return_prompt_token_ids"


class SGLang(Dialect):
    name = "SGLang"

    def _probe(self) -> None:
        self.hints = dict.fromkeys(("shows input_ids", "shows output_ids", "shows prompt_odds"), _UPGRADE) | {
            "takes inputs_embeds": "start it with --disable-radix-cache"
        }
        self.advice = {
            "prompt": "Check --chat-template and --tokenizer-path.",
            "preprocess": "Check --mm-process-config, and try --image-processor-backend pil.",
            "vision": "Try another --mm-attention-backend.",
            "language": "Check --dtype and --kv-cache-dtype.",
            "sampling": "Check --sampling-defaults, which decides where its sampling defaults come from.",
        }
        self._placeholder: int | None = None
        self._probe_tokens(prompt_odds=True)
        settings = self._settings()
        self.weights, self.dtype = label(settings.get("quantization")), _DTYPES.get(str(settings.get("dtype")))
        if settings.get("disable_radix_cache") is not True:
            self.advice |= {"batching": "Start it with --disable-radix-cache, and see whether the difference goes."}
        elif "input_ids" in self.takes:
            self.takes |= {"inputs_embeds"}

    def _settings(self) -> dict[str, Any]:
        found = attempt(lambda: self.server.request("/server_info", probing=True)) or attempt(
            lambda: self.server.request("/get_server_info", probing=True)
        )
        return found if isinstance(found, dict) else {}

    def _chat(self, conversation: Conversation, max_new_tokens: int, prompt_odds: bool) -> Completion:
        reply = self.server.complete(conversation, max_new_tokens, return_prompt_token_ids=True, return_meta_info=True)
        completion, choice = read_chat(reply), reply["choices"][0]
        # These have ids, and in some releases the OpenAI list loses a token that is spelt like another.
        positions = _positions(choice.get("meta_info"))
        output_ids = [position.chosen.id for position in positions] or None
        completion = replace(completion, positions=positions or completion.positions)
        completion = with_ids(completion, choice.get("prompt_token_ids"), output_ids)
        return self._with_prompt_odds(completion, conversation.images) if prompt_odds else completion

    def _with_prompt_odds(self, completion: Completion, images: Sequence[ImageFile]) -> Completion:
        """Only /generate gives them, so the prompt is run again there."""
        if completion.prompt is None:
            raise Unsupported(f"SGLang did not show the prompt ({_UPGRADE})")
        placeholder = self._placeholder_for(images[0]) if images else None
        ids = [IMAGE if token == placeholder else token for token in completion.prompt.token_ids]
        again = self._from_ids(ids, images, 1, True)
        if again.prompt != completion.prompt:
            raise Unsupported("SGLang gives odds over a prompt of token ids, and ran other ids than it was given")
        return replace(completion, prompt_odds=again.prompt_odds)

    def _from_ids(
        self, token_ids: list[int], images: Sequence[ImageFile], max_new_tokens: int, prompt_odds: bool
    ) -> Completion:
        if not images:
            return self._generate(max_new_tokens, prompt_odds, input_ids=token_ids)
        ids = joined(text_around_images(token_ids, [()] * len(images)), self._placeholder_for(images[0]))
        return self._generate(max_new_tokens, prompt_odds, input_ids=ids, image_data=list(map(data_url, images)))

    def _from_embeds(self, embeds: Array, token_ids: Sequence[int], max_new_tokens: int) -> Completion:
        return self._generate(max_new_tokens, False, input_embeds=embeds.tolist())

    def _placeholder_for(self, image: ImageFile) -> int:
        if self._placeholder is None:
            if (prompt := self._chat(Conversation((Message("user", (image,)),)), 1, False).prompt) is None:
                raise Unsupported(f"SGLang does not show which token stands for an image ({_UPGRADE})")
            self._placeholder = placeholder_in(prompt.token_ids)
        return self._placeholder

    def _generate(self, max_new_tokens: int, prompt_odds: bool, **prompt: Any) -> Completion:
        body = {
            **prompt,
            "sampling_params": {"temperature": 0, "max_new_tokens": max_new_tokens},
            "return_logprob": True,
            "top_logprobs_num": self.server.top_logprobs,
            "return_text_in_logprobs": True,
            "logprob_start_len": 0 if prompt_odds else -1,
            "return_prompt_token_ids": "input_ids" in prompt,
        }
        reply = self.server.request("/generate", body)
        with reading(reply):
            about = reply["meta_info"]
            reason = finish_reason(about["finish_reason"]["type"], about["finish_reason"])
            positions = _positions(about)
            completion = Completion(text_of(reply["text"]), reason, whole_number(about["prompt_tokens"]), positions)
        output_ids = [position.chosen.id for position in positions] or None
        completion = with_ids(completion, reply.get("prompt_token_ids"), output_ids)
        with suppress(*MALFORMED):
            if prompt_odds and len(rows := about["input_top_logprobs"]) == completion.prompt_tokens:
                odds = {at: read_top(map(_entry, row)) for at, row in enumerate(rows[1:]) if row}
                return replace(completion, prompt_odds=odds)
        return completion


def _positions(about: Any) -> tuple[Position, ...]:
    def entries() -> Iterator[dict[str, Any]]:
        for chosen, top in zip(about["output_token_logprobs"], about["output_top_logprobs"], strict=True):
            yield {**_entry(chosen), "top_logprobs": list(map(_entry, top))}

    return read_positions(entries)


def _entry(triple: Any) -> dict[str, Any]:
    logprob, token_id, text = triple
    return {"logprob": logprob, "id": token_id, "token": text or ""}
