"""A benchmark's figures beside their targets."""

import operator
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from llava_trt.cli.output import say_table

_SENSES = {">=": operator.ge, "<=": operator.le, "<": operator.lt}


@dataclass(frozen=True)
class Row:
    work: str
    unit: str
    ours: float
    baseline: float | None
    """None if the target is on our figure itself."""
    sense: str
    target: float
    ceiling: float | None = None
    """The best figure that this machine's arithmetic or memory allows."""
    our_kl: float | None = None
    baseline_kl: float | None = None

    @property
    def ratio(self) -> float | None:
        return None if self.baseline is None else self.ours / self.baseline

    @property
    def met(self) -> bool:
        return bool(_SENSES[self.sense](self.ours if self.ratio is None else self.ratio, self.target))

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"ratio": self.ratio, "met": self.met}


def show(rows: Sequence[Row]) -> None:
    def cells(row: Row) -> list[str]:
        figures = ["" if value is None else f"{value:.4g}" for value in (row.ours, row.baseline)]
        ratio = "" if row.ratio is None else f"{row.ratio:.2f}"
        share = f"{row.ours / row.ceiling:.0%}" if row.ceiling else ""
        kl = ", ".join(f"{value:.2g}" for value in (row.our_kl, row.baseline_kl) if value is not None)
        verdict = [f"{row.sense} {row.target:g}", "yes" if row.met else "NO"]
        return [row.work, row.unit, *figures, ratio, *verdict, share, kl]

    say_table(
        ["work", "unit", "ours", "baseline", "ratio", "target", "met", "of ceiling", "each side's KL"], map(cells, rows)
    )


def draw(rows: Sequence[Row], path: str) -> None:
    """A bar for each ratio that should be high, with a tick at its target."""
    from matplotlib.figure import Figure

    shown = [row for row in reversed(rows) if row.ratio is not None and row.sense == ">="]
    figure = Figure(figsize=(8, 0.4 * len(shown) + 0.8), layout="constrained")
    axes = figure.subplots()
    colours = ["#2f7d5b" if row.met else "#c2562f" for row in shown]
    axes.barh([row.work for row in shown], [row.ratio for row in shown], color=colours, log=True, left=0)
    axes.scatter([row.target for row in shown], range(len(shown)), marker="|", s=300, color="black", label="target")
    for place, row in enumerate(shown):
        axes.text(1.08 * max(row.ratio or 0, row.target), place, f"{row.ratio:.2f}x", va="center")
    axes.set_xticks([0.5, 1, 2, 4, 8, 16, 32], ["0.5", "1", "2", "4", "8", "16", "32"])
    axes.set(xlim=(0.4, 50), xlabel="times as fast")
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper right", frameon=False)
    figure.savefig(path, metadata={"Date": None})
