import pytest

from tests.stand_ins.trtllm import release


@pytest.fixture(scope="session")
def engines(tmp_path_factory):
    """A release that has engines."""
    return release(tmp_path_factory, "1.2.1")


@pytest.fixture(scope="session")
def no_engines(tmp_path_factory):
    """A release that has only the LLM API, and no `prompt_embeds`."""
    return release(tmp_path_factory, "1.3.0")


@pytest.fixture(scope="session")
def reference(models):
    return models("llava", "hf")
