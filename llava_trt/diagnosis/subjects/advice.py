"""What to try on one of our own engines. It names only flags that would change something."""

from llava_trt.engine.model import Model, is_custom
from llava_trt.options import flag_for


def advice_for(model: Model) -> dict[str, str]:
    """By stage, and for "overflow", "batches" and "caches". Our flags cannot mend a caller's own code."""
    if is_custom(model):
        return {}
    advice = {
        "vision": _vision(model),
        "language": _language(model),
        "overflow": _overflow(model),
        "batching": _batching(model, "max_batch_size", "prefix_cache_mib", "feature_cache_mib"),
        "batches": _batching(model, "max_batch_size"),
        "caches": _batching(model, "prefix_cache_mib"),
    }
    return {topic: text for topic, text in advice.items() if text}


def _vision(model: Model) -> str | None:
    if model.settings.vision_weights:
        return "Quantised weights move the tower's features. Build without --vision-weights."
    if model.settings.vision_dtype == "float32" or getattr(model.options, "vision_engine", None):
        return None
    return "Try --vision-dtype float32. If it still drifts, check the tower's weights and its feature layer."


def _language(model: Model) -> str | None:
    settings = model.settings
    if model.manifest and "language_engine" in model.manifest.details:
        return None
    if settings.weights:
        finer = ", or with --weights int8" * (settings.weights in ("int4", "int8-per-channel"))
        finer += ", or with --weights int16" * (settings.weights == "int8" and settings.backend == "onnx")
        smaller = " Unquantised, --dtype float16 takes half of float32's room." * (settings.dtype == "float32")
        return f"Quantised weights move the logits. Build without --weights{finer}.{smaller}"
    finer = {"bfloat16": "--dtype float16 or float32", "float16": "--dtype float32"}.get(settings.dtype, "")
    return finer and f"Try {finer}, for other kernels and finer rounding. If it still drifts, compare the weights."


def _overflow(model: Model) -> str | None:
    dtypes = {
        **model.settings.model_dump(include={"dtype", "vision_dtype"}),
        "embeds_dtype": model.pipeline.embeds_dtype,
    }
    narrow = [flag_for(name) for name, dtype in dtypes.items() if dtype == "float16"]
    return f"These values do not fit float16. Use float32 or bfloat16 for {' and '.join(narrow)}." if narrow else None


def _batching(model: Model, *options: str) -> str | None:
    off = {"max_batch_size": 1, "prefix_cache_mib": 0, "feature_cache_mib": 0}
    in_use = model.options.model_dump() | {"max_batch_size": model.settings.max_batch_size}
    if model.backend not in ("onnx", "tensorrt"):
        in_use["prefix_cache_mib"] = 0
    flags = [f"{flag_for(name)} {off[name]}" for name in options if in_use[name] != off[name]]
    return f"Run with {' '.join(flags)} for now{', then add each back' * (len(flags) > 1)}." if flags else None
