"""The prompt's text. llama.cpp's C API runs no Jinja, so the GGUF file's template is rendered here."""

from typing import Any

import jinja2

from llava_trt import UserError
from llava_trt_llama_cpp.messages import Facts

_PLACEHOLDER = "<image>"
_OTHER_WAY = "Use a prompt style that needs none, such as --prompt-style llava, or put one in the file."


def prompt_text(messages: list[dict[str, Any]], raw: bool, facts: Facts) -> str:
    """With llama.cpp's marker for each image."""
    parts = [part for message in messages for part in message["content"]]
    if raw:
        return "".join(part.get("text", facts.marker) for part in parts)
    if not facts.template:
        raise UserError(f"The GGUF file has no chat template. {_OTHER_WAY}")
    from transformers.utils.chat_template_utils import render_jinja_template

    started = messages[-1]["role"] == "assistant"
    ending = {"continue_final_message": started, "add_generation_prompt": not started}
    try:
        (text,), _ = render_jinja_template([messages], chat_template=facts.template, **ending, **facts.special_tokens)
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise UserError(f"The GGUF file's chat template refuses the messages: {reason}. {_OTHER_WAY}") from None
    images = sum(part["type"] == "image" for part in parts)
    if images and text.count(_PLACEHOLDER) != images:
        raise UserError(f"The GGUF file's chat template does not write {_PLACEHOLDER} for each image. {_OTHER_WAY}")
    return text.replace(_PLACEHOLDER, facts.marker) if images else text
