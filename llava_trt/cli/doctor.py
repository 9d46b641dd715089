"""`llava-trt doctor`: what this machine can build and run."""

import platform
from importlib import metadata
from typing import Any

from llava_trt import __version__
from llava_trt.cli.flags import JsonFlag
from llava_trt.cli.output import Status, say, say_json, say_table
from llava_trt.errors import UserError, first_line
from llava_trt.options import BackendName, BuildOptions

_REFERENCE_LIBRARIES = ("torch", "transformers")
_LIBRARIES = (
    *_REFERENCE_LIBRARIES,
    *("tokenizers", "onnx", "onnxruntime", "openvino", "numpy", "pillow", "tensorrt", "tensorrt-rtx", "tensorrt-llm"),
)


def run(*, as_json: JsonFlag = False) -> Status:
    """Show what this machine can build and run, and how to get the rest."""
    import psutil

    from llava_trt.backends.base import ENGINE_BACKENDS
    from llava_trt.cores import usable_cores
    from llava_trt.memory import GIB, available_memory
    from llava_trt.storage import cache_dir

    versions = {"llava-trt": __version__, "python": platform.python_version()}
    versions |= {name: version for name in _LIBRARIES if (version := _version(name))}
    backends: dict[str, dict[str, Any]] = {name: _engine_backend(name) for name in ENGINE_BACKENDS}
    backends["hf"] = _reference_backend()
    cores, trtllm = usable_cores(), _tensorrt_llm()
    memory, free = psutil.virtual_memory().total, available_memory()
    if as_json:
        machine = {"cores": cores, "memory_bytes": memory, "free_memory_bytes": free, "cache_dir": str(cache_dir())}
        say_json({"backends": backends, "versions": versions, "tensorrt_llm": trtllm, "fastest": _fastest(), **machine})
        return Status.DONE
    answer = {True: "yes", False: "no", None: "n/a"}
    rows = [
        (name, answer[one["can_build"]], answer[one["can_run"]], one["fix"] or "") for name, one in backends.items()
    ]
    say_table(("back end", "can build", "can run", "what is missing"), rows)
    say()
    say("Versions: " + ", ".join(f"{name} {version}" for name, version in versions.items()))
    if trtllm:
        say(f"TensorRT-LLM {trtllm['version']}, in {trtllm['python']}:", *(f"  - {one}" for one in trtllm["abilities"]))
    say(f"Machine:  {cores} cores, {free / GIB:.1f} of {memory / GIB:.1f} GiB of memory free")
    say(f"Fastest:  {_fastest()}")
    say(f"Cache:    {cache_dir()} (set LLAVA_TRT_CACHE to move it)")
    return Status.DONE


def _tensorrt_llm() -> dict[str, Any] | None:
    """None if there is no usable one. The table of back ends says why."""
    from llava_trt.backends.trtllm.interpreter import find_interpreter

    try:
        found = find_interpreter(BuildOptions())
    except UserError:
        return None
    facts = {"features": sorted(found.features), "abilities": found.abilities}
    return {"version": found.version, "python": found.python, **facts}


def _fastest() -> str:
    """The flags for the onnx back end on this CPU."""
    if not _version("torch"):
        return "unknown, without torch"
    import torch

    decoder = "--weights int16 to keep the answers or --weights int8 for more speed."
    if not any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16")):
        return f"--vision-weights int16, and {decoder}"
    missing = "" if _version("openvino") else " The first needs: pip install 'llava-trt[openvino]'"
    return f"--vision-dtype bfloat16, and {decoder}{missing}"


def _engine_backend(name: BackendName) -> dict[str, Any]:
    from llava_trt.backends.base import get_backend

    options = BuildOptions(backend=name)
    build_problem = None
    try:
        backend = get_backend(name)
        run_problem = backend.cannot_run(options)
        try:
            backend.check_build(options)
        except UserError as error:
            build_problem = str(error)
    except (ImportError, OSError) as error:
        build_problem = run_problem = f"It does not load: {first_line(error)}. Reinstall it."
    fix = " ".join(dict.fromkeys(filter(None, (build_problem, run_problem))))
    return {"can_build": build_problem is None, "can_run": run_problem is None, "fix": fix or None}


def _reference_backend() -> dict[str, Any]:
    """It runs a checkpoint as it is, so it has nothing to build."""
    missing = [name for name in _REFERENCE_LIBRARIES if not _version(name)]
    fix = f"Run: pip install {' '.join(missing)}" if missing else None
    return {"can_build": None, "can_run": not missing, "fix": fix}


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
