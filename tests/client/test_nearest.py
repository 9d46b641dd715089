from concurrent.futures import ThreadPoolExecutor

import pytest

from llava_trt.client.chat import RequestFailed, chat_request
from llava_trt.client.dialects import dialect_of
from llava_trt.client.server import Server
from llava_trt.prompt.conversation import Conversation, Message
from llava_trt.vision.pixels import ImageFile
from tests.multiple_choice.files import question_rows, save
from tests.stand_ins.json_server import Refusal, json_server
from tests.stand_ins.servers import stand_in_server
from tests.support.tiny import picture

PICTURE = ImageFile(picture(1))
STARTED = Conversation((Message("user", (PICTURE, "what")), Message("assistant", ("Answer:",))), continue_final=True)
MOVED = Conversation((Message("user", (PICTURE, "what\nAnswer:")),))


@pytest.mark.parametrize("allowed", [0, 1, 5, 19, 20])
def test_a_server_gets_the_most_logprobs_that_it_allows(models, allowed):
    with stand_in_server("openai", models("llava"), max_top_logprobs=allowed) as url, Server(url) as server:
        dialect = dialect_of(server)
        with ThreadPoolExecutor(3) as threads:
            replies = list(threads.map(lambda _: dialect.chat(MOVED, 1), range(3)))
    assert [sum(len(position.top) for position in reply.positions) for reply in replies] == [allowed] * 3
    assert len(server.concessions) == (allowed < 20)


@pytest.mark.parametrize("asks_first", [True, False])
@pytest.mark.parametrize("continues", [True, False])
def test_the_request_that_is_sent_is_the_nearest(models, continues, asks_first):
    log, expected = [], STARTED if continues else MOVED
    with stand_in_server("openai", models("llava"), continues=continues, log=log) as url, Server(url) as server:
        assert not asks_first or server.nearest(STARTED) == expected
        server.complete(STARTED, 1)
        assert log[-1][1].items() >= chat_request(expected).items()
        assert (server.nearest(STARTED), server.nearest(MOVED)) == (expected, MOVED)
    assert ["continue_final_message" in sentence for sentence in server.concessions] == [True] * (not continues)


def test_a_request_that_is_refused_for_itself_changes_nothing(models):
    long = Conversation((Message("user", ("logprobs " * 900,)), STARTED.messages[1]), continue_final=True)
    with stand_in_server("openai", models("llava")) as url, Server(url) as server, pytest.raises(RequestFailed):
        server.complete(long, 1)
    assert server.concessions == []


def test_eval_says_what_it_changed(models, cli, tmp_path):
    data = save(tmp_path / "questions.tsv", question_rows(1))
    with stand_in_server("openai", models("llava"), continues=False, max_top_logprobs=5) as url:
        flags = ("--prompt-style", "smolvlm", "--max-new-tokens", 1, "--json")
        outcome = cli("eval", url, "--data", data, "-o", tmp_path / "run", *flags)
    said = " ".join(outcome.err.split())
    assert (outcome.json["failed"], "end of the question" in said, "at most 5 log-prob" in said) == (0, True, True)


def test_llama_server_s_status_500_is_tried_only_once_more(monkeypatch):
    monkeypatch.setattr("llava_trt.client.connection.FIRST_WAIT", 0.001)
    posts = []

    def handle(path, body):
        if body is None:
            return {"data": [{"id": "a", "owned_by": "llamacpp"}]}
        posts.append(path)
        raise Refusal("Failed to load image", 500)

    with json_server(handle) as url, Server(url) as server, pytest.raises(RequestFailed, match="Failed to load"):
        server.complete(MOVED, 1)
    assert len(posts) == 2
