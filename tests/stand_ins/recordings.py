"""Stand-ins that replay what real servers answered for SmolVLM-256M, refusals included. To record them again:

LLAVA_TRT_RECORD=1 pytest -m peers tests/peers -k recording
"""

import base64
import json
import os
import re
from contextlib import contextmanager
from pathlib import Path

import httpx2

from llava_trt.prompt.conversation import Conversation, Message
from llava_trt.vision.pixels import ImageFile
from tests.stand_ins.json_server import Refusal, json_server
from tests.support.tiny import picture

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
_UNREAD |= {"root", "permission", "created"}


def _file(name):
    return Path(__file__).with_name("recorded") / f"{name}.json"


def recorded(name):
    return json.loads(_file(name).read_text(encoding="utf-8"))


@contextmanager
def replaying(name, log=None):
    """A request that the real server was never sent fails the test, as its refusal here would prove nothing."""
    replies, unknown = {exchange["request"]: exchange for exchange in recorded(name)["exchanges"]}, []

    def handle(path, body):
        if log is not None:
            log.append(path)
        if (key := _key(path, body)) not in replies:
            unknown.append(key)
            raise Refusal("Not in the recording.")
        return _answer(replies[key])

    with json_server(handle) as url:
        yield url
    assert unknown == []


@contextmanager
def recording(name, real_url, **facts):
    """Yield a URL that leads to the real server. The stored recording must have the same requests and statuses."""
    exchanges = {}

    def handle(path, body):
        sent = body and {field: served.get(str(value), value) for field, value in body.items()}
        reply = httpx2.request("POST" if body else "GET", real_url + path, json=sent, timeout=300, trust_env=False)
        exchange = {"request": _key(path, body), "status": reply.status_code, "reply": _trimmed(reply.json())}
        return _answer(exchanges.setdefault(exchange["request"], exchange))

    # A server may know its model by a path, which is not recorded.
    cards = httpx2.get(f"{real_url}/v1/models", trust_env=False).json()["data"]
    served = {Path(card["id"]).name: card["id"] for card in cards}
    with json_server(handle) as url:
        yield url
    if os.environ.get("LLAVA_TRT_RECORD"):
        lines = ",\n".join(json.dumps(exchange, separators=(",", ":")) for exchange in exchanges.values())
        _file(name).write_text(f'{{"facts":{json.dumps(facts)},\n"exchanges":[\n{lines}\n]}}\n', encoding="utf-8")
    stored = recorded(name)
    assert stored["facts"] == facts
    assert {one["request"]: one["status"] for one in stored["exchanges"]} == {
        request: one["status"] for request, one in exchanges.items()
    }


def _answer(exchange):
    if exchange["status"] != 200:
        raise Refusal(exchange["reply"], exchange["status"])
    return exchange["reply"]


def _key(path, body):
    """The bytes of a picture or a tensor depend on the library that wrote them, so each goes by name."""
    if body and len(body.get("prompt_embeds", "")) > 100:
        body = body | {"prompt_embeds": "ROWS"}
    text = re.sub(
        r"<__media_\w+__>", "MARKER", json.dumps(body, sort_keys=True)
    )  # llama-server draws one at each start.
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
