"""Repeats LLaVA-1.5-7B's MMBench run, in English and Chinese, on transformers and on an engine. It wants a GPU.

python -m eval.accuracy.reproduce_mmbench -o FOLDER [--backend trtllm|tensorrt] [--limit QUESTIONS] [--json]

It follows LLaVA's own scripts: the original checkpoint in float16, padded images, the vicuna_v1 dialogue, greedy
decoding and circular scoring, on the dev sets of 2023-07-12 (English) and 2023-10-03 (Chinese). Run it again with the
same folder to resume.
"""

import argparse
import gc
import json
import sys
from pathlib import Path
from typing import Any

import llava_trt
from llava_trt.cli.output import note, say_table
from llava_trt.multiple_choice.comparison import compare
from llava_trt.multiple_choice.predictions import read_results
from llava_trt.requests.benchmarks.data import load_questions

MODEL = "liuhaotian/llava-v1.5-7b"
DATA = {"en": "MMBench_DEV_EN_20230712", "cn": "MMBench_DEV_CN"}
# From docs/MODEL_ZOO.md in github.com/haotian-liu/LLaVA.
PUBLISHED = {"en": 64.3, "cn": 58.3}


def score_side(options: argparse.Namespace, side: str, data: dict[str, str], **model_options: Any) -> dict[str, Any]:
    """Both languages on one load. The model is gone afterwards, so the GPU need hold only one side."""
    settings = {"prompt_style": "llava", "max_new_tokens": options.max_new_tokens, "limit": options.limit}
    with llava_trt.load(options.model, dtype=options.dtype, **model_options) as model:
        scores = {
            language: llava_trt.evaluate(model, name, options.output / f"{side}-{language}", **settings)
            for language, name in data.items()
        }
    del model
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
    return scores


def reproduce(options: argparse.Namespace) -> dict[str, Any]:
    data = {"en": options.en, "cn": options.cn}
    for name in data.values():  # A failed download should not come after an hour of answers.
        load_questions(name, options.limit)
    # The engine goes first, as it is the likelier to be refused. LLaVA runs its tower in 16 bits too.
    engine = score_side(options, "engine", data, backend=options.backend)
    reference = score_side(options, "hf", data, backend="hf", vision_dtype=options.dtype)
    result = {}
    for language in data:
        runs = [read_results(options.output / f"{side}-{language}", None) for side in ("hf", "engine")]
        comparable = (options.model, data[language], options.limit) == (MODEL, DATA[language], None)
        result[language] = {
            "published": PUBLISHED[language] if comparable else None,
            "hf": reference[language],
            "engine": engine[language],
            "comparison": compare(*runs),
        }
    return result


def show(result: dict[str, Any]) -> None:
    def figure(value: float | None) -> str:
        return "-" if value is None else f"{value:.2f}"

    rows = [
        (
            language.upper(),
            entry["hf"]["questions"],
            figure(entry["published"]),
            *(figure(entry[side]["accuracy"]) for side in ("hf", "engine")),
            *(entry["comparison"][key] for key in ("right_to_wrong", "wrong_to_right")),
            figure(entry["comparison"]["p_value"]),
        )
        for language, entry in result.items()
    ]
    engine = result["en"]["engine"]["backend"]
    say_table(("set", "questions", "published", "hf", engine, "right to wrong", "wrong to right", "p"), rows)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--model", default=MODEL, help="a checkpoint; default: %(default)s")
    parser.add_argument("--backend", choices=("trtllm", "tensorrt", "onnx"), help="default: the best available")
    parser.add_argument("--dtype", default="float16", choices=("float16", "bfloat16", "float32"))
    for language, name in DATA.items():
        parser.add_argument(f"--{language}", default=name, help="a file or a benchmark's name; default: %(default)s")
    parser.add_argument("--limit", type=int, help="only the first questions, for a trial")
    parser.add_argument("--max-new-tokens", type=int, default=1024)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(arguments)
    try:
        result = reproduce(options)
    except llava_trt.UserError as error:
        note(f"error: {error}")
        return 2
    if options.json:
        print(json.dumps(result))
    else:
        show(result)
    return int(any(entry[side]["failed"] for entry in result.values() for side in ("hf", "engine")))


if __name__ == "__main__":
    sys.exit(main())
