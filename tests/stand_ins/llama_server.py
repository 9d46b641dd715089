"""A stand-in for llama-server, which replays what the real one answered.

The recording is of SmolVLM-256M in F16 on the one-tile build. To make it again:

    LLAVA_TRT_RECORD=1 pytest -m peers tests/peers/test_llama_dialect.py -k recording
"""

import base64
import json
from contextlib import contextmanager
from pathlib import Path

import httpx2

from llava_trt.prompt.conversation import Conversation, Message
from llava_trt.vision.pixels import ImageFile
from tests.stand_ins.json_server import Refusal, json_server
from tests.support.tiny import picture

RECORDING = Path(__file__).with_suffix(".json")
FORMAT_VERSION = 1
FIRST, SECOND = ImageFile(picture(1)), ImageFile(picture(2))
BROKEN = ImageFile(FIRST.data[:60])
CHOICE = "Question: What is this?\nChoices:\nA. Colours\nB. A horse\nAnswer with a letter."
STARTED = Conversation((Message("user", (FIRST, CHOICE)), Message("assistant", ("Answer:",))), continue_final=True)
TWO_IMAGES = Conversation((Message("user", (FIRST, "\n", SECOND, "Which is redder?")),))
# The reply starts with a character of several tokens.
TEXT = Conversation((Message("user", ("Repeat: 猫猫猫猫",)), Message("assistant", ("猫猫",))), continue_final=True)
_KEPT_RIVALS = 3
_UNREAD = {"generation_settings", "timings", "default_generation_settings", "chat_template", "chat_template_caps"}
_UNREAD |= {"models", "aliases", "model_path", "model_alias", "model", "system_fingerprint"}


def recorded():
    return json.loads(RECORDING.read_text(encoding="utf-8"))


@contextmanager
def replaying(log=None):
    replies = {exchange["request"]: exchange for exchange in recorded()["exchanges"]}

    def handle(path, body):
        if log is not None:
            log.append(path)
        if (key := _key(path, body)) not in replies:
            raise Refusal(f"Not in the recording: {key}")
        return _answer(replies[key])

    with json_server(handle) as url:
        yield url


@contextmanager
def recording(real_url, exchanges):
    """Yield a URL that leads to the real server, and add what passes to the list `exchanges`."""

    def handle(path, body):
        reply = httpx2.request("POST" if body else "GET", real_url + path, json=body, timeout=300, trust_env=False)
        exchange = {"request": _key(path, body), "status": reply.status_code, "reply": _trimmed(reply.json())}
        if all(exchange["request"] != earlier["request"] for earlier in exchanges):
            exchanges.append(exchange)
        return _answer(exchange)

    with json_server(handle) as url:
        yield url


def save(exchanges, transformers_ids):
    lines = ",\n".join(json.dumps(exchange, separators=(",", ":")) for exchange in exchanges)
    head = f'"format_version":{FORMAT_VERSION},\n"transformers_ids":{json.dumps(transformers_ids)}'
    RECORDING.write_text(f'{{{head},\n"exchanges":[\n{lines}\n]}}\n', encoding="utf-8")


def _answer(exchange):
    if exchange["status"] != 200:
        raise Refusal(exchange["reply"]["error"]["message"], exchange["status"])
    return exchange["reply"]


def _key(path, body):
    """A picture's bytes depend on the PNG encoder, so it goes by name."""
    text = json.dumps(body, sort_keys=True)
    for name, image in {"FIRST": FIRST, "SECOND": SECOND, "BROKEN": BROKEN}.items():
        text = text.replace(base64.b64encode(image.data).decode(), name)
    return f"{path} {text}"


def _trimmed(value, name=""):
    """Without the machine's paths, long settings and all but a few rivals."""
    if isinstance(value, dict):
        return {key: _trimmed(part, key) for key, part in value.items() if key not in _UNREAD}
    if isinstance(value, list):
        return [_trimmed(part) for part in (value[:_KEPT_RIVALS] if name == "top_logprobs" else value)]
    return Path(value).name if name == "id" and isinstance(value, str) else value
