"""Diagnose three engines on 40 logged caption and OCR requests of 64 tokens, and hold the int8 one to two budgets.

    python -m eval.diagnosis.budgets PHOTOS DIAGRAMS -o FOLDER [--only ENGINE ...]

PHOTOS and DIAGRAMS are question files, such as MMBench_DEV_EN and AI2D_TEST. Only their first 10 pictures are used.
The int8 engine runs once, with the loose budget. The tight one is applied to the measurements that this saves.
"""

import argparse
import json
import subprocess
import sys
from itertools import islice, product
from pathlib import Path
from typing import Any

from llava_trt.client.chat import data_url
from llava_trt.diagnosis.gate import gate
from llava_trt.diagnosis.measurements import Measurements
from llava_trt.requests.benchmarks.data import load_questions
from llava_trt.requests.questions import all_rows

PICTURES, TOKENS = 10, 64
PROMPTS = {
    "caption": ("Describe this image in detail.", "Write a caption for this picture, and say what stands out."),
    "ocr": ("Transcribe all the text in this image.", "List every label in this diagram."),
}
LOOSE, TIGHT = ("--allow-kl", "0.1"), {"allow_kl": 0.001, "allow_flips": 5}
ENGINES = {
    "float32": (("--backend", "onnx"), {"match"}),
    "bfloat16": (("--backend", "hf", "--dtype", "bfloat16"), {"match", "noise"}),
    "int8": (("--backend", "onnx", "--weights", "int8", *LOOSE), {"drift"}),
}
# Nearly every long reply of a quantised engine parts somewhere, and a few are enough to find the stage.
SHARED = ("--no-tiling", "--max-seq-len", "512", "--max-flips", "4", "--search-seconds", "0", "--json")


def write_batch_file(path: Path, sources: dict[str, str]) -> None:
    with path.open("w") as file:
        for kind, data in sources.items():
            images = dict.fromkeys(image for row in all_rows(load_questions(data)) for image in row.images)
            for number, (image, prompt) in enumerate(product(islice(images, PICTURES), PROMPTS[kind])):
                picture = {"type": "image_url", "image_url": {"url": data_url(image.load())}}
                content = [picture, {"type": "text", "text": prompt}]
                body = {"messages": [{"role": "user", "content": content}], "max_tokens": TOKENS, "temperature": 0.7}
                print(json.dumps({"custom_id": f"{kind}-{number}", "body": body}), file=file)


def holds(name: str, status: int, result: dict[str, Any], report: Path) -> bool:
    stages = [cause["stage"] for cause in result["causes"]]
    print(f"{name}: {result['verdict']}, status {status}, causes {stages}. {result['summary'][0]}", flush=True)
    sound = status == 0 and result["verdict"] in ENGINES[name][1] and result["rows"] == 4 * PICTURES
    if name != "int8":
        return sound
    found = Measurements.model_validate_json((report / "measurements.json").read_text())
    loose, tight = gate(found), gate(found.model_copy(update=TIGHT))
    print(loose.account, tight.account, found.divergence, sep="\n")
    return sound and stages == ["language"] and loose.passed is True and tight.passed is False


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos")
    parser.add_argument("diagrams")
    parser.add_argument("--output", "-o", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--only", nargs="+", choices=ENGINES, default=list(ENGINES))
    arguments = parser.parse_args()
    folder, results = arguments.output, []
    folder.mkdir(parents=True, exist_ok=True)
    write_batch_file(data := folder / "requests.jsonl", {"caption": arguments.photos, "ocr": arguments.diagrams})
    for name in arguments.only:
        command = [Path(sys.executable).with_name("llava-trt"), "diagnose", arguments.model, *ENGINES[name][0], *SHARED]
        command += ["--data", data, "--traces", folder / "traces", "-o", folder / name]
        run = subprocess.run(command, stdout=subprocess.PIPE, check=False)
        results.append(bool(run.stdout) and holds(name, run.returncode, json.loads(run.stdout), folder / name))
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
