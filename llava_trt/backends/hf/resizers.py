"""transformers has two image processors for most families, and their pixels differ. The reference uses Pillow's."""

from dataclasses import replace
from importlib import import_module
from typing import Any

from llava_trt.backends.hf import vision
from llava_trt.backends.hf.generic import inputs
from llava_trt.backends.hf.runtime import quiet_and_exact
from llava_trt.pipeline import Pipeline

PREPROCESSORS = (vision.Preprocessor, inputs.Preprocessor)


def with_torchvision(pipeline: Pipeline) -> Pipeline | None:
    """This hf pipeline with the image processor that a stock `AutoProcessor` gives.

    None if it has no other, or if its preprocessing is hidden.
    """
    single, grouped = pipeline.preprocess, pipeline.preprocess_grouped
    if pipeline.hidden or not isinstance(single, PREPROCESSORS):
        return None
    if (twin := torchvision_twin(single.image_processor)) is None:
        return None
    if isinstance(grouped, vision.Preprocessor):
        grouped = replace(grouped, image_processor=twin)
    return replace(pipeline, preprocess=replace(single, image_processor=twin), preprocess_grouped=grouped)


def torchvision_twin(image_processor: Any) -> Any:
    name = type(image_processor).__name__
    if not name.endswith("Pil"):
        return None
    with quiet_and_exact:
        twin = getattr(import_module("transformers"), name.removesuffix("Pil"), None)
        return twin and twin.from_dict(image_processor.to_dict())
