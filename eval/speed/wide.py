"""Races llama.cpp at LLaVA-1.5-7B's width, for peers.py: its tower, four of its decoder's layers, and its head.

The weights are random. They are kept in the cache, as a checkpoint and as GGUF files.
"""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from eval.engines import llama_build
from eval.engines.llama_server import SLOT_TOKENS, LlamaServer, llama_server
from eval.speed.contestants import Ours, medians
from eval.speed.fastest import first_token_rate
from eval.speed.full_size import DECODER, TOWER
from llava_trt.storage import atomic_file
from tests.peers.tiny_gguf import write_gguf
from tests.support import tiny

FOLDER = llama_build.ROOT / "wide"
CHECKPOINT, Q8_0, PROJECTOR = FOLDER / "checkpoint", FOLDER / "q8_0.gguf", FOLDER / "mmproj.gguf"
LAYERS = 4
PROMPT_TOKENS = 630
"""A picture's 576, and a question."""
NEW_TOKENS = 32
PROMPT = np.random.default_rng(0).integers(50, 250, PROMPT_TOKENS).tolist()
PEER_SETTINGS = [
    ("--flash-attn", attention, "--ubatch-size", rows) for attention in ("on", "off") for rows in (128, 1024)
]


def _seconds(side: Ours | LlamaServer, new_tokens: int, cached: bool) -> float:
    started = time.perf_counter()
    if len(side.continue_ids(PROMPT, new_tokens, cached)) != new_tokens:
        raise SystemExit(f"A side did not give {new_tokens} tokens.")
    return time.perf_counter() - started


def _prefill_rate(side: Ours | LlamaServer) -> float:
    return PROMPT_TOKENS / _seconds(side, 1, cached=False)


def _decode_rate(side: Ours | LlamaServer) -> float:
    """After the whole prompt. The first call fills the prompt cache."""
    _, short, long = (_seconds(side, count, cached=True) for count in (1, 1, 1 + NEW_TOKENS))
    return NEW_TOKENS / (long - short)


WORKS = {
    "int8 prefill": ("tokens/s", _prefill_rate, 3),
    "int8 decode, one stream,": ("tokens/s", _decode_rate, 1.35),
    "first token on a new image": ("1/s", first_token_rate, 1),
}


def race(rounds: int, facts: list[str]) -> Iterator[tuple[str, str, float, float, float]]:
    """Each work, its unit, our rate, llama.cpp's in its fastest setting for that work, and the target."""
    prepare()
    ours = Ours(str(CHECKPOINT), backend="onnx", max_seq_len=SLOT_TOKENS, weights="int8", vision_weights="int16")
    with ExitStack() as stack:
        stack.callback(ours.model.close)
        peers = {
            flags: LlamaServer(stack.enter_context(llama_server(llama_build.STOCK, Q8_0, PROJECTOR, flags)))
            for flags in PEER_SETTINGS
        }
        firsts = [side.continue_ids(PROMPT, 1, cached=True) for side in (ours, *peers.values())]
        facts.append(f"At LLaVA's width, our first token and then each of llama.cpp's: {firsts}.")
        for work, (unit, rate, target) in WORKS.items():
            trial = {flags: rate(peer) for flags, peer in peers.items()}
            best = max(trial, key=trial.__getitem__)
            facts.append(f"llama.cpp's {work} at LLaVA's width, in {unit}: {trial}.")
            yield (
                work,
                unit,
                *medians(rounds, {side: partial(rate, side) for side in (ours, peers[best])}).values(),
                target,
            )


def prepare() -> None:
    if Q8_0.exists():
        return
    _write_checkpoint(CHECKPOINT)
    sys.path.insert(0, str(llama_build.PYTHON))
    float16, _ = write_gguf(CHECKPOINT, FOLDER)
    with atomic_file(Q8_0) as scratch:
        subprocess.run(
            [llama_build.STOCK / "llama-quantize", float16, scratch, "q8_0"], check=True, capture_output=True
        )
    float16.unlink()


def _write_checkpoint(folder: Path) -> None:
    import transformers

    tokenizer, side = tiny.tokenizer(), TOWER["image_size"]
    tokenizer.add_tokens([f"[{index}]" for index in range(len(tokenizer), DECODER["vocab_size"])])
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size={"shortest_edge": side}, crop_size={"height": side, "width": side}),
        tokenizer,
        patch_size=TOWER["patch_size"],
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=tiny.PARTS_TEMPLATE,
    )
    decoder = {name: value for name, value in DECODER.items() if name != "vocab_size"} | {"num_hidden_layers": LAYERS}
    tiny.llava(folder, decoder=decoder, vision=TOWER, processor=processor)
