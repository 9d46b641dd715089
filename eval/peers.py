"""The onnx back end against transformers and llama.cpp: every speed, quality and memory target, in one run.

    python eval/peers.py QUESTIONS --llama-f16 URL|GGUF --llama-q8 URL|GGUF [--mmproj GGUF] [--llama-server PATH]

QUESTIONS is a circular MMBench file. Without the two llama.cpp models, their rows are left out. docs/speed.md says how
to convert them so that llama.cpp sees one tile, as the other sides do.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from ceilings import Ceilings
from contestants import Contestant, Ours, Transformers, medians, new_picture
from llama_server import SLOT_TOKENS, LlamaServer, llama_server
from load import own_server
from mmbench_speed import measure, peak_mib, run_transformers
from targets import Row, draw, show

import llava_trt
from llava_trt.checkpoint.source import locate
from llava_trt.cli.output import note, say, say_json
from llava_trt.cores import usable_cores
from llava_trt.language.prefix_cache import prefix_keys
from llava_trt.language.request import LanguageRequest
from llava_trt.language.sampling import Sampling
from llava_trt.multiple_choice.data import load_questions
from llava_trt.multiple_choice.prompts import to_conversation
from llava_trt.multiple_choice.questions import all_rows
from llava_trt.numerics.metrics import kl_divergence

QUESTION, SECOND_QUESTION = "Describe this picture in detail.", "What colours can you see in it?"
NEW_TOKENS = 128
START_OURS = "import llava_trt, sys; print(llava_trt.load(sys.argv[1]).generate('Hi', max_new_tokens=1).token_ids)"
START_TRANSFORMERS = """
import sys, torch, transformers
processor = transformers.AutoProcessor.from_pretrained(sys.argv[1])
model = transformers.AutoModelForImageTextToText.from_pretrained(sys.argv[1], dtype=torch.float32)
messages = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
text = processor.apply_chat_template(messages, add_generation_prompt=True)
print(model.generate(**processor(text=text, return_tensors="pt"), max_new_tokens=1)[0, -1:].tolist())
"""


class Benchmark:
    def __init__(self, arguments: argparse.Namespace, llama_urls: dict[str, str]) -> None:
        self.arguments, self.llama_urls = arguments, llama_urls
        self.threads = usable_cores()
        self.engine = cache(lambda kind: Ours(arguments.model, backend="onnx", weights=kind, max_seq_len=SLOT_TOKENS))
        self.fp32 = self.engine(None).model
        self.ceilings = Ceilings.measure(self.threads)
        self.style = self.fp32.description.chat.benchmark_prompt
        self.facts = [
            f"{arguments.model}, one tile, {self.threads} threads. Ceilings: {self.ceilings.flops / 1e9:.0f} GFLOP/s, "
            f"{self.ceilings.bytes_per_second / 1e9:.0f} GB/s."
        ]

    def first_token(self) -> Iterator[Row]:
        sides: dict[str, Contestant] = {
            "ours": self.engine(None),
            "transformers": Transformers(self.arguments.model, self.threads),
        }
        if self.llama_urls:
            sides["llama.cpp"] = LlamaServer(self.llama_urls["f16"])
        lengths = {name: side.answer([QUESTION], new_picture(), 1)[0].prompt_tokens for name, side in sides.items()}
        self.facts.append(f"Prompt tokens with an image: {_listed(lengths)}.")
        if max(lengths.values()) - min(lengths.values()) >= self.fp32.description.vision.rows_per_tile:
            raise SystemExit(f"The sides do not see the same tiles. {self.facts[-1]}")

        def rate(side: Contestant, question: str, picture: bytes) -> float:
            return 1 / side.answer([question], picture, 1)[0].token_times[0]

        def second_question() -> float:
            rate(sides["ours"], QUESTION, picture := new_picture())
            return rate(sides["ours"], SECOND_QUESTION, picture)

        measures = {name: lambda side=side: rate(side, QUESTION, new_picture()) for name, side in sides.items()}
        rates = medians(self.arguments.rounds, measures | {"second": second_question})
        ceiling = partial(self.ceilings.prompts_per_second, self.fp32)
        for peer, target in (("transformers", 1.1), ("llama.cpp", 1.3)):
            if peer in rates:
                work = f"first token, new image, against {peer}"
                yield Row(work, "1/s", rates["ours"], rates[peer], ">=", target, ceiling(1, lengths["ours"]))
        new_tokens = len(self.fp32.tokenizer.encode(SECOND_QUESTION))
        work = "second question, against the first"
        yield Row(work, "1/s", rates["second"], rates["ours"], ">=", 8, ceiling(0, new_tokens))

    def decode(self) -> Iterator[Row]:
        """The time for a long reply less the time for one token, so that prefill and HTTP cancel out."""
        if not self.llama_urls:
            return
        sides: dict[str, Contestant] = {"ours": self.engine("int8"), "llama.cpp": LlamaServer(self.llama_urls["q8"])}

        def rate(side: Contestant, streams: int) -> float:
            questions = [f"{index}. Tell me a long story." for index in range(streams)]
            _, short, long = (
                max(timing.token_times[-1] for timing in side.answer(questions, None, count))
                for count in (1, 1, 1 + NEW_TOKENS)  # The first call fills the prompt caches.
            )
            return streams * NEW_TOKENS / (long - short)

        lengths = {name: side.answer([QUESTION], None, 1)[0].prompt_tokens for name, side in sides.items()}
        self.facts.append(
            f"Prompt tokens with no image: {_listed(lengths)}. Decoding is timed over {NEW_TOKENS} tokens."
        )
        for streams, label in ((1, "one stream"), (8, "8 streams")):
            rates = medians(self.arguments.rounds, {name: partial(rate, side, streams) for name, side in sides.items()})
            ceiling = self.ceilings.tokens_per_second(self.engine("int8").model, streams)
            yield Row(f"int8 decode, {label}, against Q8_0", "tokens/s", *rates.values(), ">=", 1, ceiling)

    def start(self) -> Iterator[Row]:
        def rate(program: str, model: object) -> float:
            started = time.perf_counter()
            command = [sys.executable, "-u", "-c", program, str(model)]
            with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
                if not (process.stdout and process.stdout.readline()):
                    raise SystemExit(f"No token came from {model}.")
                return 1 / (time.perf_counter() - started)

        checkpoint = locate(self.arguments.model).folder  # So that transformers does not wait for the hub.
        programs = {"ours": (START_OURS, self.fp32.folder), "transformers": (START_TRANSFORMERS, checkpoint)}
        rates = medians(3, {name: partial(rate, *program) for name, program in programs.items()})
        yield Row("start to first token, against transformers", "1/s", *rates.values(), ">=", 3)

    def mmbench(self) -> Iterator[Row]:
        loop = measure(run_transformers, self.arguments, self.style)
        kl, tiles, positions = self._first_token_kl(loop["first_logits"])
        ours, choices, tokens = self._evaluate(self.fp32)
        rows = len(choices)
        ceiling = self.ceilings.prompts_per_second(self.fp32, tiles / rows, positions / rows)
        agreement, lengths = {"ours": choices}, {"ours": tokens, "transformers": loop["prompt_tokens"]}
        yield Row("MMBench, against transformers", "rows/s", ours, rows / loop["answering"], ">=", 4, ceiling)
        if self.llama_urls:
            # One request at a time, so that each finds the image and the prefix of the one before in its slot.
            theirs, agreement["llama.cpp"], lengths["llama.cpp"] = self._evaluate(self.llama_urls["f16"], concurrency=1)
            yield Row("MMBench, against llama-server", "rows/s", ours, theirs, ">=", 1.3, ceiling)
        serving_mib, agreement["our server"] = self._serve()
        same = {name: sum(loop["choices"][index] == made[index] for index in made) for name, made in agreement.items()}
        self.facts.append(
            f"MMBench: {rows} rows. Prompt tokens: {_listed(lengths)}. transformers' choice: {_listed(same)}."
        )
        yield Row("MMBench rows with transformers' choice", "rows", same["ours"], None, ">=", rows)
        self.facts.append(f"The mean KL of the uncalibrated decoders: int8 {kl['int8']:.2g}, int4 {kl['int4']:.2g}.")
        yield Row("peak memory serving MMBench, against transformers", "MiB", serving_mib, loop["peak_mib"], "<", 1)

    def _evaluate(self, model: Any, **options: Any) -> tuple[float, dict[Any, str], int]:
        """Rows a second, each row's choice, and the prompt tokens in all."""
        options |= {"limit": self.arguments.limit, "max_new_tokens": self.arguments.max_new_tokens}
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            llava_trt.evaluate(model, self.arguments.data, folder, prompt_style=self.style, **options)
            seconds = time.perf_counter() - started
            with Path(folder, "predictions.jsonl").open(encoding="utf-8") as file:
                lines = list(map(json.loads, file))
        choices = {line["index"]: line["choice"] for line in lines}
        return len(lines) / seconds, choices, sum(line["prompt_tokens"] for line in lines)

    def _first_token_kl(self, expected: dict[Any, np.ndarray]) -> tuple[dict[str, float], int, int]:
        """Each quantised engine's KL from transformers; and the distinct images and prefix positions in the file."""
        divergences: dict[str, list[float]] = {"int8": [], "int4": []}
        images, prefixes = set(), set()
        for row in all_rows(load_questions(self.arguments.data, self.arguments.limit)):
            conversation = to_conversation(row, self.style)
            prompt, embeds = self.engine("int8").model.pipeline.prepare(conversation)  # Both have the same tower.
            images.update(file.digest for file in conversation.images)
            prefixes.update(prefix_keys(embeds))
            for kind, values in divergences.items():
                request = LanguageRequest(prompt, embeds, Sampling(max_new_tokens=1), raw_logits=True)
                logits = self.engine(kind).model.pipeline.submit(request).result().raw_logits
                values.append(float(kl_divergence(expected[row.index][None], logits)[0]))
        return {kind: float(np.mean(values)) for kind, values in divergences.items()}, len(images), len(prefixes)

    def _serve(self) -> tuple[float, dict[Any, str]]:
        """The server's peak resident memory in MiB, with eight requests in flight; and each row's choice."""
        others = psutil.Process().children()
        with own_server(str(self.fp32.folder), ["--no-tiling"]) as url:
            choices = self._evaluate(url, concurrency=8)[1]
            [server] = (child for child in psutil.Process().children() if child not in others)
            return peak_mib(server.pid), choices


def _listed(values: dict[str, int]) -> str:
    return ", ".join(f"{name} {value}" for name, value in values.items())


PARTS = ("first_token", "decode", "start", "mmbench")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--llama-f16", help="a running llama-server's URL, or a GGUF file")
    parser.add_argument("--llama-q8", help="the same, for Q8_0 weights")
    parser.add_argument("--mmproj", help="the vision GGUF file, if --llama-f16 is a file")
    parser.add_argument("--llama-server", default="llama-server", help="the program that serves GGUF files")
    parser.add_argument("--limit", type=int, help="questions")
    parser.add_argument("--max-new-tokens", type=int, default=128, help="for MMBench")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--chart", help="write an SVG chart of the ratios here")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if bool(arguments.llama_f16) != bool(arguments.llama_q8):
        parser.error("give both --llama-f16 and --llama-q8, or neither")
    with ExitStack() as servers:
        models = {"f16": (arguments.llama_f16, arguments.mmproj), "q8": (arguments.llama_q8, None)}
        urls = {
            kind: servers.enter_context(llama_server(model, arguments.llama_server, mmproj, usable_cores()))
            for kind, (model, mmproj) in models.items()
            if model
        }
        benchmark, rows = Benchmark(arguments, urls), []
        for part in arguments.only:
            for row in getattr(benchmark, part)():
                note(f"{row.work}: {row.ratio or row.ours:.3g}")
                rows.append(row)
    if arguments.json:
        say_json({"facts": benchmark.facts, "rows": [row.as_json() for row in rows]})
    else:
        say("\n".join(benchmark.facts))
        show(rows)
    if arguments.chart:
        draw(rows, arguments.chart)


if __name__ == "__main__":
    main()
