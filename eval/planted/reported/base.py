from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from eval.planted.engine import Engine
from eval.planted.reported.qwen_engine import QwenEngine
from tests.support import tiny, tiny_others

Plant = Callable[..., None]
Recipe = Callable[[Path], object]

LLAVA, QWEN = "llava", "qwen2.5-vl"
STAGES = frozenset(
    {"image", "preprocess", "prompt", "vision", "projector", "splice"}
    | {"language", "prefill", "decode", "batching", "sampling", "detokenize"}
)
_RECIPES: dict[str, Recipe] = {LLAVA: tiny.llava, QWEN: tiny_others.qwen2_5_vl}


@dataclass(frozen=True)
class Reported:
    title: str
    source: str
    model: str
    """A variant's name is that of its plain checkpoint, and a suffix that means nothing."""
    stages: frozenset[str]
    """Where it lies, and any stage where the same mistake could lie, for all that a client can see."""
    truth: str
    plant: Plant


@dataclass
class Collection:
    bugs: list[Reported] = field(default_factory=list)

    def bug(self, title: str, report: str, model: str, stages: str, truth: str) -> Callable[[Plant], Plant]:
        def register(plant: Plant) -> Plant:
            source = f"https://github.com/{report}"
            self.bugs.append(Reported(title, source, model, frozenset(stages.split()), truth, plant))
            return plant

        return register


def variant(model: str) -> Callable[[Recipe], Recipe]:
    """Registers what writes the checkpoint `model` into a folder."""
    return lambda recipe: _RECIPES.setdefault(model, recipe)


def checkpoint(folder: Path, model: str) -> Path:
    """The reference for `make_engine`'s engines, made on first use."""
    if not (target := folder / model).exists():
        folder.mkdir(parents=True, exist_ok=True)
        # An interrupted recipe must not leave something that passes for a checkpoint.
        with TemporaryDirectory(dir=folder) as scratch:
            _RECIPES[model](draft := Path(scratch) / model)
            draft.rename(target)
    return target


def make_engine(folder: Path, bug: Reported, dtype: str = "float32", planted: bool = True) -> Engine:
    engine = (QwenEngine if bug.model.startswith(QWEN) else Engine)(checkpoint(folder, bug.model), dtype)
    if planted:
        bug.plant(engine)
    return engine
