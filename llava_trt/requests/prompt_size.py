"""A limit that needs no tokenizer, since tokenising a huge text takes minutes and gigabytes."""

from collections.abc import Iterable

from llava_trt.errors import UserError
from llava_trt.prompt.conversation import Conversation

# About two million tokens.
MAX_PROMPT_CHARACTERS = 8_000_000


def texts_of(conversation: Conversation) -> list[str]:
    return [part for message in conversation.messages for part in message.parts if isinstance(part, str)]


def check_prompt_size(name: str, texts: Iterable[str]) -> None:
    if (size := sum(map(len, texts))) > MAX_PROMPT_CHARACTERS:
        raise UserError(
            f"{name} has {size:,} characters of text, and the limit is {MAX_PROMPT_CHARACTERS:,}. Shorten it."
        )
