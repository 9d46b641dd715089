"""What the llama.cpp plug-in does without llama.cpp, whose place a stand-in takes. tests/peers has the real one."""

import ast
import re
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest

import llava_trt
from llava_trt.diagnosis.subjects.protocol import Query
from llava_trt_llama_cpp.messages import RELEASE

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]


@pytest.fixture
def diagnose(cli, checkpoints, tmp_path, monkeypatch):
    """Run the command, with the plug-ins that pyproject.toml declares. Returns its one line of error."""

    def declared(group):
        return [EntryPoint(name, value, group) for name, value in PROJECT["entry-points"][group].items()]

    monkeypatch.setattr("llava_trt.diagnosis.subjects.kinds.entry_points", declared)
    monkeypatch.chdir(tmp_path)
    for name, content in {"model.gguf": b"GGUF", "mmproj.gguf": b"GGUF", "page.gguf": b"<html>"}.items():
        Path(name).write_bytes(content)

    def run(*words):
        outcome = cli("diagnose", *words, "--reference", checkpoints("llava"), "--prompt", "What?", "-o", "report")
        assert (outcome.status, len(outcome.err.splitlines())) == (2, 1)
        return outcome.err

    return run


def test_it_uses_public_names_only():
    public_fields = set(re.findall(r"`(\w+)`", Query.__doc__))
    imported, fields = set(), set()
    for path in (ROOT / "llava_trt_llama_cpp").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = (".".join(filter(None, [getattr(node, "module", ""), alias.name])) for alias in node.names)
                imported |= {name for name in names if name.partition(".")[0] == "llava_trt"}
            elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "query":
                fields.add(node.attr)
    assert imported == {"llava_trt.Subject", "llava_trt.UserError"} <= {f"llava_trt.{n}" for n in llava_trt.__all__}
    assert "given" in fields <= public_fields


def test_the_extra_is_the_release_that_the_plug_in_reads():
    assert PROJECT["optional-dependencies"]["llama-cpp"] == [f"llama-cpp-python=={RELEASE}"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("model.gguf", "with --mmproj"),
        ("absent.gguf --mmproj mmproj.gguf", "no file absent.gguf"),
        ("model.gguf --mmproj page.gguf", "page.gguf is not a GGUF file"),
        ("model.gguf --mmproj mmproj.gguf --weights int4", "--weights cannot apply"),
        ("a-checkpoint --mmproj mmproj.gguf", "--mmproj goes with a GGUF file"),
        ("http://127.0.0.1:9 --mmproj mmproj.gguf", "--mmproj cannot apply to a URL"),
    ],
)
def test_a_mistake_is_named_before_the_library_starts(diagnose, words, message):
    assert message in diagnose(*words.split())


@pytest.mark.parametrize(
    ("stand_in", "message"),
    [
        ("import not_installed", f"pip install llama-cpp-python=={RELEASE}"),
        ("__version__ = '0.1'", "and this is 0.1"),
        (
            "import os; print('GGML_ASSERT failed', flush=True); os.kill(os.getpid(), 9)",
            "signal 9 in open (GGML_ASSERT",
        ),
    ],
)
def test_a_library_that_is_absent_or_other_or_dies_is_an_error(diagnose, tmp_path, monkeypatch, stand_in, message):
    (tmp_path / "llama_cpp.py").write_text(stand_in)
    monkeypatch.syspath_prepend(tmp_path)
    assert message in diagnose("model.gguf", "--mmproj", "mmproj.gguf")
