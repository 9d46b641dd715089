"""Whatever a release wrote must open in every later one. Never remake a sample: add a folder for a new version.

The samples come from a one-layer LLaVA with made-up weights, whose checkpoint is not kept.
"""

import json
import shutil
from pathlib import Path

import pytest

import llava_trt
from llava_trt.diagnosis.measurements import Measurements
from tests.formats.sample_weights import fill

SAMPLES = Path(__file__).parent / "v1"
REPLY = [182, 192, 186, 70, 182, 289]


@pytest.fixture(autouse=True)
def samples(tmp_path, monkeypatch):
    shutil.copytree(SAMPLES, tmp_path, dirs_exist_ok=True)
    for archive in SAMPLES.glob("*.tar.xz"):
        shutil.unpack_archive(archive, tmp_path, filter="data")
    fill(tmp_path / "engine")
    monkeypatch.chdir(tmp_path)


def test_an_engine_and_saved_embeddings_give_the_same_reply_as_ever(cli):
    for prompt in (["--prompt", "what is this", "--image", "0.png"], ["--inputs-embeds", "embeds.safetensors"]):
        assert cli("generate", "engine", *prompt, "--max-new-tokens", 6, "--json").json["token_ids"] == REPLY


def test_an_engines_probe_still_checks_it():
    manifest = Path("engine/llava-trt-engine.json")
    manifest.write_text(manifest.read_text().replace('"passed"', '"pending"'))
    with llava_trt.load("engine") as model:
        assert model.manifest.self_check.status == "passed"


def test_a_run_is_scored_resumed_and_compared(cli):
    assert cli("score", "run", "--json").json["rows"] == 2
    stored = Path("run/predictions.jsonl").read_text()
    for folder in ("run", "new"):
        assert cli("eval", "engine", "--data", "questions.csv", "-o", folder, "--max-new-tokens", 2).status == 0
    assert Path("run/predictions.jsonl").read_text() == stored
    assert cli("compare", "run", "new", "--json").json["agreement"] == 100


def test_traces_stand_in_for_the_reference():
    assert llava_trt.diagnose("engine", "questions.csv", traces="traces", max_new_tokens=2)["verdict"] == "match"


def test_measurements_open_whole():
    stored = json.loads(Path("measurements.json").read_text())
    assert Measurements.model_validate(stored).model_dump(mode="json", exclude_unset=True) == stored
