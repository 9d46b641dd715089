"""NVIDIA's own processor, tower and decoder as the subject: under the LLM API, and behind trtllm-serve."""

import json
import socket
import subprocess
from contextlib import closing, contextmanager
from unittest.mock import Mock, patch

import httpx2
import numpy as np
import psutil
import pytest
import torch
import transformers

import llava_trt
from llava_trt.backends.trtllm.interpreter import find_interpreter, worker_environment
from llava_trt.backends.trtllm.worker import wire
from llava_trt.client.chat import chat_request
from llava_trt.client.dialects import trtllm
from llava_trt.client.dialects.tensors import encoded_rows
from llava_trt.diagnosis.explore import pictures, probes
from llava_trt.diagnosis.recording.failures import Failed
from llava_trt.diagnosis.subjects import trtllm as subjects
from llava_trt.diagnosis.subjects.protocol import Query
from llava_trt.errors import UserError
from llava_trt.options import BuildOptions
from llava_trt.prompt.conversation import Conversation, Message
from llava_trt.vision.pixels import ImageFile
from tests.server.support import wait_until
from tests.stand_ins.trtllm import install, release
from tests.stand_ins.trtllm_library.serve import trtllm_serve
from tests.support import tiny, tiny_others
from tests.trtllm.support import releases, require_gpu

FAULTS = ["vision", "decoder"]
ASKING = {"dtype": "float16", "max_new_tokens": 4, "resizer": "torchvision"}
RENDERING = {"TRTLLM_ENABLE_RENDER_ENDPOINTS": "1"}


def in_float16(folder):
    """TensorRT-LLM runs a checkpoint in its own dtype, and has no float32 kernels."""
    transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float16).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def llava_next(tmp_path_factory):
    """Its heads are 64 wide, for the kernels of a real TensorRT-LLM."""
    usual = tiny.decoder_config
    with (
        patch.dict(tiny.TOWER, hidden_size=128),
        patch.object(tiny, "decoder_config", lambda size: usual(size, hidden_size=256, num_hidden_layers=2)),
    ):
        return in_float16(tiny.any_resolution(tmp_path_factory.mktemp("llava-next")))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Its pictures are taller than wide, which is not the grid that TensorRT-LLM guesses for Qwen's features."""
    turns = [Message("user", (ImageFile(tiny.picture(seed, (40, 90))), "what is this")) for seed in range(3)]
    path = tmp_path_factory.mktemp("data") / "log.jsonl"
    path.write_text("\n".join(json.dumps(chat_request(Conversation((turn,)))) for turn in turns))
    return path


@pytest.fixture
def through_api(tmp_path_factory, data, monkeypatch):
    def diagnose(checkpoint, version, fault="", data=data, **changes):
        monkeypatch.setenv("STAND_IN_FAULT", fault)
        if fault:
            monkeypatch.setenv("TLLM_WORKER_USE_SINGLE_PROCESS", "1")  # That saves a second import of torch.
        python = release(tmp_path_factory, version).python
        return llava_trt.diagnose(f"trtllm:{checkpoint}", data, trtllm_python=python, **ASKING | changes)

    return diagnose


@pytest.fixture
def through_server(llava_next, data):
    def diagnose(version, *flags, **serving):
        with trtllm_serve(llava_next, *flags, version=version, **serving) as url:
            return llava_trt.diagnose(url, data, reference=llava_next, **ASKING)

    return diagnose


def causes(found):
    return {cause["stage"]: cause for cause in found["causes"]}


def changed_answers(found):
    """With the engine's own features, and with transformers'."""
    flips = {one["embeds"]: one["flips"] for one in found["injection"] if one["language"] == "engine"}
    return flips["engine"], flips["reference"]


def assert_told_apart(found, fault):
    own, injected = changed_answers(found)
    assert (found["verdict"], own > 0) == ("drift", True)
    if fault == "vision":
        assert (injected, found["stages"]["language"], "language" in causes(found)) == (0, "agrees", False)
        assert causes(found)["vision"]["restores"] > 0
    else:
        assert injected > 0
        assert "vision" not in causes(found)
        assert "vision" not in causes(found)["language"]["stages"]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("version", releases("1.3.0"))
def test_injection_tells_the_tower_from_the_decoder_under_the_llm_api(through_api, llava_next, version, fault):
    found = through_api(llava_next, version, fault)
    assert_told_apart(found, fault)
    assert found["stages"]["prompt"] == "agrees"
    assert fault != "vision" or causes(found)["vision"]["stages"] == ["vision", "projector"]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("version", releases("1.3.0")[1:])
def test_injection_tells_the_tower_from_the_decoder_behind_trtllm_serve(through_server, version, fault):
    flags = ["--enable_prompt_embeds"] * (version == "1.4.0")
    assert_told_apart(through_server(version, *flags, fault=fault, env=RENDERING), fault)


@pytest.mark.peers
def test_a_broken_route_for_features_clears_no_stage(through_server, monkeypatch):
    monkeypatch.setattr(trtllm, "encoded_rows", lambda rows: encoded_rows(rows[::-1].copy()))
    found = through_server("1.3.0", fault="vision")
    assert {"vision", "splice", "language"} <= set(causes(found)["vision"]["stages"])
    assert [one["embeds"] for one in found["injection"] if one["language"] == "engine"] == ["engine"]
    assert "like neither transformers nor itself" in " ".join(found["not_checked"])


@pytest.mark.peers
def test_a_sound_pipeline_is_blamed_only_for_how_nvidia_loads_pictures(through_api, llava_next):
    """It ignores EXIF rotation, and resizes floats where transformers resizes bytes."""
    found = through_api(llava_next, "1.3.0")
    assert (set(causes(found)), found["stages"]["language"]) == ({"image", "preprocess"}, "agrees")
    assert (found["stages"]["batching"], changed_answers(found)[1]) == ("absent", 0)


@pytest.mark.peers
def test_qwens_features_get_the_positions_of_their_picture(through_api, tmp_path):
    found = through_api(in_float16(tiny_others.qwen2_5_vl(tmp_path)), "1.3.0", "vision")
    assert_told_apart(found, "vision")
    assert found["stages"]["prompt"] == "agrees"


@pytest.mark.peers
def test_a_text_model_takes_whole_prompts_where_the_release_does(through_api, tmp_path):
    folder = tiny.text(tmp_path)
    transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16).save_pretrained(folder)
    found = through_api(folder, "1.4.0", "decoder", data=None, resizer=None)
    assert "Given transformers' embeddings" in causes(found)["language"]["evidence"]


@pytest.mark.peers
def test_a_checkpoint_that_it_cannot_load_whole_is_sent_to_our_back_end(cli, checkpoints, no_engines, tmp_path):
    outcome = cli("diagnose", f"trtllm:{checkpoints('llava')}", "--trtllm-python", no_engines.python, "-o", tmp_path)
    said = " ".join(outcome.err.split())
    assert (outcome.status, "Unknown architecture" in said, "--backend trtllm" in said) == (2, True, True)


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("trtllm:", (), "names no checkpoint"),
        ("trtllm:{}", ("--no-tiling",), "Leave out --no-tiling"),
        ("trtllm:{}", ("--weights", "int8"), "cannot apply"),
        ("trtllm:{}", ("--max-batch-size", 2), "--max-batch-size cannot apply"),
        ("trtllm:{}", ("--device", "cpu"), "not on cpu"),
        ("trtllm:{}", ("--dtype", "bfloat16"), "which is float16. Leave out --dtype bfloat16"),
    ],
)
def test_what_cannot_be_honoured_is_refused(cli, llava_next, no_engines, tmp_path, name, flags, message):
    outcome = cli("diagnose", name.format(llava_next), "--trtllm-python", no_engines.python, *flags, "-o", tmp_path)
    assert (outcome.status, message in " ".join(outcome.err.split())) == (2, True), outcome.err


@pytest.fixture
def with_no_worker(tmp_path, no_engines, monkeypatch):
    worker = Mock(offer={"reads_images": True, "prompt_embeds": False}, call=lambda _: wire.Message("result"))
    monkeypatch.setattr(subjects, "open_whole", lambda *_: worker)

    def subject(config, **options):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return subjects.TrtllmSubject(f"trtllm:{tmp_path}", trtllm_python=no_engines.python, **options)

    return subject


@pytest.mark.parametrize(
    ("config", "dtype"),
    [
        ({"torch_dtype": "bfloat16", "text_config": "odd", "max_position_embeddings": "many"}, "bfloat16"),
        ({"dtype": "float16", "text_config": {"dtype": "bfloat16"}}, None),
        ({"dtype": ["odd"]}, None),
    ],
)
def test_it_states_the_dtype_if_the_config_has_only_one(with_no_worker, config, dtype):
    subject = with_no_worker(config)
    assert (subject.dtype, subject.max_seq_len) == (dtype, subjects.MAX_SEQ_LEN)


def test_a_checkpoints_own_code_needs_trust(with_no_worker, tmp_path):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"auto_map": {"AutoProcessor": "own.Processor"}}))
    with pytest.raises(UserError, match="--trust-remote-code"):
        with_no_worker({})
    with_no_worker({}, trust_remote_code=True)


def test_pixels_in_an_unknown_layout_do_not_count_as_shown(with_no_worker):
    subject = with_no_worker({})
    assert subject.show("pixel_values", Query(probes.about(pictures.plain())[0])) is None
    assert {"rgb", "pixel_values"} & subject.shows == {"rgb"}


@pytest.mark.peers
def test_a_crash_in_the_engine_is_a_lapse_and_a_refusal_is_none(llava_next, tmp_path, monkeypatch):
    monkeypatch.setenv("TLLM_WORKER_USE_SINGLE_PROCESS", "1")
    python, case = install(tmp_path, "1.3.0").python, probes.about(pictures.plain())[0]
    with (tmp_path / "tensorrt_llm" / "inputs" / "utils.py").open("a") as file:
        file.write("from tests.stand_ins.trtllm_library.vision import LlavaNext\nLlavaNext._encode = None\n")
    with closing(subjects.TrtllmSubject(f"trtllm:{llava_next}", trtllm_python=python)) as subject:
        for given, lapses in (({"image_embeds": [np.ones((4, 3))]}, 0), ({}, 1)):
            with pytest.raises(Failed):
                subject.reply(Query(case, given))
            assert len(subject.lapses()) == lapses
        assert subject.reply(Query(probes.about(None)[0]))["output_ids"]


@pytest.mark.peers
def test_ids_that_are_rendered_only_for_text_show_a_template_and_vouch_for_no_picture(through_server, tmp_path):
    (template := tmp_path / "template.jinja").write_text(tiny.PARTS_TEMPLATE.replace("ASSISTANT:", "Assistant:"))
    wrong = through_server("1.4.0", "--chat_template", template, env=RENDERING)
    assert "--allow_request_chat_template" in causes(wrong)["prompt"]["fix"]
    assert "token sequences differ" in causes(wrong)["prompt"]["evidence"]
    sound = through_server("1.4.0", env=RENDERING)
    assert (set(causes(sound)), sound["stages"]["prompt"]) == ({"image"}, "not checked")  # It ignores EXIF rotation.


def test_release_1_2_is_found_to_put_the_picture_after_the_question(through_server):
    found = through_server("1.2.1")
    assert "With an image, the engine counts" in causes(found)["prompt"]["evidence"]
    assert "--enable_prompt_embeds" in " ".join(found["not_checked"])


@contextmanager
def real_server(folder):
    python = find_interpreter(BuildOptions()).python
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [python, "-m", "tensorrt_llm.commands.serve", folder, "--host", "127.0.0.1", "--port", str(port)]
    process = psutil.Popen(command, env=worker_environment(python) | RENDERING, stdin=subprocess.DEVNULL)

    def is_up():
        assert process.poll() is None, "trtllm-serve has ended"
        try:
            return httpx2.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
        except httpx2.TransportError:
            return False

    try:
        wait_until(is_up, seconds=900)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        for member in [*process.children(recursive=True), process] if process.poll() is None else ():
            member.kill()
        process.wait()


@pytest.mark.gpu
def test_the_installed_llm_api_takes_transformers_features(llava_next, data):
    require_gpu()
    found = llava_trt.diagnose(f"trtllm:{llava_next}", data, **ASKING)
    assert (found["stages"]["language"], len(found["injection"])) == ("agrees", 3), found["summary"]


@pytest.mark.gpu
def test_the_installed_trtllm_serve_takes_transformers_features(llava_next, data):
    require_gpu()
    if "engines" in find_interpreter(BuildOptions()).features:
        pytest.skip("trtllm-serve takes image features from release 1.3 on")
    with real_server(llava_next) as url:
        found = llava_trt.diagnose(url, data, reference=llava_next, device="cpu", **ASKING)
    assert ("language" in causes(found), len(found["injection"])) == (False, 3), found["summary"]
