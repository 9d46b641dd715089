"""The queue, disconnects, failures and shutdown."""

import gc
import json
import shutil
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import onnxruntime
import openai
import psutil
import pytest

import llava_trt
from llava_trt.errors import EngineError
from llava_trt.graphs.files import graph_path
from llava_trt.server.listen import bind, warn_if_exposed
from llava_trt.server.options import ServeOptions
from llava_trt.server.schema import ChatRequest
from llava_trt.server.warm_up import create_warm_app
from tests.server.support import (
    CHAT,
    error_of,
    image,
    question,
    serve_command,
    serving,
    text_of,
    until_closed,
    user,
    wait_until,
)

LONG = {"max_tokens": 400, "ignore_eos": True}


def test_a_full_queue_answers_429_and_recovers(valve):
    with serving(valve.model, max_queue=2) as server, ThreadPoolExecutor() as clients:
        assert server.metric("replies_capacity") == 10
        held = [clients.submit(server.chat, n=n, ignore_eos=True) for n in (5, 4)]
        wait_until(lambda: server.slots_in_use() == 9)
        assert error_of(server.chat(n=2), 429)["code"] == "queue_full"
        held.append(clients.submit(server.chat, ignore_eos=True))
        wait_until(lambda: server.slots_in_use() == 10)
        refused = server.chat()
        assert (error_of(refused, 429)["type"], refused.headers["Retry-After"]) == ("rate_limit_error", "1")
        assert server.get("/ready").status_code == server.get("/v1/models").status_code == 200

        valve.open.set()
        assert [request.result().status_code for request in held] == [200] * 3
        assert server.chat(n=10).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_the_replies_and_frees_their_slots(valve, stream):
    language = valve.model.pipeline.language
    with serving(valve.model) as server:
        with server.send_raw(question(n=2, stream=stream, **LONG)):
            wait_until(lambda: server.metric("replies_running") == 2 == language.open_requests)
        wait_until(lambda: language.open_requests == 0)
        valve.open.set()
        wait_until(lambda: server.slots_in_use() == 0)
        assert server.metric("requests_total", status="499") == 1
        assert server.metric("generated_tokens_total") < 100


def test_a_client_that_stops_reading_loses_its_slots_and_its_connection(model):
    # Long pieces, so that the reply outgrows the sockets' buffers.
    wordy = model.replace(detokenize=lambda: SimpleNamespace(push=lambda _: "x" * 100_000, flush=lambda: ""))
    with serving(wordy, client_timeout=0.3) as server, server.send_raw(question(stream=True, **LONG)) as connection:
        wait_until(lambda: server.metric("requests_total", status="499") == 1)
        wait_until(lambda: server.slots_in_use() == model.pipeline.language.open_requests == 0)
        if sys.platform == "linux":
            client = connection.getsockname()
            wait_until(lambda: all(end.raddr != client for end in psutil.Process().net_connections()))


def requests_in_memory(sender):
    gc.collect()
    return sum(type(thing) is ChatRequest and thing.user == sender for thing in gc.get_objects())


def test_stuck_images_hold_up_neither_text_nor_a_disconnect(model):
    released, decoded = threading.Event(), []

    def decode(file):
        decoded.append(file)
        assert released.wait(60)
        return model.pipeline.image(file)

    with serving(model.replace(image=decode)) as server:
        connections = [server.send_raw(question(image(seed), user="stuck")) for seed in range(6)]
        wait_until(lambda: len(decoded) == 2 and server.slots_in_use() == 6)
        assert server.chat("text alone").status_code == 200
        for connection in connections:
            connection.close()
        wait_until(lambda: server.slots_in_use() == 0)
        wait_until(lambda: requests_in_memory("stuck") == 2, seconds=10)
        released.set()
        assert server.chat(image(9)).status_code == 200
    assert len(decoded) == 3, "the four that were still queued are never decoded"


def test_requests_share_decoder_steps(model, monkeypatch):
    batch = model.pipeline.language._batch
    sizes, decode = [], batch.decode
    monkeypatch.setattr(batch, "decode", lambda: (sizes.append(len(batch.jobs)), decode()))
    with serving(model) as server, ThreadPoolExecutor(4) as clients:
        list(clients.map(lambda seed: text_of(server.chat(image(seed), **LONG)), range(4)))
    assert max(sizes) > 1


def test_a_running_stream_gets_a_token_between_any_two_tiles(models, monkeypatch):
    model, events = models("idefics3"), []
    batch = model.pipeline.language._batch
    run, decode = onnxruntime.InferenceSession.run, batch.decode

    def slow_tiles(session, outputs, inputs):
        if "pixel_values" in inputs:
            events.append("T")
            time.sleep(0.02)
        return run(session, outputs, inputs)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", slow_tiles)
    monkeypatch.setattr(batch, "decode", lambda: (decode(), events.append("."), time.sleep(0.02)))
    with serving(model) as server, server.send_raw(question(stream=True, **LONG)), ThreadPoolExecutor(4) as clients:
        wait_until(lambda: events)
        list(clients.map(lambda seed: text_of(server.chat(image(seed))), range(2)))
    order = "".join(events)
    assert order.count("T") == 20
    # On a busy machine, the stream's thread can sleep through a whole tile.
    assert order.count("TT") <= 3, order


class FailsOnThirdToken:
    def __init__(self):
        self.tokens = 0

    def push(self, token_id):
        self.tokens += 1
        if self.tokens == 3:
            raise EngineError("The GPU fell off the bus.")
        return "word "

    def flush(self):
        return ""


def test_a_failure_part_way_ends_the_stream_with_an_error(model):
    with serving(model.replace(detokenize=FailsOnThirdToken), served_model_name="m") as server:
        assert error_of(server.chat(**LONG), 500)["code"] == "engine_error"
        stream = server.openai().chat.completions.create(model="m", messages=[user("hi")], stream=True, extra_body=LONG)
        texts = []
        with pytest.raises(openai.APIError, match="fell off"):
            texts.extend(chunk.choices[0].delta.content for chunk in stream)
        assert "".join(texts) == "word word "
        assert server.slots_in_use() == model.pipeline.language.open_requests == 0


def test_a_request_that_fails_in_the_batch_leaves_the_others_alone(server, monkeypatch):
    def fail(self, token_id):
        raise ZeroDivisionError

    expected = text_of(server.chat(image(1), **LONG))
    monkeypatch.setattr("llava_trt.server.grammar.Grammar.advance", fail)
    with ThreadPoolExecutor(8) as clients:
        good = [clients.submit(server.chat, image(1), **LONG) for _ in range(4)]
        bad = [clients.submit(server.chat, guided_choice=["a long choice"]) for _ in range(4)]
    assert [text_of(request.result()) for request in good] == [expected] * 4
    assert [request.result().status_code for request in bad] == [500] * 4
    assert server.get("/ready").status_code == 200


def test_a_dead_engine_fails_readiness_but_not_liveness(model):
    own = llava_trt.load(model.folder, threads=1)
    with serving(own) as server:
        assert server.get("/ready").status_code == 200
        own.close()
        assert error_of(server.get("/ready"), 503)["code"] == "engine_unavailable"
        assert error_of(server.chat(), 500)["code"] == "engine_error"
        assert server.get("/health").status_code == 200


@pytest.mark.parametrize("name", ["idefics3", "text"])
def test_a_first_request_finds_every_graph_loaded(models, monkeypatch, name):
    with llava_trt.load(models(name).folder, threads=1) as fresh:
        create_warm_app(fresh, ServeOptions())
        monkeypatch.setattr(onnxruntime, "InferenceSession", None)
        reply = fresh.generate([user("what", *[image()] * (name != "text"))], max_new_tokens=2, eos_token_ids=())
    assert (len(reply.token_ids), reply.cached_tokens) == (2, 0)


@pytest.mark.parametrize("graph", ["vision", "projector", "decoder"])
def test_a_damaged_graph_stops_the_server_before_it_listens(cli, model, tmp_path, monkeypatch, graph):
    path = graph_path(shutil.copytree(model.folder, tmp_path / "engine"), graph, "fused")
    path.write_bytes(bytes(path.stat().st_size))
    monkeypatch.setattr("llava_trt.server.listen.serve", lambda *_: None)
    status, _, err = cli("serve", tmp_path / "engine", "--port", 0, "--threads", 1)
    assert status == 2
    assert path.name in err.splitlines()[-1]


def test_metrics_count_a_request(model):
    with serving(model) as server:
        usage = server.chat(image(), "what", max_tokens=5, ignore_eos=True).json()["usage"]
        server.chat(temperature=9)
        expected = {
            "first_token_seconds_count": 1,
            "token_seconds_count": 4,
            "request_seconds_count": 1,
            "generated_tokens_total": 5,
            "prompt_tokens_total": usage["prompt_tokens"],
            "cached_tokens_total": usage["prompt_tokens_details"]["cached_tokens"],
            "images_total": 1,
            "cached_images_total": 0,
            "requests_total": 2,
        }
        assert {name: server.metric(name) for name in expected} == expected
        for stage in ("image", "preprocess", "prompt", "vision", "projector", "splice", "prefill", "decode"):
            assert server.metric("stage_seconds_sum", stage=stage) > 0


def test_the_hf_back_end_serves_the_same_replies(models, server):
    with serving(models("llava", "hf")) as reference:
        create_warm_app(models("llava", "hf"), ServeOptions())
        for fields in ({}, {"max_tokens": 10**30, "stop": "a"}, {"guided_choice": ["cat", "dog"]}, {"logprobs": True}):
            assert text_of(reference.chat(image(), "what", **fields)) == text_of(server.chat(image(), "what", **fields))
        assert reference.get("/v1/models").json()["data"][0]["self_check"] is None


def test_requests_that_outlast_the_drain_get_an_error(valve):
    with ThreadPoolExecutor() as clients:
        with serving(valve.model) as server:
            connections = [server.send_raw(question(stream=stream, **LONG)) for stream in (False, True)]
            wait_until(lambda: server.metric("generated_tokens_total") == 4)
            answers = clients.submit(list, map(until_closed, connections))
            answers.add_done_callback(lambda _: valve.open.set())
        for connection in connections:
            connection.close()
    whole, stream = answers.result()
    assert whole.startswith(b"HTTP/1.1 503")
    assert stream.startswith(b"HTTP/1.1 200")
    assert stream.endswith(b"data: [DONE]\n\n\r\n0\r\n\r\n")
    assert "shutting down" in json.loads(stream.split(b"data: ")[-2])["error"]["message"]


def test_sigterm_drains_and_the_key_comes_from_the_environment(model, tmp_path):
    log = tmp_path / "log"
    with serve_command(model.folder, log, env={"LLAVA_TRT_API_KEY": "sesame\n"}) as (process, server):
        assert server.chat().status_code == 401
        server.headers["Authorization"] = "Bearer sesame"
        body = question(image(), "my diary", n=12, stream=True, stream_options={"include_usage": True}, **LONG)
        with server.stream("POST", CHAT, json=body | {"max_tokens": 200}) as response:
            process.send_signal(signal.SIGTERM)
            *_, usage, done = filter(None, response.iter_lines())
        assert (json.loads(usage[5:])["usage"]["completion_tokens"], done) == (12 * 200, "data: [DONE]")
        assert process.wait(30) == 0
    assert f"POST {CHAT} 200" in log.read_text()
    assert not any(word in log.read_text() for word in ("diary", "sesame", "base64", "Traceback", "warning"))


@pytest.mark.parametrize(
    ("address", "key", "warns"), [("0.0.0.0", None, True), ("0.0.0.0", "k", False), ("::1", None, False)]
)
def test_an_exposed_server_without_a_key_warns(caplog, address, key, warns):
    warn_if_exposed(address, key)
    assert ("LLAVA_TRT_API_KEY" in caplog.text) == warns


def test_mistaken_flags_are_refused_before_the_model_loads(cli, tmp_path):
    with bind("127.0.0.1", 0) as taken:
        taken.listen()
        mistakes = {
            "another --port": ["--port", taken.getsockname()[1]],
            "not a port": ["--port", 70000],
            "API key is empty": ["--api-key", " "],
            "not a host": ["--allow-image-host", "https://a.example"],
            "max-queue": ["--max-queue=-1"],
        }
        for words, flags in mistakes.items():
            status, _, err = cli("serve", tmp_path / "absent", *flags)
            assert (status, len(err.splitlines())) == (2, 1)
            assert words in err.replace("max_queue", "max-queue")
