"""The plain OpenAI API, which every other dialect extends."""

from collections.abc import Mapping, Sequence

from llava_trt.client.chat import read_chat
from llava_trt.client.completion import Completion
from llava_trt.client.server import Server
from llava_trt.dtypes import Array
from llava_trt.prompt.conversation import Conversation
from llava_trt.vision.pixels import ImageFile


class Unsupported(Exception):
    """This server cannot take this request. The message says why."""


class Dialect:
    """Threads may share one. Replies are greedy, and a request that the server refuses raises `RequestFailed`."""

    name = "an OpenAI-compatible server"
    weights: str | None = None
    """Such as Q8_0 or int4, if the server says that its weights are quantised."""
    dtype: str | None = None
    """What it computes in, if it says."""
    shows: frozenset[str] = frozenset()
    """Of input_ids, output_ids and prompt_odds."""
    takes: frozenset[str] = frozenset()
    """Of input_ids and inputs_embeds."""
    hints: Mapping[str, str] = {}
    """What would enable a missing ability, under a key such as "takes inputs_embeds"."""
    advice: Mapping[str, str] = {}
    """For a stage, what to change, in this server's own terms."""

    def __init__(self, server: Server) -> None:
        self.server = server

    def chat(self, conversation: Conversation, max_new_tokens: int, prompt_odds: bool = False) -> Completion:
        if prompt_odds:
            raise Unsupported(f"{self.name} gives no log-probabilities over the prompt")
        return read_chat(self.server.complete(conversation, max_new_tokens))

    def from_ids(
        self, token_ids: Sequence[int], images: Sequence[ImageFile], max_new_tokens: int, prompt_odds: bool = False
    ) -> Completion:
        """`token_ids` hold `IMAGE` for each image row."""
        raise Unsupported(f"{self.name} takes no token ids")

    def from_embeds(self, embeds: Array, token_ids: Sequence[int], max_new_tokens: int) -> Completion:
        """`embeds` are float32 [tokens, hidden]."""
        raise Unsupported(f"{self.name} takes no embeddings")
