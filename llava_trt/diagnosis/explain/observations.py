"""What the subject was seen to do with one request."""

from dataclasses import dataclass, field

from llava_trt.diagnosis.explain.plain import Request
from llava_trt.diagnosis.recording.spelling import Spelling
from llava_trt.diagnosis.recording.survey import Answer
from llava_trt.dtypes import Array
from llava_trt.requests.cases import Case


@dataclass(frozen=True, eq=False)
class Observation:
    case: Case
    budget: int
    answer: Answer | None = None
    reply: list[int] = field(default_factory=list)
    """The reply's tokens, as far as they are known."""
    whole: bool = False
    guessed: bool = False
    """The tokens were made from the text, since the subject shows none."""
    shown: dict[str, Array] = field(default_factory=dict)

    @property
    def request(self) -> Request:
        conversation = self.case.conversation()
        turns = [
            (turn.role, [part if isinstance(part, str) else part.data for part in turn.parts])
            for turn in conversation.messages
        ]
        return Request(turns, conversation.continue_final)

    def says(self, text: str) -> bool:
        """A server that continues a turn may repeat its start, and may drop the space after it."""
        said, conversation = self.answer.text if self.answer else None, self.case.conversation()
        if said is None or not conversation.continue_final:
            return said == text
        start = "".join(part for part in conversation.messages[-1].parts if isinstance(part, str))
        return text.lstrip() in (said.lstrip(), said.removeprefix(start).lstrip())

    @property
    def stopped(self) -> bool:
        return self.whole and not self.guessed and len(self.reply) < self.budget


def observation(
    spelling: Spelling, case: Case, budget: int, answer: Answer | None, shown: dict[str, Array]
) -> Observation:
    if answer is None or answer.error:
        return Observation(case, budget, shown=shown)
    if answer.token_ids:
        return Observation(case, budget, answer, list(answer.token_ids), True, shown=shown)
    if not answer.pieces:
        return Observation(case, budget, answer, spelling.encode(answer.text)[:budget], True, True, shown)
    reply = spelling.tokens(answer.text, answer.pieces)
    return Observation(case, budget, answer, reply, len(reply) == len(answer.pieces), shown=shown)
