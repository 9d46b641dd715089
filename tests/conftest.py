import functools
import gc
import json
import os
from typing import NamedTuple

import pytest

from tests.stand_ins.tensorrt import tensorrt_stand_in  # noqa: F401
from tests.stand_ins.trtllm import tiny_heads, trtllm_stand_in  # noqa: F401
from tests.support import tiny, tiny_others
from tests.support.browser import browser, page  # noqa: F401
from tests.support.exports import export_vision

# The suite runs a process per core, and tiny models gain nothing from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# torch and transformers make millions of objects that live for good, and each full collection would visit them all.
gc.set_threshold(20_000)


def pytest_configure(config):
    # A GPU changes the default back end and dtype, and only the tests of `make test-gpu` expect that.
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLAVA_TRT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def real_search():
    """Hundreds of tests plant a fault, and searching for each would take an hour. Ask for `searching` to have it."""
    from llava_trt.diagnosis.explain import naming

    with pytest.MonkeyPatch.context() as patch:
        real = naming.name_bugs
        patch.setattr(naming, "name_bugs", lambda *_: {})
        yield real


@pytest.fixture
def searching(real_search, monkeypatch):
    monkeypatch.setattr("llava_trt.diagnosis.explain.naming.name_bugs", real_search)


@pytest.fixture(scope="session", autouse=True)
def usual_exploring():
    """So too for exploring. Ask for `exploring` to have it, or give `explore`."""
    from llava_trt.diagnosis.explore import run

    with pytest.MonkeyPatch.context() as patch:
        usual = {name: getattr(run, name) for name in ("MOST_REQUESTS", "MOST_IN_A_SWEEP")}
        patch.setattr(run, "MOST_REQUESTS", 0)
        patch.setattr(run, "MOST_IN_A_SWEEP", 0)
        yield usual


@pytest.fixture
def exploring(usual_exploring, monkeypatch):
    for name, most in usual_exploring.items():
        monkeypatch.setattr(f"llava_trt.diagnosis.explore.run.{name}", most)


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """`checkpoints(name)` is the folder of one of `tiny.RECIPES` or `tiny_others.RECIPES`. Copy it to change it."""
    recipes = tiny.RECIPES | tiny_others.RECIPES
    return functools.cache(lambda name: recipes[name](tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def models(checkpoints):
    """`models(name, backend, **options)` is a tiny model that all tests share. Do not close it."""
    import llava_trt

    return functools.cache(
        lambda name, backend="onnx", **options: llava_trt.load(checkpoints(name), backend=backend, threads=1, **options)
    )


@pytest.fixture(scope="session")
def exports(checkpoints, tmp_path_factory):
    """`exports(name, **options)` is a tiny model's tower as an ONNX file. The options are `export_vision`'s."""
    return functools.cache(
        lambda name, **options: export_vision(
            checkpoints(name), tmp_path_factory.mktemp("export") / "vision.onnx", **options
        )
    )


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capfd):
    """Run a command in this process."""
    from llava_trt.cli.main import main

    def run(*arguments):
        capfd.readouterr()
        status = main([str(argument) for argument in arguments])
        return Outcome(status, *capfd.readouterr())

    return run
