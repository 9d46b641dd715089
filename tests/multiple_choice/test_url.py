import base64
import threading
import time
from email.utils import formatdate

import pytest

import llava_trt
from tests.multiple_choice.files import question_rows, read_lines, save
from tests.support.tiny import picture


@pytest.fixture
def run(cli, server, data, tmp_path):
    return lambda *flags: cli("eval", server.url, "--data", data, "-o", tmp_path / "run", "--json", *flags)


def test_a_server_gets_greedy_chat_requests_and_its_key_is_not_recorded(run, server, tmp_path):
    top = [{"token": token, "logprob": value} for token, value in ((" B", -1.0), ("B", -1.0), ("A", -2.0), ("x", -3))]
    tokens = [{"token": "(", "top_logprobs": []}, {"token": "B", "top_logprobs": top}]
    server.reply = lambda body: server.completion("(B)", logprobs={"content": tokens})
    result = run("--api-key", "s3cret", "--limit", 1, "--max-new-tokens", 5).json
    body, line = server.posts[0], read_lines(tmp_path / "run")[0]
    assert (body["model"], body["temperature"], body["max_tokens"], server.keys) == (
        "stand-in",
        0,
        5,
        {"Bearer s3cret"},
    )
    sent = body["messages"][0]["content"][0]["image_url"]["url"]
    assert sent == f"data:image/png;base64,{base64.b64encode(picture(1)).decode()}"
    assert (line["choice"], line["prompt_tokens"], line["margin"]) == ("B", 7, pytest.approx(1.6931, abs=1e-4))
    assert (result["prompt_style"], result["by_logprobs"]["first_pass"]["correct"]) == ("llava-chat", 1)
    assert not any(b"s3cret" in path.read_bytes() for path in (tmp_path / "run").iterdir())


def test_a_server_can_name_its_prompt(run, server):
    server.pages["/v1/models"]["data"][0]["benchmark_prompt"] = "smolvlm"
    assert run().json["prompt_style"] == "smolvlm"
    assert server.posts[0]["messages"][-1] == {"role": "assistant", "content": "Answer:"}
    assert server.posts[0]["continue_final_message"]


def test_concurrency_is_reached_and_not_passed(run, server):
    barrier, lock, open_now = threading.Barrier(3, timeout=20), threading.Lock(), [0]

    def reply(body):
        with lock:
            open_now.append(open_now[-1] + 1)
        barrier.wait()
        with lock:
            open_now.append(open_now[-1] - 1)
        return server.completion("A")

    server.reply = reply
    assert (run("--concurrency", 3).json["failed"], max(open_now)) == (0, 3)


@pytest.mark.parametrize("header", [lambda: "0.5", lambda: formatdate(time.time() + 1.6, usegmt=True)])
def test_retry_after_is_honoured(run, server, header):
    times = []

    def reply(body):
        times.append(time.monotonic())
        return (429, {}, {"Retry-After": header()}) if len(times) == 1 else server.completion("A")

    server.reply = reply
    assert run("--concurrency", 1, "--limit", 1).json["failed"] == 0
    assert (len(times), times[1] - times[0] >= 0.5) == (5, True)


@pytest.mark.parametrize("failure", [(500, b"busy"), (400, {"error": "too long"}), (200, b"<html>"), (200, {})])
def test_a_failed_request_is_its_own_outcome_and_is_retried_on_resuming(run, server, tmp_path, failure):
    server.reply = lambda body: failure if "picture 2" in str(body) else server.completion("A")
    outcome = run("--retries", 1)
    assert (outcome.status, outcome.json["failed"], outcome.json["unparsed"]) == (0, 4, 0)
    assert sum("picture 2" in str(body) for body in server.posts) == (8 if isinstance(failure[1], bytes) else 4)
    server.posts.clear()
    server.reply = lambda body: server.completion("A")
    assert (run().json["failed"], len(server.posts), len(read_lines(tmp_path / "run"))) == (0, 4, 12)


def test_a_time_out_fails_the_row(run, server, tmp_path):
    release = threading.Event()
    server.reply = lambda body: release.wait(20) and server.completion("A")
    outcome = run("--timeout", 1, "--retries", 0, "--limit", 1)
    release.set()
    assert (outcome.status, read_lines(tmp_path / "run")[0]["error"]) == (3, "no reply in 1 s")


def test_a_server_without_logprobs_gives_no_second_score(run, server):
    server.reply = lambda body: (400, b"logprobs is unsupported") if "logprobs" in body else server.completion("A")
    result = run().json
    assert (result["failed"], result["by_logprobs"]) == (0, None)


def test_a_dead_server_stops_the_run(server, tmp_path):
    server.reply = lambda body: (503, b"")
    with pytest.raises(llava_trt.UserError, match="32 requests failed"):
        llava_trt.evaluate(server.url, save(tmp_path / "q.tsv", question_rows(20)), retries=0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt-style", "llava"], "llava-chat"),
        (["--no-tiling"], "--no-tiling cannot"),
        (["--timeout", 0], "timeout"),
    ],
)
def test_what_a_url_cannot_honour_is_refused(run, server, flags, message):
    status, _, err = run(*flags)
    assert (status, message in err, server.posts) == (2, True, [])


def test_set_up_mistakes_are_named(run, server):
    server.reply = lambda body: (401, b"bad key s3cret")
    status, _, err = run("--api-key", "s3cret")
    assert (status, "--api-key" in err, "s3cret" in err) == (2, True, False)
    server.pages["/v1/models"]["data"].append({"id": "second"})
    assert "--served-model" in run().err
    server.shutdown()
    server.server_close()
    assert "Cannot reach" in run().err


LETTER_A = {"content": [{"token": "A", "top_logprobs": [{"token": "A", "logprob": -0.1}]}]}


def test_a_server_may_forbid_logprobs_and_want_the_newer_length_field(run, server):
    def reply(body):
        if "max_tokens" in body:
            return 400, b"Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
        return (403, b"You are not allowed to request logprobs") if "logprobs" in body else server.completion("A")

    server.reply = reply
    assert run("--concurrency", 1).json["failed"] == 0
    assert [(body["max_completion_tokens"], "logprobs" in body) for body in server.posts[-12:]] == [(128, False)] * 12


@pytest.mark.parametrize("odd", [lambda body: (422, body), lambda _: (200, {"choices": [{"message": {}}]})])
def test_one_quoted_request_or_empty_reply_does_not_cost_the_second_score(run, server, odd):
    def reply(body):
        logprobs = LETTER_A if "logprobs" in body else None
        return odd(body) if "picture 2" in str(body) else server.completion("A", logprobs=logprobs)

    server.reply = reply
    assert run("--concurrency", 1).json["by_logprobs"]["correct_rows"] == 2


@pytest.mark.parametrize("logprobs", [[-0.1], {"content": [{"logprob": -0.1}]}, {"tokens": ["A"]}])
def test_logprobs_in_another_layout_do_not_fail_the_reply(run, server, logprobs):
    server.reply = lambda body: server.completion("A", logprobs=logprobs)
    result = run("--limit", 1).json
    assert (result["failed"], result["by_logprobs"]) == (0, None)


@pytest.mark.parametrize("reason", ["error", "abort"])
def test_a_reply_that_the_server_gave_up_on_is_a_failure(run, server, reason):
    server.reply = lambda body: server.completion("A", finish_reason=reason)
    assert run("--limit", 1).json["failed"] == 4


def test_a_list_of_models_that_is_denied_or_not_ready(run, server):
    server.absent_status = 503
    server.pages.clear()
    assert ("Cannot reach" in run("--timeout", 0.2).err, server.posts) == (True, [])
    server.absent_status = 403
    assert "--api-key" in run().err
    assert run("--served-model", "mine").json["failed"] == 0
