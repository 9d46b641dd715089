"""What a user can choose for a diagnosis. The docstrings are the flags' help."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from llava_trt.options import DType
from llava_trt.requests.options import DataOptions

REPORT_FILE, RESULT_FILE, MEASUREMENTS_FILE = "report.html", "diagnosis.json", "measurements.json"
JUNIT_FILE, SUMMARY_FILE = "junit.xml", "summary.md"
BUG_REPORT_FILE = "bug-report.md"
SCRIPT_FILE, SCRIPT_STEPS_FILE, SCRIPT_DATA_FILE = "reproduce.py", "reproduce_steps.py", "reproduce.json"
PRIVATE_DATA_FILE = "private-requests.json"
TRIGGER_STEM = "trigger-"

_BUG_NAMES = """
    exif-ignored alpha-background channel-order recompression size-cap images-reordered image-dropped stale-image
    pixel-layout resize-filter resize-geometry normalisation tiling prompt-tokens prompt-cut system-turn turns
    image-position other-template feature-layer class-token vision-norm vision-activation projector-activation
    pixel-shuffle image-rows positions rope attention-mask attention-scale norm-epsilon logit-scale kv-cache-dtype
    compute-dtype head-layout setting weights module penalty end-tokens minimum-length forced-tokens
    logprob-temperature space-markers split-characters special-tokens-shown stripped-space
    reply-cut colours
"""
BUG_NAMES = _BUG_NAMES.split()

Resizer = Literal["pillow", "torchvision"]


class DiagnoseOptions(DataOptions):
    explore: NonNegativeInt | None = None
    """The most requests of our own that look for a fault's trigger. 0 sends none. Default: 400, or 2,000 in a sweep."""
    sweep: bool = False
    """Explore every boundary up to the engine's limit, each batch size, and bugs beneath rounding."""
    controls: PositiveInt | None = None
    """How many prompts to check stage by stage even if their answers agree. Default: 2 to 8, by the data's size."""
    max_flips: NonNegativeInt = 128
    """The most changed answers to check stage by stage. Default: 128."""
    search_seconds: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 300
    """The time allowed for naming the bug, once a difference is found. 0 turns the search off. Default: 300."""
    ignore: tuple[str, ...] = ()
    """Accept the bug of this name, such as stripped-space, and judge the rest. Repeat the flag for several."""
    resizer: Resizer | None = None
    """Which of its two resizers transformers uses. Default: the engine's if that shows, and else pillow."""
    reference_dtype: DType | None = None
    """The dtype that transformers runs in. 16 bits hide small faults. Default: float32 if it fits in any way."""
    traces: Path | None = None
    """The folder for the reference's traces. Default: one in the cache."""
    record_only: bool = False
    """Only record the reference's traces in --traces, for a diagnosis on another machine."""
    allow_flips: Annotated[float, Field(ge=0, le=100)] | None = None
    """A budget: exit with 0 if at most this percentage of answers differ, whatever the verdict."""
    allow_kl: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    """A budget: exit with 0 if the mean KL from transformers' odds to the engine's is at most this."""
