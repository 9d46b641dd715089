"""Which torch `make` installs, with stand-ins for pip, uname and nvidia-smi."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

MAKEFILE = Path(__file__).parents[1] / "Makefile"


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize(
    ("gpu", "reachable", "installed"),
    [(False, True, ["torchvision", ".[dev]"]), (False, False, [".[dev]"]), (True, True, [".[dev]"])],
)
def test_the_cpu_build_comes_first_where_there_is_no_gpu(tmp_path, gpu, reachable, installed):
    refuse = "" if reachable else 'case "$*" in *--index-url*) exit 1;; esac'
    stand_ins = {
        "pip": f'{refuse}\nfor last; do :; done; echo "$last" >> installed',
        "nvidia-smi": "true" if gpu else "false",
        "uname": "echo Linux",
        "python": "",
    }
    (folder := tmp_path / ".venv" / "bin").mkdir(parents=True)
    for name, script in stand_ins.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    (tmp_path / "pyproject.toml").touch()
    path = {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run(["make", "-f", MAKEFILE, ".venv/.installed-dev"], cwd=tmp_path, env=path, check=True)
    assert (tmp_path / "installed").read_text().split() == installed
