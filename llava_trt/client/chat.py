"""Conversations as OpenAI chat requests, and what a chat completion shows."""

import base64
import io
import math
from collections.abc import Iterable, Sequence
from typing import Any

from PIL import Image

from llava_trt.client.completion import Completion, Position, Token
from llava_trt.errors import UserError
from llava_trt.prompt.conversation import Conversation
from llava_trt.vision.pixels import ImageFile

# OpenAI's log-probability for a token outside the likeliest.
_FILLER = -9999
NO_RAW_PROMPTS = (
    "A server applies its own chat template, so it cannot take a raw prompt. "
    "Use --prompt-style llava-chat, which has the same words."
)


class RequestFailed(Exception):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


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
        else {"type": "image_url", "image_url": {"url": _data_url(part)}}
        for part in parts
    ]


def _data_url(image: ImageFile) -> str:
    """The file's own bytes, so that the server decodes what a local model would."""
    try:
        with Image.open(io.BytesIO(image.data)) as opened:
            media_type = "image/jpeg" if opened.format == "MPO" else opened.get_format_mimetype()
    except (OSError, Image.DecompressionBombError):
        raise UserError(f"Cannot read {image.name} as an image. Use JPEG, PNG or WebP.") from None
    return f"data:{media_type};base64,{base64.b64encode(image.data).decode()}"


def read_chat(reply: Any) -> Completion:
    try:
        choice = reply["choices"][0]
        content = choice["message"].get("content") or ""
        text = content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
        if choice.get("finish_reason") in ("error", "abort"):
            raise RequestFailed(f"the server gave up on the reply: {str(choice.get('error') or choice)[:200]!a}")
        prompt_tokens = (reply.get("usage") or {}).get("prompt_tokens")
        return Completion(
            text=text.encode(errors="replace").decode(),
            finish_reason=str(choice.get("finish_reason") or "stop"),
            prompt_tokens=prompt_tokens if isinstance(prompt_tokens, int) else None,
            positions=_positions(choice.get("logprobs")),
        )
    except (LookupError, TypeError, AttributeError):
        raise RequestFailed(f"the reply is not a chat completion: {str(reply)[:200]!a}") from None


def _positions(logprobs: Any) -> tuple[Position, ...]:
    """Nothing, unless they are in OpenAI's layout. The reply is good without them."""
    try:
        return tuple(
            Position(_token(entry), likeliest_first(map(_token, entry["top_logprobs"])))
            for entry in logprobs["content"]
        )
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        return ()


def _token(entry: Any) -> Token:
    logprob = math.nan if entry.get("logprob") is None else float(entry["logprob"])
    return Token(
        text=entry["token"].encode(errors="replace").decode(),
        logprob=-math.inf if logprob <= _FILLER else logprob,
        id=entry["id"] if isinstance(entry.get("id"), int) else None,
        data=bytes(entry["bytes"]) if isinstance(entry.get("bytes"), list) else None,
    )


def likeliest_first(tokens: Iterable[Token]) -> tuple[Token, ...]:
    return tuple(sorted((token for token in tokens if math.isfinite(token.logprob)), key=lambda token: -token.logprob))
