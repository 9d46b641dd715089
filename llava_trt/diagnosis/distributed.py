"""The two passes over every row, on a Ray cluster. The stage-by-stage checks of a few rows stay in this process."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

from llava_trt.cluster.connection import AUTO, connect
from llava_trt.cluster.jobs import sharing_images, whole_questions
from llava_trt.cluster.options import ClusterOptions
from llava_trt.cluster.workers import open_workers
from llava_trt.diagnosis.recording.sides import Side
from llava_trt.diagnosis.recording.survey import Answer, survey
from llava_trt.diagnosis.reference.checkpoint import Reference
from llava_trt.diagnosis.subjects.pipeline import PipelineSubject
from llava_trt.engine.model import Model
from llava_trt.errors import UserError
from llava_trt.progress import progress
from llava_trt.requests.cases import Case
from llava_trt.requests.questions import Question


class ClusterSurvey:
    """Get one from `open_cluster_survey`. Each side has the whole cluster in turn."""

    def __init__(self, cluster: ClusterOptions, questions: Sequence[Question], max_new_tokens: int) -> None:
        self._cluster = cluster
        self._question_of = {row.index: question.index for question in questions for row in question.rows}
        self._max_new_tokens = max_new_tokens

    def record(self, reference: Reference, cases: Sequence[Case]) -> None:
        """Add the missing answers to the reference's traces, where the diagnosis then finds them."""
        side, budget = reference.side, self._max_new_tokens
        if missing := [case for case in cases if not side.recall("survey", (case, budget))]:
            with closing(self._ask(side, reference.source.name, missing, "Recording the reference's answers")) as asked:
                for case, answer in asked:
                    if answer.error is None:
                        side.remember("survey", (case, budget), answer.model_dump())

    def survey(self, engine: PipelineSubject, cases: Sequence[Case]) -> dict[Case, Answer]:
        return dict(self._ask(engine.side, engine.name, cases, "Asking the engine"))

    def _ask(
        self, side: Side, name: str, cases: Sequence[Case], label: str
    ) -> Generator[tuple[Case, Answer], None, None]:
        model = side.holder.get()
        fingerprint = model.fingerprint
        options = model.options.model_dump(exclude_unset=True, exclude_none=True) | {"backend": model.backend}
        del model
        # Ray may give a worker the GPU that this process has.
        for holder in filter(None, (side.holder, side.holder.rival)):
            holder.release()
        by_index = {case.index: case for case in cases}
        with open_workers(self._cluster, name, options) as workers, progress(label, len(cases)) as advance:
            if workers.engine.fingerprint != fingerprint:
                raise UserError(
                    f"{name} on the Ray node {workers.engine.node} is not the one on this machine. "
                    "Give each the same model files, library versions and kind of GPU."
                )
            jobs = whole_questions(cases, lambda case: self._question_of[case.index], workers.rows_per_job)
            for job, answers in workers.map(_answer, map(_packed, jobs), self._max_new_tokens):
                yield from ((by_index[case.index], answer) for case, answer in zip(job, answers, strict=True))
                advance(len(job))


@contextmanager
def open_cluster_survey(
    cluster: ClusterOptions, questions: Sequence[Question], max_new_tokens: int
) -> Iterator[ClusterSurvey]:
    with connect(cluster.ray):
        yield ClusterSurvey(cluster.model_copy(update={"ray": AUTO}), questions, max_new_tokens)


def _packed(cases: list[Case]) -> list[Case]:
    """Cases that hold their images, where a row's only know how to read them from this machine."""
    conversations = sharing_images(case.conversation() for case in cases)
    return [
        Case(replace(case.row, images=()), prompt=shared) for case, shared in zip(cases, conversations, strict=True)
    ]


def _answer(model: Model, cases: list[Case], max_new_tokens: int) -> list[Answer]:
    return list(survey(model, cases, max_new_tokens))
