"""Everything that the subject can ask of the worker."""

import logging

import llama_cpp

from llava_trt_llama_cpp.library.decoder import Decoder
from llava_trt_llama_cpp.library.tower import Tower
from llava_trt_llama_cpp.messages import Facts, Settings


class Runtime:
    def __init__(self, settings: Settings) -> None:
        logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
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
