"""What this machine could do at best: its arithmetic and memory rates, and the work that a model asks of them."""

import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from llava_trt.backends.onnx.bfloat16_tower import compile_narrowed, has_bfloat16, import_openvino
from llava_trt.backends.onnx.session import open_session
from llava_trt.engine.model import Model

_SIDE = 1440  # A power of two would make rows collide in the caches.
_READ_BYTES = 2**29  # Far more than any processor's cache.


def _best_seconds(work: Callable[[], object]) -> float:
    def once() -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return min(once() for _ in range(40))


@dataclass(frozen=True)
class Ceilings:
    flops: dict[str, float]
    """By dtype: bfloat16 only with OpenVINO and the instructions."""
    bytes_per_second: float

    @classmethod
    def measure(cls, threads: int) -> "Ceilings":
        """From one large matrix product, and from a scan of memory on every thread."""
        matrix = np.ones((_SIDE, _SIDE), np.float32)
        ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, matrix.shape)] for name in "xy"]
        node = helper.make_node("MatMul", ["x", "w"], ["y"])
        graph = helper.make_graph([node], "product", *ends, [numpy_helper.from_array(matrix, "w")])
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        session = open_session(model.SerializeToString(), threads)
        products = {"float32": lambda: session.run(None, {"x": matrix})}
        if find_spec("openvino") and has_bfloat16():
            narrow = compile_narrowed(import_openvino().Core().read_model(model.SerializeToString()), threads)
            products["bfloat16"] = lambda: narrow(matrix, share_outputs=True)
        flops = {dtype: 2 * _SIDE**3 / _best_seconds(product) for dtype, product in products.items()}
        parts = np.array_split(np.ones(_READ_BYTES // 4, np.int32), threads)
        with ThreadPoolExecutor(threads) as pool:
            return cls(flops, _READ_BYTES / _best_seconds(lambda: list(pool.map(np.max, parts))))

    def prompts_per_second(self, model: Model, tiles: float, new_positions: float) -> float | None:
        """If every matrix product ran at full rate, and the weights were read once. Integers' rate is not measured."""
        decoder, vision = model.description.decoder, model.description.vision
        attention = 2 * decoder.head_dim * (decoder.heads + decoder.kv_heads)
        flops = 2 * new_positions * decoder.layers * decoder.hidden_size * (attention + 3 * decoder.mlp_size)
        settings = model.manifest.settings
        if settings.weights or settings.vision_weights:
            return None
        seconds = flops / self.flops["float32"]
        if vision:
            tower = vision.tower
            per_token = tower.hidden_size * (4 * tower.hidden_size + 2 * tower.mlp_size + 2 * tower.tokens)
            rate = self.flops[settings.vision_dtype]
            seconds += 2 * tiles * tower.layers * tower.tokens * per_token / rate
        return min(1 / seconds if seconds else math.inf, self.tokens_per_second(model, 1))

    def tokens_per_second(self, model: Model, streams: int) -> float:
        """A step reads every weight once, however many streams share it."""
        return streams * self.bytes_per_second / (model.folder / "decoder.weights").stat().st_size
