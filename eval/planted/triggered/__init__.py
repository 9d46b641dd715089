"""Bugs from public reports that show only on a certain request. They are written apart from the diagnosis."""

from pathlib import Path

from eval.diagnosis.own_bugs import BugBench
from eval.planted import quiz
from eval.planted.engine import Engine
from eval.planted.triggered import conversation, length, picture, reply, state
from eval.planted.triggered.family import Triggered

TRIGGERED: list[Triggered] = [
    bug for module in (picture, conversation, length, state, reply) for bug in module.FAMILY.bugs
]
CONTEXT = 4096


def long_checkpoint(bench: BugBench, model: str) -> Path:
    """The benchmark's model with room for the length bugs. It is the reference for `make_engine`'s engines."""
    if not (folder := bench.folder / "long" / model).exists():
        config = quiz.copy(Path(bench.checkpoint(model)), folder) / "config.json"
        quiz.edit_json(config, "text_config.max_position_embeddings", CONTEXT)
        if model == "llava-mistral":
            quiz.edit_json(config, "text_config.sliding_window", length.WINDOW)
    return folder


def make_engine(bench: BugBench, bug: Triggered, dtype: str = "float32", planted: bool = True) -> Engine:
    engine = Engine(long_checkpoint(bench, bug.model), dtype)
    for name, seconds in bug.pauses.items():
        setattr(engine, name, seconds)
    if planted:
        bug.plant(engine)
    return engine
