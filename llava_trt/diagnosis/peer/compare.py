"""All that both engines show, stage by stage."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from llava_trt.diagnosis.checks.token_edits import Edit, edits, in_words
from llava_trt.diagnosis.checks.worth import worth
from llava_trt.diagnosis.explore.rules import contrast
from llava_trt.diagnosis.measurements import Finding, Measurements, Swap
from llava_trt.diagnosis.peer import naming
from llava_trt.diagnosis.peer.answers import Pairs, differs
from llava_trt.diagnosis.peer.party import Party
from llava_trt.diagnosis.peer.prompts import marked, side_by_side
from llava_trt.diagnosis.peer.replies import Pair
from llava_trt.diagnosis.recording.survey import Answer
from llava_trt.diagnosis.stages import IMAGE_STAGES, LANGUAGE_STAGES, Span, Stage, in_order
from llava_trt.numerics.floor import FAULT_MULTIPLE, NOISE_MULTIPLE, NoiseFloor, least_seen, typical
from llava_trt.requests.cases import Case, by_kind, spread
from llava_trt.wording import count, number, place

ASKED_AGAIN, MOST_SWAPPED = 4, 128


class Comparison:
    def __init__(self, reference: Party, engine: Party, floor: NoiseFloor, found: Measurements) -> None:
        self._reference, self._engine, self._floor, self._found = reference, engine, floor, found
        self._token_ids: dict[Case, tuple[list[int], list[int]]] = {}
        self.multiples: list[float] = []
        """Of every request whose odds were compared."""

    def run(self, probes: Pairs, rows: Pairs) -> None:
        """The probes are short texts of our own, each asked alone."""
        both = {**probes, **rows}
        other_prompts = self._prompts(both)
        fair = {case: pair for case, pair in both.items() if case not in other_prompts}
        fair |= self._with_same_tokens(other_prompts, both, rows)
        if left := len(both) - len(fair):
            self._found.skip(f"the odds of {count(left, 'prompt')}, as the two sides' prompts differ")
        agreeing = self._odds(
            {case: fair[case] for case in probes if case in fair}, {case: fair[case] for case in rows if case in fair}
        )
        self._choices(agreeing)
        self._texts(fair)

    def _prompts(self, pairs: Pairs) -> list[Case]:
        found = self._found
        for case in pairs:
            if (theirs := self._reference.prompt(case)) and (own := self._engine.prompt(case)):
                self._token_ids[case] = side_by_side(case, theirs, own)
        changes = {case: made for case, ids in self._token_ids.items() if (made := edits(*ids, text_only=True))}
        moved = [case for case, (wanted, got) in self._token_ids.items() if wanted != got and case not in changes]
        counts = {case: (pair.got.prompt_tokens, pair.wanted.prompt_tokens) for case, pair in pairs.items()}
        miscounted = [case for case, two in counts.items() if all(two) and two[0] != two[1] and case not in changes]
        if changes:
            self._spell_out(changes)
        elif self._token_ids:
            found.add("prompt", "token ids", f"The tokens of {count(len(self._token_ids), 'prompt')} agree.", error=0)
        else:
            found.skip("the prompts' tokens, which both sides would have to show")
        for kind in by_kind(list(dict.fromkeys([*miscounted, *moved]))):
            (got, wanted), case = counts[kind[0]], kind[0]
            evidence = (
                f"For {place(case.index)}, the engine counts {got} prompt tokens where the reference has {wanted}."
            )
            if got == wanted:
                evidence = f"For {place(case.index)}, the picture stands elsewhere among the tokens."
            span: Span = ("image", "preprocess", "prompt") if case.has_images and got != wanted else ("prompt",)
            found.add(span[len(span) // 2], "token counts", evidence, error=len(kind), span=span)
        return list(dict.fromkeys([*changes, *miscounted, *moved]))

    def _spell_out(self, changes: dict[Case, list[Edit]]) -> None:
        def spell(token_ids: Sequence[int]) -> list[Any]:
            spelt = (
                self._engine.spell(one) or self._reference.spell(one) if one >= 0 else "<image>" for one in token_ids
            )
            return [text or token for text, token in zip(spelt, token_ids, strict=True)]

        case = max(changes, key=lambda case: (len(changes[case]), case.index != "probe"))
        evidence = f"The tokens differ in {len(changes)} of {count(len(self._token_ids), 'prompt')}. "
        evidence += f"For {place(case.index)}, the engine {in_words(changes[case], spell, spell)}."
        self._found.add("prompt", "token ids", evidence, error=len(changes))
        first, *others = ({(edit.wanted, edit.got) for edit in found} for found in changes.values())
        if common := [
            edit for edit in next(iter(changes.values())) if all((edit.wanted, edit.got) in one for one in others)
        ]:
            holds = [one == first for one in (first, *others)]
            fix = f"Give both sides the same chat template. {self._found.advice.get('prompt', '')}".strip()
            naming.name(self._found, "prompt-tokens", "prompt", in_words(common, spell, spell), fix, holds)

    def _with_same_tokens(self, cases: Sequence[Case], pairs: Pairs, rows: Pairs) -> dict[Case, Pair]:
        """The engine is given the reference's tokens, or else the reference the engine's."""
        flipped = [case for case in cases if case in rows and differs(case, rows[case])]
        others = spread([case for case in cases if case not in flipped], 4 * ASKED_AGAIN)
        forwards, swapped = self._engine.can("takes", "input_ids"), dict[Case, Pair]()
        taker, giver = (self._engine, self._reference) if forwards else (self._reference, self._engine)
        for case in (case for case in [*spread(flipped, MOST_SWAPPED), *others] if case in self._token_ids):
            own, theirs = taker.prompt(case), giver.prompt(case)
            assert own
            assert theirs
            token_ids, (other, before) = marked(case, theirs, own), pairs[case] if forwards else pairs[case][::-1]
            reply = taker.given(case, "input_ids", token_ids)
            if not (reply and token_ids and reply.prompt_tokens == len(token_ids)):
                continue
            if len(swapped) < ASKED_AGAIN:  # The control: its own tokens, by that route, must give its own reply.
                control = taker.given(case, "input_ids", marked(case, own, theirs))
                if not (control and self._is_alike(Pair(before, control))):
                    self._found.skip("what the prompt costs, as the route for token ids gives other replies")
                    return {}
            swapped[case] = Pair(other, reply) if forwards else Pair(reply, other)
        if tried := [case for case in flipped if case in swapped]:
            alike = [case.index for case in tried if not differs(case, swapped[case])]
            if forwards:
                self._credit("prompt", alike, len(tried))
            else:
                self._found.reproduced["prompt"] = alike
        return swapped

    def _odds(self, probes: Pairs, rows: Pairs) -> dict[Case, Pair]:
        """Gives the requests whose odds agree."""
        found, both = self._found, {**probes, **rows}
        gaps = {case: gap for case, pair in both.items() if (gap := pair.gap) is not None}
        if not gaps:
            found.skip("log-probabilities, which both sides would have to give")
            return {}
        if bare := sum(case not in gaps and bool(pair.wanted.text) for case, pair in rows.items()):
            found.skip(f"the odds of {count(bare, 'prompt')} that came without log-probabilities", essential=True)
        self.multiples = [gap / self._floor.value for gap in gaps.values()]
        texts = {case: both[case] for case in gaps if not case.has_images}
        pictures = {case: both[case] for case in gaps if case.has_images}
        if texts and self._judge("With no picture", texts, "language", self._within_text(texts), probes).is_fault:
            if pictures:
                found.skip("the image stages, whose effect cannot be told from the difference that was found")
        elif pictures:
            self._judge("With a picture", pictures, "preprocess", self._within_pictures(pictures, bool(texts)), probes)
        shared = [Answer(top=[[odds for _, odds in one.top] for one, _ in both[case].steps]) for case in gaps]
        found.evidence = worth(shared, least_seen(self.multiples) * self._floor.value)
        return {case: both[case] for case, gap in gaps.items() if gap <= NOISE_MULTIPLE * self._floor.value}

    def _judge(self, opening: str, pairs: Pairs, likeliest: Stage, span: Span, probes: Pairs) -> Finding:
        floor, gaps = self._floor, {case: pair.gap or 0 for case, pair in pairs.items()}
        error, tokens = typical(list(gaps.values())), sum(len(pair.steps) for pair in pairs.values())
        evidence = (
            f"{opening}, the likeliest logits lie {number(error)} from the reference's over {count(tokens, 'token')}"
        )
        evidence += f" (rounding gives {number(floor.value)})."
        multiples, worst = [gap / floor.value for gap in gaps.values()], (max(gaps.values()), floor)
        if floor.judge_multiples(multiples, worst) == "noise":
            span = LANGUAGE_STAGES if likeliest == "language" else ("vision", "projector", "splice")
        elif self._agrees_alone(sorted(gaps, key=gaps.__getitem__)[-ASKED_AGAIN:], pairs, probes):
            span, evidence = ("batching",), f"{evidence} Asked alone, the worst of those prompts agree."
        stage = likeliest if likeliest in span else span[0]
        judged = {"error": error, "floor": floor, "multiples": multiples, "worst_row": worst}
        finding = self._found.add(stage, "likeliest logits", evidence, span=span, **judged)
        if finding.is_fault and span == ("language",):  # It is all that lies between the same tokens and the reply.
            flipped = [case for case, pair in pairs.items() if case not in probes and differs(case, pair)]
            own = [case.index for case in flipped if self._token_ids[case][0] == self._token_ids[case][1]]
            self._credit(stage, own, len(flipped))
        return finding

    def _agrees_alone(self, cases: Sequence[Case], pairs: Pairs, probes: Pairs) -> bool:
        worst = [case for case in cases if (pairs[case].gap or 0) > NOISE_MULTIPLE * self._floor.value]
        again = ((pairs[case].wanted, case not in probes and self._engine.alone(case).reply) for case in worst)
        return bool(worst) and all(reply and self._is_alike(Pair(wanted, reply)) for wanted, reply in again)

    def _within_text(self, pairs: Pairs) -> Span:
        firsts = [Pair(*(reply._replace(steps=reply.steps[:1]) for reply in pair)).gap or 0 for pair in pairs.values()]
        worst = sorted(pairs.values(), key=lambda pair: pair.gap or 0)[-ASKED_AGAIN:]
        if self._floor.judge(max(firsts)) == "noise" and FAULT_MULTIPLE * max(firsts) < (worst[-1].gap or 0):
            return ("language", "decode", "sampling")
        unseen: Span = () if all(case in self._token_ids for case in pairs) else ("prompt",)
        reshaped = np.median([pair.reshaping() for pair in worst]) > self._floor.value
        return in_order([*unseen, "language", *(() if reshaped else ["sampling"])])

    def _within_pictures(self, pairs: Pairs, text_agrees: bool) -> Span:
        """Given the reference's embeddings, the engine shows on which side of them the difference lies."""
        before: Span = (
            *IMAGE_STAGES,
            "splice",
            *(() if all(case in self._token_ids for case in pairs) else ["prompt"]),
        )
        worst = [
            case for case in sorted(pairs, key=lambda case: pairs[case].gap or 0) if not self._is_alike(pairs[case])
        ]
        if worst and self._reference.can("shows", "inputs_embeds"):
            given = [self._engine.given(case, "inputs_embeds", self._reference.embeddings(case)) for case in worst[-2:]]
            if all(
                reply and self._is_alike(Pair(pairs[case].wanted, reply))
                for case, reply in zip(worst[-2:], given, strict=True)
            ):
                self._found.note("Given the reference's embeddings, the engine gives the reference's odds.")
                return in_order(before)
        return in_order([*before, "language", "prefill", *(() if text_agrees else ["decode", "sampling"])])

    def _choices(self, agreeing: dict[Case, Pair]) -> None:
        tie = 2 * NOISE_MULTIPLE * self._floor.value
        apart = {case: max(pair.leads) for case, pair in agreeing.items() if pair.leads and max(pair.leads) > tie}
        apart = {case: lead for case, lead in apart.items() if lead < np.inf}
        if apart:
            evidence = f"In {count(len(apart), 'reply', 'replies')} the odds agree, and yet the two choose tokens that "
            evidence += f"lie up to {number(max(apart.values()))} apart in their logits."
            evidence += " That count includes requests of our own." * any(case.index == "probe" for case in apart)
            judged = {"error": max(apart.values()), "floor": NoiseFloor(tie / NOISE_MULTIPLE, 0)}
            multiples = [NOISE_MULTIPLE * lead / tie for lead in apart.values()]
            if self._found.add("sampling", "choices", evidence, multiples=multiples, **judged).is_fault:
                flipped = [case.index for case in apart if case.index != "probe" and differs(case, agreeing[case])]
                self._credit("sampling", flipped, len(flipped))
                naming.name_penalty(self._found, agreeing, tie)
        elif agreeing:
            self._found.add(
                "sampling", "choices", "Where the odds agree, so do the tokens, up to close calls.", error=0
            )

    def _texts(self, pairs: Pairs) -> None:
        same = {case: pair for case, pair in pairs.items() if pair.same_tokens}
        if other := {case: pair for case, pair in same.items() if pair.wanted.text != pair.got.text}:
            wanted, got = next(iter(other.values()))
            evidence = f"For the same tokens, the engine says {contrast(got.text, wanted.text)}."
            self._found.add("detokenize", "texts", evidence, error=len(other))
            flipped = [case.index for case, pair in other.items() if case.index != "probe" and differs(case, pair)]
            self._credit("detokenize", flipped, len(flipped))
            naming.name_text(self._found, list(same.values()))
        elif same:
            self._found.add("detokenize", "texts", "The same tokens give the same text.", error=0)

    def _is_alike(self, pair: Pair) -> bool:
        gap = pair.gap
        return pair.wanted.text == pair.got.text if gap is None else self._floor.judge(gap) == "noise"

    def _credit(self, stage: Stage, restored: list[Any], tried: int) -> None:
        if tried:
            self._found.restored[stage] = restored
            self._found.swaps[stage] = Swap(flips=tried, agreeing=0, broken=[])
