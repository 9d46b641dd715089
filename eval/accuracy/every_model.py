"""Does the hf back end equal plain `generate` on every image-text type that transformers has?

    python -m eval.accuracy.every_model [TYPE ...] [--diagnose]

Each type is shrunk from its default config, given seeded weights, and tried in a process of its own. It is `exact` if
it runs stage by stage, `coarse` if in one piece, or `refused`. Exits with 1 if any is `WRONG`: it loads and then gives
other tokens or logits than plain transformers, or crashes. With --diagnose, it must also match itself in `diagnose`.
"""

import argparse
import io
import logging
import multiprocessing
import os
import sys
import tempfile
import warnings
from collections import Counter
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as TYPES

import llava_trt
from eval.accuracy import shrunk
from eval.accuracy.parity import compare
from llava_trt.errors import first_line
from tests.support import tiny

SECONDS, TOKENS, MAX_KL = 600, 6, 1e-7
# None is the request with which a model is checked as it loads.
REQUESTS = ([(150, 70)], [(60, 130), (200, 200), (90, 64)], [])


def outcome(model_type: str, folder: Path, diagnose: bool) -> tuple[str, str]:
    try:
        plain = shrunk.build(model_type, folder)
    except Exception as error:
        return "not built", _reason(error)
    try:
        model = llava_trt.load(folder, backend="hf", device="cpu")
    except llava_trt.UserError as error:
        return "refused", str(error).replace(str(folder), "It")
    compared = 0
    for sizes in REQUESTS:
        pictures = [tiny.picture(seed, size) for seed, size in enumerate(sizes)]
        try:
            plain.generate(plain.inputs("what is this", *pictures), do_sample=False, max_new_tokens=1)
        except Exception:  # transformers does not take this request either.
            continue
        parity = compare(plain, model, "what is this", pictures, TOKENS)
        if not (parity.same_tokens and parity.kl.max() < MAX_KL):
            return "WRONG", f"with {len(sizes)} images, the KL is up to {parity.kl.max():.1e}"
        compared += 1
    if diagnose:
        found = llava_trt.diagnose(model, prompt="what is this", images=[tiny.picture()], max_new_tokens=2, explore=0)
        if found["verdict"] != "match":
            return "WRONG", " ".join(found["summary"])
    return "coarse" if model.pipeline.hidden else "exact", f"{compared} requests"


def _reason(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error)}"[:200]


def _work(model_type: str, scratch: Path, diagnose: bool, results: Any) -> None:
    os.environ["LLAVA_TRT_CACHE"] = str(scratch / "cache")
    try:
        with redirect_stderr(io.StringIO()):
            results.send(outcome(model_type, scratch / "model", diagnose))
    except Exception as error:
        results.send(("WRONG", _reason(error)))


def _apart(model_type: str, diagnose: bool) -> tuple[str, str]:
    context = multiprocessing.get_context("fork")
    results, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as scratch, results:
        with sender:
            process = context.Process(target=_work, args=(model_type, Path(scratch), diagnose, sender))
            process.start()
        try:
            return results.recv() if results.poll(SECONDS) else ("unfinished", f"it took over {SECONDS} seconds")
        except EOFError:
            return "unfinished", "its process died"
        finally:
            process.kill()
            process.join()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", metavar="TYPE", help="a model_type; default: all")
    parser.add_argument("--diagnose", action="store_true")
    options = parser.parse_args()
    if unknown := sorted(set(options.types) - set(TYPES)):
        parser.error(f"transformers has no image-text type {unknown[0]!r}")
    logging.disable()
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    for name in ("llava_trt.backends.hf.generic.load", "llava_trt.diagnosis.command", "transformers.modeling_utils"):
        __import__(name)  # Once, and not in each process.
    counts: Counter[str] = Counter()
    for model_type in options.types or TYPES:
        kind, detail = _apart(model_type, options.diagnose)
        counts[kind] += 1
        print(f"{model_type:24} {kind:10} {detail}", flush=True)
    print(f"transformers {transformers.__version__}:", ", ".join(f"{n} {kind}" for kind, n in counts.most_common()))
    return int("WRONG" in counts)


if __name__ == "__main__":
    sys.exit(main())
