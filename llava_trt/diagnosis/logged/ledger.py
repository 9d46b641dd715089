"""All that is kept of a log: tallies of the whole and of groups of requests, and the worst few replies."""

import hashlib
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from llava_trt.diagnosis.logged.replaying import Replay
from llava_trt.diagnosis.logged.tally import Tally
from llava_trt.diagnosis.logged.weighing import Weighed
from llava_trt.diagnosis.measurements import Deviant
from llava_trt.wording import quoted

PICTURES, NO_TEMPERATURE, BEAMS = "a picture", "no temperature", "beams by default"
MOST_GROUPS, _WORST, _QUESTION_CHARACTERS = 64, 8, 2000
_MARKS = 2**26


class Ledger:
    def __init__(self) -> None:
        self.sure = Tally()
        """Of the replies whose settings are known."""
        self.groups = defaultdict[str, Tally](Tally)
        """Of those too, by what follows "requests with"."""
        self.assumed = defaultdict[str, Tally](Tally)
        """Of the others, by what had to be assumed."""
        self.as_greedy = Tally()
        """Of those with no temperature, once more."""
        self.pictured, self.pictured_as_greedy = Tally(), Tally()
        """Of all that have a picture, whatever had to be assumed."""
        self.totals = Counter[str]()
        self.other_prompt = ""
        """A sentence on the first prompt whose tokens are not the reference's."""
        self.gross: Deviant | None = None
        self.furthest: tuple[float, Deviant] | None = None
        """The worst of those with a temperature. Any other may only be far from what was assumed."""
        self.worst: list[tuple[float, Deviant]] = []
        self._marks = np.zeros(_MARKS // 8, np.uint8)

    def is_new(self, *key: Any) -> bool:
        """In fixed memory. Of a million keys, about one in a hundred is wrongly taken for a repeat."""
        byte, bit = divmod(int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:8]) % _MARKS, 8)
        seen = self._marks[byte] & 1 << bit
        self._marks[byte] |= 1 << bit
        return not seen

    def add(self, replay: Replay, weighed: Weighed, assumption: str) -> None:
        exchange = replay.exchange
        question = exchange.case.row.question if exchange.case else replay.model.tokenizer.decode(replay.prompt)
        deviant = Deviant(index=exchange.index, question=question[-_QUESTION_CHARACTERS:], evidence=weighed.evidence)
        if weighed.evidence:
            self.worst = sorted([*self.worst, (weighed.tally.deviation, deviant)], key=lambda one: -one[0])[:_WORST]
        if assumption != NO_TEMPERATURE:
            self.gross = self.gross or (deviant if weighed.gross else None)
            if weighed.evidence and (not self.furthest or weighed.tally.deviation > self.furthest[0]):
                self.furthest = (weighed.tally.deviation, deviant)
        if exchange.case and exchange.case.has_images:
            self.pictured += weighed.tally
        if assumption:
            self.assumed[assumption] += weighed.tally
            return
        self.sure += weighed.tally
        for group in _groups(replay):
            if group in self.groups or len(self.groups) < MOST_GROUPS or group == PICTURES:
                self.groups[group] += weighed.tally

    def compare_prompt(self, replay: Replay) -> None:
        own, reply, row = replay.own_prompt, replay.exchange.reply, replay.exchange.index
        if own and reply.prompt_ids:
            self.totals["prompts"] += 1
            if own != replay.prompt:
                at = next(
                    (at for at, two in enumerate(zip(own, replay.prompt, strict=False)) if two[0] != two[1]), None
                )
                at = min(len(own), len(replay.prompt)) if at is None else at
                ours, theirs = (
                    quoted(replay.model.tokenizer.decode(ids[at : at + 8], skip_special_tokens=False))
                    for ids in (own, replay.prompt)
                )
                first = f"From token {at:,} of row {row}, the log has {theirs} and transformers {ours}."
                self.other_prompt = self.other_prompt if self.totals["other prompts"] else first
                self.totals["other prompts"] += 1
        elif reply.prompt_tokens and reply.prompt_tokens != len(replay.prompt):
            self.totals["other lengths"] += 1
            first = f"Row {row} counts {reply.prompt_tokens:,}, and transformers {len(replay.prompt):,}."
            self.other_prompt = self.other_prompt or first


def _groups(replay: Replay) -> list[str]:
    case, sampling, model = replay.exchange.case, replay.sampling, replay.exchange.model
    turns = case.conversation().messages if case else ()
    marks = {
        PICTURES: case and case.has_images,
        "a system turn": any(turn.role == "system" for turn in turns),
        "several turns": sum(turn.role == "user" for turn in turns) > 1,
        "characters beyond ASCII": case and not case.row.question.isascii(),
        "top_p, top_k or min_p": sampling.top_p < 1 or sampling.top_k or sampling.min_p,
        "a penalty": sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty,
        **{f"a prompt of over {size:,} tokens": len(replay.prompt) > size for size in (256, 1024, 4096, 16384)},
        f"temperature {sampling.temperature:.1f}": True,
        f"the model {quoted(model)}": model,
    }
    return [name for name, applies in marks.items() if applies]
