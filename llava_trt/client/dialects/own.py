"""`llava-trt serve`."""

import base64
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import safetensors.numpy

from llava_trt.client.chat import RequestFailed
from llava_trt.client.completion import IMAGE, Completion
from llava_trt.client.dialects.base import Dialect, Unsupported, label
from llava_trt.client.dialects.vllm_fields import asking, with_fields
from llava_trt.client.replies import read_chat, whole_number
from llava_trt.client.server import GREETING
from llava_trt.dtypes import Array
from llava_trt.language.injection import named_tensors
from llava_trt.prompt.conversation import Conversation, Message
from llava_trt.prompt.placeholders import with_images
from llava_trt.vision.pixels import ImageFile

_ROUGHEST_FIRST = ("bfloat16", "float16", "float32")


class OwnServer(Dialect):
    name = "llava-trt serve"

    def _probe(self) -> None:
        card = self.server.card
        self._placeholder = whole_number(card.get("image_token_id"))
        self.weights = label(card.get("weights")) or label(card.get("vision_weights"))
        self.dtype = next(
            (name for name in _ROUGHEST_FIRST if name in (card.get("dtype"), card.get("vision_dtype"))), None
        )
        self.hints = {
            "shows prompt_odds": "serve it with --backend onnx or hf",
            "takes inputs_embeds": "start it with --allow-prompt-embeds",
        }
        self._probe_tokens(prompt_odds=True)
        if self._reads_embeddings():
            self.takes |= {"inputs_embeds"}

    def _reads_embeddings(self) -> bool:
        try:
            self.server.complete(GREETING, 1, prompt_embeds="")
        except RequestFailed as error:
            return "Cannot read embeddings" in str(error)
        return False

    def _chat(self, conversation: Conversation, max_new_tokens: int, prompt_odds: bool, **fields: Any) -> Completion:
        top = self.server.top_logprobs
        reply = self.server.complete(conversation, max_new_tokens, **asking(top, prompt_odds), **fields)
        return with_fields(read_chat(reply), reply, top)

    def _from_ids(
        self, token_ids: list[int], images: Sequence[ImageFile], max_new_tokens: int, prompt_odds: bool
    ) -> Completion:
        if images and self._placeholder is None:
            raise Unsupported("the server's model reads text only")
        ids = [self._placeholder if token == IMAGE else token for token in token_ids]
        conversation = Conversation((Message("user", tuple(images) or ("",)),))
        return self._chat(conversation, max_new_tokens, prompt_odds, prompt_token_ids=ids)

    def _from_embeds(self, embeds: Array, token_ids: Sequence[int], max_new_tokens: int) -> Completion:
        marker = IMAGE if IMAGE in token_ids else self._placeholder
        tensors = named_tensors(with_images(token_ids, marker, self._placeholder or 0), np.ascontiguousarray(embeds))
        content = base64.b64encode(safetensors.numpy.save(tensors)).decode()
        # Chat names each likely token in full. Its message is not used, as the embeddings bring their own ids.
        return replace(self._chat(GREETING, max_new_tokens, False, prompt_embeds=content), prompt=None)
