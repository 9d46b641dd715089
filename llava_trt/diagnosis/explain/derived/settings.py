"""Each setting in the checkpoint's files: left at its default, at another family's usual value, or fitted."""

import copy
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import permutations
from typing import Any

from PIL import Image

from llava_trt.diagnosis.explain.changes import Entry, Parameters, Scene
from llava_trt.diagnosis.explain.plain import Run
from llava_trt.diagnosis.stages import Stage

ACTIVATIONS = ["gelu", "gelu_pytorch_tanh", "quick_gelu", "relu", "silu", "linear"]
_IDLE = re.compile(
    r"^_|dropout|initializer|init_|_ids?$|_index$|use_cache|dtype|version|^output_|return_|chunk_size|architectures"
    r"|_type$|label|pretraining|is_encoder|vocab|tie_|_processor|processor_|data_format|device|image_mean|image_std"
)
# By a key's pattern: the bug's name, and the values that other families have.
_KNOWN: dict[str, tuple[str | None, list[Any]]] = {
    r"rope_theta": ("rope", [1e4, 1e5, 1e6, 5e5, 5e4, 1e3, 5e6, 1e7]),
    r"rope_type": ("rope", ["default", "linear", "dynamic"]),
    r"rope|rotary": ("rope", []),
    r"eps(ilon)?$": ("norm-epsilon", [1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-12]),
    r"^projector.*act": ("projector-activation", ACTIVATIONS),
    r"^vision.*(_act|activation)": ("vision-activation", ACTIVATIONS),
    r"_act$|activation": (None, ACTIVATIONS),
    r"feature_layer": ("feature-layer", [-1, -2, -3, -4]),
    r"select_strategy": ("class-token", ["default", "full"]),
    r"sliding_window": ("attention-mask", [None]),
    r"^resample": ("resize-filter", list(range(6))),
    r"rescale|normalize": ("normalisation", [1.0, 1 / 255**2, 1 / 256, 1 / 127.5]),
    r"split|crop_to_patches|pan_and_scan|longest_edge|_pixels|_tiles|_patches$": ("tiling", []),
    r"^(size|crop_size|do_pad|do_center_crop|do_resize)": ("resize-geometry", []),
}
_SIDES = [128, 224, 256, 336, 384, 448, 512, 768, 1024, 1536, 2048, 2560, 3072]
_EVERY_LAYER = tuple(range(64))
_IMAGE_TOKENS = [4, 16, 64, 128, 256, 512, 768, 1024, 1280, 2048, 4096]


def set_in_config(run: Run, key: str, value: Any) -> None:
    run.configure(key, list(value) if isinstance(value, tuple) else value)
    if run.image_processor and hasattr(run.processor, key):
        run.set(run.processor, key, value)


def set_in_preprocessor(run: Run, key: str, value: Any) -> None:
    name, _, field = key.partition(".")
    if field:
        size = copy.copy(getattr(run.image_processor, name))
        size[field] = value
        value = size
    run.set(run.image_processor, name, value)
    if name in run.options:
        run.set(run, "options", run.options | {name: value})


def set_in_tokenizer(run: Run, key: str, value: Any) -> None:
    name, *path = key.split(".")
    backend = run.tokenizer.backend_tokenizer
    if not path:
        return run.set(backend if hasattr(backend, name) else run.tokenizer, name, value)
    part = copy.deepcopy(getattr(backend, name))
    state = inner = json.loads(part.__getstate__())
    for step in path[:-1]:
        inner = inner[int(step) if step.isdecimal() else step]
    inner[path[-1]] = value
    part.__setstate__(json.dumps(state).encode())
    return run.set(backend, name, part)


def entries(run: Run) -> Iterator[Entry]:
    config = run.model.config
    defaults = dict(_flat(_default(config)))
    for key, own in _flat(config.to_dict()):
        stage: Stage = "language" if "." not in key or key.startswith("text_config") else "vision"
        if "." not in key and hasattr(config, "text_config") and not hasattr(config.text_config, key):
            stage = "vision" if key.startswith("vision") else "projector"
        # A reply's tokens cannot show how an image's positions are laid out.
        level = "words" if stage == "language" and "mrope" not in key else "flat"
        yield from _entry(set_in_config, "config.json", key, own, _values(key, own, defaults), stage, level)
    if processor := run.image_processor:
        defaults = dict(_flat(_default(processor)))
        for key, own in _flat(json.loads(processor.to_json_string()) | run.options):
            values = _sizes(processor, key, own) + _values(key, own, defaults)
            if "size." in key and type(own) is int and not hasattr(processor, "merge_size"):
                values = [side for side in values if side and side <= 3 * own]  # More would make thousands of tiles.
            level = "detail" if key == "resample" else "shape" if _known(key)[0] == "resize-geometry" else "flat"
            yield from _entry(set_in_preprocessor, "preprocessor_config.json", key, own, values, "preprocess", level)
    yield from _of_tokenizer(run)


def _of_tokenizer(run: Run) -> Iterator[Entry]:
    backend, make = getattr(run.tokenizer, "backend_tokenizer", None), partial(_entry, set_in_tokenizer)
    for name in ("normalizer", "pre_tokenizer", "decoder"):
        if (part := getattr(backend, name, None)) is None:
            continue
        where: Any = ("detokenize", "text") if name == "decoder" else ("prompt", "words")
        yield from make("tokenizer.json", name, "its own", [None] * (name == "normalizer"), *where)
        for key, own in _flat(json.loads(part.__getstate__()), f"{name}."):
            values = ["always", "first", "never"] if key.endswith("scheme") else [not own] * isinstance(own, bool)
            yield from make("tokenizer.json", key, own, values, *where)
    own = bool(run.tokenizer.clean_up_tokenization_spaces)
    yield from make("tokenizer_config.json", "clean_up_tokenization_spaces", own, [not own], "detokenize", "text")


def _entry(
    apply: Callable[..., None], file: str, key: str, own: Any, values: list[Any], stage: Stage, level: Any
) -> Iterator[Entry]:
    def spelt(value: Any) -> str:
        if key == "resample":
            return f"{value} ({Image.Resampling(value).name.lower()})"
        if value == _EVERY_LAYER:
            return "a list of every layer"
        return f"{value:.7g}" if isinstance(value, float) else json.dumps(value)

    def guess(scene: Scene) -> list[Parameters]:
        return guesses if scene.files or level in ("words", "text") else []

    def says(key: str, value: Any) -> str:
        return f"acts as if {key} were {spelt(value)}, where {file} has {spelt(own)}"

    def fix(key: str, value: Any) -> str:
        return f"Set {key} to {spelt(own)} in the engine, in place of {spelt(value)}."

    others = [tuple(value) if isinstance(value, list) else value for value in values if value != own]
    guesses: list[Parameters] = [{"key": key, "value": value} for value in dict.fromkeys(others)]
    fits = isinstance(own, float) or (type(own) is int and own >= 16 and apply is set_in_preprocessor) or "theta" in key
    if guesses:
        name = _known(key)[0] or "setting"
        yield Entry(name, (stage,), level, says, fix, guess, apply, fit=("value",) * fits, about=(key, own))


def _known(key: str) -> tuple[str | None, list[Any]]:
    return next((known for pattern, known in _KNOWN.items() if re.search(pattern, key)), (None, []))


def _values(key: str, own: Any, defaults: Mapping[str, Any]) -> list[Any]:
    if _IDLE.search(key.rpartition(".")[2]) and not key.endswith("rope_type"):
        return []
    values = [] if isinstance(own, bool) or own is None else list(_known(key)[1])
    if isinstance(own, bool):
        values.append(not own)
    elif isinstance(own, float) or "theta" in key:
        values += [own * 2.0, own / 2, 1.0]
    elif isinstance(own, int) and not values:
        values += [own * 2, own // 2, *([own - 1, own + 1] if abs(own) < 16 else [])]
    elif isinstance(own, list) and own and all(type(one) is int for one in own):
        values += [*map(list, permutations(own))] if len(own) < 4 else [own[::-1]]
        values += [[], [one - 1 for one in own], [one + 1 for one in own], _EVERY_LAYER] * ("index" in key)
    elif isinstance(own, list) and own and all(isinstance(one, float | str) for one in own):
        values += [[one] * len(own) for one in ([1.0] if isinstance(own[0], float) else dict.fromkeys(own))]
    default = defaults.get(key, own)
    return [*[default] * (own is not None and not isinstance(default, dict)), *values]


def _sizes(processor: Any, key: str, own: Any) -> list[int]:
    """The smallest first. Its effect is the largest, so one pass shows whether the others are worth trying."""
    if not (type(own) is int and re.search(r"size\.|pixels", key)):
        return []
    if not hasattr(processor, "merge_size"):
        tile = (getattr(processor, "max_image_size", None) or {}).get("longest_edge", 0)
        return sorted({*(tile * tiles for tiles in range(1, 7)), *_SIDES})
    return [(processor.patch_size * processor.merge_size) ** 2 * tokens for tokens in _IMAGE_TOKENS]  # In pixels.


def _default(settings: Any) -> dict[str, Any]:
    """What its class, and each inner config's, has when it is told nothing."""
    found: dict[str, Any] = {}
    with suppress(Exception):  # Some classes cannot be made so.
        found = json.loads(json.dumps(type(settings)().to_dict(), default=dict))
    return found | {name: _default(getattr(settings, name)) for name in getattr(settings, "sub_configs", ())}


def _flat(settings: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items() if isinstance(settings, Mapping) else enumerate(settings):
        if isinstance(value, Mapping) or (isinstance(value, list) and value and isinstance(value[0], Mapping)):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
