"""Many requests, good and bad. LLAVA_TRT_TEST_FULL=1 runs the full counts."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from llava_trt.options import MIB
from tests.server.support import CHAT, FULL, image, question, serve_command, text_of, user, wait_until

REQUESTS = 2000 if FULL else 135
WARM_UP = 500 if FULL else 90
EXAMPLES = 300 if FULL else 20


def good(server, number):
    extra = [{}, {"stream": True}, {"logprobs": True}, {"guided_choice": ["cat", "dog"]}, {"n": 2, "temperature": 1}]
    return server.chat(image(number), f"what is {number}", **random.Random(number).choice(extra)).status_code


def abandon(server, number, read=False, missing_bytes=0):
    body = question(image(number), stream=read, max_tokens=400, ignore_eos=True)
    with server.send_raw(body, missing_bytes) as connection:
        if read:
            assert connection.recv(100).startswith(b"HTTP/1.1 200")


BAD = [
    (
        lambda server, _: server.post(CHAT, content=b'{"a', headers={"Content-Type": "application/json"}).status_code,
        400,
    ),
    (lambda server, number: server.chat(image(number), temperature="hot").status_code, 400),
    (lambda server, number: server.chat(image(random.Random(number).randbytes(50_000))).status_code, 400),
    (lambda server, _: server.chat(image(b"P6 30000 30000 255 ")).status_code, 400),
    (lambda server, _: server.chat("cat " * 100_000).status_code, 400),
    (lambda server, _: server.chat("x" * 2 * MIB).status_code, 413),
    (abandon, None),
    (lambda server, number: abandon(server, number, read=True), None),
    (lambda server, number: abandon(server, number, missing_bytes=10), None),
]


def test_a_soak_leaves_no_5xx_no_slot_and_no_memory(model, tmp_path):
    flags = ["--max-body-mib", 1, "--feature-cache-mib", 1, "--prefix-cache-mib", 1, "--max-queue", 24]
    with serve_command(model.folder, tmp_path / "log", *flags) as (process, server):

        def send(number):
            action, expected = (good, 200) if number % 5 else BAD[number // 5 % len(BAD)]
            assert action(server, number) == expected
            return expected

        def memory_after(numbers):
            with ThreadPoolExecutor(12) as clients:
                outcomes = Counter(clients.map(send, numbers))
            wait_until(lambda: server.slots_in_use() == 0)
            resident = psutil.Process(process.pid).memory_info().rss / MIB
            print(f"{dict(outcomes)}: {resident:.1f} MiB")
            return resident

        before = text_of(server.chat(image(0)))
        warm = memory_after(range(WARM_UP))
        after = [memory_after(range(WARM_UP + part, WARM_UP + REQUESTS, 4)) for part in range(4)]

        assert after[-1] - warm < 16
        assert 'status="5' not in server.get("/metrics").text
        assert server.metric("requests_total", status="499") > REQUESTS / 25
        assert text_of(server.chat(image(0), n=32)) == before, "every slot is free"
    assert "Traceback" not in (tmp_path / "log").read_text()


@pytest.fixture(scope="module")
def api(server):
    return schemathesis.openapi.from_dict(server.get("/openapi.json").json())


def fuzzed(cases):
    return lambda test: settings(
        max_examples=EXAMPLES,
        deadline=None,
        derandomize=True,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )(given(cases)(test))


@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode))
@pytest.mark.parametrize("path", [CHAT, "/v1/completions"])
def test_schemathesis_finds_no_5xx(server, api, path, mode):
    """The server allows no image host, so no generated URL is ever looked up."""
    statuses = Counter()

    @fuzzed(st.tuples(api[path]["POST"].as_strategy(generation_mode=mode), st.randoms(use_true_random=False)))
    def check(drawn):
        case, chance = drawn
        case.call_and_validate(base_url=server.url, checks=[schemathesis.checks.not_a_server_error])
        if isinstance(case.body, dict):
            # A generated body nearly always names another model, so a few of its fields also go into a sound request.
            fields = {name: value for name, value in case.body.items() if name != "model" and chance.random() < 0.3}
            prompt = {"messages": [user(image(), "what")]} if path == CHAT else {"prompt": "what"}
            limits = {"max_tokens": 4, "n": 2} | ({"max_completion_tokens": 4} if path == CHAT else {})
            case.body = prompt | fields | limits
            response = case.call_and_validate(base_url=server.url, checks=[schemathesis.checks.not_a_server_error])
            assert '"server_error"' not in response.text
            statuses[response.status_code] += 1

    check()
    print(dict(statuses))
    assert statuses[200 if mode == schemathesis.GenerationMode.POSITIVE else 400] > 0
    assert server.slots_in_use() == 0
