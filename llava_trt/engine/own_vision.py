"""A model with the user's own vision engine in place of its tower."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from llava_trt.backends.vision_engine.engine import VisionEngine, open_graph
from llava_trt.backends.vision_engine.files import find_engine
from llava_trt.engine.image_embeds import checking, joining
from llava_trt.engine.manifest import is_engine, read_manifest
from llava_trt.engine.model import Model, described_vision, image_newline
from llava_trt.engine.plan import fingerprint
from llava_trt.errors import UserError
from llava_trt.options import DType, LoadOptions
from llava_trt.storage import expanded

_FINEST_FIRST: tuple[DType, ...] = ("float32", "float16", "bfloat16")


def load_with_vision_engine(name: str, options: LoadOptions, load: Callable[[str, LoadOptions], Model]) -> Model:
    assert options.vision_engine is not None
    files = find_engine(options.vision_engine)
    if options.vision_weights:
        raise UserError("--vision-weights quantises our tower, which --vision-engine replaces. Leave one of them out.")
    # The options that speak of the user's engine are kept from the rest of the model.
    theirs = {"vision_dtype": None}
    if not files.is_onnx and _backend(name, options) not in (None, "trtllm"):
        theirs["trtllm_python"] = None
    with ExitStack() as on_failure:
        # First, so that a bad file is refused before a build, and TensorRT-LLM sees what memory is left.
        graph = open_graph(files, options)
        on_failure.callback(graph.close)
        model = on_failure.enter_context(load(name, options.model_copy(update=theirs)))
        vision, hidden_size = described_vision(model, "--vision-engine")
        engine = VisionEngine(files, graph, vision, hidden_size)
        source, projector, dtype = f"The vision engine {files.path}", model.pipeline.projector, _dtype(engine, options)
        if engine.holds_projector:
            newline = files.newline(hidden_size) if vision.any_resolution else None
            newline = image_newline(model, vision) if newline is None else newline
            projector = joining(vision, hidden_size, newline, source)
        else:
            dtype = max(dtype, model.settings.vision_dtype, key=_FINEST_FIRST.index)  # Our projector still runs.
            if engine.gives_wrong_rows:
                projector = checking(projector, vision.tower.feature_shape, source)
        on_failure.pop_all()
    return replace(
        model,
        pipeline=replace(model.pipeline, vision=engine, projector=projector),
        settings=model.settings.model_copy(update={"vision_dtype": dtype, "vision_weights": None}),
        options=options,
        fingerprint=fingerprint(model.fingerprint, engine.digest),
    )


def _backend(name: str, options: LoadOptions) -> str | None:
    return read_manifest(folder).settings.backend if is_engine(folder := expanded(name)) else options.backend


def _dtype(engine: VisionEngine, options: LoadOptions) -> DType:
    """A plan with float32 tensors may compute in 16 bits, which only the user can tell."""
    if options.vision_dtype not in (None, engine.dtype) and engine.dtype != "float32":
        raise UserError(
            f"The vision engine {engine.files.path} is in {engine.dtype}, so --vision-dtype {options.vision_dtype} "
            "cannot apply. Leave it out."
        )
    return options.vision_dtype or engine.dtype
