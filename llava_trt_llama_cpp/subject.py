"""Each value is made from the nearest ones that are given, and otherwise from llama.cpp's own."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from llava_trt import Subject, UserError
from llava_trt_llama_cpp.messages import IMAGE, RELEASE, Array, Prompt, Refusal, Settings
from llava_trt_llama_cpp.template import prompt_text
from llava_trt_llama_cpp.worker import Worker

_POINTS = frozenset({"rgb", "pixel_values", "input_ids", "image_embeds", "inputs_embeds"})
_UNQUANTISED = ("F32", "F16", "BF16", None)
_NO_ROWS = np.empty((0, 0), np.float32)


class LlamaCpp(Subject):
    options = frozenset({"mmproj", "tiling", "threads", "max_seq_len"})
    shows = _POINTS | {"text_embeds", "tower_layers", "decoder_layers", "prompt_logits"}
    shows |= {"logits", "output_ids", "text", "prompt_tokens"}
    takes = _POINTS | {"requests", "forced_ids", "output_ids"}
    embeds_dtype = "float32"

    @classmethod
    def recognises(cls, name: str) -> bool:
        """Hub repositories have such names too, but a file's name is the likelier meaning."""
        return name.lower().endswith(".gguf") and not Path(name).is_dir()

    def __init__(
        self,
        name: str | os.PathLike[str],
        mmproj: str | os.PathLike[str] | None = None,
        tiling: bool = True,
        threads: int | None = None,
        max_seq_len: int | None = None,
    ) -> None:
        super().__init__(name)
        model = _gguf_file(name)
        if mmproj is None:
            raise UserError("A GGUF file holds the language model alone. Give its tower and projector with --mmproj.")
        for flag, value in {"--threads": threads, "--max-seq-len": max_seq_len}.items():
            if value is not None and not (isinstance(value, int) and value > 0):
                raise UserError(f"{flag} is {value!r}. Give a whole number above 0.")
        settings = Settings(model, _gguf_file(mmproj), tiling, threads or psutil.cpu_count(False) or 1, max_seq_len)
        self._worker = Worker()
        try:
            self._facts = facts = self._worker.call("open", settings)
        except BaseException:
            self.close()
            raise
        self._overview_only = facts.cuts_tiles and not tiling
        self.label = f"llama.cpp on the CPU, {facts.weights}" + f", {facts.vision_weights} tower" * bool(
            facts.vision_weights
        )
        self.environment = {"llama-cpp-python": RELEASE}
        # Even with F32 files, its KV cache, attention, convolution and GELU round to float16.
        self.dtype, self.vision_dtype = (
            "bfloat16" if weights == "BF16" else "float16" for weights in (facts.weights, facts.vision_weights)
        )
        self.rounds_activations, self.max_seq_len = facts.weights not in _UNQUANTISED, facts.max_seq_len
        self.advice = _advice(self.rounds_activations, facts.vision_weights not in _UNQUANTISED)

    def show(self, point: str, query: Any) -> Any:
        call = self._worker.call
        match point:
            case "rgb":
                return self._rgb(query)
            case "pixel_values":
                return self._pixel_values(query)
            case "tower_layers":
                return call("tower.layers", self._pixel_values(query)[0][0])
            case "image_embeds":
                return self._image_embeds(query)
            case "input_ids":
                return self._input_ids(query)
            case "text_embeds":
                words = [token for token in self._input_ids(query) if token != IMAGE]
                return call("decoder.embeddings", Prompt(words, _NO_ROWS))
            case "text":
                return call("decoder.detokenize", list(map(int, query.given["output_ids"])))
        if (prompt := self._prompt(query)) is None:
            return None
        if point == "inputs_embeds":
            return call("decoder.embeddings", prompt)
        whole = prompt._replace(token_ids=[*prompt.token_ids, *map(int, query.forced_ids[:-1])])
        function = {"prompt_logits": "decoder.prompt_logits", "decoder_layers": "decoder.layers"}[point]
        return call(function, whole, list(query.positions))

    def reply(self, query: Any) -> Any:
        return self._reply(query, cached=False)

    def replies(self, queries: Iterable[Any]) -> Iterator[Any]:
        """As llama-server does, it keeps what a prompt shares with the one before."""
        for query in queries:
            try:
                yield self._reply(query, cached=True)
            except Refusal as error:
                yield error

    def close(self) -> None:
        self._worker.close()

    def notes(self) -> list[str]:
        return [
            "llama.cpp has no setting for one tile, and always adds slices to the overview. For --no-tiling, only its "
            "overview was encoded, and the slices' tokens were left out. So this is not how llama.cpp runs by itself."
        ] * self._overview_only

    def gaps(self) -> list[str]:
        return ["several requests in one batch", "llama-server's own rendering of the chat template (diagnose its URL)"]

    def _rgb(self, query: Any) -> list[Array]:
        if "rgb" in query.given:
            return query.given["rgb"]
        return [self._worker.recall("tower.decode", file) for file in query.images]

    def _pixel_values(self, query: Any) -> list[Array]:
        if "pixel_values" in query.given:
            return query.given["pixel_values"]
        return [self._worker.recall("tower.tiles", rgb) for rgb in self._rgb(query)]

    def _image_embeds(self, query: Any) -> list[Array]:
        if "image_embeds" in query.given:
            return query.given["image_embeds"]
        images = self._pixel_values(query)
        return [np.concatenate([self._worker.recall("tower.encode", tile) for tile in tiles]) for tiles in images]

    def _input_ids(self, query: Any) -> list[int]:
        if "input_ids" in query.given:
            return list(map(int, query.given["input_ids"]))
        text, start = prompt_text(query.messages, query.raw, self._facts), self._facts.special_tokens.get("bos_token")
        sizes = [rgb.shape[:2] for rgb in self._rgb(query)]
        return self._worker.call("tower.tokenize", text, sizes, not (start and text.startswith(start)))

    def _prompt(self, query: Any) -> Prompt | None:
        """None if the tokens and the images come from two sides that cut other tiles."""
        if "inputs_embeds" in query.given:
            rows = query.given["inputs_embeds"]
            return Prompt([IMAGE] * len(rows), rows)
        token_ids, images = self._input_ids(query), self._image_embeds(query)
        rows = np.concatenate(images) if images else _NO_ROWS
        return Prompt(token_ids, rows) if token_ids.count(IMAGE) == len(rows) else None

    def _reply(self, query: Any, cached: bool) -> Any:
        if (prompt := self._prompt(query)) is None:
            return None
        return self._worker.call(
            "decoder.reply", prompt, query.max_new_tokens, list(map(int, query.forced_ids)), cached
        )


def _gguf_file(name: str | os.PathLike[str]) -> str:
    path = os.path.expanduser(name)  # noqa: PTH111 (It leaves an unknown user's name alone.)
    try:
        if not Path(path).is_file():
            raise UserError(f"There is no file {path}. Give the path of a GGUF file on this machine.")
        with Path(path).open("rb") as file:
            if file.read(4) != b"GGUF":
                raise UserError(f"{path} is not a GGUF file. Download or convert it again.")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None
    return path


def _advice(quantised: bool, quantised_tower: bool) -> dict[str, str]:
    convert = "Convert the checkpoint again, and compare the two files."
    tower = "Use an --mmproj file with more bits, such as F16." if quantised_tower else convert
    return {
        "image": "llama.cpp decodes with stb_image, which ignores EXIF rotation and transparency, and rounds JPEG "
        "files otherwise than Pillow. Give it upright RGB PNG files.",
        "preprocess": "Its tiling and resizing are fixed in llama.cpp's tools/mtmd/mtmd-image.cpp.",
        "prompt": "Compare the GGUF file's tokenizer.chat_template and vocabulary with the checkpoint's. "
        "The tokens next to an image are fixed in llama.cpp's tools/mtmd/mtmd.cpp.",
        "vision": f"{tower} For LLaVA, llama.cpp itself puts the class token last, in tools/mtmd/models/llava.cpp.",
        "projector": tower,
        "language": "Use a GGUF file with more bits, such as F16." if quantised else convert,
        "sampling": "llama.cpp does not read generation_config.json. Give it that file's penalties and end tokens.",
    }
