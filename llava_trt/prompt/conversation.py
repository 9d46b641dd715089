"""A request's messages, and the token ids that they become."""

from dataclasses import dataclass, field
from typing import NamedTuple

from llava_trt.vision.pixels import ImageFile, Pixels


@dataclass(frozen=True)
class Message:
    role: str
    parts: tuple[str | ImageFile, ...]


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    continue_final: bool = False
    """The last message is the start of the reply, as with transformers' `continue_final_message`."""
    raw: bool = False
    """Skip the chat template: the prompt is the parts joined as they are, with a placeholder for each image."""

    @property
    def images(self) -> tuple[ImageFile, ...]:
        return tuple(part for message in self.messages for part in message.parts if isinstance(part, ImageFile))


class Span(NamedTuple):
    start: int
    stop: int


@dataclass(frozen=True)
class Prompt:
    token_ids: tuple[int, ...]
    image_spans: tuple[Span, ...] = ()
    """The runs of placeholders, in order. They take the images' rows, in order; one image may fill several."""
    extras: str = field(default="", repr=False)
    """JSON: what else the model derives its positions and masks from. Keep it with a prompt that you extend."""
    pixels: tuple[Pixels, ...] = field(default=(), repr=False, compare=False)
    """Each image as `preprocess` gave it, only where the pipeline has `hidden` stages."""
