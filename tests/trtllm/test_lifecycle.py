"""The worker's start, death and end."""

import os
import signal
import socket
import subprocess

import numpy as np
import pytest

from llava_trt.backends.trtllm.interpreter import WORKER, find_interpreter
from llava_trt.backends.trtllm.worker.wire import Channel, Message
from llava_trt.errors import EngineError, UserError
from llava_trt.language.request import Capability
from llava_trt.options import BuildOptions
from tests.server.support import wait_until
from tests.stand_ins.trtllm import install
from tests.trtllm.support import build, endless, gone, opened, start, tokens


@pytest.fixture(scope="module")
def split_engine(checkpoints, engines, tmp_path_factory):
    """For two GPUs, with a sliding window."""
    return build(checkpoints("llava-mistral"), engines, tmp_path_factory.mktemp("engine"), tp_size=2)


def ranks(stand_in, count=2):
    return [event["pid"] for event in stand_in.events("rank")[-count:]]


def test_a_dead_worker_fails_its_requests_and_is_replaced(split_engine, engines, models):
    reference = models("llava-mistral", "hf")
    with opened(split_engine, engines) as language:
        model = reference.replace(language=language)
        assert language.capabilities == {Capability.RAW_LOGITS, Capability.PROMPT_LOGITS, Capability.INJECT_TEXT_ROWS}
        first_worker, first_ranks = language.pid, ranks(engines)
        os.kill(first_worker, signal.SIGSTOP)
        streams = [start(model, seed) for seed in range(2)]
        os.kill(first_worker, signal.SIGKILL)
        for stream in streams:
            with pytest.raises(EngineError, match=r"signal 9.*Loading engine from .* \| .*Executor instance created"):
                stream.result()
        wait_until(lambda: all(map(gone, first_ranks)), seconds=60)
        wait_until(lambda: language.failure is None, seconds=60)
        assert language.pid != first_worker

        reply, expected = (start(each, wants={"raw_logits": True}).result() for each in (model, reference))
        np.testing.assert_allclose(reply.raw_logits, expected.raw_logits, atol=1e-4)
        with pytest.raises(UserError, match=r"cannot apply presence_penalty.*on one GPU"):
            start(model, presence_penalty=1.0)

        family, unfinished = [language.pid, *ranks(engines)], endless(model)
    wait_until(lambda: all(map(gone, family)), seconds=5)
    with pytest.raises(EngineError, match="closed during the request"):
        list(unfinished)
    with pytest.raises(EngineError, match="is closed"):
        start(model)


def test_the_worker_ends_itself_and_its_ranks_when_its_parent_vanishes(split_engine, engines):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        command = [engines.python, WORKER, "serve", str(theirs.fileno())]
        variables = os.environ | find_interpreter(BuildOptions(trtllm_python=engines.python)).rank_libraries({})
        worker = subprocess.Popen(command, env=variables, pass_fds=[theirs.fileno()], start_new_session=True)
        limits = {"vocab_size": 10, "max_seq_len": 16, "max_batch_size": 1, "gpus": 2, "windows": [16]}
        model = {"api": "executor", "folder": str(split_engine.folder / "language"), "dtype": "float32", **limits}
        Channel(ours).send(Message("open", model))
        theirs.close()
        assert Channel(ours).receive().kind == "ready"
    worker.wait(timeout=30)
    wait_until(lambda: all(map(gone, ranks(engines))), seconds=5)


def test_an_engine_that_cannot_load_gives_the_cause_and_the_rebuild_command(checkpoints, engines, tmp_path):
    engine = build(checkpoints("llava"), engines, tmp_path)
    (tmp_path / "language" / "rank0.engine").write_bytes(b"not an engine")
    with pytest.raises(EngineError, match=r"status 1.*deserializing.*llava-trt build AGAIN$") as caught:  # noqa: SIM117
        with opened(engine, engines):
            pass
    assert "\n" not in str(caught.value)


@pytest.mark.peers
def test_penalties_are_refused_on_a_release_that_would_ignore_them(
    checkpoints, no_engines, reference, tmp_path, monkeypatch
):
    monkeypatch.setenv("STAND_IN_IGNORES_PENALTIES", "1")
    with opened(build(checkpoints("llava"), no_engines, tmp_path, dtype="bfloat16"), no_engines) as language:
        model = reference.replace(language=language)
        with pytest.raises(UserError, match="cannot apply repetition_penalty"):
            start(model, repetition_penalty=1.2)
        assert tokens(model)[0] == tokens(reference)[0]


@pytest.mark.peers
def test_a_release_that_would_drop_the_rows_is_refused(checkpoints, tmp_path):
    deaf = install(tmp_path / "site", "1.3.0")
    with (tmp_path / "site/tensorrt_llm/_torch/models/modeling_utils.py").open("a") as file:
        file.write("register_auto_model = lambda name: lambda cls: cls\n")
    engine = build(checkpoints("llava"), deaf, tmp_path, dtype="float16")
    with pytest.raises(EngineError, match="ignores the embeddings that it is given"):
        opened(engine, deaf).__enter__()


@pytest.mark.peers
@pytest.mark.parametrize("name", ["llava-mistral", "llava-siglip-qwen2"])
def test_the_other_decoders_take_rows_too_and_on_two_gpus(checkpoints, no_engines, models, tmp_path, name):
    reference = models(name, "hf")
    with opened(build(checkpoints(name), no_engines, tmp_path, dtype="float16", tp_size=2), no_engines) as language:
        replies = [
            start(each, wants={"raw_logits": True}) for each in (reference.replace(language=language), reference)
        ]
        np.testing.assert_allclose(*(reply.result().raw_logits[0] for reply in replies), atol=0.1)
