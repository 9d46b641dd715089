"""The order of a diagnosis against another engine, and of a recording for a later one."""

import os
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from llava_trt.client.options import is_url
from llava_trt.diagnosis.arguments import Arguments
from llava_trt.diagnosis.explore import probes
from llava_trt.diagnosis.explore import run as exploring
from llava_trt.diagnosis.explore.asking import Asker
from llava_trt.diagnosis.explore.explorer import Explorer
from llava_trt.diagnosis.explore.trials import Bench
from llava_trt.diagnosis.measurements import Measurements
from llava_trt.diagnosis.peer.answers import ask_both, least_divergence, record_flips
from llava_trt.diagnosis.peer.compare import Comparison
from llava_trt.diagnosis.peer.oracle import PeerOracle
from llava_trt.diagnosis.peer.own_engine import OwnEngine
from llava_trt.diagnosis.peer.party import Party
from llava_trt.diagnosis.peer.recordings import new_recording
from llava_trt.diagnosis.peer.replies import Pair
from llava_trt.diagnosis.recheck import Recheck
from llava_trt.diagnosis.recording.traces import Store
from llava_trt.diagnosis.reference.checkpoint import SHARED_OPTIONS
from llava_trt.diagnosis.stages import STAGES
from llava_trt.diagnosis.subjects.protocol import Subject
from llava_trt.diagnosis.subjects.server import ServerSubject
from llava_trt.engine.cache import scratch_folder
from llava_trt.engine.load import load
from llava_trt.engine.model import Model
from llava_trt.errors import UserError
from llava_trt.numerics.floor import NOISE_MULTIPLE, NoiseFloor, typical
from llava_trt.progress import progress
from llava_trt.prompt.conversation import Conversation
from llava_trt.requests.cases import Case, benchmark_cases, images_in_place, spread
from llava_trt.requests.reading import Data
from llava_trt.storage import expanded
from llava_trt.wording import count, number

RERUNS, PROBES = 8, 6


class Match:
    """Whatever it opens is closed with the stack."""

    def __init__(self, arguments: Arguments, data: Data, stack: ExitStack, earlier: Recheck | None = None) -> None:
        self._arguments, self._settings, self._stack = arguments, arguments.settings, stack
        self._subject = self._open(arguments.model, arguments.own_options, None)
        self._traces = expanded(self._settings.traces or "")
        scratch = stack.enter_context(scratch_folder())
        if self._settings.record_only:
            store = stack.enter_context(new_recording(self._traces, self._subject.name))
            self._reference = self._engine = Party(self._subject, store)
        else:
            self._engine = Party(self._subject, Store(scratch / "engine"))
            other = arguments.reference and self._open(arguments.reference, arguments.reference_server, SHARED_OPTIONS)
            self._reference = Party(other or None, Store(scratch / "reference" if other else self._traces))
        self._check_exploring_was_recorded()
        self.cases = earlier.chosen(self._cases(data)) if earlier else self._cases(data)
        self._only, about = earlier.conditions if earlier else None, self._reference.about
        self.found = Measurements(
            model=self._subject.name,
            engine=self._subject.label,
            reference=about.name,
            reference_kind=about.label if self._reference.subject else f"a recording of {about.label}",
            against_engine=True,
            earlier=earlier.causes if earlier else None,
            questions=0 if earlier else len(data.questions),
            own_data=not (data.questions or data.requests.cases),
            notes=list(data.requests.notes),
            left_out=data.requests.left_out,
            needs_pictures=data.requests.pictures_left_out,
            allow_flips=self._settings.allow_flips,
            allow_kl=self._settings.allow_kl,
            advice={stage: advice for stage in STAGES if (advice := self._subject.advice.get(stage))},
        )

    def record(self) -> dict[str, Any]:
        said = self._reference.together(self.cases, "Recording the server")
        if not (rows := {case: Pair(one.reply, one.reply) for case, one in said.items() if one.reply}):
            raise UserError(f"{self._subject.name} answered no request ({said[self.cases[0]].error}). See its log.")
        for case in [*self._probes(), *rows]:
            self._reference.prompt(case)
        self._explore(self._floor(rows)[0].value)
        if lapses := self._subject.lapses():
            raise UserError(f"Nothing was kept, as some requests failed ({lapses[0]}). See the server's log.")
        fields = {"reference": self._subject.name, "rows": len(rows), "explored": self.found.explored}
        return {"traces": str(self._settings.traces), **fields}

    def run(self) -> dict[str, str]:
        """Fills `found`, and gives the files of the requests that fail."""
        found, rows = self.found, ask_both(self._reference, self._engine, self.cases, self.found)
        floor, finest = self._floor(rows)
        found.logit_noise = NOISE_MULTIPLE * floor.value  # The worst of a reply's logits moves by about so much more.
        record_flips(rows, found)
        with progress("Comparing the two engines"):
            (comparison := Comparison(self._reference, self._engine, floor, found)).run(self._probes(), rows)
        found.divergence = None if found.allow_kl is None else least_divergence(rows)
        as_finest = [multiple * floor.value / finest.value for multiple in comparison.multiples]
        if not found.faults and as_finest and finest.judge_multiples(as_finest) != "noise":
            what = "whether the small differences are 16-bit rounding, as a server does not state its dtype"
            found.skip(f"{what} (give it with --dtype)", essential=True)
        if any(case.stop or case.stream for case in rows):
            found.skip("your requests' own stop strings and streams")
        found.skip("whether either side answers as transformers does, which needs a checkpoint as the reference")
        files = self._explore(floor.value)
        found.shown = sorted(self._subject.shows)
        for subject in filter(None, (self._subject, self._reference.subject)):
            for note in subject.notes():
                found.note(note)
            if lapses := subject.lapses():
                found.lapsed = True
                found.skip(f"what some requests would have shown, as they failed ({lapses[0]})", essential=True)
        return files

    def _check_exploring_was_recorded(self) -> None:
        wanted = {"explore": exploring.most_requests(self._settings), "sweep": self._settings.sweep}
        held = self._reference.remembered("exploring", [], lambda _: wanted) or wanted
        if wanted["explore"] and (wanted["explore"] > held["explore"] or wanted["sweep"] != held["sweep"]):
            flags = f"--explore {held['explore']}" + (" --sweep" if held["sweep"] else ", and no --sweep")
            raise UserError(f"{self._traces} was recorded with {flags}. Give the same, or record it again.")

    def _open(self, model: Any, server: dict[str, Any], shared: set[str] | None) -> Subject:
        if is_url(model):
            subject: Subject = self._stack.enter_context(closing(ServerSubject(model, **server)))
            if shared is None:
                subject.dtype = self._arguments.loading.dtype or subject.dtype
            return subject
        if not isinstance(model, Model):
            options = self._arguments.loading.model_dump(include=shared, exclude_unset=True)
            model = self._stack.enter_context(load(os.fspath(model), **options, allow_failed_check=shared is None))
        return OwnEngine(model)

    def _cases(self, data: Data) -> list[Case]:
        def adapt(conversation: Conversation) -> Conversation:
            conversation = self._subject.nearest(images_in_place(conversation, "<image>"))
            return self._reference.subject.nearest(conversation) if self._reference.subject else conversation

        style, most = self._settings.prompt_style or "llava-chat", self._settings.max_new_tokens
        cases = data.requests.cases or benchmark_cases(data.questions, style) or probes.in_place_of_data(True)
        return [replace(case, adapt=adapt, max_new_tokens=case.max_new_tokens or most) for case in cases]

    def _probes(self) -> dict[Case, Pair]:
        cases = [replace(case, max_new_tokens=probes.SEARCH_TOKENS) for case in probes.more_about(None)[-PROBES:]]
        said = ((case, self._reference.alone(case).reply, self._engine.alone(case).reply) for case in cases)
        answered = {case: (wanted, got) for case, wanted, got in said if wanted}
        if not all(got for _, got in answered.values()):
            self.found.skip("a short text of our own, which the reference answers and the engine does not", True)
        return {case: Pair(wanted, got) for case, (wanted, got) in answered.items() if got}

    def _floor(self, rows: dict[Case, Pair]) -> tuple[NoiseFloor, NoiseFloor]:
        """What is allowed, and what would be if a dtype that nobody states were float32."""
        with progress("Asking the reference again, one prompt at a time"):
            again = {case: self._reference.alone(case).reply for case in spread(self.cases, RERUNS) if case in rows}
        gaps = [
            gap for case, reply in again.items() if reply and (gap := Pair(rows[case].wanted, reply).gap) is not None
        ]
        own, other = self._engine.about.dtype, self._reference.about.dtype
        other = other or self._arguments.loading.dtype
        dtypes = list(filter(None, (own, other)))
        least = exploring.ROUNDED_ACTIVATIONS * self._reference.about.rounds_activations
        finest = max(least, *(exploring.ROUNDING[dtype] for dtype in ["float32", *dtypes]))
        allowed = finest if own and other else max(finest, exploring.ROUNDING["bfloat16"])
        measured, self.found.floor = typical(gaps) if gaps else 0.0, " and ".join(dict.fromkeys(dtypes)) or "unknown"
        which = "their dtypes" if own and other else "an unknown dtype"
        self.found.reference_settings = (
            f"Asked again, {count(len(gaps), 'prompt')} moved the reference's own logits by {number(measured)}. "
            f"For {which}, at least {number(allowed)} counts as rounding."
        ) * bool(gaps)
        if measured > (most := NOISE_MULTIPLE * max(allowed, exploring.ROUNDING["bfloat16"])):
            self.found.skip("small differences, as the reference disagrees with itself beyond any rounding", True)
            measured = most
        return NoiseFloor(measured, allowed), NoiseFloor(measured, finest)

    def _explore(self, noise: float) -> dict[str, str]:
        files = {}
        if most := exploring.most_requests(self._settings):
            noise = max(noise, exploring.ROUNDED_ACTIVATIONS * self._subject.rounds_activations)
            oracle = PeerOracle(self._reference, noise, self._settings.record_only)
            bench = Bench(Asker(self._subject, None, most), oracle, noise)
            (explorer := Explorer(bench, self.found, self._settings.sweep, self._only)).run()
            exploring.close(explorer, self.found, self._only)
            files = explorer.files
        exploring.list_unexplored(self.found, has_pictures=True)
        return files
