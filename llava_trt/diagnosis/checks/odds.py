"""The stages that a subject hides, told apart by replaying its replies to requests of our choosing.

A request that drifts puts every stage that it passes through under suspicion. Only another request that agrees, and
that passes through a stage in the same way, clears that stage.
"""

import math
from collections.abc import Iterable, Sequence

from llava_trt.diagnosis.checks.decoding import IGNORED, STALE
from llava_trt.diagnosis.checks.needs import check
from llava_trt.diagnosis.checks.study import Study
from llava_trt.diagnosis.checks.trial import OTHER_PROMPT, Trial
from llava_trt.diagnosis.checks.worth import seen_in_replies, worth
from llava_trt.diagnosis.measurements import CHOSEN_TOKENS
from llava_trt.diagnosis.recording import language_steps
from llava_trt.diagnosis.recording.distances import logit_gap
from llava_trt.diagnosis.recording.routes import Flow
from llava_trt.diagnosis.recording.survey import Answer, top_logprobs
from llava_trt.diagnosis.reference import pictures, probes
from llava_trt.diagnosis.reference.baseline import SHORTEST_SWEEP
from llava_trt.diagnosis.stages import IMAGE_STAGES, LANGUAGE_STAGES, Span, Stage, in_order, span_of
from llava_trt.numerics.floor import MIN_RELATIVE_ERROR, NoiseFloor, least_seen
from llava_trt.requests.cases import Case, spread
from llava_trt.vision.pixels import ImageFile
from llava_trt.wording import count

ROWS, MOST_ROWS = 4, 24
SPECKLED_SIDE = 384
# The chat template and the reply need room too.
SWEPT_SHARE = 0.85
REPLY_TOKENS, TOKENS_PER_TRIAL = 32, 100
"""Without odds, a token shows a fault only by chance, so it takes many."""
COARSEST = 0.5
"""Uncalibrated 4-bit weights cause about this KL. Evidence that would miss them is no pass."""
# A server may report its odds after penalties, so a sampler's fault can look like the model's.
_DECODER: tuple[Stage, ...] = (*LANGUAGE_STAGES, "sampling")
_TEXT: tuple[Stage, ...] = ("prompt", "splice", *_DECODER)
_IMAGE: tuple[Stage, ...] = (*IMAGE_STAGES, "batching", *_TEXT)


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
        self._flat: Trial | None = None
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
            return self._hidden("the stages before the language model")
        self._text = text = self._probe("With no image", None)
        if self._fails(text, "language", self._within_text(text)):
            return self._hidden("the image stages") if reads_images else None
        trials = [text]
        if study.sweeps_by_text:
            self._sweep()
        else:
            self._found.skip("prompts longer than these (try --sweep)")
        if reads_images:
            if any(check.name in (IGNORED, STALE) for check in self._found.checks):
                return self._hidden("the other image stages")
            trials.append(flat := self._probe("With a plain square", pictures.flat()))
            self._flat = flat
            if self._fails(flat, "vision", self._within_images(flat)):
                return None
            trials.append(drawing := self._probe("With a drawing", pictures.plain()))
            if self._fails(drawing, "preprocess", self._within_drawing(drawing, flat)):
                return None
            if study.floors.precision.is_narrow and self._has_odds:  # A smooth picture's resize is lost in 16 bits.
                side = study.reference.profile.tile_size or SPECKLED_SIDE
                trials.append(specks := self._probe("With fine detail", pictures.speckled((side * 5 // 4, side + 3))))
                if self._fails(specks, "preprocess", self._within_drawing(specks, flat)):
                    return None
        trials.append(rows := self._on_rows())
        if not self._fails_on_rows(rows) and all(trial.judgement == "noise" for trial in trials):
            self._passed(trials)
        return (
            study.found.skip("logits beyond the likeliest few, which the engine does not show")
            if self._has_odds
            else None
        )

    def _passed(self, trials: Sequence[Trial]) -> None:
        """Its worth is that of the requests which pass through every stage."""
        if self._has_odds:
            self._add(rows := trials[-1], "language", LANGUAGE_STAGES)
            seen, scored = least_seen(rows.multiples) * rows.floor.value, [one.scored for one in rows.replays]
            self._found.evidence = worth(scored, seen)
        else:
            replays = [one for trial in trials for one in trial.replays]
            scored = [one.scored for one in replays if one.case.has_images] or [one.scored for one in replays]
            least = seen_in_replies(scored, max(trial.floor.value for trial in trials))
            self._found.evidence = worth(scored, least, has_odds=False)
            if (self._found.evidence.sensitivity or math.inf) > COARSEST:
                self._found.skip("the odds, of which these few tokens say too little", essential=True)
        compared = {one.case: one.scored for trial in trials for one in trial.replays}
        compared |= {case: self._study.baseline.answers[case] for case in self._answered if self._same_text(case)}
        self._found.evidence.requests = len(compared)
        self._found.evidence.tokens = sum(len(answer.top) for answer in compared.values())

    def _fails(self, trial: Trial, likeliest: Stage, suspects: Iterable[Stage]) -> bool:
        """Whether the later trials would tell nothing. `suspects` is read only if this one drifts."""
        if trial.obstacle == OTHER_PROMPT and trial.judgement is None and self._study.at_fault("prompt"):
            self._hidden(f"the logits {trial.opening.lower()}")
            return True
        if trial.judgement is None:
            obstacle = trial.obstacle or "no reply could be read as tokens"
            self._found.skip(f"the logits {trial.opening.lower()}, as {obstacle}", essential=True)
        elif trial.judgement == "noise":
            self._record(trial, None, ())
        else:
            self._add(trial, likeliest, suspects)
        return trial.judgement == "fault"

    def _fails_on_rows(self, rows: Trial) -> bool:
        """The rows differ from the probes in their words, their length and their files."""
        if rows.judgement in ("unclear", "fault"):
            bare = [probes.without_images(case) for case in self._rows[:2]]
            words = self._ask("On prompts without their images, though other text agrees", bare)
            if words.judgement == "fault":
                return self._fails(words, "prompt", _TEXT)
        with_images = any(case.conversation().images for case in self._rows)
        return self._fails(rows, "preprocess" if with_images else "prompt", self._within_images(rows))

    def _sweep(self) -> None:
        """Texts of doubling length, until one drifts or is refused."""
        study, agreed, length = self._study, 0, SHORTEST_SWEEP
        longest = min(study.baseline.limit, study.reference.profile.max_positions) * SWEPT_SHARE
        while agreed < longest:
            length = min(2 * length, math.ceil(longest))
            # A rotary angle is rounded in proportion to its position.
            growth = NoiseFloor.of_relative_error(0, length).value / MIN_RELATIVE_ERROR
            opening = f"With a text of about {length:,} tokens" + f", though {agreed:,} agree" * bool(agreed)
            trial = self._ask(opening, probes.long_text(study.reference, length), growth)
            if trial.judgement in ("unclear", "fault"):
                return self._add(trial, "language", ("prompt", *_DECODER))
            if trial.judgement is None:
                obstacle = trial.obstacle or "they could not be replayed"
                return self._found.skip(f"texts above about {agreed:,} tokens, as {obstacle}")
            agreed = length
        return None

    def _within_text(self, trial: Trial) -> Iterable[Stage]:
        if trial.starts_later:
            yield from ("language", "decode", "sampling")
        elif self._given.clears(trial):
            yield from ("prompt", "splice", "language")  # The embedding table is the language model's.
        else:
            in_prompt = self._study.floors.logit_noise.judge(self._prompt_gap()) == "fault"
            yield from (stage for stage in _TEXT if not (in_prompt and stage == "sampling"))

    def _within_images(self, trial: Trial) -> Iterable[Stage]:
        decoder_agrees = self._text.clears(trial) and (self._given.clears(trial) or self._long_text().clears(trial))
        # An image's rows may get positions or masks that no text has, and in another family even features.
        cleared = {*_DECODER} if self._study.reference.profile.facts.described else {"sampling"}
        if not (self._flat and self._flat.clears(trial)):
            cleared.discard("language")
        yield from (stage for stage in _IMAGE if not (decoder_agrees and stage in cleared))

    def _within_drawing(self, trial: Trial, flat: Trial) -> Iterable[Stage]:
        """A picture of the tower's own size needs no resizing, cropping or padding. If it agrees, the tower does."""
        side, suspects = self._study.reference.profile.tile_size, set(self._within_images(trial))
        if side and flat.clears(trial):
            cases = [probes.about(picture)[0] for picture in (pictures.at_size(side), pictures.plain())]
            lengths = probes.answers(self._study.reference.side, cases)
            same_tiles = len({answer.prompt_tokens for answer in lengths.values()}) == 1
            if same_tiles and self._probe("At the tower's size", pictures.at_size(side)).clears(trial):
                suspects &= {"image", "preprocess"}
        yield from suspects

    def _add(self, trial: Trial, likeliest: Stage, suspects: Iterable[Stage]) -> None:
        subject = self._study.subject
        saw_tokens = "input_ids" in subject.shows and all(
            subject.show("input_ids", one.case)[0].ok for one in trial.replays
        )
        shown = subject.shows - (set() if saw_tokens else {"input_ids"})
        hidden = {*span_of("logits", shown), *_DECODER, "batching"}
        if "input_ids" in shown:  # Pixels decide how many tokens an image takes, and much else besides.
            hidden |= set(span_of("image_embeds", shown)) if "image_embeds" not in shown else set()
        span = in_order(stage for stage in suspects if stage in hidden and stage not in self._found.absent)
        if likeliest == "language" and "prefill" not in span and "decode" in span:
            likeliest = "decode"
        likeliest = likeliest if likeliest in span else "language" if "language" in span else span[0]
        if self._has_odds:
            self._record(trial, likeliest, span)
        elif trial.judgement == "noise":  # Equal tokens vouch for no stage's numbers.
            self._record(trial, None, ())
        else:
            self._record(trial, likeliest, in_order([*span, "detokenize"]))

    def _record(self, trial: Trial, stage: Stage | None, span: Span) -> None:
        name = "likeliest logits" if self._has_odds else CHOSEN_TOKENS
        judged = {
            "error": trial.deviation,
            "floor": trial.floor,
            "multiples": trial.multiples,
            "worst_row": trial.worst_token,
        }
        self._found.add(stage, name, trial.evidence, span=span, **judged)

    def _hidden(self, what: str) -> None:
        self._found.skip(f"{what}, whose effect cannot be told from the fault that was found")

    def _probe(self, opening: str, picture: ImageFile | None) -> Trial:
        """More questions follow while the result is in doubt."""
        trial = self._ask(opening, probes.about(picture))
        for case in probes.more_about(picture):
            enough = self._has_odds or trial.judgement == "fault" or trial.tokens >= TOKENS_PER_TRIAL
            if trial.obstacle or (trial.settled and enough):
                break
            self._put(trial, case, None)
        return trial

    def _ask(self, opening: str, cases: Sequence[Case], growth: float = 1) -> Trial:
        trial, traced = Trial(self._study, opening, self._has_odds, growth), probes.standard(self._study.reference)
        known = probes.answers(
            self._study.reference.side, [case for case in cases if case in traced and self._has_odds]
        )
        for case in cases:
            self._put(trial, case, known.get(case))
        return trial

    def _put(self, trial: Trial, case: Case, own: Answer | None) -> None:
        budget = probes.NEW_TOKENS if self._has_odds else REPLY_TOKENS
        trial.add(case, self._study.subject.answer(case, budget), budget, own)

    def _on_rows(self) -> Trial:
        study, trial = self._study, Trial(self._study, "On your prompts", self._has_odds)
        unlike = [] if self._has_odds else [case for case in self._answered if not self._same_text(case)]
        needed = list(dict.fromkeys([*self._rows, *unlike]))  # With no odds, nothing else looks at a reply's text.
        others = [case for case in self._answered if case not in needed]
        for at, case in enumerate([*needed, *spread(others, max(MOST_ROWS - len(needed), 0))]):
            if (at >= len(self._rows) and trial.judgement == "fault") or (at >= len(needed) and trial.settled):
                break
            trial.add(case, study.alone(case), study.baseline.budget(case), study.baseline.answers[case])
        return trial

    def _same_text(self, case: Case) -> bool:
        return self._study.answers[case].text == self._study.baseline.answers[case].text

    def _long_text(self) -> Trial:
        """As long as the longest request with an image, since a fault of the decoder may need length to show."""
        known = probes.answers(self._study.reference.side, probes.standard(self._study.reference))
        answers = [*known.values(), *(self._study.baseline.answers[case] for case in self._rows)]
        cases = probes.long_text(self._study.reference, max(answer.prompt_tokens or 1 for answer in answers))
        return self._ask("With a long text", cases)

    def _with_embeddings(self) -> Trial:
        study, trial = self._study, Trial(self._study, "Given transformers' embeddings", self._has_odds)
        for flow in study.flows if "inputs_embeds" in study.subject.takes else ():
            if (case := flow.case) in self._rows:
                given, own = flow.at(("input_ids", "inputs_embeds")), study.baseline.answers[case]
                trial.add(case, study.alone(case, given), study.baseline.budget(case), own, given)
        return trial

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
