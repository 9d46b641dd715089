"""What the diagnosis asks of an engine. Our engines, servers, dumps and plug-ins all answer in this one way."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from llava_trt.client.server import TOP_LOGPROBS, chat_body
from llava_trt.diagnosis.stages import INPUT_POINTS
from llava_trt.errors import UserError

if TYPE_CHECKING:
    from llava_trt.diagnosis.recording.traces import Record
    from llava_trt.diagnosis.reference.checkpoint import Reference
    from llava_trt.language.sampling import Sampling
    from llava_trt.prompt.conversation import Conversation
    from llava_trt.requests.cases import Case

REPLY_VALUES = ("text", "output_ids", "logits", "odds", "prompt_tokens")
INNER_VALUES = ("tower_layers", "decoder_layers", "prompt_logits", "prompt_odds")
SHOWABLE = frozenset({*INPUT_POINTS, *REPLY_VALUES, *INNER_VALUES, "pipeline"})
_OUR_OWN = ("sampling", "streams", "cancelling")
TAKEABLE = frozenset({*INPUT_POINTS, "requests", "forced_ids", "output_ids", "settings", *_OUR_OWN})


@dataclass(frozen=True)
class Query:
    """Public: `index`, `messages`, `images`, `raw`, `given`, `max_new_tokens`, `forced_ids`, `positions` and
    `settings`."""

    case: "Case"
    given: Mapping[str, Any] = field(default_factory=dict)
    """The reference's values, by point, to use in place of the subject's own."""
    max_new_tokens: int = 1
    forced_ids: Sequence[int] = ()
    """The tokens of the reply. A subject that takes `forced_ids` emits these; any other emits as many of its own."""
    positions: Sequence[int] = ()
    """Where `prompt_logits`, `prompt_odds` and `decoder_layers` are wanted, in the prompt followed by `forced_ids`."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """For a subject that takes `settings`: sampling settings and `stop`, as an OpenAI request names them."""
    records: Mapping[str, Sequence["Record"]] = field(default_factory=dict)
    """What is given, as it is stored."""
    sampling: "Sampling | None" = None
    """Settings to use in place of the subject's own."""
    variant: frozenset[str] = frozenset()
    """Of `again`, `uncast`, `resampled`, `plain attention`, `exploring`, `plain API`, `cancelled` and `at once`."""

    @property
    def index(self) -> int | str:
        return self.case.index

    @property
    def messages(self) -> list[dict[str, Any]]:
        """As a chat template takes them. A last message from the assistant is the start of the reply."""

        def part(value: object) -> dict[str, str]:
            return {"type": "text", "text": value} if isinstance(value, str) else {"type": "image"}

        turns = self.case.conversation().messages
        return [{"role": turn.role, "content": list(map(part, turn.parts))} for turn in turns]

    @property
    def images(self) -> list[bytes]:
        """Each image's file, in order."""
        return [file.data for file in self.case.conversation().images]

    @property
    def raw(self) -> bool:
        """The messages' parts are the whole prompt, and no chat template applies."""
        return self.case.conversation().raw


class Subject:
    """An engine under diagnosis. Say what it `shows` and `takes`, and write `show` and `reply`.

    docs/plug-ins.md gives each value's shape. Raise `UserError` for a mistake in the set-up. Any other failure is
    reported as the engine's.
    """

    options: ClassVar[frozenset[str]] = frozenset()
    """The keywords of `diagnose` that the constructor takes, after the name."""
    name: str = "the engine"
    label: str = "an engine"
    """What kind of engine it is, in a few words."""
    shows: frozenset[str] = frozenset({"text"})
    takes: frozenset[str] = frozenset({"requests"})
    dtype: str | None = None
    """What its language model computes in, which sets the noise floor. With None, its numbers have to show it."""
    vision_dtype: str | None = None
    embeds_dtype: str | None = None
    rounds_activations: bool = False
    """It rounds activations to 8 bits, as most quantised engines do."""
    max_seq_len: int | None = None
    concurrency: int = 1
    """How many requests it may be sent at once, each from a thread."""
    advice: Mapping[str, str] = {}
    """For a stage, what to change, in this engine's own terms."""
    hints: Mapping[str, str] = {}
    """What would enable a missing ability, under a key such as "takes inputs_embeds"."""
    environment: Mapping[str, str] = {}
    """Library versions, for the report."""

    @classmethod
    def recognises(cls, name: str) -> bool:
        """Whether `diagnose NAME` means this kind of subject."""
        return False

    def __init__(self, name: str | os.PathLike[str] = "the engine") -> None:
        self.name = os.fspath(name)

    def show(self, point: str, query: Query) -> Any:
        """Its value at a point, from `query.given` where that has one. None if it has none for this query."""
        return None

    def reply(self, query: Query) -> Any:
        """A greedy reply, alone and uncached: a dict of those of `REPLY_VALUES` that it shows, or None as above."""
        return None

    def replies(self, queries: Iterable[Query]) -> Iterator[Any]:
        """As `reply`, in order, but as it runs in use: batched, and with its caches on. A failure is yielded."""

        def attempt(query: Query) -> Any:
            try:
                return self.reply(query)
            except Exception as error:
                return error

        if self.concurrency == 1:
            yield from map(attempt, queries)
            return
        pool = ThreadPoolExecutor(self.concurrency)
        try:
            yield from pool.map(attempt, queries)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def close(self) -> None:
        """Free what it holds."""

    def notes(self) -> list[str]:
        """Sentences on how it had to be asked."""
        return []

    def gaps(self) -> list[str]:
        """What cannot be checked of it, beyond what follows from `shows` and `takes`."""
        return []

    # The rest is for the subjects that come with llava-trt.

    holds_replies: ClassVar[bool] = False
    """It is a log of replies that were already given."""
    raw_prompts: bool = True
    """It takes prompts that skip the chat template."""
    places_features: bool = False
    """Given `image_embeds`, it makes the tokens and positions that go with them."""
    runs_alone: bool = False
    """It is run with no batches and no caches, so nothing may be said of those."""

    @classmethod
    def checkpoint_in(cls, name: str) -> str | None:
        """The checkpoint that it runs, if its name says."""
        return None

    def lapses(self) -> list[str]:
        """Why requests failed that it did not refuse, as when it was down."""
        return []

    def body(self, query: Query) -> dict[str, Any]:
        """The query as an OpenAI chat request."""
        return {
            "max_tokens": query.max_new_tokens,
            **chat_body(query.case.conversation(), TOP_LOGPROBS, query.settings),
        }

    def own_cases(self, reference: "Reference") -> "list[Case]":
        """The requests that it has answers to, if it takes no others."""
        return []

    def shows_for(self, case: "Case") -> frozenset[str]:
        """Those of `shows` that it has for this request."""
        return frozenset(self.shows)

    def nearest(self, conversation: "Conversation") -> "Conversation":
        """The nearest request that it takes. The reference gets that one too."""
        return conversation


def check_abilities(subject: Subject) -> None:
    for verb, known in (("shows", SHOWABLE), ("takes", TAKEABLE)):
        if unknown := sorted(set(getattr(subject, verb)) - known):
            choices = ", ".join(sorted(known - {"pipeline", *_OUR_OWN}))
            raise UserError(f"The subject says that it {verb} {unknown[0]!r}. Choose from: {choices}.")
