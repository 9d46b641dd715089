"""Run as a file: `python __main__.py probe|convert|serve|vision ARGUMENT...`."""

import importlib
import importlib.util
import sys
from pathlib import Path

PACKAGE = "llava_trt_worker"


def main(task: str, *arguments: str) -> None:
    # The folder is loaded as a package of its own, so that none of its names can hide one of TensorRT-LLM's imports.
    folder = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != folder]
    spec = importlib.util.spec_from_file_location(PACKAGE, folder / "__init__.py")
    assert spec is not None
    sys.modules[PACKAGE] = importlib.util.module_from_spec(spec)
    importlib.import_module(f"{PACKAGE}.{task}").main(*arguments)


# TensorRT-LLM's MPI processes import this file again, under another name.
if __name__ == "__main__":
    main(*sys.argv[1:])
