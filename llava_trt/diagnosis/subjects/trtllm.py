"""`trtllm:CHECKPOINT`: NVIDIA's own processor, tower and decoder, under TensorRT-LLM's LLM API."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from llava_trt.backends.trtllm.interpreter import find_interpreter
from llava_trt.backends.trtllm.whole import open_whole
from llava_trt.backends.trtllm.worker.wire import Message
from llava_trt.checkpoint.files import read_json
from llava_trt.checkpoint.source import locate
from llava_trt.client.chat import data_url
from llava_trt.client.replies import whole_number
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
    options = frozenset(
        {"trtllm_python", "tp_size", "max_seq_len", "device", "threads", "trust_remote_code", "tiling", "dtype"}
    )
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
        if not options.trust_remote_code:
            _refuse_code(folder)
        config = read_json(folder / "config.json")
        decoder = config["text_config"] if isinstance(config.get("text_config"), dict) else config
        self.dtype = _dtype([config, decoder], options.dtype)
        positions = whole_number(decoder.get("max_position_embeddings")) or MAX_SEQ_LEN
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
        if point == "input_ids":
            return shown.fields["token_ids"]
        if not shown.tensors:  # Its layout is unknown. The processor must stay a suspect, or the tower gets the blame.
            self.shows -= {point}
        return list(shown.tensors.values()) or None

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


def _refuse_code(folder: Path) -> None:
    for file in sorted(folder.glob("*config.json")):
        if '"auto_map":' in json.dumps(read_json(file)):
            raise UserError(
                f"{file} names code of the checkpoint's own, which TensorRT-LLM may run without asking. "
                "If you trust it, give --trust-remote-code."
            )


def _dtype(configs: list[dict[str, Any]], given: str | None) -> str | None:
    """None if the configs name no single one. A coarser one than it runs in would pass faults as rounding."""
    named = [config.get(key) for config in configs for key in ("dtype", "torch_dtype")]
    stated = [dtype for dtype in ("float16", "bfloat16", "float32") if dtype in named]
    if given and stated and given not in stated:
        raise UserError(
            f"TensorRT-LLM runs a checkpoint in the dtype of its config.json, which is {' or '.join(stated)}. "
            f"Leave out --dtype {given}, or change that file."
        )
    return stated[0] if stated in (["float16"], ["bfloat16"]) else None
