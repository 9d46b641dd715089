"""What a user can choose for a diagnosis. The docstrings are the flags' help."""

from pathlib import Path

from pydantic import NonNegativeInt, PositiveInt

from llava_trt.multiple_choice.settings import EvalOptions

REPORT_FILE, RESULT_FILE, MEASUREMENTS_FILE = "report.html", "diagnosis.json", "measurements.json"


class DiagnoseOptions(EvalOptions):
    sweep: bool = False
    """Also try lengths up to the engine's limit, each batch size, and long cached prefixes."""
    controls: PositiveInt | None = None
    """How many rows to follow stage by stage whether or not they flip. Default: 2 to 8, by the data's size."""
    max_flips: NonNegativeInt = 128
    """The most flipped rows to follow stage by stage. Default: 128."""
    traces: Path | None = None
    """The folder for the reference's traces. Default: one in the cache."""
    record_only: bool = False
    """Only record the reference's traces in --traces, for a diagnosis on another machine."""
