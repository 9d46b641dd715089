import json

import pytest

from eval.speed.load import main


@pytest.fixture
def benchmark(capfd):
    def run(target):
        assert main([str(target), "--concurrency", "1", "3", "--min-requests", "2", "--max-tokens", "5", "--json"]) == 0
        return json.loads(capfd.readouterr().out)["results"]

    return run


def test_a_url_gets_a_new_image_in_every_request(benchmark, server):
    rows = benchmark(server.url)
    assert [(row["concurrency"], row["requests"], row["completion_tokens"]) for row in rows] == [(1, 2, 10), (3, 3, 15)]
    assert all(0 < row["first_token"]["median"] <= row["request"]["p99"] for row in rows)
    assert (server.metric("images_total"), server.metric("cached_images_total")) == (6, 0)


def test_a_model_is_compared_with_its_own_server_on_equal_work(benchmark, model):
    local, served, *_ = benchmark(model.folder)
    assert (local["side"], served["side"]) == ("in-process", "server")
    assert [local[count] == served[count] for count in ("prompt_tokens", "completion_tokens")] == [True, True]
    assert served["share"] == served["tokens_per_second"] / local["tokens_per_second"]
