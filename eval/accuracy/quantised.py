"""Size against KL for our quantised decoders and llama.cpp's, all given the same embeddings.

    python -m eval.accuracy.quantised CALIBRATION MEASURED [OTHER ...] -o FOLDER [--limit QUESTIONS] [--speed]

The first --limit questions of CALIBRATION calibrate our engines and make llama.cpp's importance matrix. Prompts that
share an image with those are never measured. The OTHER files are asked only of the engine for --max-kl 0.05. The KL is
the first token's, from our float32 engine. Run eval/engines/llama_build.py first. FOLDER keeps the engines and the
chart.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

import llava_trt
from eval.engines.llama_build import MODEL, PYTHON, STOCK, gguf
from eval.speed.contestants import Ours, decode_rate, medians
from llava_trt.cores import usable_cores
from llava_trt.language.request import LanguageRequest
from llava_trt.language.sampling import Sampling
from llava_trt.numerics.metrics import kl_divergence
from llava_trt.prompt.conversation import Prompt
from llava_trt.requests.benchmarks.data import load_questions
from llava_trt.requests.benchmarks.prompts import to_conversation
from llava_trt.requests.questions import cache_friendly_order

STYLE, MAX_SEQ_LEN = "smolvlm", 1024
PLAIN = {"int8": {"weights": "int8"}, "int4": {"weights": "int4"}}
CALIBRATED = PLAIN | {f"KL {budget}": {"max_kl": budget} for budget in (0.05, 0.2)}
PER_CHANNEL = {"per channel": {"weights": "int8-per-channel"}}
PEERS = ("Q8_0", "Q5_K_M", "Q4_K_M", "Q4_0")
Asked = list[tuple[Prompt, np.ndarray]]


class Point(NamedTuple):
    series: str
    name: str
    megabytes: float
    kl: float
    changed: int


def first_logits(model: llava_trt.Model, asked: Asked) -> np.ndarray:
    requests = (LanguageRequest(*given, Sampling(max_new_tokens=1), raw_logits=True) for given in asked)
    return np.concatenate([model.pipeline.submit(request).result().raw_logits for request in requests])


class Comparison:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.folder = arguments, arguments.output
        self.taught = cache_friendly_order(load_questions(arguments.calibration, arguments.limit))
        self.original = llava_trt.load(MODEL, backend="onnx", tiling=False, max_seq_len=MAX_SEQ_LEN)

    def judge(self, data: str) -> tuple[Asked, Callable[[np.ndarray], tuple[float, int]]]:
        seen = {image.digest for row in self.taught for image in row.images}
        rows = cache_friendly_order(load_questions(data))
        rows = [row for row in rows if seen.isdisjoint(image.digest for image in row.images)]
        asked = [self.original.pipeline.prepare(to_conversation(row, STYLE)) for row in rows]
        expected = first_logits(self.original, asked)
        print(f"{data}: {len(asked)} prompts", flush=True)
        return asked, lambda got: (kl_divergence(expected, got).mean(), (expected.argmax(1) != got.argmax(1)).sum())

    def ours(self) -> Iterator[tuple[str, str, Path]]:
        calibration = {"calibrate": self.arguments.calibration, "limit": self.arguments.limit, "tiling": False}
        for series, engines, more in (("calibrated", CALIBRATED, calibration), ("plain", PLAIN | PER_CHANNEL, {})):
            for name, options in engines.items():
                started, folder = time.perf_counter(), self.folder / f"{series} {name}"
                llava_trt.build(MODEL, folder, backend="onnx", max_seq_len=MAX_SEQ_LEN, **options, **more)
                print(f"Built {folder.name} in {time.perf_counter() - started:.0f} s", flush=True)
                yield series, name, folder

    def peers(self) -> Iterator[tuple[str, Path]]:
        run = partial(subprocess.run, check=True, capture_output=True)
        if not (matrix := self.folder / "imatrix.gguf").exists():  # It takes only text.
            turns = [turn for row in self.taught for turn in to_conversation(row, STYLE).messages]
            words = (part for turn in turns for part in turn.parts if isinstance(part, str))
            (text := self.folder / "calibration.txt").write_text("\n".join(words), encoding="utf-8")
            run([STOCK / "llama-imatrix", "-m", gguf("f16"), "-f", text, "-o", matrix, "-t", str(usable_cores())])
        for kind in PEERS:
            if not (path := self.folder / f"{kind}.gguf").exists():
                run([STOCK / "llama-quantize", "--imatrix", matrix, gguf("f16"), path, kind, str(usable_cores())])
            yield kind, path

    def points(self, data: str) -> Iterator[Point]:
        sys.path.insert(0, str(PYTHON))
        from gguf import GGUFReader

        from llava_trt_llama_cpp.subject import LlamaCpp

        asked, judge = self.judge(data)
        for series, name, folder in self.ours():
            with llava_trt.load(folder) as model:
                size = (folder / "decoder.weights").stat().st_size
                yield Point(series, name, size / 1e6, *judge(first_logits(model, asked)))
        queries = [SimpleNamespace(given={"inputs_embeds": x}, max_new_tokens=1, forced_ids=()) for _, x in asked]
        for kind, path in self.peers():
            size = sum(tensor.n_bytes for tensor in GGUFReader(path).tensors if tensor.name != "token_embd.weight")
            with closing(LlamaCpp(path, gguf("mmproj"), False, usable_cores())) as peer:
                logits = np.array([reply["logits"][0] for reply in peer.replies(queries)])
            yield Point("llama.cpp", kind, size / 1e6, *judge(logits))


def compare_speed(folder: Path) -> None:
    def rate(side: Ours) -> float:
        return decode_rate(side.answer(["Tell me a long story."], None, 128))

    for kind in PLAIN:
        sides = {series: partial(rate, Ours(str(folder / f"{series} {kind}"))) for series in ("calibrated", "plain")}
        ours, plain = medians(7, sides).values()
        print(f"{kind}: {ours:.0f} tokens/s calibrated and {plain:.0f} plain, a ratio of {ours / plain:.2f}")


def draw(points: list[Point], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    styles = {"calibrated": ("#2f7d5b", "o-"), "plain": ("#777777", "s"), "llama.cpp": ("#c2562f", "^-")}
    for series, (colour, style) in styles.items():
        own = sorted((point for point in points if point.series == series), key=lambda point: point.megabytes)
        label = series if series == "llama.cpp" else f"ours, {series}"
        axes.plot([point.megabytes for point in own], [point.kl for point in own], style, color=colour, label=label)
        for point in own:
            offset = (-34, -13) if point.name.startswith(("KL", "Q8")) else (5, 4)
            axes.annotate(point.name, (point.megabytes, point.kl), offset, textcoords="offset points", color=colour)
    axes.set(yscale="log", xlabel="the decoder's weights, MB", ylabel="mean KL of the first token")
    axes.margins(0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("calibration")
    parser.add_argument("measured")
    parser.add_argument("others", nargs="*")
    parser.add_argument("--output", "-o", type=Path, required=True)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--speed", action="store_true", help="only time the decoding of the engines in FOLDER")
    arguments = parser.parse_args()
    if arguments.speed:
        compare_speed(arguments.output)
        return 0
    arguments.output.mkdir(parents=True, exist_ok=True)
    comparison, points = Comparison(arguments), []
    for point in comparison.points(arguments.measured):
        print("| {} | {} | {:.1f} | {:.3g} | {} |".format(*point), flush=True)
        points.append(point)
    draw(points, arguments.output / "quantised.svg")
    for data in arguments.others:
        asked, judge = comparison.judge(data)
        with llava_trt.load(arguments.output / "calibrated KL 0.05") as model:
            print("--max-kl 0.05: a mean KL of {:.3g}, and {} changed".format(*judge(first_logits(model, asked))))
    ours, peers = ([point for point in points if point.series == series] for series in ("calibrated", "llama.cpp"))
    return int(not all(any(own.megabytes <= peer.megabytes and own.kl < peer.kl for own in ours) for peer in peers))


if __name__ == "__main__":
    sys.exit(main())
