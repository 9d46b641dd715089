"""Time `eval` against a plain transformers `generate` loop, or against itself on ten times the rows.

    python -m eval.speed.mmbench DATA [--model MODEL] [--limit QUESTIONS] [--scale 10]

Each measurement is a fresh process, timed from before its imports to its last reply. The engine is built first.
"""

import argparse
import io
import json
import multiprocessing
import re
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

TARGET_SPEEDUP = 3.0
FLAT = 1.2


def load_only(arguments: argparse.Namespace) -> dict[str, Any]:
    import llava_trt

    with llava_trt.load(arguments.model, backend=arguments.backend, tiling=False) as model:
        return {"style": model.description.chat.benchmark_prompt}


def run_eval(arguments: argparse.Namespace, data: Path, limit: int | None) -> dict[str, Any]:
    import llava_trt

    with tempfile.TemporaryDirectory() as folder:
        options = {"backend": arguments.backend, "tiling": False, "max_new_tokens": arguments.max_new_tokens}
        llava_trt.evaluate(arguments.model, data, folder, limit=limit, **options)
        with Path(folder, "predictions.jsonl").open(encoding="utf-8") as file:
            return {"choices": {line["index"]: line["choice"] for line in map(json.loads, file)}}


def run_transformers(
    arguments: argparse.Namespace, style: str, dtype: str | None = None, batch: int = 1
) -> dict[str, Any]:
    """With the same prompts and tiles as `eval`. By default in its dtype, and a row at a time as the toolkits do."""
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    from llava_trt.requests.benchmarks.data import load_questions
    from llava_trt.requests.benchmarks.extraction import extract_choice
    from llava_trt.requests.benchmarks.prompts import to_conversation
    from llava_trt.requests.questions import all_rows

    device, usual = ("cuda", "float16") if torch.cuda.is_available() else ("cpu", "float32")
    processor = AutoProcessor.from_pretrained(arguments.model)
    if hasattr(processor.image_processor, "do_image_splitting"):
        processor.image_processor.do_image_splitting = False
    model = AutoModelForImageTextToText.from_pretrained(arguments.model, dtype=dtype or usual).to(device).eval()
    choices, started = {}, time.perf_counter()
    rows = list(all_rows(load_questions(arguments.data, arguments.limit)))
    for some in (rows[start : start + batch] for start in range(0, len(rows), batch)):
        inputs = processed(processor, [to_conversation(row, style) for row in some]).to(device, model.dtype)
        with torch.inference_mode():
            output = model.generate(**inputs, do_sample=False, max_new_tokens=arguments.max_new_tokens)
        replies = processor.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        choices |= {row.index: extract_choice(reply, row.options) for row, reply in zip(some, replies, strict=True)}
    return {"choices": choices, "answering": time.perf_counter() - started}


def processed(processor: Any, conversations: list[Any]) -> Any:
    from PIL import Image

    images = [[Image.open(io.BytesIO(file.data)).convert("RGB") for file in one.images] for one in conversations]
    texts = [_prompt_text(processor, one) for one in conversations]
    return processor(text=texts, images=images, padding=True, padding_side="left", return_tensors="pt")


def _prompt_text(processor: Any, conversation: Any) -> str:
    if conversation.raw:
        return "".join(part if isinstance(part, str) else "<image>" for part in conversation.messages[0].parts)
    messages = [
        {
            "role": message.role,
            "content": [
                {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in message.parts
            ],
        }
        for message in conversation.messages
    ]
    prefilled = conversation.continue_final
    return processor.apply_chat_template(
        messages, continue_final_message=prefilled, add_generation_prompt=not prefilled
    )


def write_copies(arguments: argparse.Namespace, path: Path, copies: int) -> dict[str, Any]:
    """The questions several times over. Each copy's images are shifted, so that no cache can serve two."""
    import base64

    from PIL import Image, ImageChops

    from llava_trt.requests.benchmarks.data import load_questions

    questions = load_questions(arguments.data, arguments.limit)
    with path.open("w", encoding="utf-8") as file:
        for copy in range(copies):
            for question in questions:
                images = []
                for stored in question.rows[0].images:
                    picture, buffer = Image.open(io.BytesIO(stored.read())).convert("RGB"), io.BytesIO()
                    ImageChops.offset(picture, 4 * copy).save(buffer, "JPEG", quality=90)
                    images.append(base64.b64encode(buffer.getvalue()).decode())
                for row in question.rows:
                    names = {"index": f"{copy}-{row.index}", "g_index": f"{copy}-{question.index}"}
                    fields = {name: getattr(row, name) for name in ("question", "hint", "options", "answer")}
                    print(json.dumps({**names, **fields, "image": images}), file=file)
    return {}


def peak_mib(process: int | str = "self") -> float:
    """From Linux's own count. `getrusage` would include the peak of the process that started this one."""
    [kib] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text())
    return int(kib) / 1024


def _timed(task: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
    started = time.perf_counter()
    result = task(*arguments)
    return {**result, "seconds": time.perf_counter() - started, "peak_mib": peak_mib()}


def measure(task: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_timed, task, *arguments).result()


def show(label: str, result: dict[str, Any]) -> None:
    rows = len(result["choices"])
    print(
        f"{label:14}{rows:6} rows {result['seconds']:7.1f} s, of which {result['answering']:7.1f} s after loading: "
        f"{1000 * result['answering'] / rows:7.1f} ms a row, peak {result['peak_mib']:.0f} MiB",
        flush=True,
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--backend")
    parser.add_argument("--limit", type=int, help="questions")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--scale", type=int, help="compare eval with itself on this many times the rows")
    arguments = parser.parse_args()

    measure(load_only, arguments)
    loading = measure(load_only, arguments)

    def measure_eval(label: str, data: Path, limit: int | None) -> dict[str, Any]:
        result = measure(run_eval, arguments, data, limit)
        result["answering"] = result["seconds"] - loading["seconds"]
        show(label, result)
        return result

    if arguments.scale:
        runs = []
        with tempfile.TemporaryDirectory() as folder:
            for copies in (1, arguments.scale):
                measure(write_copies, arguments, data := Path(folder, "questions.jsonl"), copies)
                runs.append(measure_eval(f"eval x{copies}", data, None))
        time_ratio = runs[1]["answering"] / arguments.scale / runs[0]["answering"]
        memory_ratio = runs[1]["peak_mib"] / runs[0]["peak_mib"]
        print(f"Time a row x{time_ratio:.2f}, peak memory x{memory_ratio:.2f} (flat: at most x{FLAT})")
        return int(max(time_ratio, memory_ratio) > FLAT)

    ours = measure_eval("eval", arguments.data, arguments.limit)
    theirs = measure(run_transformers, arguments, loading["style"])
    show("transformers", theirs)
    same = sum(choice == theirs["choices"][index] for index, choice in ours["choices"].items())
    speedup = theirs["answering"] / ours["answering"]
    print(f"Same choice in {same} of {len(ours['choices'])} rows")
    print(
        f"eval is {speedup:.2f}x as fast after loading (target {TARGET_SPEEDUP:g}x), "
        f"and {theirs['seconds'] / ours['seconds']:.2f}x with it"
    )
    return int(speedup < TARGET_SPEEDUP)


if __name__ == "__main__":
    sys.exit(main())
