"""vLLM's fields for token ids and for odds over the prompt, which our own server has too."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from llava_trt.client.completion import Completion
from llava_trt.client.replies import MALFORMED, read_top, with_ids


def asking(top: int, prompt_odds: bool) -> dict[str, Any]:
    return {"return_token_ids": True, **({"prompt_logprobs": top} if prompt_odds else {})}


def with_fields(completion: Completion, reply: Any, top: int) -> Completion:
    """Chat has the prompt's fields in the reply itself, and /v1/completions in the choice."""
    choice = reply["choices"][0]
    prompt_ids, entries = (reply.get(name) or choice.get(name) for name in ("prompt_token_ids", "prompt_logprobs"))
    completion = with_ids(completion, prompt_ids, choice.get("token_ids"))
    with suppress(*MALFORMED):
        if len(entries) == completion.prompt_tokens:
            # An entry also holds the prompt's own token, however unlikely that is.
            odds = {at: read_top(map(_rival, entry.items()))[:top] for at, entry in enumerate(entries[1:]) if entry}
            return replace(completion, prompt_odds=odds)
    return completion


def _rival(item: tuple[str, Any]) -> dict[str, Any]:
    token_id, found = item
    return {"id": int(token_id), "token": found.get("decoded_token") or "", "logprob": found["logprob"]}
