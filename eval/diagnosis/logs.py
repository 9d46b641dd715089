"""Make three logs of 100 sampled replies with plain transformers, and diagnose each from its text alone.

    python -m eval.diagnosis.logs -o FOLDER [--only LOG ...] [--no-diagnosis]

Every request says temperature 0.7. A log that is already in FOLDER is kept. Beside each is NAME-rollouts.jsonl, which
has the same replies with their token ids and log-probabilities.
"""

import argparse
import json
import subprocess
import sys
import time
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

TOKENS, LOGGED_TEMPERATURE, INT4_BLOCK = 48, 0.7, 32
# Whether the weights are int4, the real temperature, and the stages to be blamed.
LOGS = {"bfloat16": (False, 0.7, []), "int4": (True, 0.7, ["language"]), "hot": (False, 0.9, ["sampling"])}
TASKS = ("Explain {}.", "Write a poem about {}.", "List three facts on {}.", "Tell a story about {}.", "Why study {}?")
TOPICS = """volcanoes chess bread jazz Python inflation whales Rome vaccines gravity coffee bridges football Mars sleep
bees databases glaciers opera trains"""


def rounded_product(weight: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """What a bfloat16 kernel computes, and far faster on a CPU that has none."""
    return torch.nn.functional.linear(values.float(), weight).bfloat16()


def as_int4(weight: torch.Tensor) -> torch.Tensor:
    """As llama.cpp's Q4_0 rounds."""
    blocks = weight.unflatten(-1, (-1, INT4_BLOCK))
    step = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -8
    return ((blocks / step).nan_to_num().round().clamp(-8, 7) * step).flatten(-2)


@torch.inference_mode()
def write_logs(checkpoint: str, path: Path, int4: bool, temperature: float, seed: int) -> None:
    tokenizer = AutoTokenizer.from_pretrained(checkpoint, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.bfloat16)
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            weight = layer.weight.float()
            layer.forward = partial(rounded_product, as_int4(weight) if int4 and name != "lm_head" else weight)
    chats = [[{"role": "user", "content": task.format(topic)}] for topic, task in product(TOPICS.split(), TASKS)]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    torch.manual_seed(seed)
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0, "max_new_tokens": TOKENS}
    made = model.generate(**inputs, **sampling, output_logits=True, return_dict_in_generate=True)
    replies = made.sequences[:, inputs["input_ids"].shape[1] :]
    odds = [logits.log_softmax(-1).gather(1, replies[:, at, None]) for at, logits in enumerate(made.logits)]
    with path.open("w") as log, path.with_stem(f"{path.stem}-rollouts").open("w") as rollouts:
        for messages, ids, logprobs in zip(chats, replies.tolist(), torch.cat(odds, 1).tolist(), strict=True):
            ended = tokenizer.eos_token_id in ids
            ids = ids[: ids.index(tokenizer.eos_token_id) + 1] if ended else ids
            request = {"messages": messages, "temperature": LOGGED_TEMPERATURE, "max_tokens": TOKENS}
            message = {"role": "assistant", "content": tokenizer.decode(ids, skip_special_tokens=True)}
            choice = {"message": message, "finish_reason": "stop" if ended else "length"}
            print(json.dumps({"request": request, "response": {"choices": [choice]}}), file=log)
            print(json.dumps({**request, "completion_ids": ids, "logprobs": logprobs[: len(ids)]}), file=rollouts)


def holds(checkpoint: str, path: Path, expected: list[str]) -> bool:
    command = [Path(sys.executable).with_name("llava-trt"), "diagnose", path, "--reference", checkpoint, "--json"]
    command += ["-o", path.with_suffix("")]
    started = time.monotonic()
    result: dict[str, Any] = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
    stages = [cause["stage"] for cause in result["causes"]]
    print(f"{path.name}: {result['verdict']} {stages} in {time.monotonic() - started:.0f} s", flush=True)
    print(*result["summary"], sep="\n", flush=True)
    return stages == expected and result["verdict"] == ("drift" if expected else "match")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", "-o", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", choices=LOGS, default=list(LOGS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-diagnosis", action="store_true")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    results = []
    for name in arguments.only:
        int4, temperature, expected = LOGS[name]
        if not (path := arguments.output / f"{name}.jsonl").exists():
            write_logs(arguments.model, path, int4, temperature, arguments.seed)
        results.append(arguments.no_diagnosis or holds(arguments.model, path, expected))
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
