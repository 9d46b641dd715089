"""What the reference does with the cases. None of it depends on the engine, so all of it is kept as traces."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from llava_trt.diagnosis.explore.probes import NEW_TOKENS
from llava_trt.diagnosis.options import DiagnoseOptions
from llava_trt.diagnosis.recording import language_steps as steps
from llava_trt.diagnosis.recording.routes import Flow
from llava_trt.diagnosis.recording.sides import Side, Unavailable
from llava_trt.diagnosis.recording.survey import Answer, greedy, survey
from llava_trt.diagnosis.recording.traces import Record
from llava_trt.diagnosis.reference.checkpoint import Reference
from llava_trt.diagnosis.stages import INPUT_POINTS
from llava_trt.errors import UserError
from llava_trt.language.sampling import Sampling
from llava_trt.progress import progress
from llava_trt.requests.cases import Case, by_kind, spread
from llava_trt.wording import count, place

# A reply of one letter would hardly touch the decode path, so each is continued to this many tokens.
MIN_STEPS = 6
ROWS_PER_CONTROL = 24
CONTROLS = range(2, 9)
SHORTEST_SWEEP, BRIEF = 16, 64


@dataclass(frozen=True, eq=False)
class Passage:
    """A prompt's embeddings and some tokens to follow them, with the reference's logits."""

    case: Case
    name: str
    prompt: Record
    embeds: Record
    token_ids: list[int]
    expected: Record

    @property
    def inputs(self) -> tuple[Record, Record, list[int]]:
        return self.prompt, self.embeds, self.token_ids

    @property
    def given(self) -> dict[str, list[Record]]:
        return {"input_ids": [self.prompt], "inputs_embeds": [self.embeds]}

    @property
    def in_one_pass(self) -> dict[str, Any]:
        """The fields of a query for the prefill that gave `expected`."""
        return {"forced_ids": self.token_ids, "positions": self.expected["positions"]}

    @property
    def last(self) -> int:
        """The position whose logits choose the first token."""
        return len(self.prompt["token_ids"]) - 1

    @property
    def length(self) -> int:
        return self.last + 1 + len(self.token_ids)


def recorded_survey(
    side: Side, cases: Sequence[Case], budget_of: Callable[[Case], int], label: str
) -> dict[Case, Answer]:
    """Row by row from the traces, so that a longer --limit or an interrupted run adds only what is missing."""
    records = {case: side.recall("survey", (case, budget_of(case))) for case in cases}
    answers = {case: Answer(**record.fields) for case, record in records.items() if record}
    if any(answer.error for answer in answers.values()):
        with suppress(Unavailable):  # A limit may have been raised since, so a refused case is asked again.
            side.holder.get()
            answers = {case: answer for case, answer in answers.items() if not answer.error}
    if missing := [case for case in cases if case not in answers]:
        with side.condition(side.holder.get()) as model, progress(label, len(missing), counts=True) as advance:
            for budget, same in groupby(missing, budget_of):
                group = list(same)
                for case, answer in zip(group, survey(model, group, budget), strict=True):
                    answers[case] = answer
                    if not answer.crashed:
                        side.remember("survey", (case, budget), answer.model_dump())
                    advance(1)
    return {case: answers[case] for case in cases}


def probe_answers(side: Side, cases: Sequence[Case]) -> dict[Case, Answer]:
    """Empty if the reference would have to run, and cannot."""
    try:
        return recorded_survey(side, cases, lambda _: NEW_TOKENS, "Recording the reference's replies to the probes")
    except Unavailable:
        return {}


class Baseline:
    def __init__(self, reference: Reference, cases: Sequence[Case], options: DiagnoseOptions, limit: int) -> None:
        """`limit` is the most tokens that the engine holds. The reference's replies are cut to it as well."""
        self.side, self.profile, self.limit = reference.side, reference.profile, limit
        self._budgets: dict[Case, int] = {}
        self._max_new_tokens = options.max_new_tokens
        self.answers = self.survey(self.side, cases, "Recording the reference's answers")
        room = {case: limit - (said.prompt_tokens or 0) for case, said in self.answers.items() if not said.error}
        self.cases = [case for case in room if room[case] > 0]
        """Those that the reference answers and the engine has room for."""
        self.too_long = [case for case in room if room[case] <= 0]
        if not self.cases:
            reason = (self.answers[cases[0]].error or "").partition(": ")[2]
            too_long = f"No prompt fits in the engine's {limit} tokens. Use --no-tiling, or raise --max-seq-len."
            raise UserError(too_long if room else f"The reference cannot answer: {reason}.")
        cut = [case for case in self.cases if len(self.answers[case].token_ids) > room[case]]
        self._budgets |= {case: room[case] for case in cut}
        self.answers |= self.survey(self.side, cut, "Recording replies cut to the engine's limit")
        wanted = options.controls or min(max(len(self.cases) // ROWS_PER_CONTROL, CONTROLS[0]), CONTROLS[-1])
        self.controls = self.sample(wanted)
        self._passages: dict[Flow, Passage] = {}

    def sample(self, size: int) -> list[Case]:
        """The longest prompt and an even spread of the others, with more of a kind that would be too rare."""
        longest = max(self.cases, key=lambda case: self.answers[case].prompt_tokens or 0)
        chosen = [longest, *spread([case for case in self.cases if case is not longest], size - 1)]
        for kind in by_kind(self.cases):
            others = [case for case in kind if case not in chosen]
            chosen += spread(others, max(max(size // 4, 1) - len(kind) + len(others), 0))
        return chosen

    def budget(self, case: Case) -> int:
        return self._budgets.get(case) or case.max_new_tokens or self._max_new_tokens

    def sampling(self, case: Case, settings: Sampling | None = None) -> Sampling:
        return greedy(settings or self.profile.sampling, self.budget(case))

    def survey(self, side: Side, cases: Sequence[Case], label: str) -> dict[Case, Answer]:
        return recorded_survey(side, cases, self.budget, label)

    def follow(self, cases: Sequence[Case], visible: Collection[str]) -> list[Flow]:
        """The reference's values at the visible points, for those of the cases that it can supply."""
        flows = []
        with progress(
            f"Tracing {count(len(cases), 'prompt')} through the reference", len(cases), counts=True
        ) as advance:
            for case in cases:
                flow = Flow(case, self.side)
                flow.at(point for point in INPUT_POINTS if point in visible)
                if flow.prompt.ok and flow.embeds.ok and self.passage(flow).expected.ok:
                    flows.append(flow)
                advance(1)
        return flows

    def error_in(self, case: Case) -> str | None:
        """Why `follow` left the case out."""
        flow = Flow(case, self.side)
        return flow.error or self.passage(flow).expected.error

    def reply(self, flow: Flow) -> Record:
        """Its passage holds the logits for each of its tokens, so that it need not be written again."""
        passage, token_ids = self.passage(flow), list(self.answers[flow.case].token_ids)
        first = list(passage.expected["positions"]).index(passage.last)
        logits = passage.expected["logits"][first : first + len(token_ids)]
        return Record(
            {"token_ids": token_ids, "logits": logits, "positions": range(passage.last, passage.last + len(logits))}
        )

    def brief(self, flow: Flow) -> Passage:
        """For a check that any input will serve. Another model's masks may fit only the whole prompt."""
        if (passage := self.passage(flow)).length <= 2 * BRIEF or not self.profile.facts.described:
            return passage
        cut = self.side.run(steps.stretch, flow.prompt, flow.embeds, BRIEF)
        brief = self._passage(flow.case, f"a prompt of {BRIEF} tokens", cut, cut, self._filler())
        return brief if brief.expected.ok else passage

    def passage(self, flow: Flow) -> Passage:
        if flow not in self._passages:
            case = flow.case
            token_ids = list(self.answers[case].token_ids)
            if len(token_ids) < MIN_STEPS:
                token_ids = [*token_ids[:-1], *self._filler()][:MIN_STEPS]
            room = self.limit - len(flow.prompt["token_ids"])
            self._passages[flow] = self._passage(case, place(case.index), flow.prompt, flow.embeds, token_ids[:room])
        return self._passages[flow]

    def sweep(self, flow: Flow) -> list[Passage]:
        """Prompts that end just short of each power of two, so that decoding crosses it, and one at the limit."""
        limit = min(self.limit, self.profile.max_positions)
        powers = [2**exponent - MIN_STEPS // 2 for exponent in range(limit.bit_length())]
        longest = limit - MIN_STEPS
        lengths = [length for length in powers if SHORTEST_SWEEP - MIN_STEPS < length < longest] + [longest]
        passages = []
        with progress("Recording the reference at each length", sum(lengths)) as advance:
            for length in (length for length in lengths if length > 0):
                stretched = self.side.run(steps.stretch, flow.prompt, flow.embeds, length)
                name = f"a prompt of {length} tokens"
                passages.append(self._passage(flow.case, name, stretched, stretched, self._filler()))
                advance(length)
        return [passage for passage in passages if passage.expected.ok]

    def _passage(self, case: Case, name: str, prompt: Record, embeds: Record, token_ids: list[int]) -> Passage:
        return Passage(
            case, name, prompt, embeds, token_ids, self.side.run(steps.prefill_path, prompt, embeds, token_ids)
        )

    def _filler(self) -> list[int]:
        return list(self.side.sure(steps.filler, MIN_STEPS)["token_ids"])
