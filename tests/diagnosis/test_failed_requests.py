"""A request that fails is no changed answer, and no evidence about a stage."""

import itertools
import json
import time

import pytest

import llava_trt
from tests.diagnosis.test_requests import CAT, image, jsonl, url, user
from tests.stand_ins.json_server import Refusal, json_server
from tests.stand_ins.servers import KINDS

KEY = "sk-made-up-0123456789abcdef"
PRIVATE = "is the mole of patient Quillfeather malignant"
PROMPTS = ("describe this image", "what is a cat", PRIVATE, "answer the user")


@pytest.fixture
def diagnose(cli, bench, tmp_path, monkeypatch):
    """`mishap(body)` may raise, or give a reply in the healthy server's place."""
    monkeypatch.setattr("llava_trt.client.connection.FIRST_WAIT", 0.002)
    checkpoint = bench.checkpoint("llava")

    def run(mishap, *flags, kind="openai", pictures=(), start=()):
        healthy = KINDS[kind](bench.engine(checkpoint)).handle
        continuing = {"continue_final_message": True} if start else {}
        rows = [{"messages": [user(*pictures, prompt), *start], **continuing} for prompt in PROMPTS]
        jsonl(data := tmp_path / "log.jsonl", rows)
        flags += ("--reference", checkpoint, "--data", data, "--dtype", "float32", "--max-new-tokens", 3, "--json")
        with json_server(lambda path, body: (body and mishap(body)) or healthy(path, body)) as address:
            return cli("diagnose", address, *flags, "-o", tmp_path / "report")

    return run


def from_request(first, mishap):
    numbers = itertools.count()
    return lambda body: next(numbers) >= first and mishap(body)


def busy(_):
    raise Refusal("The server is restarting.", 503)


@pytest.mark.parametrize("first", [0, 2, 25])
def test_a_restart_is_waited_out(diagnose, first):
    """It takes far longer than the retries."""
    began = []

    def restarting(body):
        began.append(time.monotonic())
        return began[-1] < began[0] + 0.5 and busy(body)

    outcome = diagnose(from_request(first, restarting))
    assert (outcome.status, outcome.json["verdict"], outcome.json["rows"]) == (0, "match", len(PROMPTS))
    assert "Waiting up to 300 s" in outcome.err


def test_a_reply_that_is_cut_short_is_asked_for_again(diagnose):
    numbers = itertools.count()
    outcome = diagnose(lambda _: next(numbers) % 2 and b'{"choices": [{"mess', "--concurrency", 1)
    assert (outcome.status, outcome.json["verdict"]) == (0, "match")


@pytest.mark.parametrize("first", [0, 5, 17, 26, 40])
def test_a_server_that_stays_down_is_inconclusive(diagnose, first):
    outcome = diagnose(from_request(first, busy), "--timeout", 2, "--retries", int(first == 5))
    assert (outcome.status, outcome.json["causes"], outcome.json["flips"]) == (3, [], 0)
    assert "HTTP 503: The server is restarting" in " ".join(outcome.json["summary"])


@pytest.mark.parametrize(("status", "flags"), [(400, ()), (500, ()), (200, ("--allow-flips", 10))])
def test_a_failed_row_changes_no_answer_and_its_echo_is_not_kept(diagnose, tmp_path, status, flags):
    def echo(body):
        if PRIVATE in json.dumps(body):
            raise Refusal(f"Out of blocks for {body['messages']} from Bearer {KEY}", status)

    outcome = diagnose(echo, "--api-key", KEY, *flags)

    assert (outcome.status, outcome.json["causes"], outcome.json["flips"], outcome.json["rows"]) == (3, [], 0, 3)
    for text in (outcome.out, *((tmp_path / "report" / name).read_text() for name in ("summary.md", "junit.xml"))):
        assert "Out of blocks" in text
        assert not [secret for secret in ("Quillfeather", "malignant", KEY[-12:]) if secret in text + outcome.err]


def test_injections_that_are_refused_change_no_answer(diagnose):
    def no_room(body):
        if len(body.get("prompt_embeds", "")) > 100:
            raise Refusal("The embeddings are too large.")

    outcome = diagnose(no_room, kind="vllm", pictures=[image(url(CAT))])
    assert [(one["embeds"], one["language"]) for one in outcome.json["injection"] if one["flips"]] == []
    assert "(HTTP 400: The embeddings are too large)" in " ".join(outcome.json["not_checked"])
    assert (outcome.status, outcome.json["verdict"]) == (0, "match")


def test_a_server_that_is_down_when_asked_to_continue_a_reply_is_inconclusive(diagnose):
    outcome = diagnose(busy, "--retries", 0, start=[{"role": "assistant", "content": "the"}])
    assert (outcome.status, outcome.json["causes"]) == (3, [])


def test_a_server_that_falls_silent_is_not_waited_for_again_and_again(diagnose):
    ignored = []
    flags = ("--timeout", 1, "--retries", 1, "--concurrency", 1)
    outcome = diagnose(from_request(8, lambda body: ignored.append(body) or time.sleep(1.2)), *flags)
    assert (outcome.status, len(ignored)) == (3, 2)
    assert "raise --timeout" in " ".join(outcome.json["summary"])


def test_a_plug_in_that_fails_on_one_prompt_is_not_blamed(bench, tmp_path):
    engine = bench.engine(bench.checkpoint("text"))

    class Restarting(llava_trt.Subject):
        shows, dtype = frozenset({"input_ids", "output_ids", "logits"}), "float32"

        def show(self, point, query):
            if PRIVATE in str(query.messages):
                raise ConnectionError("the worker is restarting")
            return list(engine.pipeline.prepare(query.case.conversation())[0].token_ids)

        def reply(self, query):
            self.show("input_ids", query)
            sampling = engine.pipeline.sampling.override(temperature=0, max_new_tokens=query.max_new_tokens)
            reply = engine.pipeline.stream(query.case.conversation(), sampling, raw_logits=True).result()
            return {"output_ids": reply.token_ids, "logits": reply.raw_logits}

    jsonl(data := tmp_path / "log.jsonl", [{"prompt": prompt} for prompt in PROMPTS])
    found = llava_trt.diagnose(Restarting(), data, reference=bench.checkpoint("text"), max_new_tokens=3)
    assert (found["verdict"], found["causes"], found["flips"], found["rows"]) == ("inconclusive", [], 0, 3)
