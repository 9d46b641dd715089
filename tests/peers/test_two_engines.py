"""Real servers against each other and against a recording, with no checkpoint as the reference."""

import json
import os

import pytest

from eval.engines import servers
from tests.diagnosis.test_requests import jsonl
from tests.peers.conftest import ONE_TILE, llama_server
from tests.peers.test_vllm import BODIES

pytestmark = pytest.mark.peers
EXPLORED = os.environ.get("LLAVA_TRT_TEST_EXPLORE", 0)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return servers.one_tile_copy(tmp_path_factory.mktemp("peers") / "model")


@pytest.fixture
def diagnose(cli, tmp_path):
    def run(address, *flags, explore=0):
        jsonl(data := tmp_path / "requests.jsonl", BODIES[::2])
        report = () if "--record-only" in flags else ("-o", tmp_path / "report")
        outcome = cli("diagnose", address, "--data", data, "--explore", explore, *flags, *report, "--json")
        assert outcome.status in (0, 1, 3), outcome.err
        results.append(outcome.json)
        return outcome.json

    results = []
    yield run
    print(*(line for result in results for line in result.get("summary", ())), sep="\n")


def test_llama_server_passes_against_itself_and_four_bits_differ_in_the_language_model(diagnose):
    with llama_server(ONE_TILE) as reference:
        with llama_server(ONE_TILE) as same:
            assert diagnose(same, "--reference", reference, explore=EXPLORED)["verdict"] in ("match", "noise")
        with llama_server(ONE_TILE, "q4_0") as smaller:
            assert [cause["stages"] for cause in diagnose(smaller, "--reference", reference)["causes"]] == [
                ["language"]
            ]


def test_vllm_against_llama_server_and_against_its_own_recording(diagnose, checkpoint, tmp_path):
    recording, flags = ("--traces", tmp_path / "before"), ("--dtype", "float32")
    with servers.vllm(checkpoint, *flags) as first:
        diagnose(first, "--record-only", *recording, explore=EXPLORED)
        with llama_server(ONE_TILE) as llama:
            [prompt] = [one for one in diagnose(llama, "--reference", first)["causes"] if one["stage"] == "prompt"]
    assert "adds ' '" in prompt["evidence"]
    with servers.vllm(checkpoint, *flags) as restarted:
        assert diagnose(restarted, *recording, explore=EXPLORED)["verdict"] == "match"
    template = json.loads((checkpoint / "chat_template.json").read_bytes())["chat_template"]
    (wrong := tmp_path / "wrong.jinja").write_text(template.replace("<|im_start|>", ""))
    with servers.vllm(checkpoint, *flags, "--chat-template", wrong) as changed:
        [cause] = diagnose(changed, *recording)["causes"]
    assert cause["bug"]["description"].startswith("lacks '<|im_start|>'")
