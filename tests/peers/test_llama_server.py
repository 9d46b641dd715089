"""llama-server by its URL, on SmolVLM-256M and MMBench."""

from contextlib import contextmanager

import httpx2
import pytest

from eval.engines.llama_build import EXACT, ONE_TILE, STOCK
from tests.peers.conftest import MODEL, QUESTIONS, llama_server
from tests.stand_ins.json_server import Refusal, json_server
from tests.support.shared_data import shared

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("searching")]

DATA = "questions/mmbench_dev_en_circular.tsv"
# Its way of reading files and its resize are real differences from transformers.
OWN_FAULTS = {"image", "preprocess"}
OPENAI_FIELDS = {"model", "messages", "temperature", "max_tokens", "logprobs", "top_logprobs"}
CONTINUING = {"continue_final_message", "add_generation_prompt"}


@pytest.fixture
def diagnose(cli, traces, tmp_path):
    def run(url, *flags):
        files = ("--reference", MODEL, "--data", shared(DATA), "--traces", traces)
        flags += ("--concurrency", 1)  # So that its cache holds the image of the prompt before.
        outcome = cli("diagnose", url, *files, "--no-tiling", "--dtype", "float16", "-o", tmp_path, "--json", *flags)
        assert outcome.status in (0, 1, 3), outcome.err
        print(*outcome.json["summary"], outcome.json["search"], sep="\n")
        return outcome.json

    return run


@contextmanager
def plain_proxy(real):
    """Only the OpenAI API's two routes, with none of llama.cpp's own fields in either direction."""

    def handle(path, body):
        if path == "/v1/models":
            return {"data": [{"id": "model", "owned_by": "somebody"}]}
        if path != "/v1/chat/completions":
            raise Refusal("Not Found", 404)
        sent = {name: body[name] for name in body.keys() & (OPENAI_FIELDS | CONTINUING)}
        reply = httpx2.post(real + path, json=sent, timeout=300, trust_env=False)
        if reply.is_error:
            raise Refusal(reply.text, reply.status_code)
        fields = reply.json()
        for place in (fields["choices"][0].get("logprobs") or {}).get("content", ()):
            for token in (place, *place["top_logprobs"]):
                token.pop("id", None)
        return {name: fields[name] for name in ("choices", "usage")}

    with json_server(handle) as url:
        yield url


def is_proved(bug):
    """Its JPEG decoder tips a few close answers, and how far the proof gets in its time depends on the CPU.

    So the misses are counted, and not taken as a share.
    """
    proof = bug["reproduces"]
    return proof["of"] - proof["rows"] <= 5 < proof["rows"]


def test_the_prompt_is_named_first_with_its_tokens_and_its_cost(diagnose):
    with llama_server(ONE_TILE) as url:
        result = diagnose(url, "--limit", QUESTIONS)
    first = result["causes"][0]
    assert (first["stages"], first["bug"]["name"]) == (["prompt"], "prompt-tokens")
    assert is_proved(first["bug"])
    assert result["unexplained"] <= 1 < result["flips"]
    assert all(OWN_FAULTS & set(cause["stages"]) for cause in result["causes"][1:])


def test_behind_a_plain_proxy_the_search_finds_the_prompt(diagnose):
    with llama_server(ONE_TILE) as real, plain_proxy(real) as url:
        result = diagnose(url, "--search-seconds", 900, "--limit", QUESTIONS)
    (bug,) = [cause["bug"] for cause in result["causes"] if cause["stage"] == "prompt"]
    assert bug["name"] == "prompt-tokens"
    assert is_proved(bug)


def test_with_the_prompt_right_no_right_stage_is_blamed(diagnose):
    with llama_server(EXACT, exact_prompt=True) as url:
        result = diagnose(url, "--search-seconds", 0, "--limit", QUESTIONS)
    assert all(OWN_FAULTS & set(cause["stages"]) for cause in result["causes"])
    assert result["flips"] <= 3


def test_the_stock_build_s_extra_tile_is_named(diagnose):
    with llama_server(STOCK) as url:
        result = diagnose(url, "--limit", 1, "--search-seconds", 0)
    assert {"preprocess", "prompt"} <= {cause["stage"] for cause in result["causes"]}
