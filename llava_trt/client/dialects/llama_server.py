"""llama.cpp's server."""

import base64
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from llava_trt.client.completion import Completion, Position, Token
from llava_trt.client.dialects.base import Dialect, attempt, label
from llava_trt.client.dialects.image_runs import text_around_images
from llava_trt.client.dialects.llama_prompts import LlamaPrompts
from llava_trt.client.replies import read_chat, read_positions, reading, text_of, token_ids, whole_number, with_ids
from llava_trt.prompt.conversation import Conversation
from llava_trt.vision.pixels import ImageFile

# Its KV cache is in float16 by default, whatever the weights are.
_UNQUANTISED = {"all F32": "float16", "F16": "float16", "BF16": "bfloat16"}


class LlamaServer(Dialect):
    name = "llama-server"
    version_at = ("/props", "build_info")

    def _probe(self) -> None:
        self.advice = {
            "prompt": "Correct its chat template with --chat-template-file. "
            "The tokens next to an image are written into llama.cpp's tools/mtmd/mtmd.cpp, and no template sets them.",
            "image": "It decodes with stb_image. Send upright RGB PNG files, and see whether the difference goes.",
            "preprocess": "Its tiling and resizing are written into llama.cpp's tools/mtmd/mtmd-image.cpp. "
            "For a model of dynamic resolution, check --image-min-tokens and --image-max-tokens.",
            "vision": "Check that the --mmproj file is this checkpoint's, and try one converted with --outtype f32.",
            "projector": "Check that the --mmproj file is this checkpoint's, and try one converted with --outtype f32.",
            "batching": "Start it with --no-cache-prompt, and see whether the difference goes.",
            "sampling": "Check its sampling flags, such as --repeat-penalty. It does not read generation_config.json.",
        }
        meta = self.server.card.get("meta")
        kind = label(meta.get("ftype")) if isinstance(meta, dict) else None
        kind = kind and kind.removeprefix("(guessed) ")
        self.weights = None if kind in _UNQUANTISED or not kind or "unknown" in kind else kind
        self.dtype = _UNQUANTISED.get(kind or "")
        fix = (
            "Use a GGUF file with more bits, such as F16."
            if self.weights
            else "Check --cache-type-k and --cache-type-v."
        )
        self.advice |= {"language": fix}
        self._prompts = LlamaPrompts(self.server)
        self._probe_tokens()

    def spell(self, token_id: int) -> str | None:
        return attempt(lambda: self._prompts.spell([[], [token_id]])[1])

    def _chat(self, conversation: Conversation, max_new_tokens: int, prompt_odds: bool) -> Completion:
        reply = self.server.complete(conversation, max_new_tokens, verbose=True, return_tokens=True)
        completion, details = read_chat(reply), reply.get("__verbose")
        if not isinstance(details, dict):
            return completion
        if isinstance(details.get("content"), str):  # The message repeats the start that the reply was given.
            completion = replace(completion, text=text_of(details["content"]), reasoning=None)
        texts = attempt(lambda: self._prompts.render(self.server.nearest(conversation)))
        return self._shown(completion, details, texts, conversation.images)

    def _from_ids(
        self, token_ids: list[int], images: Sequence[ImageFile], max_new_tokens: int, prompt_odds: bool
    ) -> Completion:
        if not images:
            completion, details = self._complete(token_ids, max_new_tokens)
            return _with_output(with_ids(completion, token_ids, None), details)
        around = text_around_images(token_ids, [self._prompts.markup(image).token_ids for image in images])
        texts = self._prompts.spell(around)
        files = [base64.b64encode(image.data).decode() for image in images]
        prompt = {"prompt_string": self._prompts.marker.join(texts), "multimodal_data": files}
        return self._shown(*self._complete(prompt, max_new_tokens), texts, images)

    def _complete(self, prompt: Any, max_new_tokens: int) -> tuple[Completion, Any]:
        settings = {"n_predict": max_new_tokens, "temperature": 0, "n_probs": self.server.top_logprobs}
        reply = self.server.request(
            "/completion", self.server.named({"prompt": prompt, "return_tokens": True, **settings})
        )
        with reading():
            reason = "length" if reply["stop_type"] == "limit" else "stop"
            positions = read_positions(lambda: reply["completion_probabilities"])
            return Completion(
                text_of(reply["content"]), reason, whole_number(reply["tokens_evaluated"]), positions
            ), reply

    def _shown(
        self, completion: Completion, details: Any, texts: Sequence[str] | None, images: Sequence[ImageFile]
    ) -> Completion:
        ran, count = details.get("prompt"), completion.prompt_tokens
        if texts is not None and isinstance(ran, str) and count and not details.get("truncated"):
            completion = replace(completion, prompt=attempt(lambda: self._prompts.ids(texts, images, ran, count)))
        return _with_output(completion, details)


def _with_output(completion: Completion, details: Any) -> Completion:
    """It gives no odds for a token that ends within a character. An empty position keeps the others in their places."""
    ids, given = token_ids(details.get("tokens")), list(completion.positions)
    if not (ids and given):
        return replace(completion, output_ids=ids or None)
    positions = [
        given.pop(0) if given and given[0].chosen.id == token else Position(Token("", math.nan, token), ())
        for token in ids
    ]
    return replace(completion, output_ids=ids, positions=() if given else tuple(positions))
