"""Opens the two sides of a diagnosis, and makes the requests that both will get."""

import logging
import os
import re
import shlex
from contextlib import ExitStack, closing
from typing import NamedTuple

from llava_trt.diagnosis.arguments import Arguments
from llava_trt.diagnosis.explore import pictures
from llava_trt.diagnosis.measurements import Measurements
from llava_trt.diagnosis.recheck import Recheck
from llava_trt.diagnosis.recording.sides import Holder
from llava_trt.diagnosis.recording.traces import Store
from llava_trt.diagnosis.reference.checkpoint import Reference, find_source, open_reference
from llava_trt.diagnosis.stages import STAGES
from llava_trt.diagnosis.subjects.overlap import overlap
from llava_trt.diagnosis.subjects.pipeline import PipelineSubject
from llava_trt.diagnosis.subjects.protocol import Subject, check_abilities
from llava_trt.diagnosis.subjects.runner import Runner
from llava_trt.diagnosis.subjects.server import ServerSubject
from llava_trt.diagnosis.task import cases_of
from llava_trt.engine.cache import scratch_folder
from llava_trt.engine.manifest import Source
from llava_trt.engine.model import Model
from llava_trt.errors import UserError
from llava_trt.progress import progress
from llava_trt.requests.cases import Case, benchmark_cases, spread
from llava_trt.requests.reading import Data
from llava_trt.storage import expanded

logger = logging.getLogger(__name__)


class Opened(NamedTuple):
    subject: Runner
    cases: list[Case]
    found: Measurements


class Opener:
    """Whatever it opens is closed with the stack."""

    def __init__(self, arguments: Arguments, task: Data, stack: ExitStack) -> None:
        self._arguments, self._task, self._stack = arguments, task, stack
        self._scratch = Store(stack.enter_context(scratch_folder()))
        self._traces = arguments.settings.traces and expanded(arguments.settings.traces)
        self._named = arguments.reference and find_source(arguments.reference, self._traces, arguments.reading)
        self._cluster = None
        if arguments.cluster.ray is not None:
            from llava_trt.diagnosis.distributed import open_cluster_survey

            survey = open_cluster_survey(arguments.cluster, task.questions, arguments.settings.max_new_tokens)
            self._cluster = stack.enter_context(survey)

    def open(self, earlier: Recheck | None = None) -> Opened:
        subject = self._subject()
        if isinstance(subject, ServerSubject):
            self._try_pictures(subject)
        if isinstance(subject, PipelineSubject):
            reference = self.reference(subject.source, subject.side.holder)
            if reference.profile.reads_images != subject.profile.reads_images:
                raise UserError("Only one of the model and the reference reads images. Choose another --reference.")
            if reference.profile.facts.described != subject.profile.facts.described:
                raise UserError(
                    "`build` takes only one of the model and the reference, so they are two kinds of model. "
                    "Choose another --reference."
                )
            shared = overlap(reference.profile, subject.profile)
        else:
            reference = self.reference(None)
            shared = overlap(reference.profile, foreign=True, places_features=subject.places_features)
        cases = self.cases(reference, subject, earlier)
        if self._cluster and isinstance(subject, PipelineSubject):
            subject.known_answers = self._cluster.survey(subject, cases)
        found = Measurements(
            model=subject.name,
            engine=subject.label,
            reference=reference.source.name,
            environment={"engine": dict(subject.environment), "reference": reference.profile.environment},
            questions=len(self._task.questions),
            own_data="requests" in subject.takes and not (self._task.questions or self._task.requests.cases),
            notes=self._task.requests.notes,
            left_out=self._task.requests.left_out,
            needs_pictures=self._task.requests.pictures_left_out or bool(self._arguments.loading.vision_engine),
            allow_flips=self._arguments.settings.allow_flips,
            allow_kl=self._arguments.settings.allow_kl,
        )
        if earlier:
            found.earlier, found.questions = earlier.causes, 0
        if earlier and earlier.causes:  # With none, a gap in the data may be all that failed.
            found.left_out, found.needs_pictures = 0, any(case.has_images for case in cases)
        if shared.note and (reference.profile.in_one_piece or not shared.unshown.isdisjoint(subject.shows)):
            found.note(shared.note)
        return Opened(Runner(subject, reference, self._scratch, shared), cases, found)

    def open_alone(self, earlier: Recheck | None) -> tuple[Subject, Measurements]:
        subject = self._subject()
        found = Measurements(model=subject.name, engine=subject.label, reference="", answered=False, own_data=True)
        found.earlier = earlier.causes if earlier else None
        found.advice = {stage: advice for stage in STAGES if (advice := subject.advice.get(stage))}
        served = str(getattr(subject, "served", ""))
        is_here = os.path.isfile(f"{served}/config.json")  # noqa: PTH113
        if is_here or re.fullmatch(r"[\w.-]+/(?!.*gguf)[\w.-]+", served, re.IGNORECASE):
            found.note(
                f"To compare it with transformers, add --reference {shlex.quote(served)}, which it says it runs."
            )
        else:
            found.note("To compare it with transformers, name its checkpoint with --reference.")
        return subject, found

    def reference(self, own: Source | None, rival: Holder | None = None) -> Reference:
        """`own` is the checkpoint that the subject was made from, if that is known."""
        arguments = self._arguments
        loaded = arguments.reference if isinstance(arguments.reference, Model) else None
        source = self._named or own or find_source(arguments.model, self._traces, arguments.reading)
        opened = open_reference(
            source, loaded, arguments.loading, self._traces, self._scratch, rival, arguments.settings
        )
        return self._stack.enter_context(opened)

    def cases(self, reference: Reference, subject: Subject | None = None, earlier: Recheck | None = None) -> list[Case]:
        cases = cases_of(self._task, self._arguments.settings.prompt_style, reference, subject)
        cases = earlier.chosen(cases) if earlier else cases
        if self._cluster:
            self._cluster.record(reference, cases)
        return cases

    def _try_pictures(self, server: ServerSubject) -> None:
        """Before the reference loads, which can take minutes."""
        cases = self._task.requests.cases or benchmark_cases(self._task.questions, "llava-chat")
        pictured = [case for case in cases if case.has_images]
        files = [case.conversation().images[0] for case in spread(pictured, 2)]
        if not files:
            return
        with progress("Sending the engine a picture"):
            error = server.refuses_pictures([*dict.fromkeys(files), pictures.plain()])
        if error:
            finding = f"{server.name} answers text, but fails on every picture that it was sent ({error})."
            if len(pictured) == len(cases):
                raise UserError(f"{finding} See its log.")
            logger.warning("%s", finding)

    def _subject(self) -> Subject:
        model, kind = self._arguments.model, self._arguments.kind
        if isinstance(model, Subject):
            subject = model
        else:
            own = self._arguments.own_options
            opened = kind(model, **own) if kind else PipelineSubject(model, self._arguments.loading, self._scratch)
            subject = self._stack.enter_context(closing(opened))
        check_abilities(subject)
        return subject
