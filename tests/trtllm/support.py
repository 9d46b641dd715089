"""A TensorRT-LLM language stage on the stand-in, without the vision plans and the self-check."""

import dataclasses
import functools
from contextlib import contextmanager
from unittest.mock import patch

import psutil
import pytest

from llava_trt.backends.base import BuildSettings, Engine
from llava_trt.backends.tensorrt import availability
from llava_trt.backends.trtllm import backend
from llava_trt.options import LoadOptions
from tests.stand_ins.tensorrt import standing_in
from tests.support.engines import read
from tests.support.tiny import picture

MAX_SEQ_LEN = 400


@functools.cache
def language_half(folder):
    checkpoint = read(folder)
    return dataclasses.replace(checkpoint, description=checkpoint.description.model_copy(update={"vision": None}))


def settings(**changes):
    usual = {"dtype": "float32", "vision_dtype": "float32", "max_seq_len": MAX_SEQ_LEN, "max_batch_size": 4}
    return BuildSettings(backend="trtllm", **usual | changes)


def build(checkpoint_folder, stand_in, folder, language_engine=None, **changes):
    checkpoint, chosen = language_half(checkpoint_folder), settings(**changes)
    options = LoadOptions(trtllm_python=stand_in.python, language_engine=language_engine)
    with standing_in():
        details = backend.build(checkpoint, chosen, options, folder)
    return Engine(folder, checkpoint.description, chosen, details, "llava-trt build AGAIN")


@contextmanager
def opened(engine, stand_in, **options):
    with patch.object(availability, "cannot_run", return_value=None):
        language = backend.open(engine, None, LoadOptions(trtllm_python=stand_in.python, **options)).language
    try:
        yield language
    finally:
        language.close()


def start(model, image=0, text="describe this image", wants=None, **sampling):
    """Submit a question about picture number `image`. `wants` are fields of the language request."""
    settings = model.pipeline.sampling.override(**{"max_new_tokens": 8, **sampling})
    return model.pipeline.stream(model.conversation(text, [picture(image)], None), settings, **wants or {})


def tokens(model, *arguments, **keywords):
    return start(model, *arguments, **keywords).result().token_ids


def endless(model, **keywords):
    """A long reply that has begun."""
    stream = start(model, max_new_tokens=MAX_SEQ_LEN, eos_token_ids=(), **keywords).tokens
    next(stream)
    return stream


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


ON_A_GPU = pytest.param(None, id="installed", marks=pytest.mark.gpu)


def releases(*always):
    """One of each kind. `make test` has time only for those named."""
    return [pytest.param(one, marks=[pytest.mark.peers] * (one not in always)) for one in ("1.2.1", "1.3.0", "1.4.0")]


def require_gpu():
    if lack := backend.cannot_run(LoadOptions()):
        pytest.skip(lack)
