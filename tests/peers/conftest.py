"""The real llama.cpp, as `make test-peers` builds it."""

import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from llava_trt.cores import usable_cores

EVAL = Path(__file__).parents[2] / "eval"
sys.path.append(str(EVAL))

import llama_server as launcher  # noqa: E402
from llama_build import EXACT, EXACT_TEMPLATE, MODEL, ONE_TILE, PYTHON, STOCK, gguf  # noqa: E402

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
    files = map(str, (gguf(kind), build / "llama-server", gguf("mmproj")))
    with launcher.llama_server(*files, usable_cores(), flags) as url:
        yield url
