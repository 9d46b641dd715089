"""The diagnosis of a server, by what its replies show: answers, log-probabilities and prompt token counts."""

from collections.abc import Sequence

from llava_trt.client.server import Server
from llava_trt.diagnosis import flips, pictures, probes
from llava_trt.diagnosis.baseline import Baseline
from llava_trt.diagnosis.cases import Case, Scorer, spread
from llava_trt.diagnosis.checks.text import check_scorer
from llava_trt.diagnosis.distances import answer_gap, logit_gap
from llava_trt.diagnosis.floors import Floors
from llava_trt.diagnosis.measurements import IMAGE_STAGES, Measurements, Stage
from llava_trt.diagnosis.profile import Precision
from llava_trt.diagnosis.reference import Reference
from llava_trt.diagnosis.server_survey import ask, ask_together
from llava_trt.diagnosis.settings import DiagnoseOptions
from llava_trt.diagnosis.survey import Answer
from llava_trt.diagnosis.wording import count, number, place
from llava_trt.errors import UserError
from llava_trt.language.sampling import Sampling
from llava_trt.multiple_choice.questions import Question
from llava_trt.numerics.floor import FAULT_MULTIPLE, NoiseFloor
from llava_trt.progress import progress

UNSEEN = (
    "config, weights, pixels, token ids, tensors, injection, layers, other lengths and streaming, which a URL hides"
)


def examine_server(
    server: Server,
    reference: Reference,
    precision: Precision,
    cases: Sequence[Case],
    questions: Sequence[Question],
    options: DiagnoseOptions,
    scorer: Scorer | None,
    found: Measurements,
) -> None:
    baseline = Baseline(reference, cases, options, reference.profile.description.decoder.max_positions)
    floors = Floors(baseline, baseline.follow(baseline.controls), precision)
    with progress("Asking the server", len(baseline.cases)) as advance:
        answers = ask_together(server, baseline.cases, options.max_new_tokens, advance)
    if failed := [answers.pop(case).error for case in list(answers) if answers[case].error]:
        if not answers:
            raise UserError(f"{server.url} answered no request ({failed[0]}). Check the server's log.")
        found.skip(f"{count(len(failed), 'row')} that the server refused ({failed[0]})", essential=True)
    found.skip(UNSEEN)
    flipped = flips.record_flips(baseline, floors, answers, scorer, found)
    flips.record_accuracy(questions, baseline, answers, scorer, found)
    flips.check_every_row(baseline, floors, answers, found)
    check_scorer(baseline.answers, answers, scorer, found)
    checks = _ServerChecks(server, baseline, floors, answers, found)
    with progress("Probing the server"):
        checks.probe()
        controls = [case for case in baseline.controls if case in answers]
        checks.alone([*controls, *spread(flipped, options.max_flips)], options.max_new_tokens, scorer)


def _own_gap(first: Answer, second: Answer) -> float:
    """Between two of a server's replies. With no token ids, only equal texts are known to share later tokens."""
    return logit_gap(first.top if first.text == second.text else first.top[:1], second.top)


class _ServerChecks:
    def __init__(
        self, server: Server, baseline: Baseline, floors: Floors, answers: dict[Case, Answer], found: Measurements
    ) -> None:
        self.server, self.baseline, self.floors, self.answers, self.found = server, baseline, floors, answers, found
        self.probes = probes.record_probes(baseline, floors)
        self.replies: dict[Case, Answer] = {}
        self.has_logprobs = any(answer.top for answer in answers.values())
        self.probes_have_logprobs = False

    def probe(self) -> None:
        self.replies = {case: self._ask(case) for case in self.probes.expected}
        if error := next((answer.error for answer in self.replies.values() if answer.error), None):
            self.found.skip(f"the probes, which the server refused ({error})", essential=True)
            self.replies = {}
        self._find_logprobs()
        sees_images = self._images() if "flat" in self.probes.groups and self.replies else True
        if "flat" not in self.probes.groups:
            self.found.absent += IMAGE_STAGES
        same_text, same_tiles = self._token_counts(sees_images)
        if self.has_logprobs:
            self._sampler()
        if same_text and self.probes_have_logprobs:
            self._logits(sees_images and same_tiles)

    def alone(self, cases: Sequence[Case], max_new_tokens: int, scorer: Scorer | None) -> None:
        again = {case: ask(self.server, case, max_new_tokens) for case in dict.fromkeys(cases)}
        self.found.followed = [case.index for case in again]
        pairs = {case: (self.answers[case], answer) for case, answer in again.items()}
        if gaps := {case: _own_gap(one, two) for case, (one, two) in pairs.items() if one.top and two.top}:
            case, floor = max(gaps, key=gaps.__getitem__), self.floors.logit_noise
            evidence = f"Asked again alone, {place(case.index)} has logits {number(gaps[case])} away "
            evidence += f"(floor {number(floor.value)})."
            self.found.add("batching", "rows alone", evidence, error=gaps[case], floor=floor)
        flipped = {flip.index for flip in self.found.flips}
        self.found.restored["batching"] = [
            case.index
            for case, answer in again.items()
            if case.index in flipped and not flips.differs(case, self.baseline.answers[case], answer, scorer)
        ]

    def _ask(self, case: Case) -> Answer:
        return ask(self.server, case, probes.NEW_TOKENS)

    def _find_logprobs(self) -> None:
        """A gap between replies that have none would be 0, and pass."""
        if not self.has_logprobs:
            self.found.skip("log-probabilities, which this server does not give", essential=True)
            return
        if bare := sum(not answer.top for answer in self.answers.values()):
            self.found.skip(f"the logits of {count(bare, 'row')} that came without log-probabilities")
        if self.replies:
            groups = self.probes.groups.values()
            self.probes_have_logprobs = all(any(self.replies[case].top for case in group) for group in groups)
            if not self.probes_have_logprobs:
                self.found.skip("the probes' logits, which came without log-probabilities", essential=True)

    def _images(self) -> bool:
        """Returns whether the server looks at images at all."""
        groups, replies = self.probes.groups, self.replies
        repeat = max(_own_gap(replies[case], self._ask(case)) for case in groups["drawing"])
        evidence = f"Asked twice, the server's logits differ by {number(repeat)}."
        if self.probes_have_logprobs:
            self.found.add(None, "server against itself", evidence, error=repeat, floor=self.floors.logit_noise)
        # The same pixels leave no room for rounding, so here the floor is what a repeat shows.
        floor = NoiseFloor(repeat, max(self.probes.floor.value / FAULT_MULTIPLE, self.probes.floor.minimum))

        def distance(pairs: Sequence[tuple[Answer, Answer]]) -> float:
            if self.probes_have_logprobs and any(first.top and second.top for first, second in pairs):
                return max(_own_gap(*pair) for pair in pairs)
            return float("inf") if any(first.text != second.text for first, second in pairs) else 0.0

        two_images = list(zip(groups["flat"], groups["drawing"], strict=True))
        told_apart = distance([(self.probes.expected[one], self.probes.expected[two]) for one, two in two_images])
        if floor.judge(told_apart) != "fault":
            self.found.skip("an ignored image, EXIF and transparency, as the reference hardly tells the probes apart")
            return True
        ignored = floor.judge(distance([(replies[one], replies[two]) for one, two in two_images])) == "noise"
        seen = "gives the same reply to two different images, so it ignores them" if ignored else "tells images apart"
        self.found.add("image", "ignored image", f"The server {seen}.", error=ignored)
        for disguised, plain in () if ignored else pictures.disguises():
            name, cases = disguised.name, zip(probes.about(disguised), probes.about(plain), strict=True)
            pairs = [(self._ask(one), self._ask(two)) for one, two in cases]
            if error := next((two.error for _, two in pairs if two.error), None):
                self.found.skip(f"{name}, as the server refused its plain copy ({error})", essential=True)
            elif error := next((one.error for one, _ in pairs if one.error), None):
                evidence = f"The server refuses {name} ({error}), and takes its plain copy."
                self.found.add("image", name, evidence, error=1)
            else:
                gap = distance(pairs)
                how = "as it does" if floor.judge(gap) == "noise" else "otherwise than"
                evidence = f"The server answers {name} {how} its plain copy."
                self.found.add("image", name, evidence, error=gap, floor=floor)
        return not ignored

    def _token_counts(self, sees_images: bool) -> tuple[bool, bool]:
        """Whether the text has the reference's length, and whether the images do."""
        expected, got = self.baseline.answers | self.probes.expected, self.answers | self.replies
        extra = {
            case: answer.prompt_tokens - wanted
            for case, answer in got.items()
            if answer.prompt_tokens is not None and (wanted := expected[case].prompt_tokens)
        }
        if not extra:
            self.found.skip("prompt token counts, which this server does not give")
            return True, True
        vision = self.baseline.profile.description.vision
        in_text = next((extra[case] for case in self.probes.groups["text"] if case in extra), 0)
        if not sees_images:
            extra = {case: tokens for case, tokens in extra.items() if case in self.probes.groups["text"]}
        tiles = [case for case in extra if vision and abs(extra[case] - in_text) >= vision.rows_per_tile]
        words = [case for case in extra if (in_text if case in tiles else extra[case])]
        differing: dict[Stage, list[Case]] = {"prompt": words, "preprocess": tiles}
        for stage, cases in differing.items():
            evidence = f"Prompt token counts are equal ({len(extra)} compared)."
            if cases:
                evidence = f"The server counts {got[cases[0]].prompt_tokens} prompt tokens where the reference has "
                evidence += f"{expected[cases[0]].prompt_tokens} ({len(cases)} of {count(len(extra), 'prompt')} differ)"
                evidence += ", which amounts to other tiles. Match --no-tiling." if stage == "preprocess" else "."
            if cases or stage == "prompt":
                self.found.add(stage, "token counts", evidence, error=len(cases))
        return not words, not tiles

    def _sampler(self) -> None:
        sampling = self.baseline.sampling(self.baseline.cases[0])
        if sampling != Sampling(max_new_tokens=sampling.max_new_tokens, eos_token_ids=sampling.eos_token_ids):
            self.found.skip("the sampler, as the checkpoint's penalties hide which token is due")
            return
        worst = max(answer.shortfall for answer in (self.answers | self.replies).values())
        evidence = "At temperature 0, each token is the likeliest."
        if worst > 0:
            evidence = f"At temperature 0, the server emits a token {number(worst)} behind its own likeliest. "
            evidence += "It may apply a penalty, or ignore the temperature."
        floor = NoiseFloor(0, self.probes.floor.minimum * FAULT_MULTIPLE)
        self.found.add("sampling", "token choice", evidence, error=worst, floor=floor)

    def _logits(self, with_images: bool) -> None:
        """Each group adds stages to those before it, so the first that drifts names the stage."""
        ladder: dict[str, tuple[Stage, str]] = {
            "text": ("language", "With no image"),
            "flat": ("vision", "With a plain square, which tests normalising, the tower and the projector as one"),
            "drawing": ("preprocess", "With a drawing, which adds resizing, cropping and padding"),
        }
        floor = self.probes.floor
        for name, cases in self.probes.groups.items():
            stage, opening = ladder[name]
            gap = max(answer_gap(self.probes.expected[case], self.replies[case]) for case in cases)
            evidence = f"{opening}, the likeliest logits move by {number(gap)} (floor {number(floor.value)})."
            if (
                self.found.add(stage, "probes", evidence, error=gap, floor=floor).judgement != "noise"
                or not with_images
            ):
                return
