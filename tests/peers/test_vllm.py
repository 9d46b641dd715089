"""The real vLLM and `transformers serve`, on SmolVLM-256M with one tile an image."""

import json

import pytest

from eval.engines import servers
from tests.client import test_recorded_servers as checks
from tests.diagnosis.test_requests import image, jsonl, url, user
from tests.peers.conftest import ids_of
from tests.stand_ins.recordings import FIRST, SECOND, STARTED, recording
from tests.support.costs import check_costs, replies

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("searching")]

ABOUT_PICTURES = ("What is this?", "Is this a cat?", "What colour is most common?", "Is this a photo or a drawing?")
ABOUT_WORDS = (
    "What is the capital of France?",
    "Is the sun hot? Answer yes or no.",
    "Which is larger, a mouse or a horse?",
    "What is two plus two?",
    "Name a fruit.",
    "What do bees make?",
    "Who wrote Hamlet?",
    "Say hello.",
)
ASKED = [user(image(url(picture.data)), words) for picture in (FIRST, SECOND) for words in ABOUT_PICTURES]
BODIES = [{"model": "model", "messages": [turn], "max_tokens": 4} for turn in (*ASKED, *map(user, ABOUT_WORDS))]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return servers.one_tile_copy(tmp_path_factory.mktemp("peers") / "model")


@pytest.fixture
def diagnose(cli, traces, tmp_path):
    def run(address, *flags):
        jsonl(data := tmp_path / "requests.jsonl", BODIES)
        flags += ("--reference", servers.MODEL, "--no-tiling", "--data", data, "--traces", traces)
        outcome = cli("diagnose", address, *flags, "-o", tmp_path / "report", "--json")
        assert outcome.status in (0, 1, 3), outcome.err
        print(*outcome.json["summary"], outcome.json["not_checked"], outcome.json["search"], sep="\n")
        return outcome.json

    return run


class TestHealthy:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, checkpoint):
        with servers.vllm(checkpoint, "--dtype", "float32", "--enable-prompt-embeds") as address:
            yield address

    def test_the_recording_is_what_it_answers(self, server, reference):
        ids = ids_of(reference, STARTED)
        with recording("vllm-embeddings", server, transformers_ids=ids) as address:
            checks.check_vllm_with_embeddings(address, ids)

    def test_given_transformers_embeddings_it_changes_no_answer(self, server, diagnose):
        result = diagnose(server, "--controls", len(BODIES))
        assert (result["verdict"], result["flips"]) == ("match", 0)
        assert "it computes in float32" in " ".join(result["summary"])
        (injected,) = [
            one for one in result["injection"] if (one["embeds"], one["language"]) == ("reference", "engine")
        ]
        assert (injected["rows"], injected["flips"]) == (len(BODIES), 0)


def test_in_bfloat16_it_passes_with_no_dtype_given(checkpoint, diagnose):
    with servers.vllm(checkpoint, "--dtype", "bfloat16") as address:
        result = diagnose(address, "--search-seconds", 0)
    assert result["verdict"] in ("match", "noise")
    assert "it computes in bfloat16" in " ".join(result["summary"])


class TestWrongTemplateAndPenalty:
    """Each fault changes some answers that the other leaves alone."""

    @pytest.fixture(scope="class")
    @classmethod
    def template(cls, checkpoint):
        return json.loads((checkpoint / "chat_template.json").read_bytes())["chat_template"]

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, checkpoint, template):
        (wrong := checkpoint.with_name("wrong.jinja")).write_text(template.replace("<|im_start|>", ""))
        faults = ("--chat-template", wrong, "--override-generation-config", '{"repetition_penalty": 1.3}')
        flags = ("--dtype", "float32", "--enable-scale-out", "--trust-request-chat-template")
        with servers.vllm(checkpoint, *flags, *faults) as address:
            yield address

    def test_the_recording_is_what_it_answers(self, server):
        with recording("vllm-penalty", server) as address:
            checks.check_vllm_with_a_penalty(address)

    def test_each_cost_is_what_mending_that_fault_alone_brings_back(self, server, template, diagnose):
        mends = {"prompt": {"chat_template": template}, "sampling": {"repetition_penalty": 1.0}}
        check_costs(diagnose(server), {stage: replies(server, BODIES, **mend) for stage, mend in mends.items()})


class TestTransformersServe:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, checkpoint):
        with servers.transformers_serve(checkpoint, "--dtype", "float32") as address:
            yield address

    def test_the_recording_is_what_it_answers(self, server):
        with recording("transformers-serve", server) as address:
            checks.check_transformers_serve(address)

    def test_it_passes_on_its_text_alone(self, server, diagnose):
        result = diagnose(server, "--dtype", "float32", "--concurrency", 1)
        assert (result["verdict"], result["rows"]) == ("match", len(BODIES))
        assert "on their text alone" in " ".join(result["summary"])
        assert "log-probabilities, which the engine did not give" in result["not_checked"]
