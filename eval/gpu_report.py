"""Runs the GPU tests and the speed benchmark on this machine's GPU, and prints a report to send to the project.

Exits with 0 if all of it passed, 1 if something failed, and 2 if no GPU back end can run. A missed speed target is
reported, and is no failure.
"""

import json
import platform
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

REPOSITORY = Path(__file__).parents[1]
GPU_BACKENDS = ("tensorrt", "trtllm")
TRTLLM_TESTS = "tests/trtllm"
LAST_LINES = 150
PYTHON = sys.executable


def run(*command: str) -> subprocess.CompletedProcess[str]:
    print(f"Running {' '.join(command)}", file=sys.stderr, flush=True)
    try:
        return subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, errors="replace")
    except OSError as error:
        return subprocess.CompletedProcess(command, 127, "", str(error))


def quoted(result: subprocess.CompletedProcess[str]) -> str:
    """The end of a command's output, as a Markdown code block."""
    output = result.stdout + (result.stderr if result.returncode else "")
    return "\n".join(f"    {line}" for line in output.strip().splitlines()[-LAST_LINES:])


def machine(doctor: dict[str, Any]) -> Iterator[str]:
    yield "## Machine"
    yield f"{platform.platform()}, {doctor['cores']} cores, {doctor['memory_bytes'] / 2**30:.0f} GiB"
    yield quoted(run("nvidia-smi", "--query-gpu=name,compute_cap,memory.total,driver_version", "--format=csv"))
    yield ", ".join(f"{name} {version}" for name, version in doctor["versions"].items())
    yield "\n".join(f"- {name}: {doctor['backends'][name]['fix'] or 'can run'}" for name in GPU_BACKENDS)
    if trtllm := doctor["tensorrt_llm"]:
        yield f"TensorRT-LLM {trtllm['version']} {'; '.join(trtllm['abilities'])}."


def speed_table(measured: dict[str, Any]) -> str:
    lines = [f"{measured['model']}, {measured['prompt_tokens']} prompt tokens", ""]
    lines += ["| work | unit | ours | baseline | ratio | target | met |", "|---|---|---:|---:|---:|---|---|"]
    row = "| {work} | {unit} | {ours:.4g} | {baseline:.4g} | {ratio:.2f} | {target} | {met} |"
    return "\n".join(lines + [row.format(**figures) for figures in measured["rows"]])


def main() -> int:
    doctor = json.loads(run(str(Path(PYTHON).with_name("llava-trt")), "doctor", "--json").stdout)
    runnable = [name for name in GPU_BACKENDS if doctor["backends"][name]["can_run"]]
    if not runnable:
        for name in GPU_BACKENDS:
            print(f"The {name} back end cannot run here. {doctor['backends'][name]['fix']}", file=sys.stderr)
        return 2

    suites = {"Back ends and vision engines": ("-q", "--ignore", TRTLLM_TESTS)}
    if "trtllm" in runnable:
        suites["TensorRT-LLM: commands, NVIDIA's pipeline and trtllm-serve"] = ("-v", "--no-header", TRTLLM_TESTS)
    parts, failed = [*machine(doctor)], False
    for title, selection in suites.items():
        suite = run(PYTHON, "-m", "pytest", "-m", "gpu", "--tb=short", "--show-capture=no", *selection)
        failed |= bool(suite.returncode)
        parts += [f"## {title}", quoted(suite)]
    for name in runnable:
        speed = run(PYTHON, "-m", "eval.speed.backend", "--backend", name, "--json")
        failed |= bool(speed.returncode)
        # A GPU library may have written to standard output before the result.
        figures = quoted(speed) if speed.returncode else speed_table(json.loads(speed.stdout.splitlines()[-1]))
        parts += [f"## Speed on {name}", figures]
    title = f"# llava-trt on a GPU: {'FAILED' if failed else 'passed'} for {' and '.join(runnable)}"
    print("\n\n".join([title, *parts]).replace(f"{Path.home()}/", "~/"))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
