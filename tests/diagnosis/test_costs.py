"""A fault's cost is what mending it alone brings back, also beside another fault."""

import pytest

from eval.planted import quiz
from tests.diagnosis.test_requests import CAT, DOG, image, jsonl, url, user
from tests.stand_ins.servers import KINDS, stand_in_server
from tests.support.costs import check_costs, replies

WORDS = ("what is this", "describe this image", "the cat and a dog", "answer the user", "a picture", "is this a cat")
BODIES = [{"messages": [user(image(url(one)), words)], "max_tokens": 10} for one in (CAT, DOG) for words in WORDS] + [
    {"messages": [user(words)], "max_tokens": 10} for words in WORDS
]


@pytest.fixture(scope="module")
def engines(bench):
    def engine(template, penalty):
        folder = bench.copy(bench.checkpoint("llava"))
        if template:
            path = folder / "chat_template.jinja"
            path.write_text(path.read_text().replace("ASSISTANT:", " ASSISTANT:"))
        quiz.edit_json(folder / "generation_config.json", "repetition_penalty", 2.0 if penalty else 1.0)
        return bench.engine(folder)

    return {"both": engine(True, True), "prompt": engine(False, True), "sampling": engine(True, False)}


@pytest.fixture
def diagnose(cli, bench, engines, tmp_path):
    def run(kind, *flags, engine="both", **options):
        jsonl(data := tmp_path / "log.jsonl", BODIES)
        with stand_in_server(kind, engines[engine], **options) as address:
            flags += ("--reference", bench.checkpoint("llava"), "--data", data, "--dtype", "float32")
            return cli("diagnose", address, *flags, "-o", tmp_path / "report", "--json").json

    return run


@pytest.fixture(scope="module")
def mended(engines):
    found = {}
    for stage in ("prompt", "sampling"):
        with stand_in_server("openai", engines[stage]) as address:
            found[stage] = replies(address, BODIES)
    return found


@pytest.mark.parametrize("kind", ["vllm", "openai"])
def test_each_cost_is_what_mending_that_fault_alone_brings_back(diagnose, mended, kind, searching):
    check_costs(diagnose(kind), mended)


def test_a_route_that_drops_the_penalty_fails_its_control(diagnose, monkeypatch):
    monkeypatch.setattr(KINDS["vllm"], "render", lambda *_: {"sampling_params": {}})
    result = diagnose("vllm")
    assert [cause["restores"] for cause in result["causes"] if cause["stage"] == "prompt"] == [None]
    assert "gives other answers when it is handed its own token sequences" in " ".join(result["not_checked"])


def test_a_route_that_is_off_is_named_in_the_servers_own_words(diagnose):
    said = " ".join(diagnose("vllm", images_with_ids=False)["not_checked"])
    assert "HTTP 403: Scale-out endpoints are disabled. Restart vllm serve with --enable-scale-out" in said


def test_answers_that_were_not_swapped_are_not_put_down_to_another_fault(diagnose):
    said = " ".join(diagnose("vllm", "--max-flips", 2, engine="sampling")["summary"])
    assert "that we tried come back" in said
    assert "not enough" not in said
