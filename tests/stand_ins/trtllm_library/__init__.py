"""What the stand-in for tensorrt_llm does. It has NVIDIA's names, checks and traps, and computes with transformers."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

if {"SLURM_STEP_ID", "PMI_RANK", "PMIX_RANK"} & os.environ.keys():  # The real import starts MPI.
    sys.exit("An error occurred in MPI_Init: the application appears to have been direct launched using srun")
ENVIRONMENT = dict(os.environ)  # MPI starts its ranks with what it saw then.
_VERSION = getattr(sys.modules.get("tensorrt_llm.version"), "__version__", "1.4.0")  # The server has no package.


def release_of(version):
    return tuple(map(int, version.split(".")[:2]))


RELEASE = release_of(_VERSION)


def lazily(**modules):
    """A package's `__getattr__`, from name=module, which spares torch's import to those who need none of them."""

    def find(name):
        if name not in modules:
            raise AttributeError(name)
        return getattr(importlib.import_module(f"{__name__}.{modules[name]}"), name)

    return find


def note(event, **facts):
    with Path(os.environ.get("STAND_IN_JOURNAL", os.devnull)).open("a") as journal:
        journal.write(json.dumps({"event": event, **facts}) + "\n")


def spawn_rank():
    """MPI's ranks are child processes, and nothing tells them when their parent is killed."""
    rank = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(300)"], close_fds=False)
    note("rank", pid=rank.pid)
    return rank
