"""One side of a diagnosis: a model that is loaded only when a step's result is not already on disk."""

import gc
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pydantic import BaseModel

from llava_trt.backends.onnx.backend import loaded_bytes
from llava_trt.diagnosis.recording.failures import Failed, stage_code
from llava_trt.diagnosis.recording.traces import Record, Store
from llava_trt.engine.model import Model, is_custom
from llava_trt.engine.plan import fingerprint
from llava_trt.errors import UserError
from llava_trt.memory import NotEnoughMemoryError, available_memory, return_freed_memory

# Changes how a model computes, for as long as the block runs.
Condition = Callable[[Model], AbstractContextManager[Model]]


@dataclass(frozen=True)
class Step:
    """A function of a model and some inputs, which gives arrays and JSON values by name."""

    id: str
    """Traces are stored under it, so it never changes."""
    function: Callable[..., Mapping[str, Any]]

    def __call__(self, model: Model, *inputs: Any) -> Mapping[str, Any]:
        return self.function(model, *inputs)


def step(id: str) -> Callable[[Callable[..., Mapping[str, Any]]], Step]:
    return partial(Step, id)


def stage_of(model: Model) -> AbstractContextManager[None]:
    """For the block in which a step calls one of the model's stages."""
    return stage_code(is_custom(model))


class Unavailable(UserError):
    """The reference cannot run on this machine, so only its traces can speak for it."""


class Holder:
    """Loads a model on demand, and makes room by unloading the other side's. A caller's model stays loaded."""

    def __init__(self, source: Model | Callable[[], Model]) -> None:
        self.rival: Holder | None = None
        self._source = source
        self._model: Model | None = None
        self._unavailable: Unavailable | None = None

    def get(self) -> Model:
        if isinstance(self._source, Model):
            return self._source
        if self._unavailable:
            raise self._unavailable
        if self._model is None:
            try:
                self._model = self._load(self._source)
            except Unavailable as error:
                self._unavailable = error
                raise
        return self._model

    @property
    def loaded(self) -> Model | None:
        return self._source if isinstance(self._source, Model) else self._model

    def release(self) -> bool:
        if self._model is None:
            return False
        self._model.close()
        self._model = None
        gc.collect()
        return_freed_memory()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()
        return True

    def _load(self, load: Callable[[], Model]) -> Model:
        rival = self.rival
        # An engine sizes its cache by the GPU memory that it finds, so a GPU holds one side at a time.
        if rival and rival._model and _on_gpu(rival._model):
            rival.release()
        try:
            model = load()
        except UserError as error:
            if not (isinstance(error.__cause__ or error, NotEnoughMemoryError) and rival and rival.release()):
                raise
            return load()
        if rival and rival._model and _yet_to_take(model) + _yet_to_take(rival._model) > available_memory():
            rival.release()
        return model


def _yet_to_take(model: Model) -> int:
    """An onnx engine loads its weights on first use. Unless it is quantised, showing its layers takes a second copy."""
    if model.backend != "onnx":
        return 0
    return loaded_bytes(model.folder, model.settings) * (1 if model.settings.weights else 2)


def _on_gpu(model: Model) -> bool:
    module = torch_model(model)
    return model.backend != "onnx" if module is None else module.device.type != "cpu"


def torch_model(model: Model) -> Any:
    """transformers' model behind the hf back end. None for an engine, or a caller's own language stage."""
    return getattr(model.pipeline.language, "model", None) if model.backend == "hf" else None


@dataclass(frozen=True)
class Side:
    name: str
    holder: Holder
    scratch: Store
    traces: Store | None = None
    """The reference keeps here what does not depend on the engine."""
    condition: Condition = nullcontext

    def under(self, name: str, condition: Condition = nullcontext) -> "Side":
        """The same model under a condition. Its steps run afresh, as they are kept under another name."""

        @contextmanager
        def both(model: Model) -> Iterator[Model]:
            with self.condition(model) as outer, condition(outer) as inner:
                yield inner

        return replace(self, name=f"{self.name}, {name}", condition=both)

    @property
    def as_loaded(self) -> Model | None:
        """None if it is not loaded, or computes under a condition."""
        return self.holder.loaded if self.condition is nullcontext else None

    def run(self, step: Step, *inputs: Any) -> Record:
        """A stage's failure is a result too."""
        if lacking := next((record for record in _records(inputs) if not record.ok), None):
            return Record(blocked=not lacking.unavailable, unavailable=lacking.unavailable)
        if record := self.recall(step.id, inputs):
            return record
        try:
            model = self.holder.get()
        except Unavailable:
            return Record(unavailable=True)
        try:
            with self.condition(model) as conditioned:
                values = step(conditioned, *inputs)
        except Failed as failure:
            return Record(error=str(failure))
        return self.remember(step.id, inputs, values)

    def sure(self, step: Step, *inputs: Any) -> Record:
        """For a result without which the diagnosis cannot go on."""
        record = self.run(step, *inputs)
        if not record.ok:
            self.holder.get()  # If it cannot run here, this says why.
            raise UserError(f"The {self.name} failed ({record.error}). Check the checkpoint.")
        return record

    def recall(self, step: str, inputs: Sequence[Any]) -> Record | None:
        key = self._key(step, inputs)
        return (self.traces and self.traces.get(key)) or self.scratch.get(key)

    def remember(self, step: str, inputs: Sequence[Any], values: Mapping[str, Any]) -> Record:
        key = self._key(step, inputs)
        if self.traces and all(record.lasting for record in _records(inputs)):
            try:
                return self.traces.put(key, values)
            except OSError:  # Traces may be on a read-only disk.
                pass
        return self.scratch.put(key, values)

    def _key(self, step: str, inputs: Sequence[Any]) -> str:
        return f"{step}-{fingerprint(self.name, _identify(inputs))}"


def _records(inputs: Sequence[Any]) -> Iterator[Record]:
    for value in inputs:
        if isinstance(value, Record):
            yield value
        elif isinstance(value, list):
            yield from _records(value)


def _identify(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_identify(item) for item in value]
    return value.model_dump(mode="json") if isinstance(value, BaseModel) else getattr(value, "digest", value)
