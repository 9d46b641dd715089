"""The examination: which bugs are planted in which model, with parameters drawn from a seed."""

from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any, Literal

from eval.planted.bugs import BUGS, Bug
from eval.planted.engine import Engine

Group = Literal["single", "pair", "outside", "healthy", "real"]
PAIRS = [
    ("quiz", "a bilinear resize", "two BOS tokens"),
    ("quiz", "cropped, not padded", "the wrong feature layer"),
    ("quiz", "another mean and deviation", "another RoPE base"),
    ("quiz", "EXIF ignored", "the reply is stripped"),
    ("quiz", "the template's system turn lost", "a minimum length"),
    ("quiz", "BGR from OpenCV", "the final norm applied at the tap"),
    ("llava", "a second BOS after the image", "a hidden repetition penalty"),
    ("llava", "stretched, not cropped", "whitespace ends the prompt"),
    ("idefics3", "tiling off", "pixel shuffle in another order"),
    ("idefics3", "no BOS", "linear RoPE scaling"),
]
REAL = [
    "a bilinear resize",
    "a second BOS after the image",
    "a hidden repetition penalty",
    "a penalty that the log-probabilities show",
]
REAL_MODELS = ("smolvlm", "smolvlm-tiled")


@dataclass(frozen=True)
class Case:
    name: str
    group: Group
    model: str
    bugs: tuple[Bug, ...] = ()
    parameters: tuple[dict[str, Any], ...] = ()
    """For each bug."""
    dtype: str = "float32"
    attention: str = "sdpa"
    logprobs: bool = True
    dtype_given: bool = True

    @property
    def tiling(self) -> bool:
        return self.model != "smolvlm"

    @property
    def pictures(self) -> str:
        return next((bug.pictures for bug in self.bugs if bug.pictures != "plain"), "plain")

    def engine(self, checkpoint: Path | str) -> Engine:
        engine = Engine(checkpoint, self.dtype, self.tiling, self.attention)
        for bug, parameters in zip(self.bugs, self.parameters, strict=True):
            bug.plant(engine, **parameters)
        return engine


def cases(seed: int = 0, only: str = "", real: bool = False) -> list[Case]:
    """Those whose name holds `only`, or whose group it is: on the tiny models or, if `real`, on SmolVLM-256M."""

    def planted(group: Group, model: str, *titles: str) -> Case:
        name = " + ".join(titles) + f" ({model})" * real
        draws, bugs = Random(f"{seed} {name}"), tuple(BUGS[title] for title in titles)
        drawn = tuple({key: draws.choice(values) for key, values in bug.choices.items()} for bug in bugs)
        return Case(name, group, model, bugs, drawn)

    if real:
        found = [planted("real", model, title) for model in REAL_MODELS for title in REAL]
        found += [Case(f"healthy {model}", "healthy", model) for model in REAL_MODELS]
    else:
        found = [planted("single", bug.model, bug.title) for bug in BUGS.values() if bug.names]
        found += [planted("pair", *pair) for pair in PAIRS]
        found += [planted("outside", bug.model, bug.title) for bug in BUGS.values() if not bug.names]
        found += [
            Case(f"healthy {model} in {dtype}", "healthy", model, dtype=dtype)
            for model in ("quiz", "llava", "idefics3")
            for dtype in ("float32", "float16", "bfloat16")
        ]
    return [case for case in found if only in case.name or only == case.group]
