"""Run as a file: `python __main__.py probe|convert|serve|vision|checkpoint ARGUMENT...`."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path

PACKAGE = "llava_trt_worker"
TASK_VARIABLE = "LLAVA_TRT_WORKER_TASK"

# The folder is loaded as a package of its own, so that none of its names can hide one of TensorRT-LLM's imports.
folder = Path(__file__).resolve().parent
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != folder]
spec = importlib.util.spec_from_file_location(PACKAGE, folder / "__init__.py")
assert spec is not None
sys.modules.setdefault(PACKAGE, importlib.util.module_from_spec(spec))

if __name__ == "__main__":
    os.environ[TASK_VARIABLE] = sys.argv[1]  # Now, since MPI's processes get what was set when it started.
    importlib.import_module(f"{PACKAGE}.{sys.argv[1]}").main(*sys.argv[2:])
elif os.environ.get(TASK_VARIABLE) == "serve":
    # TensorRT-LLM's MPI processes import this file again, under another name. They need our model classes too.
    importlib.import_module(f"{PACKAGE}.llm_api").route_for_rows()
