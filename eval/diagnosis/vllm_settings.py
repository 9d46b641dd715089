"""Does `diagnose` name a setting that was changed in the real vLLM, with the value to set?

    python -m eval.diagnosis.vllm_settings [--dtype float32] [--only FAULT]

It runs SmolVLM-256M with one tile an image. Run `python -m eval.engines.servers` first.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import llava_trt
from eval.engines import servers
from tests.peers.test_vllm import BODIES

_ROPE = {"text_config": {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0}}}
_PENALTY = '{"repetition_penalty": 1.3}'
# vLLM's flags, and for each bug the words that its advice must hold.
FAULTS = {
    "size": (["--mm-processor-kwargs", '{"size": {"longest_edge": 128}}'], {"tiling": "size.longest_edge to 2048"}),
    "template": (
        ["--chat-template", "FOLDER/wrong.jinja", "--override-generation-config", _PENALTY],
        {"prompt-tokens": "chat template", "penalty": "repetition_penalty to 1"},
    ),
    "rope": (["--hf-overrides", json.dumps(_ROPE)], {"rope": "rope_theta to 100000"}),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--only", nargs="+", choices=FAULTS, default=FAULTS)
    arguments, missed = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as name:
        checkpoint = servers.one_tile_copy((folder := Path(name)) / "model")
        template = json.loads((checkpoint / "chat_template.json").read_bytes())["chat_template"]
        (folder / "wrong.jinja").write_text(template.replace("<|im_start|>", ""))
        (data := folder / "requests.jsonl").write_text("\n".join(map(json.dumps, BODIES)))
        for fault in arguments.only:
            flags, fixes = FAULTS[fault]
            flags = [flag.replace("FOLDER", name) for flag in flags]
            with servers.vllm(checkpoint, "--dtype", arguments.dtype, *flags) as url:
                result = llava_trt.diagnose(url, data, reference=servers.MODEL, tiling=False, explore=0)
            named = {cause["bug"]["name"]: cause["fix"] for cause in result["causes"] if cause["bug"]}
            right = named.keys() == fixes.keys() and all(words in named[bug] for bug, words in fixes.items())
            missed += not right
            seconds = (result["search"] or {}).get("seconds")
            print(
                f"{fault}: {'named' if right else 'MISSED'} ({seconds} s)", *result["summary"], sep="\n    ", flush=True
            )
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
