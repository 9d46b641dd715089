"""The plain OpenAI API, which every other dialect extends."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from llava_trt.client.chat import RequestFailed
from llava_trt.client.completion import IMAGE, Completion
from llava_trt.client.replies import read_chat, read_text_completion
from llava_trt.client.server import GREETING, Server
from llava_trt.dtypes import Array
from llava_trt.prompt.conversation import Conversation
from llava_trt.vision.pixels import ImageFile

Result = TypeVar("Result")
# Ids that every vocabulary has, and that are no model's image placeholder.
_PROBE_IDS = (101, 102)
_LACKS = {
    "shows prompt_odds": "gives no log-probabilities over the prompt",
    "takes input_ids": "takes no token ids",
    "takes inputs_embeds": "takes no embeddings",
    "takes image_embeds": "takes no image features",
}


class Unsupported(Exception):
    """This server cannot take this request. The message says why."""


class Dialect:
    """Threads may share one. Replies are greedy, and a request that the server refuses raises `RequestFailed`.

    A dialect overrides the private methods, and `_probe` finds out which of them this server can use.
    """

    name = "an OpenAI-compatible server"
    version_at: tuple[str, str] | None = None
    """The route and the field at which it gives its version."""
    weights: str | None = None
    """Such as Q8_0 or int4, if the server says that its weights are quantised."""
    dtype: str | None = None
    """What it computes in, if it says."""
    shows: frozenset[str] = frozenset()
    """Of input_ids, output_ids and prompt_odds."""
    shows_ids_with_images = True
    takes: frozenset[str] = frozenset()
    """Of input_ids, image_embeds and inputs_embeds."""
    hints: Mapping[str, str] = {}
    """What would enable a missing ability, under a key such as "takes inputs_embeds"."""
    advice: Mapping[str, str] = {}
    """For a stage, or for "config", what to change, in this server's own terms."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self._probe()
        self.hints = {ability: hint for ability, hint in self.hints.items() if not self._can(ability)}

    def chat(self, conversation: Conversation, max_new_tokens: int, prompt_odds: bool = False) -> Completion:
        if prompt_odds:
            self._require("shows prompt_odds")
        return self._chat(conversation, max_new_tokens, prompt_odds)

    def from_ids(
        self, token_ids: Sequence[int], images: Sequence[ImageFile], max_new_tokens: int, prompt_odds: bool = False
    ) -> Completion:
        """`token_ids` hold `IMAGE` for each image row."""
        self._require("takes input_ids")
        if prompt_odds:
            self._require("shows prompt_odds")
        if (IMAGE in token_ids) != bool(images):
            raise Unsupported("image rows and images go together, and the prompt has only one of them")
        return self._from_ids([int(token) for token in token_ids], images, max_new_tokens, prompt_odds)

    def from_embeds(self, embeds: Array, token_ids: Sequence[int], max_new_tokens: int) -> Completion:
        """`embeds` are float32 [tokens, hidden]."""
        self._require("takes inputs_embeds")
        completion = self._from_embeds(embeds, token_ids, max_new_tokens)
        if completion.prompt_tokens != len(embeds):
            raise RequestFailed(f"the server ran {completion.prompt_tokens} tokens for {len(embeds)} rows")
        return completion

    def from_features(self, conversation: Conversation, features: Sequence[Array], max_new_tokens: int) -> Completion:
        """`features` are float32 [image rows, hidden], one in the place of each image."""
        self._require("takes image_embeds")
        return self._from_features(conversation, features, max_new_tokens)

    def version(self) -> str | None:
        if self.version_at is None:
            return None
        route, field = self.version_at
        reply = attempt(lambda: self.server.request(route, probing=True))
        return label(reply.get(field)) if isinstance(reply, dict) else None

    def spell(self, token_id: int) -> str | None:
        """None if the server cannot say."""
        return None

    def _probe(self) -> None:
        """Set `shows` and `takes`, and whatever the server says of itself."""

    def _chat(self, conversation: Conversation, max_new_tokens: int, prompt_odds: bool) -> Completion:
        return read_chat(self.server.complete(conversation, max_new_tokens))

    def _from_ids(
        self, token_ids: list[int], images: Sequence[ImageFile], max_new_tokens: int, prompt_odds: bool
    ) -> Completion:
        if images:
            raise Unsupported(f"this release of {self.name} takes token ids only for a prompt without images")
        return read_text_completion(self._completions(max_new_tokens, prompt=token_ids))

    def _from_embeds(self, embeds: Array, token_ids: Sequence[int], max_new_tokens: int) -> Completion:
        raise NotImplementedError

    def _from_features(self, conversation: Conversation, features: Sequence[Array], max_new_tokens: int) -> Completion:
        raise NotImplementedError

    def _completions(self, max_new_tokens: int, **fields: Any) -> Any:
        logprobs = {"logprobs": self.server.top_logprobs} if self.server.top_logprobs else {}
        body = {"max_tokens": max_new_tokens, "temperature": 0, **logprobs, **fields}
        return self.server.request("completions", self.server.named(body))

    def _probe_tokens(self, prompt_odds: bool = False) -> None:
        """Try a chat request and a request of ids, and believe only what comes back."""
        reply = attempt(lambda: self._chat(GREETING, 1, False))
        odds = attempt(lambda: self._chat(GREETING, 1, True).prompt_odds) if prompt_odds else None
        shown = {"input_ids": reply and reply.prompt, "output_ids": reply and reply.output_ids, "prompt_odds": odds}
        self.shows = frozenset(name for name, value in shown.items() if value)
        if attempt(lambda: self._from_ids(list(_PROBE_IDS), (), 1, False).prompt_tokens) == len(_PROBE_IDS):
            self.takes |= {"input_ids"}

    def _can(self, ability: str) -> bool:
        verb, value = ability.split()
        return value in (self.shows if verb == "shows" else self.takes)

    def _require(self, ability: str) -> None:
        if not self._can(ability):
            hint = f" ({self.hints[ability]})" if ability in self.hints else ""
            raise Unsupported(f"{self.name} {_LACKS[ability]}{hint}")


def attempt(probe: Callable[[], Result]) -> Result | None:
    try:
        return probe()
    except (RequestFailed, Unsupported):
        return None


def label(value: Any) -> str | None:
    """A short name that the server gave, fit to print."""
    return value if isinstance(value, str) and 0 < len(value) <= 40 and value.isprintable() else None
