from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from eval.planted.engine import Engine

Plant = Callable[[Engine], None]
Shows = Callable[[str], object]


@dataclass(frozen=True)
class Triggered:
    title: str
    family: str
    source: str
    model: str
    stages: frozenset[str]
    """Where it lies, and any stage where the same mistake could lie, for all that a client can see."""
    plant: Plant
    shows: Shows
    """Sends the trigger to a server's URL. All healthy servers give one result, and a planted one another."""
    pauses: Mapping[str, float] = field(hash=False)
    """The `Engine`'s, healthy or planted, so that a client has time to overlap requests or to hang up."""


@dataclass
class Family:
    name: str
    bugs: list[Triggered] = field(default_factory=list)

    def bug(
        self, title: str, report: str, stages: str, shows: Shows, model: str = "llava", **pauses: float
    ) -> Callable[[Plant], Plant]:
        def register(plant: Plant) -> Plant:
            source = f"https://github.com/{report}"
            self.bugs.append(
                Triggered(title, self.name, source, model, frozenset(stages.split()), plant, shows, pauses)
            )
            return plant

        return register
