"""Running each stage once before any client can ask."""

from contextlib import suppress

from PIL import Image
from starlette.types import ASGIApp

from llava_trt.engine.model import Model
from llava_trt.errors import NumericalError
from llava_trt.language.request import LanguageRequest
from llava_trt.language.sampling import Sampling
from llava_trt.pipeline import Pipeline
from llava_trt.prompt.conversation import Prompt
from llava_trt.server.app import create_app
from llava_trt.server.options import ServeOptions


def create_warm_app(model: Model, options: ServeOptions) -> ASGIApp:
    """A back end may load a graph on first use. After this, none is left to load, or to turn out damaged."""
    if model.description is None:  # Loading it has run every stage.
        return create_app(model, options)
    if model.description.vision:
        # An overflow says that the stage has loaded, and need not recur on a client's input.
        with suppress(NumericalError):
            _run_vision(model.pipeline)
    with suppress(NumericalError):
        _run_language(model.pipeline)
    return create_app(model, options)


def _run_vision(pipeline: Pipeline) -> None:
    # Even a small image may be cut into many tiles, and one is enough for the tower.
    pixels = pipeline.preprocess(Image.new("RGB", (64, 64), "gray"))
    features = pipeline.vision(pixels.values[:1])
    pipeline.projector(features.repeat(len(pixels.values), axis=0), pixels.layout)


def _run_language(pipeline: Pipeline) -> None:
    prompt, prefill_and_decode = Prompt((0,)), Sampling(max_new_tokens=2)
    embeds = pipeline.hand_over(pipeline.embed(prompt.token_ids))
    pipeline.submit(LanguageRequest(prompt, embeds, prefill_and_decode, bypass_cache=True)).result()
