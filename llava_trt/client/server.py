"""An OpenAI-compatible server, which is sent the nearest request that it accepts."""

import threading
from bisect import bisect_left
from collections.abc import Mapping
from typing import Any

from llava_trt.client.chat import RequestFailed, chat_request
from llava_trt.client.connection import Connection
from llava_trt.client.options import ServerOptions
from llava_trt.prompt.conversation import Conversation, Message

TOP_LOGPROBS = 20
GREETING = Conversation((Message("user", ("Hello",)),))
"""A request that costs a server next to nothing, for finding out what it accepts."""

_STARTED_REPLY = Conversation((*GREETING.messages, Message("assistant", ("Well",))), continue_final=True)


def chat_body(conversation: Conversation, top: int, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Greedy, unless `fields` say otherwise."""
    logprobs = {"logprobs": True, "top_logprobs": top} if top else {}
    return {**logprobs, **chat_request(conversation), "temperature": 0, **fields}


class Server(Connection):
    def __init__(self, url: str, options: ServerOptions | None = None) -> None:
        self.top_logprobs = TOP_LOGPROBS
        """How many of the likeliest tokens are asked for. It falls when the server refuses that many."""
        self.continues: bool | None = None
        self._length_field = "max_tokens"
        self._probing = threading.Lock()
        super().__init__(url, options)

    @property
    def concessions(self) -> list[str]:
        """How the requests so far differ from those that were wanted."""
        changes = {
            "The server refuses continue_final_message, so the start of the reply was moved to the end of the "
            "question. That is another prompt, and can change the answers.": self.continues is False,
            f"The server gives at most {self.top_logprobs} log-probabilities a token, not {TOP_LOGPROBS}, so less "
            "likely tokens go unseen.": 0 < self.top_logprobs < TOP_LOGPROBS,
            "The server refuses log-probabilities, so only its replies were read.": not self.top_logprobs,
        }
        return [sentence for sentence, made in changes.items() if made]

    def nearest(self, conversation: Conversation) -> Conversation:
        """The conversation as `complete` sends it. Raises `RequestFailed` if the server cannot be asked."""
        if conversation.continue_final:
            self._learn_continuing()
        return self._adapted(conversation)

    def complete(self, conversation: Conversation, max_new_tokens: int, **fields: Any) -> Any:
        """The server's whole chat completion, with log-probabilities if it has them. Raises `RequestFailed`."""
        while True:
            sent, top = self._adapted(conversation), self.top_logprobs
            try:
                return self._send(sent, max_new_tokens, top, fields)
            except RequestFailed as error:
                if not error.refused:
                    raise
                # An error about something else may quote the request, so only a probe's answer is believed.
                if "logprobs" in str(error).lower():
                    self._learn_top_logprobs(top)
                if sent.continue_final:
                    self._learn_continuing()
                if (sent, top) == (self._adapted(conversation), self.top_logprobs):
                    raise

    def body(self, conversation: Conversation, max_new_tokens: int, **fields: Any) -> dict[str, Any]:
        """What `complete` sends."""
        length = {self._length_field: max_new_tokens}
        return length | self.named(chat_body(self._adapted(conversation), self.top_logprobs, fields))

    def _adapted(self, conversation: Conversation) -> Conversation:
        if self.continues is not False or not conversation.continue_final:
            return conversation
        *earlier, start = conversation.messages
        question = earlier.pop().parts if earlier and earlier[-1].role == "user" else ()
        parts = [*question, *start.parts]
        if question and start.parts and isinstance(last := question[-1], str) and isinstance(start.parts[0], str):
            parts = [*question[:-1], f"{last}\n{start.parts[0]}", *start.parts[1:]]
        return Conversation((*earlier, Message("user", tuple(parts))))

    def _send(self, conversation: Conversation, max_new_tokens: int, top: int, fields: dict[str, Any]) -> Any:
        body, length_field = self.named(chat_body(conversation, top, fields)), self._length_field
        try:
            return self._request("chat/completions", {length_field: max_new_tokens, **body})
        except RequestFailed as error:
            if length_field != "max_tokens" or not error.refused or "max_completion_" not in str(error):
                raise
        completion = self._request("chat/completions", {"max_completion_tokens": max_new_tokens, **body})
        self._length_field = "max_completion_tokens"
        return completion

    def _refuses(self, conversation: Conversation, top: int = 0) -> bool:
        """Raises `RequestFailed` if the server fails in a way that shows nothing."""
        try:
            self._send(conversation, 1, top, {})
        except RequestFailed as error:
            if not error.refused:
                raise
            return True
        return False

    def _learn_top_logprobs(self, refused: int) -> None:
        with self._probing:
            if refused == self.top_logprobs and self._refuses(GREETING, refused) and not self._refuses(GREETING):
                self.top_logprobs = bisect_left(range(1, refused), True, key=lambda top: self._refuses(GREETING, top))

    def _learn_continuing(self) -> None:
        with self._probing:
            if self.continues is None:
                self.continues = not self._refuses(_STARTED_REPLY) or self._refuses(GREETING)
