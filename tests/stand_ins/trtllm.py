"""A stand-in for a Python that has TensorRT-LLM. The real worker runs in it, as a real subprocess."""

import json
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from llava_trt.backends.trtllm import fit
from llava_trt.backends.trtllm.interpreter import PYTHON_VARIABLE

REPOSITORY = Path(__file__).parents[2]
# Not that of the TensorRT in the tests' own process, so a plan loads in only one of the two.
TENSORRT_VERSION = "10.14.0.16"
_LIBRARY = "from tests.stand_ins.trtllm_library"
# The files of each release, under their real names.
_ENGINES = {
    "bin/executorWorker": "",
    "bindings/executor.py": f"{_LIBRARY}.executor import *",
    "commands/build.py": f"{_LIBRARY}.builder import main\nmain()",
    "../tensorrt_libs/__init__.py": "",
    "mapping.py": f"{_LIBRARY}.builder import Mapping",
    "models/automodel.py": f"{_LIBRARY}.builder import AutoModelForCausalLM",
    "models/modeling_utils.py": f"{_LIBRARY}.builder import QuantConfig",
    "quantization/__init__.py": f"{_LIBRARY}.builder import QuantAlgo",
}
_DECODERS = {"llama": "Llama", "mistral": "Mistral", "qwen": "Qwen2", "qwen3": "Qwen3"}
_REGISTRY = (
    "BaseMultimodalInputProcessor, ExtraProcessedInputs, InputProcessor, MultimodalPlaceholderMetadata, "
    "MultimodalPlaceholderPlacement, register_input_processor"
)
_MODELS = f"{_LIBRARY}.models import"
_UTILITIES = f"{_MODELS} MODEL_CLASS_MAPPING, DecoderModelForCausalLM, ModelConfig, filter_weights, register_auto_model"
_LAZILY = f"{_LIBRARY} import lazily\n__getattr__ = lazily"
_PYTORCH = {
    "__init__.py": f"from .version import __version__\n{_LAZILY}(LLM='llm', SamplingParams='arguments')",
    "sampling_params.py": f"{_LIBRARY}.arguments import SamplingParams",
    "llmapi/__init__.py": f"from .llm import LLM, RequestOutput\n{_LIBRARY}.arguments import "
    "CudaGraphConfig, KvCacheConfig, RequestError, SamplingParams",
    "llmapi/llm.py": f"{_LIBRARY}.llm import LLM, RequestOutput",
    "inputs/__init__.py": f"from .registry import {_REGISTRY}\nfrom .data import *\nfrom .utils import *",
    "inputs/data.py": f"{_LIBRARY}.inputs import TextPrompt, TokensPrompt, prompt_inputs",
    "inputs/multimodal.py": f"{_LIBRARY}.inputs import MultimodalParams",
    "inputs/registry.py": f"{_LIBRARY}.inputs import DefaultInputProcessor, {_REGISTRY}",
    "inputs/utils.py": f"{_LIBRARY}.chat import default_multimodal_input_loader, load_image",
    "_torch/__init__.py": "",
    "_torch/attention_backend/__init__.py": f"{_LIBRARY}.engine import AttentionMetadata",
    "_torch/model_config.py": f"{_MODELS} ModelConfig",
    "_torch/models/__init__.py": f"{_MODELS} AutoModelForCausalLM, built_in\n__getattr__ = built_in",
    "_torch/models/modeling_auto.py": f"{_MODELS} AutoModelForCausalLM",
    "_torch/models/modeling_multimodal_utils.py": f"{_LIBRARY}.fusing import "
    "find_input_mm_embeds, fuse_input_embeds, get_multimodal_embeddings",
    "_torch/models/modeling_utils.py": _UTILITIES,
    **{
        f"_torch/models/modeling_{file}.py": f"{_MODELS} built_in\n{name}ForCausalLM = built_in('{name}ForCausalLM')"
        for file, name in _DECODERS.items()
    },
}
_PYTORCH_ONLY = _PYTORCH | {
    "llmapi/llm.py": f"{_LIBRARY}.llm import LLM, PreprocessedInputs, RequestOutput",
    "_torch/models/modeling_utils.py": f"{_UTILITIES}, get_registered_model_class",
}
RELEASES = {
    "0.21.0": _ENGINES,
    "1.1.0": _ENGINES,
    "1.2.1": _ENGINES | _PYTORCH,
    "1.3.0": _PYTORCH_ONLY,
    "1.4.0": _PYTORCH_ONLY | {"inputs/prompt_embeds.py": ""},
}


@dataclass(frozen=True)
class StandIn:
    python: Path
    journal: Path

    def events(self, kind):
        """What the library has noted in any process, oldest first."""
        entries = map(json.loads, self.journal.read_text().splitlines())
        return [entry for entry in entries if entry["event"] == kind]


def install(folder, version="1.2.1"):
    stand_in = StandIn(folder / "python", folder / "journal.jsonl")
    if stand_in.python.exists():
        return stand_in
    for name, text in {"__init__.py": "", "version.py": f'__version__ = "{version}"', **RELEASES[version]}.items():
        file = folder / "tensorrt_llm" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text + "\n")
    (folder / "tensorrt.py").write_text(
        f"from tests.stand_ins.tensorrt import take_over_process\ntake_over_process({TENSORRT_VERSION!r})\n"
    )
    stand_in.journal.touch()
    variables = [f"PYTHONPATH={folder}:{REPOSITORY}", f"STAND_IN_JOURNAL={stand_in.journal}"]
    stand_in.python.write_text(f'#!/bin/sh\nexec {shlex.join(["env", *variables, sys.executable])} "$@"\n')
    stand_in.python.chmod(0o755)
    return stand_in


def release(tmp_path_factory, version="1.2.1"):
    """One installation of each release for the whole session."""
    return install(tmp_path_factory.getbasetemp() / f"tensorrt-llm-{version}", version)


@pytest.fixture(scope="session", autouse=True)
def tiny_heads():
    """The stand-in, unlike TensorRT-LLM, takes the tiny models' heads. Tests on a GPU use wider ones."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fit, "HEAD_SIZES", (16, *fit.HEAD_SIZES))
        yield


@pytest.fixture
def trtllm_stand_in(tensorrt_stand_in, tmp_path_factory, monkeypatch):
    """Makes `backend="trtllm"` work, with TensorRT-LLM 1.2.1."""
    stand_in = release(tmp_path_factory)
    monkeypatch.setenv(PYTHON_VARIABLE, str(stand_in.python))
    return stand_in
