"""The reference whose 16-bit weights are widened a layer at a time."""

import shutil
import weakref

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import llava_trt
from llava_trt import memory
from llava_trt.backends.hf import precision
from llava_trt.backends.hf.fit import HEADROOM
from llava_trt.language.sampling import Sampling
from tests.support import tiny
from tests.support.plain import question


def halved(source, folder, dtype):
    shutil.copytree(source, folder)
    for file in folder.glob("*.safetensors"):
        save_file({name: weight.to(dtype) for name, weight in load_file(file).items()}, file)
    for file in folder.glob("*.bin"):
        torch.save({name: weight.to(dtype) for name, weight in torch.load(file).items()}, file)
    return folder


def held_bytes(model):
    return sum(weight.nbytes for weight in model.pipeline.language.model.parameters())


def logits(model):
    asked = question("what is this", tiny.picture())
    return model.pipeline.stream(asked, Sampling(), forced_tokens=(20, 21), raw_logits=True).result().raw_logits


def both_ways(folder, monkeypatch):
    plain = llava_trt.load(folder, backend="hf", feature_cache_mib=0)
    monkeypatch.setattr(memory, "available_memory", lambda: int(HEADROOM * held_bytes(plain) * 0.9))
    return plain, llava_trt.load(folder, backend="hf", feature_cache_mib=0)


@pytest.mark.parametrize(
    ("name", "dtype"), [("llava", torch.float16), ("original", torch.float16), ("qwen3.5", torch.bfloat16)]
)
def test_it_equals_the_plain_reference(checkpoints, tmp_path, monkeypatch, name, dtype):
    plain, layerwise = both_ways(halved(checkpoints(name), tmp_path / "model", dtype), monkeypatch)

    np.testing.assert_array_equal(logits(layerwise), logits(plain))
    assert held_bytes(layerwise) < 0.85 * held_bytes(plain)
    assert layerwise.settings.dtype == "float32"


def test_its_noise_floors_are_the_plain_reference_s(checkpoints, tmp_path, monkeypatch):
    def floors(model):
        module = model.pipeline.language.model
        with precision.computing_in(module, "bfloat16", "float32"):
            rough = logits(model)
        exact = logits(model)
        precision.dequantize(module, "int8", None)
        with precision.rounded_inputs(module, "int8", None):
            return rough, exact, logits(model)

    plain, layerwise = map(floors, both_ways(halved(checkpoints("llava"), tmp_path / "m", torch.float16), monkeypatch))

    np.testing.assert_array_equal(layerwise, plain)
    assert len({values.tobytes() for values in plain}) == 3


def test_in_float64_it_keeps_no_second_copy_and_gets_its_weights_back(checkpoints, tmp_path, monkeypatch):
    _, model = both_ways(halved(checkpoints("llava"), tmp_path / "model", torch.float16), monkeypatch)
    module, before = model.pipeline.language.model, logits(model)
    head = module.get_output_embeddings().weight
    narrow = weakref.ref(head.untyped_storage())

    with precision.computing_in(module, "float64", "float64"):
        assert (head.dtype, narrow()) == (torch.float64, None)

    np.testing.assert_array_equal(logits(model), before)


def test_float32_weights_are_never_narrowed(checkpoints, monkeypatch):
    with pytest.raises(memory.NotEnoughMemoryError):
        both_ways(checkpoints("llava"), monkeypatch)
