"""transformers as its documentation uses it: the control that the staged reference is held to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL.Image import Image

from llava_trt.backends.hf.anatomy import Anatomy
from llava_trt.backends.hf.assembly import TOKENISES_SIDES
from llava_trt.backends.hf.generic.extras import placed
from llava_trt.backends.hf.generic.inputs import with_image_processor
from llava_trt.backends.hf.language import TransformersLanguage
from llava_trt.backends.hf.resizers import PREPROCESSORS
from llava_trt.backends.hf.runtime import running, to_numpy
from llava_trt.backends.hf.settings import UNSUPPORTED
from llava_trt.backends.hf.text import Prompter
from llava_trt.dtypes import Array
from llava_trt.pipeline import Pipeline
from llava_trt.prompt.conversation import Conversation
from llava_trt.prompt.placeholders import raw_text, skips_template, template_messages


@dataclass(frozen=True)
class PlainReply:
    prompt_ids: tuple[int, ...]
    token_ids: tuple[int, ...]
    logits: Array  # [tokens, vocab] float32, before any penalty


def plain_generate(pipeline: Pipeline, conversation: Conversation, max_new_tokens: int) -> PlainReply | None:
    """The greedy reply of an hf pipeline's model and processor. None where plain transformers has no equivalent.

    Of the pipeline's stages, only `image` runs.
    """
    prompter, language, preprocess = pipeline.prompt, pipeline.language, pipeline.preprocess
    if not (isinstance(prompter, Prompter) and isinstance(language, TransformersLanguage)):
        return None
    model, processor = language.model, prompter.processor
    options: Mapping[str, Any] | None = None
    if not conversation.images:
        options = {}
    elif isinstance(preprocess, PREPROCESSORS):
        options, processor = preprocess.plain_options, with_image_processor(processor, preprocess.image_processor)
    if options is None or getattr(model.config, TOKENISES_SIDES, False):
        return None
    images = [pipeline.image(file) for file in conversation.images]
    with running(None):
        with prompter.lock:
            inputs = plain_inputs(processor, prompter.template, conversation, images, options)
        return greedy_reply(model, prompter.tokenizer, inputs, max_new_tokens)


def plain_inputs(
    processor: Any,
    template: str | None,
    conversation: Conversation,
    images: Sequence[Image],
    options: Mapping[str, Any],
) -> Any:
    tokenizer = getattr(processor, "tokenizer", processor)
    placeholder = None if processor is tokenizer else str(processor.image_token)
    if skips_template(conversation, template):
        text = raw_text(conversation, placeholder)
    else:
        messages = template_messages(conversation, placeholder, content_parts=placeholder is not None)
        choices: dict[str, Any] = {
            "add_generation_prompt": not conversation.continue_final,
            "continue_final_message": conversation.continue_final,
            "chat_template": None if processor.chat_template else template,
        }
        parts = [part for message in messages for part in message["content"]] if images else []
        if len(slots := [part for part in parts if part["type"] == "image"]) == len(images):
            for slot, image in zip(slots, images, strict=True):
                slot["image"] = image
            choices |= {"processor_kwargs": dict(options)} if options else {}
            return processor.apply_chat_template(
                messages, tokenize=True, return_dict=True, return_tensors="pt", **choices
            )
        text = processor.apply_chat_template(messages, tokenize=False, **choices)  # The user typed the placeholders.
    has_bos = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    given = {"images": [list(images)], **options} if images else {}
    return processor(text=[text], return_tensors="pt", **given | ({"add_special_tokens": False} if has_bos else {}))


def greedy_reply(model: Any, tokenizer: Any, inputs: Any, max_new_tokens: int, **settings: Any) -> PlainReply:
    output = model.generate(
        **placed(inputs, model.device, Anatomy(model).vision_dtype),
        **settings,
        **UNSUPPORTED,
        do_sample=False,
        max_new_tokens=max_new_tokens,
        return_dict_in_generate=True,
        output_logits=True,
        tokenizer=tokenizer,
    )
    prompt_ids = inputs["input_ids"][0].tolist()
    token_ids = output.sequences[0, -len(output.logits) :].tolist()
    return PlainReply(tuple(prompt_ids), tuple(token_ids), to_numpy(torch.cat(output.logits)))
