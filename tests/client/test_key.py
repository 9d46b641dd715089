import httpx2
import pytest

from llava_trt.client.connection import Connection
from llava_trt.client.options import ServerOptions


@pytest.mark.parametrize(
    ("url", "chosen", "warns"),
    [
        ("http://gpu.example:8000", None, True),
        ("HTTP://192.0.2.1/v1", None, True),
        ("http://127.0.0.1.example", None, True),
        ("http://gpu.example:8000", "its-own", False),
        ("https://gpu.example", None, False),
        ("http://localhost:8000", None, False),
        ("http://127.0.0.2:8000", None, False),
        ("http://[::1]:8000", None, False),
    ],
)
def test_a_warning_comes_before_openais_key_leaves_the_machine_in_clear(url, chosen, warns, monkeypatch, caplog):
    sent = []

    def stand_in(request):
        sent.append((request.headers["Authorization"], "$OPENAI_API_KEY" in caplog.text))
        return httpx2.Response(200, json={})

    def without_sockets(_url, **settings):
        return httpx2.Client(transport=httpx2.MockTransport(stand_in), trust_env=False, **settings)

    monkeypatch.setattr("llava_trt.client.connection.http_client", without_sockets)
    monkeypatch.delenv("LLAVA_TRT_API_KEY", raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-made-up")
    Connection(url, ServerOptions(api_key=chosen)).close()
    assert sent == [(f"Bearer {chosen or 'sk-made-up'}", warns)]
    assert "sk-made-up" not in caplog.text
