"""The real engines, as `make test-peers` installs them. Set LLAVA_TRT_TEST_TRACES to keep the reference's traces."""

import os
from contextlib import contextmanager

import pytest

import llava_trt
from eval.engines import llama_server as launcher
from eval.engines.llama_build import EXACT, EXACT_TEMPLATE, MODEL, ONE_TILE, PYTHON, STOCK, gguf
from llava_trt.client.completion import IMAGE

QUESTIONS = int(os.environ.get("LLAVA_TRT_TEST_QUESTIONS", 6))
"""How many of the benchmark's 45 questions the slowest tests ask."""

__all__ = ["EXACT", "MODEL", "ONE_TILE", "STOCK", "gguf", "llama_server"]


@pytest.fixture(scope="module")
def bindings():
    """llama-cpp-python and gguf can be imported, here and by the plug-in's worker."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(PYTHON)
        yield


@contextmanager
def llama_server(build, kind="f16", exact_prompt=False):
    """Yield the URL of SmolVLM-256M on one of the builds. With `exact_prompt`, EXACT runs transformers' token ids."""
    flags = ("--chat-template-file", str(EXACT_TEMPLATE)) if exact_prompt else ()
    flags += ("-c", "16384") if build == STOCK else ()  # It cuts each image into 17 tiles.
    # The suite runs a process on each core.
    with launcher.llama_server(build, gguf(kind), gguf("mmproj"), flags, threads=1) as url:
        yield url


@pytest.fixture(scope="module")
def reference():
    with llava_trt.load(MODEL, backend="hf", tiling=False) as model:
        yield model.pipeline


def ids_of(reference, conversation):
    layouts = [reference.preprocess(reference.image(image)).layout for image in conversation.images]
    prompt = reference.prompt(conversation, layouts)
    rows = {at for span in prompt.image_spans for at in range(*span)}
    return [IMAGE if at in rows else token for at, token in enumerate(prompt.token_ids)]


@pytest.fixture(scope="session")
def traces(tmp_path_factory, worker_id):
    own = tmp_path_factory.getbasetemp()
    return os.environ.get("LLAVA_TRT_TEST_TRACES") or (own if worker_id == "master" else own.parent) / "traces"
