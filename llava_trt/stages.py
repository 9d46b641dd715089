"""The stages of a pipeline. Most are plain callables, and all may be called from several threads."""

from collections.abc import Callable, Sequence
from typing import NoReturn, Protocol, runtime_checkable

from PIL.Image import Image

from llava_trt.dtypes import Array
from llava_trt.errors import UserError
from llava_trt.language.reply import TextDecoder
from llava_trt.language.request import Capability, LanguageLimits, LanguageRequest
from llava_trt.language.stream import TokenStream
from llava_trt.prompt.conversation import Conversation, Prompt
from llava_trt.vision.pixels import ImageFile, Pixels, TileLayout

# A file -> an upright RGB image.
ImageDecoder = Callable[[ImageFile], Image]
Preprocessor = Callable[[Image], Pixels]
# The messages and each image's layout -> token ids, with the placeholders expanded.
Prompter = Callable[[Conversation, Sequence[TileLayout]], Prompt]
# [tiles, 3, size, size] -> [tiles, patches, width] float32.
VisionTower = Callable[[Array], Array]
# One image's [tiles, patches, width] -> [image tokens, hidden] float32.
Projector = Callable[[Array, TileLayout], Array]
# Token ids -> [tokens, hidden] float32. In an encoder-decoder model this is the whole encoder.
Embedder = Callable[[Sequence[int]], Array]
# A prompt, its text embeddings and each image's rows -> [tokens, hidden] float32.
Splicer = Callable[[Prompt, Array, Sequence[Array]], Array]
# Starts one reply's text.
Detokenizer = Callable[[], TextDecoder]


@runtime_checkable
class TappedTower(Protocol):
    """A tower that can also show its inner layers."""

    def taps(self, pixel_values: Array) -> Array:
        """[1 + layers, tiles, tokens, width] float32: the first block's input, then each block's output."""
        ...


def holds_projector(tower: VisionTower) -> bool:
    """Whether it gives [tiles, rows per tile, hidden], already projected. The projector stage then only joins them."""
    return getattr(tower, "holds_projector", False)


class LanguageModel(Protocol):
    @property
    def limits(self) -> LanguageLimits: ...

    @property
    def capabilities(self) -> frozenset[Capability]: ...

    @property
    def failure(self) -> str | None:
        """Why the stage cannot take requests now, if it cannot."""
        ...

    def submit(self, request: LanguageRequest) -> TokenStream:
        """Queue a request and return at once. It may wait to run until some stream is being read."""
        ...

    def close(self) -> None: ...


def no_vision(*_: object) -> NoReturn:
    """Fills the image stages of a text-only model."""
    raise UserError("This model reads text only. Leave out the images, or use a vision model.")
