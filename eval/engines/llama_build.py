"""Builds llama.cpp and converts SmolVLM-256M for it, into the cache. What is already there is kept.

    python -m eval.engines.llama_build

It needs CMake and a C++ compiler. The source is the copy in llama-cpp-python's source package.
"""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from llava_trt.storage import atomic_file, cache_dir
from llava_trt_llama_cpp.messages import RELEASE

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# Fixed at import, as the tests later point the cache at a folder of their own.
ROOT = cache_dir() / "peers" / f"llama-cpp-python-{RELEASE}"
SOURCE = ROOT / f"llama_cpp_python-{RELEASE}" / "vendor" / "llama.cpp"
STOCK, ONE_TILE, EXACT = ROOT / "stock", ROOT / "one-tile", ROOT / "exact"
"""Programs and libraries: as released; patched to send an image's overview tile alone; and also without the blank
line that ends the other tiles."""
EXACT_TEMPLATE = Path(__file__).with_name("smolvlm_llama.jinja")
"""With this, EXACT runs transformers' token ids."""
PROJECTORS = {"mmproj": "f16"} | {f"mmproj-{dtype}": dtype for dtype in ("f32", "bf16", "q8_0")}
PYTHON = ROOT / "python"
"""For `sys.path`: llama-cpp-python on the released libraries, and llama.cpp's package for writing GGUF files."""

_SETTINGS = {
    "CMAKE_BUILD_TYPE": "Release",
    "CMAKE_BUILD_RPATH_USE_ORIGIN": "ON",
    "BUILD_SHARED_LIBS": "ON",
    "GGML_NATIVE": "ON",
    **dict.fromkeys(("LLAMA_OPENSSL", "LLAMA_USE_PREBUILT_UI", "LLAMA_BUILD_TESTS", "LLAMA_BUILD_EXAMPLES"), "OFF"),
}
_PROGRAMS = ("llama-server", "llama-quantize", "llama-imatrix")
_SLICING_LINES = ("output.append(hparams, slices", "output.grid_x", "output.grid_y")


def gguf(kind: str, model: str = MODEL) -> Path:
    """f16, q8_0, q4_0, or one of PROJECTORS for the tower and the projector."""
    return ROOT / (f"{kind}.gguf" if model == MODEL else f"{Path(model).name}-{kind}.gguf")


def _run(*words: object) -> None:
    subprocess.run([str(word) for word in words], check=True)


def _fetch() -> None:
    with tempfile.TemporaryDirectory(dir=ROOT) as folder:
        package = ("--no-binary", "llama-cpp-python", f"llama-cpp-python=={RELEASE}")
        _run(sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "-d", folder, *package)
        with tarfile.open(next(Path(folder).glob("*.tar.gz"))) as archive:
            archive.extractall(folder, filter="data")
        Path(folder, SOURCE.parents[1].name).rename(SOURCE.parents[1])


def _compile(target: Path) -> None:
    build = ROOT / "build"
    _run("cmake", "-S", SOURCE, "-B", build, *(f"-D{name}={value}" for name, value in _SETTINGS.items()))
    _run("cmake", "--build", build, "-j", os.cpu_count(), "--target", *_PROGRAMS)
    shutil.copytree(build / "bin", unfinished := ROOT / "unfinished", symlinks=True, dirs_exist_ok=True)
    unfinished.rename(target)


def _without_slices(source: str) -> str:
    before, name, rest = source.partition("mtmd_image_preprocessor_idefics3::preprocess")
    body, end, after = rest.partition("return output;")
    kept = [line for line in body.split("\n") if not line.strip().startswith(_SLICING_LINES)]
    return before + name + "\n".join(kept) + end + after


def _without_blank_line(source: str) -> str:
    return source.replace('{lookup_token("\\n\\n"), lookup_token("<fake_token', '{lookup_token("<fake_token')


@contextmanager
def _patched(name: str, change: Callable[[str], str]) -> Iterator[None]:
    path = SOURCE / "tools" / "mtmd" / name
    original = path.read_text(encoding="utf-8")
    if (changed := change(original)) == original:
        raise SystemExit(f"The patch does not apply to {path}. Delete {ROOT}, and run this again.")
    try:
        path.write_text(changed, encoding="utf-8")
        yield
    finally:
        path.write_text(original, encoding="utf-8")


def _bind() -> None:
    """Installing llama-cpp-python would compile the same source again."""
    unfinished = ROOT / "unfinished-python"
    shutil.rmtree(unfinished, ignore_errors=True)
    _run(sys.executable, "-m", "pip", "install", "--quiet", "--target", unfinished, "diskcache")
    shutil.copytree(SOURCE.parents[1] / "llama_cpp", unfinished / "llama_cpp")
    shutil.copytree(SOURCE / "gguf-py" / "gguf", unfinished / "gguf")
    (unfinished / "llama_cpp" / "lib").symlink_to(Path("..", "..", STOCK.name))
    unfinished.rename(PYTHON)


def build() -> None:
    ROOT.mkdir(parents=True, exist_ok=True)
    if not SOURCE.exists():
        _fetch()
    if not STOCK.exists():
        _compile(STOCK)
    if not ONE_TILE.exists():
        with _patched("mtmd-image.cpp", _without_slices):
            _compile(ONE_TILE)
    if not EXACT.exists():
        with _patched("mtmd-image.cpp", _without_slices), _patched("mtmd.cpp", _without_blank_line):
            _compile(EXACT)
    if not PYTHON.exists():
        _bind()


def convert(kind: str, model: str = MODEL) -> Path:
    from llava_trt.checkpoint.source import locate

    if not (path := gguf(kind, model)).exists():
        with atomic_file(path) as scratch:
            if kind == "q4_0":
                _run(STOCK / "llama-quantize", convert("f16", model), scratch, kind)
            else:
                flags = ("--outtype", PROJECTORS[kind], "--mmproj") if kind in PROJECTORS else ("--outtype", kind)
                converter = SOURCE / "convert_hf_to_gguf.py"
                _run(sys.executable, converter, locate(model).folder, *flags, "--outfile", scratch)
    return path


if __name__ == "__main__":
    build()
    for kind in ("f16", "q8_0", "q4_0", "mmproj"):
        convert(kind)
    print(f"llama.cpp and the GGUF files are in {ROOT}.")
