"""Finding TensorRT-LLM, building with it, and taking an engine that the user built."""

import json
import os
import shutil
import sys
from contextlib import nullcontext
from unittest.mock import patch

import pytest

import llava_trt
from llava_trt.backends.tensorrt import availability
from llava_trt.backends.trtllm import backend
from llava_trt.backends.trtllm.fit import check_gpu_memory
from llava_trt.backends.trtllm.interpreter import PYTHON_VARIABLE, find_interpreter, worker_environment
from llava_trt.engine.nvidia_example import nvidia_prompter, runs_nvidia_example
from llava_trt.errors import EngineError, UserError
from llava_trt.language.request import Capability
from llava_trt.options import BuildOptions, LoadOptions
from tests.stand_ins.trtllm import install, release
from tests.support import tiny
from tests.support.engines import read
from tests.support.exports import as_nvidias, build_plan
from tests.trtllm.support import MAX_SEQ_LEN, build, opened, settings


def test_without_tensorrt_llm_a_command_says_what_is_missing(cli, checkpoints, monkeypatch):
    monkeypatch.delenv(PYTHON_VARIABLE, raising=False)
    outcome = cli("generate", checkpoints("llava"), "--prompt", "hi", "--backend", "trtllm")
    assert outcome.status == 2
    assert "TensorRT-LLM was not found" in outcome.err
    assert PYTHON_VARIABLE in outcome.err


def test_a_python_that_cannot_serve_is_named_with_the_releases_that_work(tmp_path_factory, tmp_path):
    bare = install(tmp_path / "site", "1.1.0")
    (tmp_path / "site/tensorrt_llm/commands/build.py").unlink()
    for python, cause in {
        tmp_path / "absent": "is not a program",
        shutil.which("false"): "did not answer as Python",
        sys.executable: "is not installed in",
        release(tmp_path_factory, "0.21.0").python: "0.21.0 is too old",
        bare.python: "1.1.0 has neither engines nor the PyTorch back end",
    }.items():
        reason = backend.cannot_run(BuildOptions(trtllm_python=python))
        assert cause in reason
        assert "1.0 or later" in reason


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vision_weights": "int8"}, "does not support --vision-weights"),
        ({"weights": "int8", "dtype": "float32"}, "only 16-bit"),
        ({"weights": "int8-per-channel"}, "On trtllm, use int8"),
        ({"weights": "fp8"}, "--weights needs engines"),
        ({"language_engine": "x"}, "--language-engine needs engines"),
        ({"dtype": "float32"}, "no float32 kernels"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(no_engines, monkeypatch, options, message):
    monkeypatch.setattr(availability, "cannot_run", lambda: None)
    with pytest.raises(UserError, match=message):
        backend.check_build(BuildOptions(trtllm_python=no_engines.python, **options))


@pytest.mark.parametrize(("device", "gpus"), [("cuda", 3), ("cuda:1", 2)])
def test_a_split_over_more_gpus_than_there_are_is_refused_before_the_build(trtllm_stand_in, device, gpus):
    backend.check_build(LoadOptions(device=device, tp_size=gpus - 1))
    with pytest.raises(UserError, match=f"--tp-size {gpus} needs that many GPUs.*CUDA finds 2"):
        backend.check_build(LoadOptions(device=device, tp_size=gpus))


def test_both_halves_are_built_on_the_chosen_gpu(
    checkpoints, trtllm_stand_in, tensorrt_stand_in, tmp_path, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    tensorrt_stand_in.gpus.names[1] = "Another GPU"
    options = LoadOptions(device="cuda:1")
    details = backend.build(read(checkpoints("llava")), settings(), options, tmp_path)
    assert trtllm_stand_in.events("build")[-1]["gpus"] == "6"
    assert details["vision"]["built_with"]["gpu"] == backend.environment(options)["gpu"]
    assert "Another GPU" in details["vision"]["built_with"]["gpu"]


def test_the_worker_finds_its_environments_programs_and_keeps_mpis_settings(monkeypatch):
    monkeypatch.setenv("PMIX_MCA_gds", "hash")
    variables = worker_environment("/trtllm/bin/python")
    assert variables["PATH"] == f"{os.environ['PATH']}:/trtllm/bin"
    assert variables["PMIX_MCA_gds"] == "hash"


@pytest.mark.parametrize(
    ("capability", "refused"),
    [
        ((8, 0), ["fp8"]),
        ((9, 0), []),
        ((10, 0), ["int8", "int4", "fp8"]),
        ((11, 0), ["int8", "int4", "fp8"]),
        ((12, 0), []),
    ],
)
def test_weights_that_the_gpu_cannot_take_are_refused_at_once(trtllm_stand_in, tensorrt_stand_in, capability, refused):
    tensorrt_stand_in.gpus.capability = capability
    for weights in ("int8", "int4", "fp8"):
        with pytest.raises(UserError, match=f"cannot build {weights} engines") if weights in refused else nullcontext():
            backend.check_build(BuildOptions(weights=weights))


def test_a_head_size_with_no_kernel_is_refused_before_the_build(engines, tmp_path):
    checkpoint = tiny.text(tmp_path / "model", hidden_size=160)
    with pytest.raises(UserError, match="attention heads of size 40"):
        build(checkpoint, engines, tmp_path)
    assert not (tmp_path / "language").exists()


def test_float32_attention_counts_against_the_gpus_memory(checkpoints, trtllm_stand_in, tensorrt_stand_in, tmp_path):
    # 2 buffers x 4 bytes x 4096 requests x 4 heads x 400 x 400 tokens.
    checkpoint, large = read(checkpoints("llava")), settings(max_batch_size=4096)
    with pytest.raises(UserError, match=r"cuda:0 has 8\.0 GiB\. Attention in float32 takes 19\.5 GiB"):
        backend.build(checkpoint, large, BuildOptions(), tmp_path)
    assert not list(tmp_path.iterdir())
    for fitting in ({"dtype": "float16"}, {"tp_size": 4}):
        check_gpu_memory(checkpoint, large.model_copy(update=fitting), find_interpreter(BuildOptions()), 0)


def test_a_split_that_does_not_divide_the_heads_is_refused(checkpoints, engines, tmp_path):
    with pytest.raises(UserError, match="--tp-size 3 does not divide"):
        build(checkpoints("llava"), engines, tmp_path, tp_size=3)


@pytest.mark.parametrize(
    ("weights", "algorithm"), [("int8", "W8A16"), ("int4", "W4A16"), ("fp8", "FP8_PER_CHANNEL_PER_TOKEN")]
)
def test_an_engine_is_quantised_and_sized_for_whole_prompts(checkpoints, engines, tmp_path, weights, algorithm):
    build(checkpoints("llava"), engines, tmp_path, dtype="float16", weights=weights)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["config.json", "language", "rank0.engine"]
    config = json.loads((tmp_path / "language" / "config.json").read_text())
    assert config["pretrained_config"]["quantization"]["quant_algo"] == algorithm
    assert config["build_config"]["max_prompt_embedding_table_size"] == 4 * MAX_SEQ_LEN
    assert config["build_config"]["gather_context_logits"]


def test_a_failed_build_gives_its_cause_and_leaves_nothing(checkpoints, tmp_path):
    broken, folder = install(tmp_path / "site"), tmp_path / "engine"
    (tmp_path / "site/tensorrt_llm/commands/build.py").write_text("raise MemoryError('CUDA out of memory')")
    folder.mkdir()
    with pytest.raises(EngineError, match=r"trtllm-build ended with status 1.*CUDA out of memory"):
        build(checkpoints("llava"), broken, folder)
    assert not list(folder.iterdir())


@pytest.fixture(scope="module")
def built(checkpoints, engines, tmp_path_factory):
    """Built in a job that srun started."""
    with patch.dict(os.environ, SLURM_STEP_ID="0", PMI_RANK="1", PMIX_RANK="1"):
        return build(checkpoints("llava"), engines, tmp_path_factory.mktemp("engine"), dtype="float16")


@pytest.mark.parametrize("version", ["1.1.0", "1.3.0"])
def test_an_engine_for_another_release_is_refused(built, tmp_path_factory, version):
    with pytest.raises(UserError, match=f"built for TensorRT-LLM 1.2.1.* has {version}.*llava-trt build AGAIN"):
        opened(built, release(tmp_path_factory, version)).__enter__()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cpu"}, "not on cpu"),
        ({"device": "cuda:2"}, "CUDA_VISIBLE_DEVICES is 4,6"),
        ({"prefix_cache_mib": 1}, "does not support --prefix-cache-mib"),
        ({"language_engine": "elsewhere"}, "was not built with this --language-engine"),
    ],
)
def test_load_options_that_cannot_be_honoured_are_refused(built, engines, monkeypatch, options, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    with pytest.raises(UserError, match=message):
        opened(built, engines, **options).__enter__()


@pytest.fixture
def own_engine(built, tmp_path):
    """Copies the engine, as if trtllm-build had been given other flags."""

    def copy(model=None, **flags):
        folder = shutil.copytree(built.folder / "language", tmp_path / "example" / "llm", dirs_exist_ok=True)
        config = json.loads((folder / "config.json").read_text())
        config["build_config"] |= flags
        config["pretrained_config"] |= model or {}
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    return copy


def test_a_users_engine_from_another_release_is_refused_at_once(built, trtllm_stand_in, tmp_path_factory):
    own = built.folder / "language"
    backend.check_build(BuildOptions(language_engine=own))
    with pytest.raises(UserError, match=r"built by TensorRT-LLM 1\.2\.1, and .* has 1\.1\.0"):
        backend.check_build(BuildOptions(language_engine=own, trtllm_python=release(tmp_path_factory, "1.1.0").python))


@pytest.mark.peers
def test_nvidias_two_engines_run_within_their_own_limits(
    own_engine, checkpoints, exports, trtllm_stand_in, tensorrt_stand_in, caplog
):
    flags = {"max_batch_size": 64, "max_seq_len": 200, "max_num_tokens": 99, "gather_context_logits": False}
    own = own_engine(max_prompt_embedding_table_size=2 * 16, **flags)
    with pytest.raises(UserError, match=r"takes 0 image rows.*batch size of 64, or lower --max-batch-size"):
        llava_trt.load(checkpoints("llava"), language_engine=own)
    plan = build_plan(tensorrt_stand_in.module, exports("llava", dtype="float16"), own.parent / "plan")
    example = as_nvidias(plan, own.parent, "vision/model.engine")
    with llava_trt.load(
        checkpoints("llava"), language_engine=example, vision_engine=example, max_batch_size=2
    ) as model:
        assert runs_nvidia_example(model)
        assert not runs_nvidia_example(model.replace(image_embeds=model.pipeline.vision))
        as_run = nvidia_prompter(model)(model.conversation("hi", [tiny.picture()], None), [None])
        assert model.tokenizer.decode(as_run.token_ids).startswith("A chat between")
        assert len(model.generate("hi", [tiny.picture()], max_new_tokens=2, eos_token_ids=()).token_ids) == 2
        language = model.pipeline.language
        assert (model.backend, language.limits.max_seq_len, language.limits.max_batch_size) == ("trtllm", 100, 2)
        assert model.manifest.self_check.status == "passed"
        assert not language.capabilities & {Capability.INJECT_TEXT_ROWS, Capability.PROMPT_LOGITS}
        assert "only image rows are injected" in caplog.text
        assert "no prompt logits" in caplog.text
        found = llava_trt.diagnose(model, prompt="hi", images=[tiny.picture()], max_new_tokens=2)
        (cause,) = found["causes"]
        assert (cause["stage"], "NVIDIA's runner" in cause["fix"], "<s>" in cause["evidence"]) == ("prompt", True, True)
        with pytest.raises(UserError, match=r"32 image rows.*--max_multimodal_len of 32 times"):
            model.generate("compare", [tiny.picture(0), tiny.picture(1)])
    own_engine(max_seq_len=3000)
    with pytest.raises(UserError, match=f"has changed.*llava-trt build .* --language-engine {own}$"):
        llava_trt.load(model.folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_prompt_embedding_table_size": 0}, "one image needs 16.*--max_multimodal_len of at least 16"),
        ({"max_batch_size": 3}, "cannot run with --max-batch-size 4, as it has 3"),
        ({"max_seq_len": None}, "does not describe an engine"),
        ({"max_batch_size": 0}, "does not describe an engine"),
        ({"model": {"vocab_size": 32000}}, "32000 tokens, but this model has"),
        ({"model": {"dtype": "bfloat16"}}, "cannot run with --dtype float16, as it has bfloat16"),
        ({"model": {"quantization": {"quant_algo": "W4A16_AWQ"}}}, "as it has int4"),
    ],
)
def test_a_users_engine_that_does_not_fit_is_refused(own_engine, checkpoints, engines, tmp_path, changes, message):
    options = BuildOptions(trtllm_python=engines.python, language_engine=own_engine(**changes))
    with pytest.raises(UserError, match=message):
        backend.build(read(checkpoints("llava")), settings(dtype="float16"), options, tmp_path)
