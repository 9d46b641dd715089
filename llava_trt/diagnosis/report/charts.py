"""Where a curve's points go on the report's charts, whose vertical axis is logarithmic."""

import math
from dataclasses import dataclass

from llava_trt.diagnosis.measurements import Curve
from llava_trt.numerics.floor import NOISE_MULTIPLE

WIDTH, HEIGHT = 360, 200
LEFT, RIGHT, TOP, BOTTOM = 42, 348, 10, 166
MOST_TICKS = 6
# Rounding alone leaves a KL of almost nothing, which would stretch the axis for no gain.
DECADES_BELOW_THE_FLOOR = 2

Point = tuple[float, float]


@dataclass(frozen=True)
class Chart:
    curve: Curve
    series: dict[str, list[tuple[Point, str]]]
    """Each point with its label."""
    floor: list[Point]
    noise: list[Point]
    """The outline of the area that counts as noise."""
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def lay_out(curve: Curve) -> Chart | None:
    """A value that is not finite is drawn at the top. None if there is nothing to draw."""
    points = [point for series in curve.series.values() for point in series]
    floor = [(x, y) for x, y in curve.floor if math.isfinite(y)]
    sizes = [y for _, y in points + floor if 0 < y < math.inf]
    if not (points and sizes):
        return None
    least = max(min(sizes), min((y for _, y in floor), default=0) / 10**DECADES_BELOW_THE_FLOOR)
    low, high = math.floor(math.log10(least)), math.floor(math.log10(max(sizes) * NOISE_MULTIPLE)) + 1
    first, last = min(x for x, _ in points + floor), max(x for x, _ in points + floor)

    def at(x: float, y: float) -> Point:
        height = (math.log10(min(max(y, 10.0**low), 10.0**high)) - low) / (high - low)
        across = (RIGHT - LEFT) * (x - first) / max(last - first, 1)
        return round(LEFT + across, 1), round(BOTTOM - (BOTTOM - TOP) * height, 1)

    edged = [(first, floor[0][1]), *floor, (last, floor[-1][1])] if floor else []
    step = next(
        size * 10**power for power in range(9) for size in (1, 2, 5) if size * 10**power * MOST_TICKS > last - first
    )
    return Chart(
        curve,
        {
            name: [(at(x, y), f"{name}, {curve.x_label} {x}: {y:.2g}") for x, y in series]
            for name, series in curve.series.items()
            if series
        },
        [at(x, y) for x, y in edged],
        [at(first, 0), *(at(x, y * NOISE_MULTIPLE) for x, y in edged), at(last, 0)] if floor else [],
        [(at(x, 0)[0], f"{x:,}") for x in range(-(-max(first, 0) // step) * step, last + 1, step)],
        [
            (at(first, 10.0**power)[1], _power(power))
            for power in range(high, low - 1, -((high - low) // MOST_TICKS + 1))
        ],
    )


def _power(exponent: int) -> str:
    return f"{10.0**exponent:g}" if -3 < exponent < 4 else f"1e{exponent}"
