"""How small a fault does `diagnose` find in a real model, behind a plain OpenAI server?

python -m eval.diagnosis.small_faults rope    SmolLM2-135M in bfloat16 with --sweep, healthy or with RoPE 10% off
python -m eval.diagnosis.small_faults int4    SmolVLM-256M with int4 weights, and no log-probabilities
"""

import argparse
import sys
from typing import Any

import torch
import transformers

import llava_trt
from eval.diagnosis.own_bugs import SMOLVLM, named_bugs
from llava_trt.engine.reference import wrap_transformers
from llava_trt.options import LoadOptions
from tests.stand_ins.json_server import json_server
from tests.stand_ins.servers import OpenAi

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Tell me a story."
CONTEXT, MOST_TOKENS = 256, 300


def diagnose(model: llava_trt.Model, reference: str, logprobs: bool, **options: Any) -> tuple[dict[str, Any], int]:
    """The result, and how many tokens the server wrote."""
    server, written = OpenAi(model), []

    def handle(path: str, body: dict[str, Any] | None) -> dict[str, Any]:
        reply = server.handle(path, body)
        for choice in reply.get("choices", ()):
            written.append(len(model.tokenizer.encode(choice["message"]["content"]).ids))
            choice["logprobs"] = choice["logprobs"] if logprobs else None
        return reply

    with json_server(handle) as url:
        result = llava_trt.diagnose(url, prompt=PROMPT, reference=reference, max_new_tokens=16, explore=0, **options)
    print(result["verdict"].upper(), *result["summary"], f"The server wrote {sum(written)} tokens.\n", sep="\n")
    return result, sum(written)


def rope(ratio: float) -> dict[str, Any]:
    """The reference's attention kernel is sdpa."""
    config = transformers.AutoConfig.from_pretrained(SMOLLM)
    config.rope_parameters["rope_theta"] *= ratio
    options = {"config": config, "dtype": torch.bfloat16, "attn_implementation": "eager"}
    module = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, **options)
    with wrap_transformers(module, None, SMOLLM, LoadOptions(max_seq_len=CONTEXT)) as model:
        return diagnose(model, SMOLLM, logprobs=True, dtype="bfloat16", sweep=True)[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("fault", choices=["rope", "int4"])
    if parser.parse_args().fault == "rope":
        faulty, healthy = rope(1.1), rope(1)
        return int(
            [bug["name"] for bug in named_bugs(faulty)] != ["rope"] or healthy["verdict"] not in ("match", "noise")
        )
    with llava_trt.load(SMOLVLM, backend="onnx", weights="int4", tiling=False) as model:
        result, written = diagnose(model, SMOLVLM, logprobs=False, dtype="float32", tiling=False, search_seconds=0)
    return int(not any("language" in cause["stages"] for cause in result["causes"]) or written > MOST_TOKENS)


if __name__ == "__main__":
    sys.exit(main())
