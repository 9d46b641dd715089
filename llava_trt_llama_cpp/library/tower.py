"""The multimodal library: decoding an image, cutting it into tiles, marking them in the prompt, and encoding them."""

import ctypes
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from llama_cpp import mtmd_cpp as mtmd

from llava_trt_llama_cpp.library.graph import Tensor, Watcher
from llava_trt_llama_cpp.library.header import read_header
from llava_trt_llama_cpp.messages import IMAGE, Array, Refusal, Settings, Unusable

_PROJECTORS = {"mlp": "LLaVA-1.5", "idefics3": "SmolVLM or Idefics3"}
# <fake_token_around_image> and <global-img>. The blank line before them ends the slices.
_OVERVIEW_OPENING = 2


class Tower:
    def __init__(self, settings: Settings, model: Any, width: int) -> None:
        path = settings.mmproj
        header = read_header(path)
        if header.projector is None:
            raise Unusable(
                f"{path} holds no vision projector. Give --mmproj the file that was converted with --mmproj."
            )
        if header.projector not in _PROJECTORS or header.any_resolution:
            kind = "cuts images as LLaVA-NeXT does" if header.projector in _PROJECTORS else f"is {header.projector!r}"
            raise Unusable(
                f"The projector in {path} {kind}, and this plug-in reads those of {', '.join(_PROJECTORS.values())}. "
                "Start llama-server on it, and diagnose that URL."
            )
        self.weights, self.cuts_tiles = header.weights, header.projector == "idefics3"
        self._overview_only, self._width = self.cuts_tiles and not settings.tiling, width
        self._watcher = Watcher()
        options = mtmd.mtmd_context_params_default()
        options.use_gpu = options.print_timings = options.warmup = False
        options.n_threads, options.cb_eval = settings.threads, self._watcher.callback
        self._context = mtmd.mtmd_init_from_file(os.fsencode(path), model, options)
        if not self._context:
            raise Unusable(f"llama.cpp cannot load {path}. Give --mmproj the file that was converted with this model.")
        self.marker = mtmd.mtmd_default_marker().decode()
        self._carriers: dict[tuple[int, ...], Any] = {}

    def decode(self, file: bytes) -> Array:
        data = (ctypes.c_uint8 * len(file)).from_buffer_copy(file)
        if not (bitmap := mtmd.mtmd_helper_bitmap_init_from_buf(self._context, data, len(file), False)):
            raise Refusal("llama.cpp cannot decode this image")
        shape = mtmd.mtmd_bitmap_get_ny(bitmap), mtmd.mtmd_bitmap_get_nx(bitmap), 3
        rgb = np.ctypeslib.as_array(mtmd.mtmd_bitmap_get_data(bitmap), shape).copy()
        mtmd.mtmd_bitmap_free(bitmap)
        return rgb

    def tokenize(self, text: str, sizes: Sequence[tuple[int, int]], add_special: bool) -> list[int]:
        """`text` has a marker for each image. Only an image's height and width count here."""
        with self._chunks(text, [(size, None) for size in sizes], add_special) as chunks:
            token_ids = [token for chunk in chunks for token in _token_ids(chunk)]
        start = 0
        for size in sizes if self._overview_only else ():
            with self._chunks(self.marker, [(size, None)]) as chunks:
                *slices, before, overview, after = map(_token_ids, chunks)
            dropped = [token for part in (*slices, before) for token in part][:-_OVERVIEW_OPENING]
            start = token_ids.index(IMAGE, start) - dropped.index(IMAGE)
            del token_ids[start : start + len(dropped)]
            start += _OVERVIEW_OPENING + len(overview) + len(after)
        return token_ids

    def tiles(self, rgb: Array) -> Array:
        """[tiles, 3, height, width]. They show only as the tower's input, so it is started on each and stopped."""
        found: list[Array] = []

        def read(node: Tensor) -> bool:
            if (pixels := _pixels_in(node)) is not None:
                found.append(pixels.copy())
            return pixels is not None

        with self._chunks(self.marker, [(rgb.shape[:2], rgb)]) as chunks, self._watcher.watching(read, lambda _: False):
            images = list(filter(_is_image, chunks))
            for chunk in images[-1:] if self._overview_only else images:
                self._run(chunk)
        return np.concatenate(found)

    def encode(self, tile: Array) -> Array:
        """[rows, hidden]."""
        return self._encode(tile, lambda _: False, [])

    def layers(self, tile: Array) -> Array:
        """[1 + layers, patches, width]. A norm before the first layer belongs to the embeddings."""
        states: list[Array] = []
        self._encode(tile, lambda node: node.name.startswith((b"pos_embed", b"pre_ln", b"layer_out-")), states)
        return np.stack(states)

    def _encode(self, tile: Array, wanted: Any, states: list[Array]) -> Array:
        """No function takes pixels, so they are written over those of a blank image."""
        chunk, written = self._carrier(tile.shape[1:]), []

        def write(node: Tensor) -> bool:
            if (pixels := _pixels_in(node)) is not None:
                if pixels.shape[1:] != tile.shape:
                    raise Refusal(f"llama.cpp's tower takes tiles of {list(pixels.shape[1:])}, not {list(tile.shape)}")
                pixels[0] = tile
                written.append(True)
            return wanted(node)

        def keep(node: Tensor) -> bool:
            if node.name == b"pre_ln":
                states.clear()
            if node.name in (b"pos_embed", b"pre_ln") or node.name.removeprefix(b"layer_out-").isdigit():
                states.append(node.values[0, 0].copy())
            return True

        with self._watcher.watching(write, keep):
            self._run(chunk)
        if not written:
            raise Unusable("This build of llama.cpp does not show its tower's input. Use a build for the CPU.")
        shape = mtmd.mtmd_input_chunk_get_n_tokens(chunk), self._width
        return np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(self._context), shape).copy()

    def _carrier(self, size: tuple[int, ...]) -> Any:
        if size not in self._carriers:
            with self._chunks(self.marker, [(size, np.zeros((*size, 3), np.uint8))]) as chunks:
                self._carriers[size] = mtmd.mtmd_input_chunk_copy(next(filter(_is_image, chunks)))
        return self._carriers[size]

    def _run(self, chunk: Any) -> None:
        if mtmd.mtmd_encode_chunk(self._context, chunk):
            raise Refusal("llama.cpp cannot encode this image")

    @contextmanager
    def _chunks(
        self, text: str, images: Sequence[tuple[Sequence[int], Array | None]], add_special: bool = False
    ) -> Iterator[list[Any]]:
        with ExitStack() as stack:
            bitmaps = []
            for (height, width), rgb in images:
                data = None if rgb is None else np.ascontiguousarray(rgb, np.uint8).ctypes
                bitmaps.append(
                    mtmd.mtmd_bitmap_init(width, height, data and data.data_as(ctypes.POINTER(ctypes.c_uint8)))
                )
                stack.callback(mtmd.mtmd_bitmap_free, bitmaps[-1])
            chunks, encoded = mtmd.mtmd_input_chunks_init(), text.encode()
            stack.callback(mtmd.mtmd_input_chunks_free, chunks)
            words = mtmd.mtmd_input_text(encoded, len(encoded), add_special, True)
            listed = (ctypes.c_void_p * len(bitmaps))(*bitmaps)
            if mtmd.mtmd_tokenize(self._context, chunks, ctypes.byref(words), listed, len(bitmaps)):
                raise Refusal("llama.cpp cannot tokenise this prompt with its images")
            yield [mtmd.mtmd_input_chunks_get(chunks, at) for at in range(mtmd.mtmd_input_chunks_size(chunks))]


def _is_image(chunk: Any) -> bool:
    return mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_IMAGE


def _token_ids(chunk: Any) -> list[int]:
    if _is_image(chunk):
        return [IMAGE] * mtmd.mtmd_input_chunk_get_n_tokens(chunk)
    length = ctypes.c_size_t()
    return mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(length))[: length.value]


def _pixels_in(node: Tensor) -> Array | None:
    return next((source.values for source in node.sources if source.name == b"inp_raw"), None)
