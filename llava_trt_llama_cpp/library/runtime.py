"""Everything that the subject can ask of the worker."""

import os

import llama_cpp

from llava_trt_llama_cpp.library.decoder import Decoder
from llava_trt_llama_cpp.library.tower import Tower
from llava_trt_llama_cpp.messages import Facts, Settings

_ERROR_LEVEL = 4  # ggml's. The bindings' own logger takes it for debugging, and drops the reason for a failure.


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator, unused-ignore]
def _log_errors(level: int, text: bytes, _: object) -> None:
    if level == _ERROR_LEVEL:
        os.write(2, text)


class Runtime:
    def __init__(self, settings: Settings) -> None:
        llama_cpp.llama_log_set(_log_errors, None)
        llama_cpp.llama_backend_init()
        self.decoder = decoder = Decoder(settings)
        self.tower = Tower(settings, decoder.model, decoder.width)

    def facts(self) -> Facts:
        decoder, tower = self.decoder, self.tower
        return Facts(
            decoder.weights,
            tower.weights,
            tower.cuts_tiles,
            decoder.max_seq_len,
            decoder.template,
            decoder.special_tokens,
            tower.marker,
        )
