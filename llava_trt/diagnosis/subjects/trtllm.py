"""`trtllm:CHECKPOINT`: NVIDIA's own processor, tower and decoder, under TensorRT-LLM's LLM API."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from llava_trt.backends.trtllm.interpreter import find_interpreter
from llava_trt.backends.trtllm.whole import open_whole
from llava_trt.backends.trtllm.worker.wire import Message
from llava_trt.checkpoint.files import read_json
from llava_trt.checkpoint.source import locate
from llava_trt.client.chat import data_url
from llava_trt.client.server import TOP_LOGPROBS
from llava_trt.diagnosis.recording.failures import Failed
from llava_trt.diagnosis.subjects.protocol import Query, Subject
from llava_trt.dtypes import Array
from llava_trt.errors import EngineError, UserError, validated
from llava_trt.options import LoadOptions

PREFIX = "trtllm:"
MAX_SEQ_LEN = 8192
_ADVICE = {
    "image": "Its load_image ignores EXIF rotation. Give it upright RGB pictures.",
    "preprocess": "It resizes the tensors of load_image with transformers' fast processor. Try PIL images, and "
    "compare the two releases of transformers.",
    "prompt": "Some of its input processors add special tokens whatever add_special_tokens says. Leave those out of "
    "the prompt's text.",
    "vision": "Give it transformers' image features as multi_modal_embeddings, until its tower is mended.",
    "sampling": "By default it takes no penalties from generation_config.json. Set them in SamplingParams.",
}


class TrtllmSubject(Subject):
    options = frozenset({"trtllm_python", "tp_size", "max_seq_len", "device", "threads", "trust_remote_code", "tiling"})
    raw_prompts = False
    places_features = True
    runs_alone = True
    advice = _ADVICE

    @classmethod
    def recognises(cls, name: str) -> bool:
        return name.startswith(PREFIX)

    @classmethod
    def checkpoint_in(cls, name: str) -> str:
        if not (checkpoint := name.removeprefix(PREFIX)):
            raise UserError(f"{PREFIX} names no checkpoint. Put a folder or a hub id after the colon.")
        return checkpoint

    def __init__(self, name: str, **given: Any) -> None:
        super().__init__(name)
        options = validated(LoadOptions, given, "option")
        if not options.tiling:
            raise UserError("NVIDIA's pipeline cuts images as the checkpoint says. Leave out --no-tiling.")
        interpreter, folder = find_interpreter(options), locate(self.checkpoint_in(name)).folder
        config = read_json(folder / "config.json")
        positions = (config.get("text_config") or config).get("max_position_embeddings") or MAX_SEQ_LEN
        self.max_seq_len = length = options.max_seq_len or min(positions, MAX_SEQ_LEN)
        self._worker = open_whole(folder, interpreter, length, options)
        self._lapses: list[str] = []
        self._reads_images, offer = self._worker.offer["reads_images"], self._worker.offer
        self.label, self.environment = "TensorRT-LLM's own pipeline", {"tensorrt_llm": interpreter.version}
        self.shows = frozenset({"rgb", "pixel_values", "input_ids", "odds", "output_ids", "text", "prompt_tokens"})
        taken = {"requests": True, "image_embeds": self._reads_images, "inputs_embeds": offer["prompt_embeds"]}
        self.takes = frozenset(value for value, takes in taken.items() if takes)
        self.hints = {"takes inputs_embeds": "that needs a release and a model with prompt_embeds"}

    def show(self, point: str, query: Query) -> Any:
        shown = self._call("rgb" if point == "rgb" else "prepare", query, {})
        return shown.fields["token_ids"] if point == "input_ids" else list(shown.tensors.values()) or None

    def reply(self, query: Query) -> dict[str, Any]:
        given = {str(at): rows for at, rows in enumerate(query.given.get("image_embeds", ()))}
        if "inputs_embeds" in query.given:
            given = {"prompt": query.given["inputs_embeds"]}
        return self._call("reply", query, given).fields

    def close(self) -> None:
        self._worker.close(at_once=False)

    def gaps(self) -> list[str]:
        return ["batches, the reuse of KV blocks, and trtllm-serve's rendering of the chat template (diagnose its URL)"]

    def lapses(self) -> list[str]:
        return self._lapses

    def _call(self, kind: str, query: Query, given: Mapping[str, Array]) -> Message:
        conversation, messages = query.case.conversation(), query.messages
        if not self._reads_images:  # Such a model's template takes plain strings.
            messages = [
                {**turn, "content": "".join(part.get("text", "") for part in turn["content"])} for turn in messages
            ]
        fields = {
            "messages": messages,
            "started": conversation.continue_final,
            "images": list(map(data_url, conversation.images)),
            "max_tokens": query.max_new_tokens,
            "top": TOP_LOGPROBS,
        }
        tensors = {name: np.asarray(rows, np.float32) for name, rows in given.items()}
        try:
            answer = self._worker.call(Message(kind, fields, tensors))
        except EngineError as error:
            self._lapses.append(str(error))
            raise Failed(str(error)) from None
        if answer.kind == "error":
            raise Failed(" ".join(answer.fields["reason"].split())[:500])
        return answer
