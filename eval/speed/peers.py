"""The onnx back end against the fastest way to run transformers and llama.cpp on this machine, in one run.

    python -m eval.speed.peers QUESTIONS [--model MODEL] [--only PART ...] [--chart speed.svg]

QUESTIONS is a circular MMBench file. llama.cpp's rows need `python -m eval.engines.llama_build` first.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import psutil

import llava_trt
from eval.engines import llama_build
from eval.speed import wide
from eval.speed.ceilings import Ceilings
from eval.speed.contestants import Contestant, medians, new_picture
from eval.speed.fastest import QUESTION, Fastest, first_token_rate
from eval.speed.load import own_server
from eval.speed.mmbench import measure, peak_mib, run_transformers
from eval.speed.targets import Row, draw, show
from llava_trt.checkpoint.source import locate
from llava_trt.cli.output import note, say, say_json
from llava_trt.cores import usable_cores

SECOND_QUESTION = "What colours can you see in it?"
NEW_TOKENS, SERVED_QUESTIONS, CHANGED_CHOICES = 128, 8, 2
START_OURS = "import llava_trt, sys; print(llava_trt.load(sys.argv[1]).generate('Hi', max_new_tokens=1).token_ids)"
START_TRANSFORMERS = """
import sys, torch, transformers
processor = transformers.AutoProcessor.from_pretrained(sys.argv[1])
model = transformers.AutoModelForImageTextToText.from_pretrained(sys.argv[1], dtype=sys.argv[2])
messages = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
text = processor.apply_chat_template(messages, add_generation_prompt=True)
print(model.generate(**processor(text=text, return_tensors="pt"), max_new_tokens=1)[0, -1:].tolist())
"""


class Benchmark:
    def __init__(self, arguments: argparse.Namespace, stack: ExitStack) -> None:
        self.arguments = arguments
        self.ceilings = Ceilings.measure(threads := usable_cores())
        rates = ", ".join(f"{rate / 1e9:.0f} GFLOP/s in {dtype}" for dtype, rate in self.ceilings.flops.items())
        self.facts = [
            f"{arguments.model}, one tile, {threads} threads. "
            f"Ceilings: {rates}, {self.ceilings.bytes_per_second / 1e9:.0f} GB/s."
        ]
        self.sides = Fastest(arguments, stack, self.facts)
        self.fp32 = self.sides.engine().model
        if not self.sides.has_llama:
            self.facts.append("llama.cpp's rows are left out. Run `python -m eval.engines.llama_build` first.")

    def _row(self, work: str, unit: str, rates: dict[Contestant, float], target: float, ceiling: float | None) -> Row:
        """Of our side and then the other."""
        return Row(work, unit, *rates.values(), ">=", target, ceiling, *map(self.sides.kl, rates))

    def first_token(self) -> Iterator[Row]:
        ours, fp32, int8 = self.sides.ours, self.sides.engine(), self.sides.engine(vision_weights="int8")
        peers = {"transformers": (self.sides.transformers, 1.9)}
        if self.sides.has_llama:
            peers["llama.cpp"] = (self.sides.llama, 2.2)
        sides = {"ours": ours} | {name: side for name, (side, _) in peers.items()}
        length = self._same_length(sides, new_picture())

        def second_question() -> float:
            ours.answer([QUESTION], picture := new_picture(), 1)
            return 1 / ours.answer([SECOND_QUESTION], picture, 1)[0].token_times[0]

        pixels = self.fp32.pipeline.preprocess(
            self.fp32.pipeline.image(self.fp32.conversation(QUESTION, [new_picture()], None).images[0])
        ).values

        def tower_rate(side: Any) -> float:
            started = time.perf_counter()
            side.model.pipeline.vision(pixels)
            return 1 / (time.perf_counter() - started)

        measures = {name: partial(first_token_rate, side) for name, side in sides.items()}
        measures |= {"second": second_question, "fp32": partial(tower_rate, fp32), "int8": partial(tower_rate, int8)}
        rates = medians(self.arguments.rounds, measures)
        ceiling = partial(self.ceilings.prompts_per_second, ours.model)
        for name, (peer, target) in peers.items():
            both = {ours: rates["ours"], peer: rates[name]}
            yield self._row(f"first token, new image, against {name}", "1/s", both, target, ceiling(1, length))
        new_tokens = len(self.fp32.tokenizer.encode(SECOND_QUESTION))
        work = "second question, against the first"
        yield Row(work, "1/s", rates["second"], rates["ours"], ">=", 8, ceiling(0, new_tokens))
        yield self._row("int8 tower, against float32", "tiles/s", {int8: rates["int8"], fp32: rates["fp32"]}, 1.5, None)
        yield Row("int8 tower's mean KL", "", self.sides.kl(int8), None, "<", 0.01)

    def decode(self) -> Iterator[Row]:
        """The time for a long reply less the time for one token, so that prefill and HTTP cancel out."""
        if not self.sides.has_llama:
            return
        ours, theirs = self.sides.engine(weights="int8"), self.sides.llama_q8
        self._same_length({"ours": ours, "llama.cpp": theirs}, None)

        def rate(side: Contestant, streams: int) -> float:
            questions = [f"{index}. Tell me a long story." for index in range(streams)]
            _, short, long = (
                max(timing.token_times[-1] for timing in side.answer(questions, None, count))
                for count in (1, 1, 1 + NEW_TOKENS)  # The first call fills the prompt caches.
            )
            return streams * NEW_TOKENS / (long - short)

        targets = {1: 1.2, 8: 1.4} if self.arguments.model == llama_build.MODEL else {1: 1.0}
        for streams, target in targets.items():
            rates = medians(self.arguments.rounds, {side: partial(rate, side, streams) for side in (ours, theirs)})
            work = f"int8 decode, {'one stream' if streams == 1 else f'{streams} streams'}, against Q8_0"
            yield self._row(work, "tokens/s", rates, target, self.ceilings.tokens_per_second(ours.model, streams))
        yield Row("int8's mean KL, against Q8_0's", "", self.sides.kl(ours), self.sides.kl(theirs), "<=", 1)

    def wide(self) -> Iterator[Row]:
        """Random weights say nothing of accuracy, so each side's KL is that of its format on the real model."""
        if not self.sides.has_llama:
            return
        kls = self.sides.kl(self.sides.engine(weights="int8")), self.sides.kl(self.sides.llama_q8)
        for work, unit, ours, theirs, target in wide.race(self.arguments.rounds, self.facts):
            yield Row(f"{work} at LLaVA's width, against Q8_0", unit, ours, theirs, ">=", target, None, *kls)

    def start(self) -> Iterator[Row]:
        def rate(program: str, *words: object) -> float:
            started = time.perf_counter()
            command = [sys.executable, "-u", "-c", program, *map(str, words)]
            with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
                if not (process.stdout and process.stdout.readline()):
                    raise SystemExit(f"No token came from {words[0]}.")
                return 1 / (time.perf_counter() - started)

        checkpoint = locate(self.arguments.model).folder  # So that transformers does not wait for the hub.
        programs = {dtype: (START_TRANSFORMERS, checkpoint, dtype) for dtype in ("float32", "bfloat16")}
        programs["ours"] = (START_OURS, self.fp32.folder)
        rates = medians(3, {name: partial(rate, *program) for name, program in programs.items()})
        ours, dtype = rates.pop("ours"), max(rates, key=rates.__getitem__)
        self.facts.append(f"transformers starts soonest in {dtype}.")
        yield Row("start to first token, against transformers", "1/s", ours, rates[dtype], ">=", 3)

    def mmbench(self) -> Iterator[Row]:
        sides, ours = self.sides, self.sides.ours
        dtype, batch = sides.transformers.dtype, sides.transformers_batch
        exact = loop = measure(run_transformers, self.arguments, sides.style, dtype, batch)
        if dtype != "float32":
            exact = measure(run_transformers, self.arguments, sides.style)
        rate, choices = self._evaluate(ours.model)
        rows, made = len(choices), {"ours": choices, "transformers": loop["choices"]}
        both = {ours: rate, sides.transformers: rows / loop["answering"]}
        yield self._row("MMBench, against transformers", "rows/s", both, 4, None)
        if sides.has_llama:
            # One request at a time, so that each finds the image and the prefix of the one before in its slot.
            theirs, made["llama.cpp"] = self._evaluate(sides.llama.url, concurrency=1)
            yield self._row("MMBench, against llama-server", "rows/s", {ours: rate, sides.llama: theirs}, 2.4, None)
        same = {name: sum(exact["choices"][index] == one[index] for index in one) for name, one in made.items()}
        self.facts.append(f"Of MMBench's {rows} rows, with float32 transformers' choice: {same}.")
        yield Row("MMBench rows with transformers' choice", "rows", same["ours"], None, ">=", rows - CHANGED_CHOICES)
        yield Row("peak memory serving MMBench, against transformers", "MiB", self._serve(), loop["peak_mib"], "<", 1)

    def _same_length(self, sides: dict[str, Contestant], picture: bytes | None) -> int:
        lengths = {name: side.answer([QUESTION], picture, 1)[0].prompt_tokens for name, side in sides.items()}
        self.facts.append(f"Prompt tokens {'with an' if picture else 'with no'} image: {lengths}.")
        if len(set(lengths.values())) > 1:
            raise SystemExit(f"The sides do not run the same prompt. {self.facts[-1]}")
        return lengths["ours"]

    def _evaluate(self, model: Any, **options: Any) -> tuple[float, dict[Any, str]]:
        """Rows a second, and each row's choice."""
        options = {"limit": self.arguments.limit, "max_new_tokens": self.arguments.max_new_tokens} | options
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            llava_trt.evaluate(model, self.arguments.data, folder, prompt_style=self.sides.style, **options)
            seconds = time.perf_counter() - started
            with Path(folder, "predictions.jsonl").open(encoding="utf-8") as file:
                choices = {line["index"]: line["choice"] for line in map(json.loads, file)}
        return len(choices) / seconds, choices

    def _serve(self) -> float:
        """The server's peak resident memory in MiB, with eight requests in flight."""
        others = psutil.Process().children()
        with own_server(str(self.fp32.folder), ["--no-tiling"]) as url:
            self._evaluate(url, concurrency=8, limit=SERVED_QUESTIONS)
            [server] = (child for child in psutil.Process().children() if child not in others)
            return peak_mib(server.pid)


PARTS = ("first_token", "decode", "wide", "start", "mmbench")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=llama_build.MODEL)
    parser.add_argument("--limit", type=int, help="questions")
    parser.add_argument("--max-new-tokens", type=int, default=128, help="for MMBench")
    parser.add_argument("--kl-prompts", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--chart", help="write an SVG chart of the ratios here")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        benchmark, rows = Benchmark(arguments, stack), []
        for part in arguments.only:
            for row in getattr(benchmark, part)():
                note(json.dumps(row.as_json()))
                rows.append(row)
    if arguments.json:
        say_json({"facts": benchmark.facts, "rows": [row.as_json() for row in rows]})
    else:
        say(*benchmark.facts)
        show(rows)
    if arguments.chart:
        draw(rows, arguments.chart)


if __name__ == "__main__":
    main()
