import functools

import pytest

from eval.accuracy.parity import Plain
from llava_trt.options import LoadOptions
from tests.support.plain import read


@pytest.fixture(scope="session")
def reference(checkpoints):
    from llava_trt.backends.hf.load import load_reference

    @functools.cache
    def load(name, **options):
        return load_reference(read(checkpoints(name)), LoadOptions(device="cpu", **options))[0]

    return load


@pytest.fixture(scope="session")
def plain(checkpoints):
    return functools.cache(lambda name: Plain(checkpoints(name), vision=name != "text"))
