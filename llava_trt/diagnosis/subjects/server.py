"""A server, with as much as its dialect shows and takes."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

from llava_trt.client.chat import RequestFailed
from llava_trt.client.completion import Completion, Position, PromptIds, Token
from llava_trt.client.dialects import Unsupported, dialect_of
from llava_trt.client.options import ServerOptions, is_url
from llava_trt.client.replies import read_chat, whole_number
from llava_trt.client.server import Server
from llava_trt.diagnosis.recording.failures import Failed
from llava_trt.diagnosis.recording.traces import Record
from llava_trt.diagnosis.subjects.protocol import Query, Subject
from llava_trt.errors import validated
from llava_trt.multiple_choice.remote import to_response
from llava_trt.options import is_coarse
from llava_trt.prompt.conversation import Conversation, Message
from llava_trt.requests.cases import Case
from llava_trt.vision.pixels import ImageFile
from llava_trt.wording import encodable

_REJOINED = "The server gives a reply's reasoning apart from its content. The two were compared as one text."
_NO_CONTENT = (
    "The server gives some finished replies as reasoning alone, so a client that reads the content gets nothing. "
    "Check that its reasoning parser fits the model."
)


class ServerSubject(Subject):
    options = frozenset(ServerOptions.model_fields)
    raw_prompts = False
    places_features = True

    @classmethod
    def recognises(cls, name: str) -> bool:
        return is_url(name)

    def __init__(self, name: str, **options: Any) -> None:
        self._server = server = Server(name, validated(ServerOptions, options, "option"))
        try:
            self._dialect = dialect = dialect_of(server)
        except BaseException:
            server.close()
            raise
        self.name, self.label = server.url, ", ".join(filter(None, [dialect.name, dialect.weights]))
        self.shows = dialect.shows | {"text", "odds", "prompt_tokens"}
        self.takes = dialect.takes | {"requests", "settings", "streams", "cancelling"}
        self.stated_limit, self.served = _stated_limit(server.card), server.card.get("root") or server.card.get("id")
        self.dtype, self.rounds_activations = dialect.dtype, is_coarse(dialect.weights)
        self.concurrency, self.hints, self.advice = server.options.concurrency, dialect.hints, dialect.advice
        self.spell = dialect.spell
        self.environment = {"version": version} if (version := dialect.version()) else {}
        self._prompts: dict[str, PromptIds | None] = {}
        self._lapses: list[str] = []
        self._notes: set[str] = set()

    def nearest(self, conversation: Conversation) -> Conversation:
        try:
            return self._server.nearest(conversation)
        except RequestFailed as error:
            self._note(error)
            self._server.continues = True  # To learn otherwise later would give the two sides different prompts.
            return conversation

    def shows_for(self, case: Case) -> frozenset[str]:
        return self.shows - {"input_ids"} if case.has_images and not self._dialect.shows_ids_with_images else self.shows

    def refuses_pictures(self, files: Sequence[ImageFile]) -> str | None:
        """Its message, if it fails on each of these and yet answers text."""

        def error(*parts: ImageFile) -> str | None:
            try:
                self._dialect.chat(Conversation((Message("user", (*parts, "What is this?")),)), 1)
            except RequestFailed as failure:
                return str(failure)
            return None

        errors = list(takewhile(bool, map(error, files)))
        return errors[0] if len(errors) == len(files) and not error() else None

    def show(self, point: str, query: Query) -> Any:
        try:
            if point == "prompt_odds":
                odds = self._dialect.chat(query.case.conversation(), 1, prompt_odds=True).prompt_odds
                return {at: [token.logprob for token in odds[at]] for at in query.positions if at in odds} or None
            if query.case.digest not in self._prompts:
                self._chat(query)
        except (RequestFailed, Unsupported) as error:  # That says nothing about the stage that was asked for.
            self._note(error)
            return None
        return self._prompts[query.case.digest]

    def reply(self, query: Query) -> dict[str, Any] | Record | None:
        if "cancelled" in query.variant:
            self._server.hang_up(self.body(query), "at once" in query.variant)
            return None
        try:
            completion = self._route(query)()
        except Unsupported as reason:
            return Record({"reason": str(reason)}, unavailable=True)
        except RequestFailed as error:
            if "exploring" not in query.variant:  # Many servers answer an unusual request with status 500.
                self._note(error)
            raise Failed(str(error)) from None
        odds = [(place.chosen.logprob, [token.logprob for token in place.top]) for place in completion.positions]
        return {
            "text": completion.text,
            "reasoning": completion.reasoning,
            "output_ids": completion.output_ids or None,
            "odds": odds,
            "spelt": list(map(_spelt, completion.positions)),
            "pieces": [_bytes(place.chosen).hex() for place in completion.positions],
            "steps": [_step(place) for place in completion.positions if place.top],
            "finish": completion.finish_reason,
            "reply_tokens": completion.reply_tokens,
            "letters": to_response(completion, list(query.case.row.options)).logprobs,
            "prompt_tokens": completion.prompt_tokens,
            # Some servers give this reason at the length limit too.
            "stopped": completion.finish_reason == "stop" and (completion.reply_tokens or 0) < query.max_new_tokens,
            "ran": completion.prompt if "input_ids" in query.given else None,
        }

    def close(self) -> None:
        self._server.close()

    def notes(self) -> list[str]:
        return [*self._server.concessions, *sorted(self._notes)]

    def body(self, query: Query) -> dict[str, Any]:
        return self._server.body(query.case.conversation(), query.max_new_tokens, **query.settings)

    def lapses(self) -> list[str]:
        return [*self._lapses, *self._server.outages]

    def _note(self, error: Exception) -> None:
        if isinstance(error, RequestFailed) and not error.refused:
            self._lapses.append(str(error))

    def _route(self, query: Query) -> Callable[[], Completion]:
        given, budget = query.given, query.max_new_tokens
        if query.settings or "plain API" in query.variant:
            return lambda: read_chat(self._server.complete(query.case.conversation(), budget, **query.settings))
        if "inputs_embeds" in given:
            token_ids = query.records["input_ids"][0]["token_ids"] if "input_ids" in query.records else []
            return lambda: self._dialect.from_embeds(given["inputs_embeds"], token_ids, budget)
        if "input_ids" in given:
            return lambda: self._dialect.from_ids(given["input_ids"], query.case.conversation().images, budget)
        if features := given.get("image_embeds"):
            return lambda: self._dialect.from_features(query.case.conversation(), features, budget)
        return lambda: self._chat(query)

    def _chat(self, query: Query) -> Completion:
        completion = self._dialect.chat(query.case.conversation(), query.max_new_tokens)
        self._prompts.setdefault(query.case.digest, completion.prompt)
        if completion.reasoning:
            self._notes.add(_REJOINED)
            if completion.finish_reason == "stop" and not completion.text.strip():
                self._notes.add(_NO_CONTENT)
        return completion


def _stated_limit(card: dict[str, Any]) -> int | None:
    """The most tokens in a request. llama-server gives its limit among the model's facts."""
    facts = card["meta"] if isinstance(card.get("meta"), dict) else {}
    return whole_number(card.get("max_model_len") or facts.get("n_ctx"))


def _step(place: Position) -> tuple[str, float, list[tuple[str, float]]]:
    top = [(_bytes(token).hex(), token.logprob) for token in place.top]
    return _bytes(place.chosen).hex(), place.chosen.logprob, top


def _bytes(token: Token) -> bytes:
    return token.data or encodable(token.text).encode()


def _spelt(place: Position) -> tuple[str, dict[str, float]]:
    return encodable(place.chosen.text), {encodable(token.text): token.logprob for token in reversed(place.top)}
