"""The sample engine is stored with its weights zeroed. Each is a function of its name, and is put back here."""

import hashlib
import math

import numpy as np
import onnx


def weight(name, count):
    levels = np.frombuffer(hashlib.shake_128(name.encode()).digest(count), np.uint8)
    return (levels.astype("<f4") - 127.5) / 256 + np.float32("norm" in name and name.endswith("weight"))


def fill(engine, values=weight):
    for graph in engine.glob("*.fused.onnx"):
        for tensor in onnx.load(graph, load_external_data=False).graph.initializer:
            if (place := {entry.key: entry.value for entry in tensor.external_data}) and "rope" not in tensor.name:
                names = tensor.name.split("+")  # In this model, joined weights are of one size.
                parts = [values(name, math.prod(tensor.dims) // len(names)) for name in names]
                if tensor.name.endswith(".codes"):  # Too small to saturate on any CPU.
                    unsigned = tensor.data_type == onnx.TensorProto.UINT8
                    parts = [(part * 100 + 128 * unsigned).astype(int).astype(np.uint8) for part in parts]
                elif tensor.name.endswith(".scales"):
                    parts = [abs(part) / 25 for part in parts]
                overwrite(engine / place["location"], int(place["offset"]), np.concatenate(parts))
    table = engine / "embeddings.safetensors"
    start = 8 + int.from_bytes(table.read_bytes()[:8], "little")
    overwrite(table, start, values("decoder.embed_tokens.weight", (table.stat().st_size - start) // 4))


def overwrite(path, offset, values):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(values.tobytes())
