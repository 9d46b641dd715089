"""What `diagnose` finds in real servers of SmolVLM-256M when it is given no data.

    python -m eval.diagnosis.real_servers SERVER [--no-reference] [--output FOLDER]

llama-server is as released, and so cuts each picture into tiles. The others are given one tile, and run in float32.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import llava_trt
from eval.engines import servers
from eval.engines.llama_build import STOCK, gguf
from eval.engines.llama_server import llama_server
from llava_trt.cores import usable_cores

SERVERS = ("vllm", "llama-server", "transformers", "mlx-vlm", "llava-trt")


@contextmanager
def serving(name: str, folder: Path, threads: int) -> Iterator[tuple[str, dict[str, Any], Path | str]]:
    """Yield the URL, the options that `diagnose` needs for it, and its checkpoint."""
    if name == "llama-server":
        with llama_server(STOCK, gguf("f16"), gguf("mmproj"), ("-np", 4, "-c", 16384), threads) as url:
            yield url, {}, servers.MODEL
        return
    checkpoint = servers.one_tile_copy(folder / "checkpoint")
    launchers = {
        "vllm": lambda: servers.vllm(checkpoint, "--dtype=float32", "--max-model-len=2304"),
        "transformers": lambda: servers.transformers_serve(checkpoint, "--dtype", "float32"),
        "mlx-vlm": lambda: servers.mlx_vlm(servers.in_float32(checkpoint)),
        "llava-trt": lambda: servers.started(
            [Path(sys.executable).with_name("llava-trt"), "serve", servers.MODEL, "--no-tiling"]
        ),
    }
    named = {"served_model": str(checkpoint)} if name in ("transformers", "mlx-vlm") else {}
    with launchers[name]() as url:
        yield url, {"dtype": "float32", **named}, checkpoint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("server", choices=SERVERS)
    parser.add_argument("--no-reference", action="store_true")
    parser.add_argument("--output", type=Path, help="keep the report here")
    parser.add_argument("--threads", type=int, default=usable_cores())
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, serving(arguments.server, Path(name), arguments.threads) as served:
        (url, options, checkpoint), start = served, time.perf_counter()
        output = arguments.output or Path(name) / "report"
        if not arguments.no_reference:
            options |= {"reference": checkpoint, "search_seconds": 0, "threads": arguments.threads}
        result = llava_trt.diagnose(url, output=output, **options)
        print(result["verdict"], *result["summary"], f"It took {time.perf_counter() - start:.0f} s.", sep="\n")
        for one in json.loads((output / "measurements.json").read_bytes())["conditions"]:
            if one["status"] != "agrees":
                print(f"{one['name']}: {one['status']}: {one['detail']}")


if __name__ == "__main__":
    main()
