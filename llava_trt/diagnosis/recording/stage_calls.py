"""Calling one stage of a pipeline, which may be the caller's own code."""

import inspect
from typing import Any

import numpy as np
from PIL.Image import Image

from llava_trt.diagnosis.recording.failures import Slip
from llava_trt.diagnosis.recording.sides import stage_of
from llava_trt.engine.model import Model
from llava_trt.prompt.conversation import Prompt
from llava_trt.vision.pixels import Pixels

# Each stage's arguments.
_ARGUMENTS: dict[str, tuple[str, ...]] = {
    "image": ("file",),
    "preprocess": ("image",),
    "prompt": ("conversation", "layouts"),
    "vision": ("pixel_values",),
    "projector": ("features", "layout"),
    "embed": ("token_ids",),
    "splice": ("prompt", "text_rows", "image_rows"),
    "detokenize": (),
}
# The other stages give arrays.
_RESULTS = {"image": Image, "preprocess": Pixels, "preprocess_grouped": Pixels, "prompt": Prompt}


def call(model: Model, stage: str, *arguments: Any) -> Any:
    with stage_of(model):
        result = getattr(model.pipeline, stage)(*arguments)
    wanted = _RESULTS.get(stage, np.ndarray)
    like_an_array = wanted in (np.ndarray, Image) and hasattr(result, "__array__")
    if not (like_an_array or isinstance(result, wanted)):
        raise Slip(f"The {stage} stage returned {type(result).__name__}. Make it return {wanted.__name__}.")
    return result


def check_signatures(model: Model) -> None:
    """Before any long work, so that a stage which can never be called is not blamed for every row."""
    for stage, arguments in _ARGUMENTS.items():
        arguments += ("layout",) * (stage == "vision" and model.pipeline.vision_takes_layout)
        try:
            inspect.signature(getattr(model.pipeline, stage)).bind(*arguments)
        except TypeError as error:
            wanted = f"{stage}({', '.join(arguments)})"
            raise Slip(f"The {stage} stage cannot be called ({error}). Give a function like {wanted}.") from None
        except ValueError:  # A compiled function need not say what it takes.
            continue
    if not callable(getattr(model.pipeline.language, "submit", None)):
        raise Slip("The language stage has no `submit` method. Give the language stage of another loaded model.")
