"""What a user can choose for a calibrated build. The docstrings are the flags' help."""

from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveInt, field_validator

from llava_trt.requests.options import FileOptions


class CalibrationOptions(FileOptions):
    calibrate: str | None = None
    """Round the weights so as to keep the answers to these requests: a file, or a benchmark's name (onnx)."""
    max_kl: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """Choose each layer's precision, for the smallest decoder shown to keep within this mean KL (onnx)."""
    tiling: bool = True
    """Split the images of --calibrate into tiles, if the model does. Give --no-tiling if the engine will run so."""
    limit: PositiveInt | None = None
    """Calibrate on only the first N questions or requests."""
    max_new_tokens: PositiveInt = 64
    """The longest reply to a request of --calibrate. Default: 64."""
    prompt_style: str | None = None
    """How a benchmark's questions are worded, as for `eval`. Default: the model's way."""
    allow_image_host: tuple[str, ...] = ()
    """Fetch the requests' image URLs from this host, as for `diagnose`."""

    @field_validator("calibrate", mode="before")
    @classmethod
    def _path_as_text(cls, value: object) -> object:
        if value == "":
            raise ValueError("it is empty")
        return str(value) if isinstance(value, Path) else value
