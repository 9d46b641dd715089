import os
from importlib import metadata

import pytest

from llava_trt.backends.base import get_backend


def test_doctor_reports_every_back_end_and_the_machine(cli):
    report = cli("doctor", "--json").json
    assert list(report["backends"]) == ["trtllm", "tensorrt", "onnx", "hf"]
    assert report["backends"]["onnx"] == {"can_build": True, "can_run": True, "fix": None}
    assert all(backend["can_run"] or backend["fix"] for backend in report["backends"].values())
    assert report["versions"]["onnxruntime"] == metadata.version("onnxruntime")
    assert report["cache_dir"] == os.environ["LLAVA_TRT_CACHE"]


def test_doctor_prints_the_fix_as_it_is(cli, monkeypatch):
    monkeypatch.setattr(get_backend("onnx"), "cannot_run", lambda _: "Run: pip install '.[extra]'")
    status, out, _ = cli("doctor")
    assert status == 0
    assert "onnx yes no Run: pip install '.[extra]'" in " ".join(out.split())


@pytest.mark.parametrize(("has", "start"), [(True, "--vision-dtype bfloat16"), (False, "--vision-weights int16")])
def test_doctor_names_the_fastest_flags_for_the_cpu(cli, monkeypatch, has, start):
    monkeypatch.setattr("torch.cpu.get_capabilities", lambda: {"avx512_bf16": has})
    assert cli("doctor", "--json").json["fastest"].startswith(start)
