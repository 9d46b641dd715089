"""Words that several checks share."""

import math
from decimal import Decimal

from llava_trt.wording import amount, number


def beside(error: float, floor: float) -> str:
    """What rounding gives, in the unit that `amount` chooses for the error."""
    as_percent = amount(error).endswith("%") and math.isfinite(floor)
    usual = f"{Decimal(f'{100 * floor:.2g}'):f}%" if as_percent else number(floor)
    return f"(rounding alone gives {usual})"
