"""Groups of modules that a mistake would treat alike."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from llava_trt.diagnosis.explain.changes import Entry, Parameters, Scene
from llava_trt.diagnosis.explain.plain import Run
from llava_trt.diagnosis.stages import Stage

_PARTS = {"vision": "the tower", "projector": "the projector", "language": "the language model"}
MOST_MODULES = 256
"""A role with more, as among experts, is not tried module by module."""


class Role(NamedTuple):
    label: str
    names: tuple[str, ...]
    stage: Stage
    first: Any
    """The module of the first name."""
    single: bool = False
    """One layer's share of a role."""

    def entry(
        self,
        name: str,
        apply: Callable[..., None],
        says: Callable[..., str],
        fix: str,
        ways: Iterable[Parameters],
        **more: Any,
    ) -> Entry:
        guesses = [{"modules": self.names, **way} for way in ways]

        def guess(scene: Scene) -> list[Parameters]:
            return list(guesses) if scene.files or self.stage == "language" else []

        level: Any = "words" if self.stage == "language" else "flat"
        return Entry(name, (self.stage,), level, says, fix, guess, apply, tier=2 if self.single else 1, **more)


def is_norm(module: Any) -> bool:
    return "norm" in type(module).__name__.lower()


def roles_in(run: Run) -> list[Role]:
    """The same module in every layer, every norm of a part, and then each layer's alone."""
    stages: dict[int, Stage] = {}
    parts: dict[Stage, Any] = {"vision": run.tower, "projector": run.projector} if run.image_processor else {}
    for stage, part in parts.items():
        stages |= {id(module): stage for module in (part.modules() if part is not None else ())}
    groups, modules = defaultdict[tuple[str, Stage], list[str]](list), dict(run.model.named_modules())
    wrappers = {id(run.model), id(run.model.base_model)}
    for name, module in modules.items():
        if id(module) not in wrappers and "dropout" not in name.lower():
            stage = stages.get(id(module), "language")
            groups[re.sub(r"(layers|blocks?|h|experts)\.\d+", r"\1.*", name).removeprefix("model."), stage].append(name)
            if is_norm(module):
                groups[f"every norm of {_PARTS[stage]}", stage].append(name)
    roles = [Role(label, tuple(names), stage, modules[names[0]]) for (label, stage), names in groups.items()]
    return roles + [
        Role(name.removeprefix("model."), (name,), role.stage, modules[name], single=True)
        for role in roles
        if "*" in role.label and 1 < len(role.names) <= MOST_MODULES
        for name in (role.names[-1], *role.names[:-1])
    ]
