"""The stages that a subject hides, told apart by replaying its replies to requests of our choosing.

A request that drifts puts every stage that it passes through under suspicion. Only another request that agrees, and
that passes through a stage in the same way, clears that stage.
"""

import math
from collections.abc import Iterable, Sequence

from llava_trt.diagnosis.checks import decoding, prompts
from llava_trt.diagnosis.checks.needs import check
from llava_trt.diagnosis.checks.replays import OTHER_PROMPT, Replays
from llava_trt.diagnosis.checks.route import with_features
from llava_trt.diagnosis.checks.study import Study
from llava_trt.diagnosis.checks.worth import seen_in_replies, worth
from llava_trt.diagnosis.explore import pictures, probes
from llava_trt.diagnosis.measurements import CHOSEN_TOKENS, blames
from llava_trt.diagnosis.recording import language_steps
from llava_trt.diagnosis.recording.distances import logit_gap, own_gap
from llava_trt.diagnosis.recording.routes import Flow
from llava_trt.diagnosis.recording.survey import Answer, top_logprobs
from llava_trt.diagnosis.reference.baseline import probe_answers
from llava_trt.diagnosis.stages import IMAGE_STAGES, LANGUAGE_STAGES, Span, Stage, in_order, span_of
from llava_trt.numerics.floor import FAULT_MULTIPLE, least_seen
from llava_trt.requests.cases import Case, spread
from llava_trt.vision.pixels import ImageFile
from llava_trt.wording import count

ROWS, MOST_ROWS = 4, 24
REPLY_TOKENS, TOKENS_PER_GROUP = 32, 100
"""Without odds, a token shows a fault only by chance, so it takes many."""
COARSEST = 0.5
"""Uncalibrated 4-bit weights cause about this KL. Evidence that would miss them is no pass."""
# A server may report its odds after penalties, so a sampler's fault can look like the model's.
_DECODER: tuple[Stage, ...] = (*LANGUAGE_STAGES, "sampling")
_TEXT: tuple[Stage, ...] = ("prompt", "encoder", "splice", *_DECODER)
_BEFORE_SPLICE: tuple[Stage, ...] = (*IMAGE_STAGES, "batching")
_IMAGE: tuple[Stage, ...] = (*_BEFORE_SPLICE, *_TEXT)


@check("the logits", "shows odds", "takes requests", unless="shows logits")
def odds(study: Study) -> None:
    answered = [answer for answer in study.answers.values() if not answer.error]
    if not (has_odds := any(answer.top for answer in answered)):
        study.found.skip("log-probabilities, which the engine did not give")
    elif bare := sum(not answer.top for answer in answered):
        study.found.skip(f"the logits of {count(bare, 'prompt')} that came without log-probabilities", essential=True)
    _Ladder(study, has_odds).run()


class _Ladder:
    def __init__(self, study: Study, has_odds: bool) -> None:
        self._study, self._found, self._has_odds = study, study.found, has_odds
        self._flat: Replays | None = None
        followed = [flow.case for flow in study.flows]
        self._rows = list(dict.fromkeys([*followed[:ROWS], *followed[-ROWS:], *spread(study.flipped, ROWS)]))
        self._answered = [case for case, answer in study.answers.items() if not answer.error]
        self._rows = [case for case in self._rows if case in self._answered]

    def run(self) -> None:
        study, reads_images = self._study, self._study.reference.profile.reads_images
        self._given = given = self._with_embeddings()
        if given.judgement:
            self._add(given, "language", _DECODER if given.judgement != "noise" else LANGUAGE_STAGES)
        if given.judgement == "fault":
            return self._hidden("further faults before the language model")
        self._text = text = self._probe("With no image", None)
        if self._fails(text, "language", self._within_text(text)):
            return self._hidden("further faults in the image stages") if reads_images else None
        groups = [text]
        if reads_images:
            if any(check.name in (decoding.IGNORED, decoding.STALE) for check in decoding.image_files(study)):
                return self._hidden("further faults in the image stages")
            groups.append(flat := self._probe("With a plain square", pictures.flat()))
            self._flat = flat
            if self._fails(flat, "vision", self._within_images(flat)):
                return None
            groups.append(drawing := self._probe("With a drawing", pictures.plain()))
            if self._fails(drawing, "preprocess", self._within_drawing(drawing, flat)):
                return None
            if study.floors.precision.is_narrow and self._has_odds:
                [picture] = probes.fine_detail(study.reference.profile.tile_size).case(0).conversation().images
                groups.append(specks := self._probe("With fine detail", picture))
                if self._fails(specks, "preprocess", self._within_drawing(specks, flat)):
                    return None
        groups.append(rows := self._on_rows())
        if not self._fails_on_rows(rows) and all(group.judgement == "noise" for group in groups):
            self._passed(groups)
        return (
            study.found.skip("logits beyond the likeliest few, which the engine does not show")
            if self._has_odds
            else None
        )

    def _passed(self, groups: Sequence[Replays]) -> None:
        """Its worth is that of the requests which pass through every stage."""
        if self._has_odds:
            self._add(rows := groups[-1], "language", ("encoder", *LANGUAGE_STAGES))
            seen, scored = least_seen(rows.multiples) * rows.floor.value, [one.scored for one in rows.replays]
            self._found.evidence = worth(scored, seen)
        else:
            replays = [one for group in groups for one in group.replays]
            scored = [one.scored for one in replays if one.case.has_images] or [one.scored for one in replays]
            least = seen_in_replies(scored, max(group.floor.value for group in groups))
            self._found.evidence = worth(scored, least, has_odds=False)
            if (self._found.evidence.sensitivity or math.inf) > COARSEST:
                self._found.skip("the odds, of which these few tokens say too little", essential=True)
        compared = {one.case: one.scored for group in groups for one in group.replays}
        compared |= {case: self._study.baseline.answers[case] for case in self._answered if self._same_text(case)}
        self._found.evidence.requests = len(compared)
        self._found.evidence.tokens = sum(len(answer.top) for answer in compared.values())

    def _fails(self, group: Replays, likeliest: Stage, suspects: Iterable[Stage]) -> bool:
        """Whether the later groups would tell nothing. `suspects` is read only if this one drifts."""
        if group.obstacle == OTHER_PROMPT and group.judgement is None and self._prompt_is_blamed():
            self._hidden(f"the logits {group.opening.lower()}")
            return True
        if group.judgement is None:
            obstacle = group.obstacle or "no reply could be read as tokens"
            self._found.skip(f"the logits {group.opening.lower()}, as {obstacle}", essential=True)
        elif group.judgement == "noise":
            self._record(group, None, ())
        else:
            self._add(group, likeliest, suspects)
        return group.judgement == "fault"

    def _prompt_is_blamed(self) -> bool:
        checks = (prompts.tokens, prompts.counts, prompts.counts_with_pictures, decoding.image_files)
        return any(blames(one(self._study), "prompt") for one in checks)

    def _fails_on_rows(self, rows: Replays) -> bool:
        """The rows differ from the probes in their words, their length and their files."""
        if rows.judgement in ("unclear", "fault"):
            bare = [probes.without_images(case) for case in self._rows[:2]]
            words = self._ask("On prompts without their images, though other text agrees", bare)
            if words.judgement == "fault":
                return self._fails(words, "prompt", _TEXT)
        with_images = any(case.conversation().images for case in self._rows)
        return self._fails(rows, "preprocess" if with_images else "prompt", self._within_images(rows))

    def _within_text(self, group: Replays) -> Iterable[Stage]:
        if group.starts_later:
            yield from ("language", "decode", "sampling")
        elif self._given.clears(group):
            yield from ("prompt", "splice", "language")  # The embedding table is the language model's.
        else:
            in_prompt = self._study.floors.logit_noise.judge(self._prompt_gap()) == "fault"
            yield from (stage for stage in _TEXT if not (in_prompt and stage == "sampling"))

    def _within_images(self, group: Replays) -> Iterable[Stage]:
        by_features = self._by_features(group)
        if by_features is _BEFORE_SPLICE:
            # Where a picture's rows have positions of their own, features may get theirs from other code.
            yield from by_features if self._study.reference.profile.facts.described else (*by_features, "splice")
            return
        decoder_agrees = self._text.clears(group) and (self._given.clears(group) or self._long_text().clears(group))
        # An image's rows may get positions or masks that no text has, and in another family even features.
        cleared = {*_DECODER} if self._study.reference.profile.facts.described else {"sampling"}
        if not (self._flat and self._flat.clears(group)):
            cleared.discard("language")
        suspects = [stage for stage in _IMAGE if not (decoder_agrees and stage in cleared)]
        yield from (stage for stage in suspects if stage in by_features)

    def _by_features(self, group: Replays) -> Span:
        """The suspects that are left once the group's requests are sent again, with transformers' image features.

        A broken route gives neither transformers' odds nor the subject's own, and so clears nothing.
        """
        study, again = self._study, Replays(self._study, "Given transformers' image features", self._has_odds)
        worst = sorted(group.replays, key=lambda one: -one.deviation)[:ROWS]
        if not (self._has_odds and "image_embeds" in study.subject.takes and all(one.case.has_images for one in worst)):
            return _IMAGE
        gaps = []
        for one in worst:
            handed, asked = with_features(study, one.case, one.budget), study.subject.answer(one.case, one.budget)
            again.add(one.case, handed, one.budget, None)
            gaps.append(own_gap(asked, handed) if asked and handed else None)
        if again.clears(group):
            self._add(again, "language", LANGUAGE_STAGES)
            return _BEFORE_SPLICE
        unmoved = all(gap is not None and FAULT_MULTIPLE * gap < group.deviation for gap in gaps)
        return _TEXT if unmoved and again.judgement == "fault" else _IMAGE

    def _within_drawing(self, group: Replays, flat: Replays) -> Iterable[Stage]:
        """A picture of the tower's own size needs no resizing, cropping or padding. If it agrees, the tower does."""
        side, suspects = self._study.reference.profile.tile_size, set(self._within_images(group))
        if side and flat.clears(group) and "preprocess" in suspects and "pixel_values" not in self._study.subject.shows:
            cases = [probes.about(picture)[0] for picture in (pictures.at_size(side), pictures.plain())]
            lengths = probe_answers(self._study.reference.side, cases)
            same_tiles = len({answer.prompt_tokens for answer in lengths.values()}) == 1
            if same_tiles and self._probe("At the tower's size", pictures.at_size(side)).clears(group):
                suspects &= {"image", "preprocess"}
        yield from suspects

    def _add(self, group: Replays, likeliest: Stage, suspects: Iterable[Stage]) -> None:
        subject = self._study.subject
        saw_tokens = "input_ids" in subject.shows and all(
            subject.show("input_ids", one.case)[0].ok for one in group.replays
        )
        shown = subject.shows - (set() if saw_tokens else {"input_ids"})
        hidden = {*subject.span_of("logits", shown), *_DECODER, "batching"}
        if "input_ids" in shown:  # Pixels decide how many tokens an image takes, and much else besides.
            hidden |= set(span_of("image_embeds", shown)) if "image_embeds" not in shown else set()
        span = in_order(stage for stage in suspects if stage in hidden and stage not in self._found.absent)
        if likeliest == "language" and "prefill" not in span and "decode" in span:
            likeliest = "decode"
        likeliest = likeliest if likeliest in span else "language" if "language" in span else span[0]
        if self._has_odds:
            self._record(group, likeliest, span)
        elif group.judgement == "noise":  # Equal tokens vouch for no stage's numbers.
            self._record(group, None, ())
        else:
            self._record(group, likeliest, in_order([*span, "detokenize"]))

    def _record(self, group: Replays, stage: Stage | None, span: Span) -> None:
        name = "likeliest logits" if self._has_odds else CHOSEN_TOKENS
        judged = {
            "error": group.deviation,
            "floor": group.floor,
            "multiples": group.multiples,
            "worst_row": group.worst_token,
        }
        plain = not any(one.case in self._study.answers for one in group.replays)
        self._found.add(stage, name, group.evidence, span=span, files="plain" if plain else None, **judged)

    def _hidden(self, what: str) -> None:
        self._found.skip(f"{what}, whose effect cannot be told from the fault that was found")

    def _probe(self, opening: str, picture: ImageFile | None) -> Replays:
        """More questions follow while the result is in doubt."""
        group = self._ask(opening, probes.about(picture))
        for case in probes.more_about(picture):
            enough = self._has_odds or group.judgement == "fault" or group.tokens >= TOKENS_PER_GROUP
            if group.obstacle or (group.settled and enough):
                break
            self._put(group, case, None)
        return group

    def _ask(self, opening: str, cases: Sequence[Case]) -> Replays:
        group, traced = (
            Replays(self._study, opening, self._has_odds),
            probes.standard(self._study.reference.profile.reads_images),
        )
        known = probe_answers(self._study.reference.side, [case for case in cases if case in traced and self._has_odds])
        for case in cases:
            self._put(group, case, known.get(case))
        return group

    def _put(self, group: Replays, case: Case, own: Answer | None) -> None:
        budget = probes.NEW_TOKENS if self._has_odds else REPLY_TOKENS
        group.add(case, self._study.subject.answer(case, budget), budget, own)

    def _on_rows(self) -> Replays:
        study = self._study
        group = Replays(study, "On our own prompts" if study.found.own_data else "On your prompts", self._has_odds)
        unlike = [] if self._has_odds else [case for case in self._answered if not self._same_text(case)]
        needed = list(dict.fromkeys([*self._rows, *unlike]))  # With no odds, nothing else looks at a reply's text.
        others = [case for case in self._answered if case not in needed]
        for at, case in enumerate([*needed, *spread(others, max(MOST_ROWS - len(needed), 0))]):
            if (at >= len(self._rows) and group.judgement == "fault") or (at >= len(needed) and group.settled):
                break
            group.add(case, study.alone(case), study.baseline.budget(case), study.baseline.answers[case])
        return group

    def _same_text(self, case: Case) -> bool:
        return self._study.answers[case].text == self._study.baseline.answers[case].text

    def _long_text(self) -> Replays:
        """As long as the longest request with an image, since a fault of the decoder may need length to show."""
        known = probe_answers(self._study.reference.side, probes.standard(self._study.reference.profile.reads_images))
        answers = [*known.values(), *(self._study.baseline.answers[case] for case in self._rows)]
        return self._ask("With a long text", self._text_of_length(max(answer.prompt_tokens or 1 for answer in answers)))

    def _text_of_length(self, tokens: int) -> list[Case]:
        """Empty if the reference cannot make it here."""
        filler = self._study.reference.side.run(language_steps.filler, tokens)
        text = self._study.reference.text_of(filler["token_ids"]) if filler.ok else None
        return [probes.asking(text.strip())] if text else []

    def _with_embeddings(self) -> Replays:
        study, group = self._study, Replays(self._study, "Given transformers' embeddings", self._has_odds)
        for flow in study.flows if "inputs_embeds" in study.subject.takes else ():
            if (case := flow.case) in self._rows:
                given, own = flow.at(("input_ids", "inputs_embeds")), study.baseline.answers[case]
                group.add(case, study.alone(case, given), study.baseline.budget(case), own, given)
        return group

    def _prompt_gap(self) -> float:
        """Odds inside the prompt pass through no sampler. 0 if they are not shown."""
        study, case = self._study, probes.about(None)[0]
        if not {"prompt_odds", "input_ids"} <= study.subject.shows:
            return 0
        flow = Flow(case, study.reference.side, {"input_ids": study.subject.show("input_ids", case)})
        expected = study.reference.side.run(language_steps.prefill_path, flow.prompt, flow.embeds, [0])
        if not (
            expected.ok and (got := study.subject.show("prompt_odds", case, positions=expected["positions"])[0]).ok
        ):
            return 0
        tops = dict(zip(expected["positions"], top_logprobs(expected["logits"]), strict=True))
        return logit_gap([tops[at] for at in got["positions"]], got["top"])
