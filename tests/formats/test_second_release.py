"""What commit 183afbf wrote, for a model like that of the first samples. Never remake a sample."""

import json
import shutil
from pathlib import Path

import pytest

import llava_trt
from eval.planted import quiz
from llava_trt.checkpoint.reader import read_checkpoint
from llava_trt.checkpoint.source import locate
from llava_trt.diagnosis.measurements import Measurements
from llava_trt.engine.manifest import MANIFEST_FILE, read_manifest
from tests.formats.sample_weights import fill, weight
from tests.support import tiny

SAMPLES = Path(__file__).parent / "v2"


@pytest.fixture(autouse=True)
def samples(tmp_path, monkeypatch):
    shutil.copytree(SAMPLES, tmp_path, dirs_exist_ok=True)
    for name in ("0.png", "1.png", "questions.csv"):
        shutil.copy(SAMPLES.with_name("v1") / name, tmp_path)
    for archive in SAMPLES.glob("*.tar.xz"):
        shutil.unpack_archive(archive, tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def test_an_engines_checksums_still_tell_whether_it_is_whole(cli):
    asking = ("generate", "engine", "--prompt", "what", "--image", "0.png", "--max-new-tokens", 6, "--json")
    assert cli(*asking).status == 2
    fill(Path("engine"))
    assert cli(*asking).json["token_ids"] == [182, 11, 197, 214, 186, 197]


def test_quantised_graphs_give_the_tokens_that_they_gave(cli):
    """The sample's probe and checksums were taken out, as they are those of other weights."""
    fill(Path("quantised"))
    asking = ("generate", "quantised", "--prompt", "what", "--image", "0.png", "--max-new-tokens", 5, "--json")
    assert cli(*asking).json["token_ids"] == [93, 195, 322, 109, 346]


def test_a_calibrated_engines_manifest_keeps_every_field():
    stored = json.loads(shutil.copy("calibrated-manifest.json", Path(MANIFEST_FILE)).read_bytes())
    for name, size in stored["files"].items():
        Path(name).write_bytes(bytes(size))
    unchecked = {"self_check": None}  # The engine's own files are not kept.
    assert stored["format_version"] == 2
    assert read_manifest(Path()).model_dump(mode="json", exclude_unset=True) | unchecked == stored | unchecked


def test_traces_stand_in_for_the_reference():
    fill(Path("engine"))
    assert llava_trt.diagnose("engine", "questions.csv", traces="traces", max_new_tokens=2)["verdict"] == "match"


def test_a_dump_still_matches_its_model():
    decoder = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "image_size": 16}
    folder = tiny.llava(Path("model"), decoder=decoder, vision=tower)
    weights = read_checkpoint(locate(folder)).weights
    made_up = {weights._stored[name].name: weight(name, weights[name].size) for name in weights}

    def put_back(tensors):
        for name, values in made_up.items():
            tensors[name].view(-1).numpy()[:] = values

    quiz.edit_weights(folder, put_back)
    assert llava_trt.diagnose("dump", reference=folder, dtype="float32")["verdict"] == "match"


def test_measurements_open_whole():
    stored = json.loads(Path("measurements.json").read_text())
    assert Measurements.model_validate(stored).model_dump(mode="json", exclude_unset=True) == stored
