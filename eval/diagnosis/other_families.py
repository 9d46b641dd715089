"""Does `diagnose` name faults planted in the families that only transformers runs, and leave healthy models alone?

    python -m eval.diagnosis.other_families [--only WORDS]

Each seeded small model is diagnosed in this process, and behind a stand-in for a plain OpenAI server. Exits with 1
unless every healthy one passes, every fault gets its stage alone in this process, and no span lacks it on the server.
"""

import argparse
import io
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

from eval.planted.bench import Bench, Subject
from llava_trt.backends.hf.anatomy import Anatomy
from llava_trt.engine.reference import wrap_transformers
from llava_trt.options import LoadOptions
from tests.stand_ins.servers import stand_in_server
from tests.support import tiny_others

FAMILIES = tuple(tiny_others.RECIPES)
QWEN = tuple(name for name in FAMILIES if name.startswith("qwen"))
ROWS = 3


@dataclass(frozen=True)
class Change:
    stage: str | None
    """None for a healthy model."""
    apply: Callable[[Any, Any], object]
    """It patches a transformers model and its processor."""
    families: tuple[str, ...] = FAMILIES
    dtype: str = "float32"


def _bad_tower_layer(model: Any, _: Any) -> None:
    matrices = [weight for weight in Anatomy(model).tower_blocks[1].parameters() if weight.ndim == 2]
    matrices[-1].data *= 1.2


def _positions(change: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[Any, Any], object]:
    def hook(_module: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return arguments[0], change(arguments[1]), *arguments[2:]

    return lambda model, _: model.get_decoder().rotary_emb.register_forward_pre_hook(hook)


def _without(argument: str, owner: Callable[[Any], Any]) -> Callable[[Any, Any], object]:
    def hook(_module: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        return arguments, keywords | {argument: None}

    return lambda model, _: owner(model).register_forward_pre_hook(hook, with_kwargs=True)


def _images(**settings: Any) -> Callable[[Any, Any], object]:
    return lambda _, processor: vars(processor.image_processor).update(settings)


def _fewer_pixels(_: Any, processor: Any) -> None:
    size = processor.image_processor.size
    size.shortest_edge //= 3


def _with_torchvision(model: Any, processor: Any) -> None:
    processor.image_processor = transformers.AutoImageProcessor.from_pretrained(model.name_or_path)


CHANGES = {
    "healthy": Change(None, lambda *_: None),
    "healthy, with torchvision's resize": Change(None, _with_torchvision),
    "healthy, in bfloat16": Change(None, lambda *_: None, dtype="bfloat16"),
    "one bad tower layer": Change("vision", _bad_tower_layer),
    "positions that advance at half speed": Change("language", _positions(lambda ids: ids // 2)),
    "an image's rows and columns swapped in its positions": Change(
        "language", _positions(lambda ids: ids[[0, 2, 1]]), QWEN
    ),
    "no tower features in the first decoder layers": Change(
        "language", _without("deepstack_visual_embeds", lambda model: model.get_decoder()), ("qwen3-vl",)
    ),
    "a causal mask over the image": Change(
        "language", _without("attention_mask", lambda model: model.get_decoder()), ("gemma3",)
    ),
    "nearest-neighbour resize": Change("preprocess", _images(resample=Image.Resampling.NEAREST)),
    "another pixel limit": Change("preprocess", _fewer_pixels, QWEN),
    "fewer tiles": Change("preprocess", _images(max_patches=1), ("internvl",)),
}
CASES = [(family, name) for family in FAMILIES for name, change in CHANGES.items() if family in change.families]


def patched(bench: Bench, family: str, name: str) -> tuple[Any, Any]:
    folder, change = bench.checkpoint(family), CHANGES[name]
    model, processor = (
        bench.transformers(folder, dtype=change.dtype),
        transformers.AutoProcessor.from_pretrained(folder),
    )
    processor.image_processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    change.apply(model, processor)
    return model, processor


def run_loaded(bench: Bench, family: str, name: str) -> dict[str, Any]:
    model, processor = patched(bench, family, name)
    return bench.diagnose(Subject(model, bench.checkpoint(family)), processor=processor, limit=ROWS)


def run_served(bench: Bench, family: str, name: str) -> dict[str, Any]:
    model = wrap_transformers(*patched(bench, family, name), None, LoadOptions())
    with stand_in_server("openai", model) as url:
        return bench.diagnose(Subject(url, bench.checkpoint(family)), dtype=CHANGES[name].dtype, limit=ROWS)


def is_right(name: str, result: dict[str, Any], served: bool = False) -> bool:
    change, causes = CHANGES[name], result["causes"]
    if change.stage is None:
        return result["verdict"] in (("match",) if change.dtype == "float32" else ("match", "noise"))
    if served:
        return bool(causes) and all(change.stage in cause["stages"] for cause in causes)
    return [cause["stage"] for cause in causes] == [change.stage]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", metavar="WORDS", default="", help="run the cases whose line holds these words")
    only = parser.parse_args().only
    if not (cases := [case for case in CASES if only in " | ".join(case)]):
        parser.error(f"no case holds {only!r}")
    right: dict[tuple[bool, bool], list[bool]] = {}
    print("| model | change | in this process | behind a server |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LLAVA_TRT_CACHE"] = str(Path(folder) / "cache")
        bench = Bench(Path(folder))
        for family, name in cases:
            cells = [family, name]
            for served, run in ((False, run_loaded), (True, run_served)):
                with redirect_stderr(io.StringIO()):
                    result = run(bench, family, name)
                right.setdefault((served, CHANGES[name].stage is None), []).append(ok := is_right(name, result, served))
                said = "; ".join(" or ".join(cause["stages"]) for cause in result["causes"]) or result["verdict"]
                cells.append(said + " (WRONG)" * (not ok))
            print("| " + " | ".join(cells) + " |", flush=True)
    print()
    for (served, healthy), marks in sorted(right.items()):
        what = "healthy models passed" if healthy else "faults were named"
        print(f"{'Behind a server' if served else 'In this process'}, {sum(marks)} of {len(marks)} {what}.")
    return int(not all(map(all, right.values())))


if __name__ == "__main__":
    sys.exit(main())
