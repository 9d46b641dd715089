"""Builds, self-checks and diagnoses a model of LLaVA-1.5-7B's size, and records the time and peak memory of each step.

python -m eval.speed.full_size [--scratch FOLDER] [--calibrate LAYERS | --engine FOLDER] [--json]

The checkpoint is in LLaVA's original format, with that model's config and random float16 weights. It needs Linux, about
32 GB of disk, which is given back, and 22 GiB of memory. Exits with 1 if a step fails or passes that.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import psutil

from llava_trt.cli.output import say_table
from llava_trt.engine.probe_inputs import PASSAGE
from llava_trt.memory import GIB
from tests.support import tiny, tiny_original

LIMIT_GIB = 22
SHARD_BYTES = GIB
NEW_TOKENS, MAX_SEQ_LEN = 2, 704
DECODER = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}
LLAVA = {
    "architectures": ["LlavaLlamaForCausalLM"],
    "model_type": "llava",
    "torch_dtype": "float16",
    "image_aspect_ratio": "pad",
    "mm_projector_type": "mlp2x_gelu",
    "mm_vision_select_feature": "patch",
    "mm_vision_select_layer": -2,
    "mm_vision_tower": "./tower",
}
TOWER = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "image_size": 336,
    "patch_size": 14,
}


@dataclass(frozen=True)
class Step:
    name: str
    seconds: float
    peak_gib: float
    """Resident memory."""
    passed: bool
    outcome: str


def write_checkpoint(folder: Path, layers: int | None) -> None:
    """Each tensor is a slice of one pool of random numbers, and one shard is in memory at a time."""
    import torch
    import transformers

    decoder = DECODER | {"num_hidden_layers": layers or DECODER["num_hidden_layers"]}
    with torch.device("meta"):
        tensors = transformers.LlamaForCausalLM(transformers.LlamaConfig(**decoder)).state_dict()
        width = DECODER["hidden_size"]
        projector = [torch.nn.Linear(TOWER["hidden_size"], width), torch.nn.GELU(), torch.nn.Linear(width, width)]
        tensors |= torch.nn.Sequential(*projector).state_dict(prefix="model.mm_projector.")
    random = np.random.default_rng(0)
    pool = torch.from_numpy(random.standard_normal(2**27, np.float32)).mul_(0.02).half()

    def draw(name: str) -> torch.Tensor:
        count = tensors[name].numel()
        start = int(random.integers(len(pool) - count))
        return pool[start : start + count].view(tensors[name].shape) + ("norm" in name)

    sizes = np.cumsum([2 * tensor.numel() for tensor in tensors.values()])
    files = {name: f"pytorch_model-{size // SHARD_BYTES:05}.bin" for name, size in zip(tensors, sizes, strict=True)}
    tiny_original.write_json(folder / "pytorch_model.bin.index.json", {"weight_map": files})
    for file in sorted(set(files.values())):
        torch.save({name: draw(name) for name in files if files[name] == file}, folder / file)
    tiny_original.write_json(folder / "config.json", decoder | LLAVA)
    tiny_original.save_tokenizer(folder)
    tiny_original.make_tower(folder / "tower", "clip", 0, TOWER)


def measure(*arguments: object) -> tuple[float, float, int, str, str]:
    """Run a command of llava-trt. Return its seconds, its peak in GiB, its status, its output and its last note."""
    command = [str(Path(sys.executable).with_name("llava-trt")), *map(str, arguments)]
    started, note = time.perf_counter(), ""
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.PIPE, text=True)
        for note in process.stderr:
            print(note, end="", file=sys.stderr, flush=True)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        peak_gib = usage.ru_maxrss * 1024 / GIB
        seconds = time.perf_counter() - started
        print(f"Took {seconds:.0f} s, with a peak of {peak_gib:.2f} GiB.", file=sys.stderr, flush=True)
        return seconds, peak_gib, process.returncode, output.read(), note.strip()


def build(checkpoint: Path, engine: Path, *chosen: object) -> Step:
    flags = ("--backend", "onnx", *chosen, "--max-seq-len", MAX_SEQ_LEN, "--json")
    seconds, peak, status, output, note = measure("build", checkpoint, "-o", engine, *flags)
    check = json.loads(output)["self_check"] if output else {"status": "", "summary": note}
    passed = status == 0 and check["status"] == "passed" and peak < LIMIT_GIB
    return Step(f"build --weights {chosen[1]}", seconds, peak, passed, check["summary"])


def diagnose(engine: Path, scratch: Path) -> Step:
    """Quantising is the only fault."""
    (image := scratch / "picture.png").write_bytes(tiny.picture(size=(640, 480)))
    question = ("--prompt", "What is in this picture?", "--image", image, "--max-new-tokens", NEW_TOKENS)
    flags = ("--search-seconds", 0, "-o", scratch / "report", "--json")
    seconds, peak, status, output, note = measure("diagnose", engine, *question, *flags)
    result = json.loads(output) if output else {"causes": [], "summary": [note]}
    passed = status == 1 and [cause["stage"] for cause in result["causes"]] == ["language"] and peak < LIMIT_GIB
    return Step("diagnose", seconds, peak, passed, " ".join(result["summary"]))


def run(scratch: Path, layers: int | None) -> list[Step]:
    checkpoint, engine = scratch / "checkpoint", scratch / "engine"
    print("Writing a random checkpoint...", file=sys.stderr, flush=True)
    # In a process of its own, because a child's peak memory starts from its parent's.
    with ProcessPoolExecutor(1, get_context("spawn")) as writer:
        writer.submit(write_checkpoint, checkpoint, layers).result()
    if layers:
        words = np.random.default_rng(0).choice(PASSAGE.split(), (400, 60))
        (data := scratch / "prompts.jsonl").write_text(
            "\n".join(json.dumps({"prompt": " ".join(row)}) for row in words)
        )
        return [build(checkpoint, engine, "--weights", "int4", "--calibrate", data, "--max-new-tokens", NEW_TOKENS)]
    return [build(checkpoint, engine, "--weights", "int8"), diagnose(engine, scratch)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scratch", type=Path, help="where the files go; default: the temporary folder")
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--engine", type=Path, metavar="FOLDER", help="only diagnose this quantised engine")
    either.add_argument("--calibrate", type=int, metavar="LAYERS", help="only calibrate a decoder cut to this depth")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        os.environ["LLAVA_TRT_CACHE"] = str(Path(scratch, "cache"))
        if (free := shutil.disk_usage(scratch).free) < 32e9 and not options.engine:
            parser.error(f"{scratch} has {free / 1e9:.0f} GB free, and this needs 32. Give --scratch another folder.")
        steps = [diagnose(options.engine, Path(scratch))] if options.engine else run(Path(scratch), options.calibrate)
    machine = {"cores": os.cpu_count(), "memory_gib": round(psutil.virtual_memory().total / GIB, 1)}
    if options.json:
        print(json.dumps({**machine, "steps": list(map(asdict, steps))}))
    else:
        print(f"{machine['cores']} cores, {machine['memory_gib']} GiB. The limit is {LIMIT_GIB} GiB.")
        rows = [
            (s.name, f"{s.seconds:.0f}", f"{s.peak_gib:.2f}", "ok" if s.passed else "FAILED", s.outcome) for s in steps
        ]
        say_table(("step", "seconds", "peak GiB", "result", "outcome"), rows)
    return int(not all(step.passed for step in steps))


if __name__ == "__main__":
    sys.exit(main())
