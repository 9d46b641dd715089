"""Conversations as OpenAI chat requests."""

import base64
import io
from collections.abc import Sequence
from typing import Any

from PIL import Image

from llava_trt.errors import UserError
from llava_trt.prompt.conversation import Conversation
from llava_trt.vision.pixels import ImageFile

NO_RAW_PROMPTS = (
    "A server applies its own chat template, so it cannot take a raw prompt. "
    "Use --prompt-style llava-chat, which has the same words."
)


class RequestFailed(Exception):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def refused(self) -> bool:
        """The server is well, and will not take this request."""
        return self.status in (400, 401, 403, 404, 405, 413, 415, 422, 501)


def chat_request(conversation: Conversation) -> dict[str, Any]:
    if conversation.raw:
        raise UserError(NO_RAW_PROMPTS)
    messages = [{"role": message.role, "content": _content(message.parts)} for message in conversation.messages]
    if conversation.continue_final:
        return {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
    return {"messages": messages}


def _content(parts: Sequence[str | ImageFile]) -> Any:
    if len(parts) == 1 and isinstance(parts[0], str):
        return parts[0]
    return [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part)}}
        for part in parts
    ]


def data_url(image: ImageFile) -> str:
    """The file's own bytes, so that the server decodes what a local model would."""
    try:
        with Image.open(io.BytesIO(image.data)) as opened:
            media_type = "image/jpeg" if opened.format == "MPO" else opened.get_format_mimetype()
    except (OSError, Image.DecompressionBombError):
        raise UserError(f"Cannot read {image.name} as an image. Use JPEG, PNG or WebP.") from None
    return f"data:{media_type};base64,{base64.b64encode(image.data).decode()}"
