"""From what each way of rounding costs, to a ladder of plans: the best for each size, smallest first."""

from collections.abc import Callable
from dataclasses import dataclass

from llava_trt.graphs.weight_plan import Choice, WeightPlan
from llava_trt.options import Frozen

# A plan is tried only if it is expected to have this many times the KL of the last one tried.
_STEP = 1.25


class Offer(Frozen):
    choice: Choice
    nbytes: int
    cost: float
    """The KL that it is expected to add."""


Offers = dict[str, list[Offer]]
"""By product."""


@dataclass(frozen=True)
class Rung:
    offers: dict[str, Offer]

    @property
    def plan(self) -> WeightPlan:
        return {name: offer.choice for name, offer in self.offers.items()}

    @property
    def nbytes(self) -> int:
        return sum(offer.nbytes for offer in self.offers.values())

    @property
    def cost(self) -> float:
        return sum(offer.cost for offer in self.offers.values())


def choices_for(inputs: int) -> list[Choice]:
    """Gains shrink the error of rounding the inputs, which matters only beside that of 8-bit weights."""

    def widest(*blocks: int) -> int:
        return next((block for block in blocks if inputs % block == 0), 32)

    sizes = dict.fromkeys([(4, widest(128, 64)), (4, 32), (8, widest(64))])
    return [
        Choice.model_validate({"bits": bits, "block": block, "rotated": inputs % block == 0, "balanced": bits == 8})
        for bits, block in sizes
    ]


def ladder(offers: Offers) -> list[Rung]:
    """Each rung makes the one change that removes the most KL for its bytes."""
    chosen = {name: min(own, key=lambda offer: (offer.nbytes, offer.cost)) for name, own in offers.items()}
    rungs = [Rung(chosen)]
    while steps := [
        ((now.cost - offer.cost) / (offer.nbytes - now.nbytes), name, offer)
        for name, now in chosen.items()
        for offer in offers[name]
        if offer.nbytes > now.nbytes and offer.cost < now.cost
    ]:
        _, name, offer = max(steps, key=lambda step: step[0])
        chosen = chosen | {name: offer}
        rungs.append(Rung(chosen))
    return rungs


def smallest_that_fits(rungs: list[Rung], fits: Callable[[Rung], bool]) -> Rung:
    """Failing that, the largest.

    The order of the trials is fixed beforehand, and the first failure ends them. So a plan that is over the budget is
    chosen only if the first such plan passes, and many trials are no riskier than one. A search would seek out luck.
    """
    chosen = rungs[-1]
    if not fits(chosen):
        return chosen
    for rung in reversed(rungs[:-1]):
        if rung.cost >= _STEP * chosen.cost or rung is rungs[0]:
            if not fits(rung):
                break
            chosen = rung
    return chosen
