"""SGLang's server, which shuts down on any error in its scheduler.

So it is never sent `input_embeds`. Its LLaVA, Pixtral and Qwen3-VL classes have no such argument, and Qwen2-VL, Gemma 3
and InternVL ignore it. For the rest, a batch that also holds someone else's request gets too few rows.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from llava_trt.client.chat import data_url
from llava_trt.client.completion import IMAGE, Completion, Position
from llava_trt.client.dialects.base import Dialect, Unsupported, attempt, label
from llava_trt.client.dialects.image_runs import expanded, joined, placeholder_in, text_around_images
from llava_trt.client.replies import (
    MALFORMED,
    finish_reason,
    read_chat,
    read_positions,
    read_top,
    reading,
    text_of,
    token_ids,
    whole_number,
    with_ids,
)
from llava_trt.prompt.conversation import Conversation, Message
from llava_trt.vision.pixels import ImageFile

_DTYPES = {"half": "float16", "float": "float32", **{name: name for name in ("float16", "bfloat16", "float32")}}
# Beyond any context, so a larger count is a malformed reply.
_MOST_TOKENS = 2**24
_UPGRADE = "upgrade to an SGLang that has return_prompt_token_ids"


class SGLang(Dialect):
    name = "SGLang"
    version_at = ("/server_info", "version")

    def _probe(self) -> None:
        self.hints = dict.fromkeys(("shows input_ids", "shows output_ids", "shows prompt_odds"), _UPGRADE) | {
            "takes inputs_embeds": "SGLang is sent none, because they can shut it down"
        }
        self.advice = {
            "prompt": "Check --chat-template and --tokenizer-path.",
            "preprocess": "Check --mm-process-config, and try --image-processor-backend pil.",
            "config": "See what --json-model-override-args sets, and the config.json that it loads.",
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

    def _settings(self) -> dict[str, Any]:
        found = attempt(lambda: self.server.request("/server_info", probing=True)) or attempt(
            lambda: self.server.request("/get_server_info", probing=True)
        )
        return found if isinstance(found, dict) else {}

    def _chat(self, conversation: Conversation, max_new_tokens: int, prompt_odds: bool) -> Completion:
        completion = self._with_prompt(*self._converse(conversation, max_new_tokens), conversation.images)
        return self._with_prompt_odds(completion, conversation.images) if prompt_odds else completion

    def _converse(self, conversation: Conversation, max_new_tokens: int) -> tuple[Completion, tuple[int, ...]]:
        """The reply, and the prompt's ids as the server recorded them."""
        reply = self.server.complete(conversation, max_new_tokens, return_prompt_token_ids=True, return_meta_info=True)
        completion, choice = read_chat(reply), reply["choices"][0]
        # These have ids, and in some releases the OpenAI list loses a token that is spelt like another.
        positions = _positions(choice.get("meta_info")) or completion.positions
        return replace(completion, positions=positions), token_ids(choice.get("prompt_token_ids")) or ()

    def _with_prompt(self, completion: Completion, recorded: Sequence[int], images: Sequence[ImageFile]) -> Completion:
        """LLaVA's placeholders are expanded only after the ids are recorded."""
        completion = with_ids(completion, recorded, [position.chosen.id for position in completion.positions] or None)
        count = completion.prompt_tokens or 0
        if images and 0 < len(recorded) < count <= _MOST_TOKENS:
            prompt = attempt(lambda: expanded(recorded, self._placeholder_for(images[0]), len(images), count))
            return replace(completion, prompt=prompt)
        return completion

    def _with_prompt_odds(self, completion: Completion, images: Sequence[ImageFile]) -> Completion:
        """Only /generate gives them, so the prompt is run again there."""
        if completion.prompt is None or completion.prompt.hidden_rows:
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
        if images:
            texts, placeholder = text_around_images(token_ids, [()] * len(images)), self._placeholder_for(images[0])
            if any(placeholder in text for text in texts):
                raise Unsupported("SGLang would take one of the text's tokens for the place of an image")
            token_ids = joined(texts, placeholder)
        reply = self._generate(token_ids, images, max_new_tokens, 0 if prompt_odds else -1)
        return self._read(reply, images, prompt_odds)

    def _placeholder_for(self, image: ImageFile) -> int:
        if self._placeholder is None:
            completion, recorded = self._converse(Conversation((Message("user", (image,)),)), 1)
            rows = (completion.prompt_tokens or 0) - len(recorded)
            if not recorded or rows < 0:
                raise Unsupported(f"SGLang does not show which token stands for an image ({_UPGRADE})")
            self._placeholder = self._replaced(recorded, image, rows) if rows else placeholder_in(recorded)
        return self._placeholder

    def _replaced(self, recorded: Sequence[int], image: ImageFile, added_rows: int) -> int:
        """The id that gives way to an image's rows. The odds over the prompt come with the ids that were run.

        Only the prompt's end is asked for, since the logits of every row might not fit in the server's memory.
        """
        reply = self._generate(recorded, [image], 1, added_rows)
        with reading("the odds over a prompt"):
            ran = [token for _, token, _ in reply["meta_info"]["input_token_logprobs"]]
            changed = [at for at, (one, other) in enumerate(zip(recorded, ran, strict=True)) if one != other]
            # It also blanks the vocabulary's last id, but that comes in no run.
            return recorded[max(at for at in changed if at == 0 or ran[at - 1] == ran[at])]

    def _generate(self, ids: Sequence[int], images: Sequence[ImageFile], max_new_tokens: int, odds_from: int) -> Any:
        # An id beyond its vocabulary would reach the scheduler. As the key of a bias, it is refused before that.
        sampling = {"temperature": 0, "max_new_tokens": max_new_tokens, "logit_bias": {str(max(ids)): 0.0}}
        body = {
            "input_ids": list(ids),
            **({"image_data": list(map(data_url, images))} if images else {}),
            "sampling_params": sampling,
            "return_logprob": True,
            "top_logprobs_num": self.server.top_logprobs,
            "return_text_in_logprobs": True,
            "logprob_start_len": odds_from,
            "return_prompt_token_ids": True,
        }
        return self.server.request("/generate", body)

    def _read(self, reply: Any, images: Sequence[ImageFile], prompt_odds: bool) -> Completion:
        with reading():
            about = reply["meta_info"]
            reason = finish_reason(about["finish_reason"]["type"])
            positions = _positions(about)
            completion = Completion(text_of(reply["text"]), reason, whole_number(about["prompt_tokens"]), positions)
        completion = self._with_prompt(completion, token_ids(reply.get("prompt_token_ids")) or (), images)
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
