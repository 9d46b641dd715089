"""Benchmarks by name: the official TSV files, and their copies on the Hugging Face hub."""

import difflib
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from llava_trt.client.network import http_client
from llava_trt.engine.cache import mark_used
from llava_trt.errors import UserError, first_line, import_extra
from llava_trt.progress import progress
from llava_trt.requests.files.records import Record
from llava_trt.requests.files.tables import arrow_records
from llava_trt.storage import atomic_file, cache_dir

HUB_PREFIX = "hub:"
MIRROR_VARIABLE = "LLAVA_TRT_DATA_MIRROR"

_OPENCOMPASS = "https://opencompass.openxlab.space/utils/"
_MMBENCH = _OPENCOMPASS + "benchmarks/MMBench/"
_VLMEVAL = _OPENCOMPASS + "VLMEval/"
_SCIENCEQA = _OPENCOMPASS + "benchmarks/ScienceQA/"
_OPENMMLAB = "https://download.openmmlab.com/mmclassification/datasets/mmbench/"


class Benchmark(NamedTuple):
    name: str
    folder_url: str
    md5: str | None = None
    hub: str | None = None
    """REPOSITORY[:CONFIG]:SPLIT"""
    stem: str | None = None
    """The file's name, where it is not the benchmark's."""

    @property
    def circular(self) -> bool:
        return self.name.startswith(("MMBench", "CCBench"))


BENCHMARKS = (
    Benchmark("MMBench_DEV_EN", _MMBENCH, "b6caf1133a01c6bb705cf753bb527ed8", "lmms-lab/MMBench:en:dev"),
    Benchmark("MMBench_DEV_CN", _MMBENCH, "08b8fc3324a5ed74155350f57be69fbd", "lmms-lab/MMBench:cn:dev"),
    Benchmark("MMBench_TEST_EN", _MMBENCH, "6939fadb0ce626fefc0bdc9c64efc528", "lmms-lab/MMBench:en:test"),
    Benchmark("MMBench_TEST_CN", _MMBENCH, "7e1239baf0ee4c8b513e19705a0f317e", "lmms-lab/MMBench:cn:test"),
    Benchmark("MMBench_DEV_EN_V11", _MMBENCH, "30c05be8f2f347a50be25aa067248184"),
    Benchmark("MMBench_DEV_CN_V11", _MMBENCH, "593f9b5f6bea453d870a798b34ae4f37"),
    Benchmark("MMBench_TEST_EN_V11", _MMBENCH, "8d1a704e791df6f5d9fb3ef782b65365"),
    Benchmark("MMBench_TEST_CN_V11", _MMBENCH, "156e6569f9547afb16603eca16e85373"),
    *(
        Benchmark(f"{name}_legacy", _OPENCOMPASS + "MMBench/")
        for name in ("MMBench_DEV_EN", "MMBench_DEV_CN", "MMBench_TEST_EN", "MMBench_TEST_CN", "CCBench")
    ),
    Benchmark("MMBench_DEV_EN_20230712", _OPENMMLAB, None, "lmms-lab/MMBench_EN:dev", "mmbench_dev_20230712"),
    Benchmark("MMBench_TEST_EN_20230712", _OPENMMLAB, None, "lmms-lab/MMBench_EN:test", "mmbench_test_20230712"),
    Benchmark("CCBench", _VLMEVAL, "f5dde47f24dc5a6fb6e595b409b466ac", "lmms-lab/MMBench:cc:test"),
    Benchmark("MMStar", _VLMEVAL, "e1ecd2140806c1b1bbf54b43372efb9e", "Lin-Chen/MMStar:val"),
    Benchmark("AI2D_TEST", _VLMEVAL, "0f593e0d1c7df9a3d69bf1f947e71975", "lmms-lab/ai2d:test"),
    Benchmark(
        "SEEDBench_IMG",
        _OPENCOMPASS + "benchmarks/SEEDBench/",
        "68017231464752261a2526d6ca3a10c0",
        "lmms-lab/SEED-Bench:test",
    ),
    Benchmark(
        "ScienceQA_TEST", _SCIENCEQA, "e42e9e00f9c59a80d8a5db35bc32b71f", "lmms-lab/ScienceQA:ScienceQA-IMG:test"
    ),
    Benchmark("ScienceQA_VAL", _SCIENCEQA, "96320d05e142e585e7204e72affd29f3"),
)
_OTHER_NAMES = {"ai2d": "ai2dtest", "seedbench": "seedbenchimg", "scienceqaimg": "scienceqatest"}


def _key(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.casefold().replace("v1.1", "v11"))


def find(name: str) -> Benchmark | None:
    key = _key(name.removeprefix(HUB_PREFIX))
    return next((entry for entry in BENCHMARKS if _key(entry.name) == _OTHER_NAMES.get(key, key)), None)


def unknown(name: str) -> UserError:
    names = {_key(entry.name): entry.name for entry in BENCHMARKS}
    close = [names[key] for key in difflib.get_close_matches(_key(name[:100]), names, n=4)]
    return UserError(
        f"{name} is neither a file nor a benchmark's name. Check the path, or choose from: "
        f"{', '.join(close or names.values())}."
    )


def download(benchmark: Benchmark) -> Path:
    """The official file, fetched once. Only a whole file with the right md5 reaches the cache."""
    import httpx2

    file_name = f"{benchmark.stem or benchmark.name}.tsv"
    path = cache_dir() / "data" / file_name
    if path.is_file() and _has_md5(path, benchmark.md5):
        mark_used(path)
        return path
    url = f"{(os.environ.get(MIRROR_VARIABLE) or benchmark.folder_url).rstrip('/')}/{file_name}"
    other_way = f", or use --data {HUB_PREFIX}{benchmark.name}" if benchmark.hub else ""
    fix = f"Try again, download it yourself and give its path{other_way}."
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with (
            atomic_file(path) as scratch,
            http_client(url, timeout=60, follow_redirects=True) as client,
            client.stream("GET", url) as response,
        ):
            response.raise_for_status()
            if "html" in response.headers.get("content-type", ""):
                raise UserError(f"{url} gave a web page instead of the file. {fix}")
            size = int(response.headers.get("content-length", 0)) or None
            with scratch.open("wb") as file, progress(f"Downloading {file_name}", size) as advance:
                for chunk in response.iter_bytes(2**20):
                    advance(file.write(chunk))
            if not _has_md5(scratch, benchmark.md5):
                raise UserError(f"{url} does not have the official md5, {benchmark.md5}. {fix}")
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise UserError(f"Cannot download {url}: {first_line(error)}. {fix}") from None
    return path


def _has_md5(path: Path, md5: str | None) -> bool:
    with path.open("rb") as file:
        return md5 is None or hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest() == md5


def hub_records(name: str) -> Iterator[Record]:
    """`name` is a benchmark's, or REPOSITORY[:CONFIG]:SPLIT."""
    benchmark = find(name)
    if benchmark and not benchmark.hub:
        raise UserError(f"{benchmark.name} has no known copy on the hub. Use --data {benchmark.name}.")
    repository, *rest = ((benchmark and benchmark.hub) or name).split(":")
    if len(rest) not in (1, 2):
        raise UserError(f"{HUB_PREFIX}{name} names no split. Write {HUB_PREFIX}NAME or hub:REPOSITORY[:CONFIG]:SPLIT.")
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    datasets = import_extra("datasets", "datasets", "Reading from the hub")
    try:
        dataset = datasets.load_dataset(repository, rest[0] if len(rest) == 2 else None, split=rest[-1])
    except Exception as error:  # The library has no common base class for its errors.
        raise UserError(
            f"Cannot load {HUB_PREFIX}{name}: {first_line(error)}. Check the name and the network."
        ) from None
    # As Arrow, images stay the bytes that were uploaded.
    return arrow_records(HUB_PREFIX + name, dataset.with_format("arrow").iter(batch_size=32))
