"""A streamed chat completion. Scripts in a report copy this, so it uses only the standard library."""

import json
from typing import Any


def joined(stream: bytes) -> dict[str, Any]:
    """The whole completion that a stream's events add up to, or the first event that is an error."""
    message: dict[str, str] = {}
    entries: list[Any] = []
    finish = usage = None
    for line in stream.splitlines():
        if not line.startswith(b"data:") or line[5:].strip() in (b"", b"[DONE]"):
            continue
        event: dict[str, Any] = json.loads(line[5:].decode(errors="replace"))
        if event.get("error"):
            return event
        usage = event.get("usage") or usage
        for choice in event.get("choices") or ():
            for name in ("content", "reasoning", "reasoning_content"):
                message[name] = message.get(name, "") + ((choice.get("delta") or {}).get(name) or "")
            entries += (choice.get("logprobs") or {}).get("content") or []
            finish = choice.get("finish_reason") or finish
    return {
        "choices": [{"message": message, "logprobs": {"content": entries}, "finish_reason": finish}],
        "usage": usage,
    }
