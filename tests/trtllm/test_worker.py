"""The worker's files, its wire format, and its guard against a broken runtime."""

import ast
import os
import socket
import struct
import sys
import threading

import numpy as np
import pytest

from llava_trt.backends.trtllm.interpreter import WORKER
from llava_trt.backends.trtllm.worker.jobs import FATAL_RUN_OF_ERRORS, Job, Jobs
from llava_trt.backends.trtllm.worker.wire import Channel, Message


@pytest.fixture
def sockets():
    left, right = socket.socketpair()
    with left, right:
        yield left, right


@pytest.mark.parametrize("file", sorted(WORKER.parent.glob("*.py")), ids=lambda file: file.name)
def test_the_worker_needs_only_what_tensorrt_llms_python_has(file):
    allowed = {*sys.stdlib_module_names, "numpy", "torch", "transformers", "tensorrt", "cuda", "tensorrt_llm"} - {
        "pickle",
        "tomllib",
    }
    for node in ast.walk(ast.parse(file.read_text(), feature_version=(3, 10))):
        if isinstance(node, ast.Import):
            assert {alias.name.partition(".")[0] for alias in node.names} <= allowed
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 1 or node.module.partition(".")[0] in allowed


def test_tensors_cross_unchanged(sockets):
    rows = np.random.default_rng(0).normal(size=(600, 4096)).astype(np.float16)
    tensors = {"rows": rows, "strided": rows[::2, 5].astype(np.float32)[::3], "empty": np.zeros((0, 4), np.float32)}
    sender = threading.Thread(target=Channel(sockets[0]).send, args=[Message("submit", {"id": 2**63}, tensors)])
    sender.start()
    message = Channel(sockets[1]).receive()
    sender.join()
    assert (message.kind, message.fields) == ("submit", {"id": 2**63})
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(message.tensors[name], tensor, strict=True)


def test_objects_do_not_cross(sockets):
    with pytest.raises(ValueError, match="not as object"):
        Channel(sockets[0]).send(Message("submit", {}, {"rows": np.array([print])}))


@pytest.mark.parametrize(("version", "error"), [(2, ValueError), (1, EOFError)])
def test_another_format_or_half_a_message_is_noticed(sockets, version, error):
    sockets[0].sendall(struct.pack("<II", version, 100) + b"[")
    sockets[0].close()
    with pytest.raises(error):
        Channel(sockets[1]).receive()


def test_only_an_unbroken_run_of_errors_ends_the_worker(sockets, monkeypatch):
    exits, jobs = [], Jobs(Channel(sockets[0]), vocab_size=10)
    monkeypatch.setattr(os, "_exit", exits.append)

    def job():
        jobs.running[1] = Job(1, [0], [], 1, [], {}, raw_logits=False, logit_positions=[], steered=False)
        return jobs.running[1]

    for _ in range(2):
        jobs.report(job(), [3], True, None, None)
        for _ in range(FATAL_RUN_OF_ERRORS - 1):
            jobs.fail(job(), "CUDA error")
    assert not exits
    jobs.fail(job(), "CUDA error")
    assert exits == [1]
    assert [Channel(sockets[1]).receive().kind for _ in range(2)] == ["tokens", "error"]
