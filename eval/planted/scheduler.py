"""Continuous batching for an `Engine`: one thread gives each reply in flight a token in turn."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from queue import SimpleQueue

from PIL import UnidentifiedImageError

from eval.planted.engine import Engine, Job, Step


class BadRequest(Exception):
    pass


@dataclass(frozen=True)
class Output:
    job: Job
    step: Step
    text: str
    """What is new since the job's last output."""
    finish_reason: str | None


@dataclass
class Order:
    """One request's jobs, which share a prompt."""

    jobs: list[Job]
    hung_up: Callable[[], bool]
    news: SimpleQueue[Output | Exception | None] = field(default_factory=SimpleQueue)
    """None once the order is accepted, and then its outputs. An exception ends it."""

    def wait_until_accepted(self) -> None:
        if isinstance(refusal := self.news.get(), Exception):
            raise refusal

    def outputs(self) -> Iterator[Output]:
        unfinished = len(self.jobs)
        while unfinished:
            if not isinstance(output := self.news.get(), Output):
                raise output or RuntimeError("The order was not waited for")
            unfinished -= output.finish_reason is not None
            yield output


@dataclass
class _Flight:
    order: Order
    steps: Iterator[Step]
    unsent: list[Output] = field(default_factory=list)
    sent_characters: int = 0


class Scheduler:
    """Only the thread in `run` calls the engine, so a planted bug needs no lock."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._waiting = SimpleQueue[Order | None]()
        self._flights: dict[Job, _Flight] = {}

    def submit(self, order: Order) -> None:
        self._waiting.put(order)

    def close(self) -> None:
        self._waiting.put(None)

    def run(self) -> None:
        while None not in (arrivals := self._arrivals()):
            for order in filter(None, arrivals):
                self._admit(order)
            if pause := self.engine.prefill_seconds if arrivals else self.engine.step_seconds:
                time.sleep(pause)
            for job, flight in list(self._flights.items()):
                try:
                    self._advance(job, flight)
                except Exception as error:
                    self._drop(job, error)
        for order in [*filter(None, arrivals), *(flight.order for flight in self._flights.values())]:
            order.news.put(ConnectionAbortedError("The server is closing"))
        self.engine.running.clear()

    def _arrivals(self) -> list[Order | None]:
        arrivals = []
        if not self._flights:
            arrivals.append(self._waiting.get())
            time.sleep(self.engine.gather_seconds)
        while not self._waiting.empty():
            arrivals.append(self._waiting.get())
        return arrivals

    def _admit(self, order: Order) -> None:
        engine, first = self.engine, order.jobs[0]
        try:
            engine.job = first
            prepared = engine.prepare(first.messages, first.continuing)
            if (length := len(prepared.input_ids)) >= engine.context:
                raise BadRequest(
                    f"This model's maximum context length is {engine.context} tokens, and the prompt has {length}"
                )
            for job in order.jobs:
                engine.job, job.prepared = job, prepared
                job.max_tokens = min(job.max_tokens or engine.context, engine.context - length)
                self._flights[job] = _Flight(order, engine.generate(engine.recall(prepared), job))
                engine.running.append(job)
        except (UnidentifiedImageError, ValueError) as error:
            return order.news.put(BadRequest(str(error)))
        except Exception as error:
            return order.news.put(error)
        return order.news.put(None)

    def _advance(self, job: Job, flight: _Flight) -> None:
        self.engine.job = job
        step = next(flight.steps)
        if flight.order.hung_up():
            job.finish_reason = "cancelled"
            self.engine.retire(job)
            return self._drop(job, ConnectionAbortedError("The client hung up"))
        due = job.streamed or job.finish_reason
        text = self.engine.outgoing(job)[flight.sent_characters :] if due else ""
        flight.sent_characters += len(text)
        flight.unsent.append(Output(job, step, text, job.finish_reason))
        if job.finish_reason:
            self.engine.retire(job)
            self._drop(job)
        # Waking the request's thread for each token of a whole reply would only cost time.
        while due and flight.unsent:
            flight.order.news.put(flight.unsent.pop(0))
        return None

    def _drop(self, job: Job, error: Exception | None = None) -> None:
        self.engine.running.remove(job)
        flight = self._flights.pop(job)
        if error:
            flight.order.news.put(error)
