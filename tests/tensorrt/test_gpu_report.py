"""`make test-gpu`'s report. The commands that it runs are stood in for, but for `doctor`."""

import json
import runpy
from pathlib import Path
from subprocess import CompletedProcess

import pytest

from llava_trt.backends.tensorrt import availability

SCRIPT = Path(__file__).parents[2] / "eval" / "gpu_report.py"
ROW = {"work": "decode", "unit": "tokens/s", "ours": 90, "baseline": 60, "ratio": 1.5, "target": ">= 1.8", "met": False}


@pytest.fixture
def report(cli, capfd, monkeypatch):
    monkeypatch.delenv("LLAVA_TRT_TRTLLM_PYTHON", raising=False)

    def make(failing=None):
        doctor = cli("doctor", "--json").out
        speed = json.dumps({"model": "tiny", "prompt_tokens": 9, "rows": [ROW]})
        outputs = {
            "doctor": doctor,
            "pytest": "20 passed",
            "eval.speed.backend": f"noise\n{speed}\n",
            "nvidia-smi": "L40S",
        }

        def run(*command):
            (name,) = outputs.keys() & set(command)
            if name == failing:
                return CompletedProcess(command, 1, "", f"broke in {Path.home()}/work")
            return CompletedProcess(command, 0, outputs[name], "")

        main = runpy.run_path(str(SCRIPT))["main"]
        main.__globals__["run"] = run
        return main(), *capfd.readouterr()

    return make


def test_with_no_gpu_it_says_what_is_missing(report, monkeypatch):
    monkeypatch.setattr(availability, "has_driver", lambda: False)
    status, out, err = report()
    assert (status, out) == (2, "")
    assert "No NVIDIA driver" in err


def test_it_names_the_gpu_what_ran_and_what_could_not(report, tensorrt_stand_in):
    status, out, _ = report()
    assert status == 0
    for part in ("passed for tensorrt\n", "L40S", "20 passed", "| 90 | 60 | 1.50 |", "TensorRT-LLM was not found"):
        assert part in out


def test_it_says_what_tensorrt_llm_can_do_and_runs_its_paths(report, trtllm_stand_in):
    status, out, _ = report()
    assert status == 0
    assert "TensorRT-LLM 1.2.1 takes embeddings through a prompt table" in out
    assert "NVIDIA's pipeline and trtllm-serve\n\n    20 passed" in out


@pytest.mark.parametrize("failing", ["pytest", "eval.speed.backend"])
def test_a_failure_is_quoted_and_fails_the_run(report, tensorrt_stand_in, failing):
    status, out, _ = report(failing)
    assert status == 1
    assert "FAILED" in out
    assert "broke in ~/work" in out
