import json

import pytest

import llava_trt
from eval.planted import faults as planted
from eval.planted import quiz
from llava_trt.diagnosis.measurements import Measurements
from llava_trt.diagnosis.report.fields import result
from llava_trt.diagnosis.report.folder import claim_folder
from llava_trt.diagnosis.verdict import judge
from tests.support import tiny

ONNX = ("--backend", "onnx", "--threads", 1)


def test_a_quantised_engine_is_drift_and_the_saved_measurements_give_the_same_verdict(cli, bench, questions, tmp_path):
    asked = ("--data", questions, "--limit", 3, "--max-new-tokens", 4)

    outcome = cli("diagnose", bench.checkpoint(), *ONNX, "--weights", "int4", *asked, "-o", tmp_path, "--json")

    found = outcome.json
    assert (outcome.status, found["verdict"]) == (1, "drift")
    assert [(cause["stage"], cause["restores"]) for cause in found["causes"]] == [("language", found["flips"])]
    assert found["flips"] == len(found["flipped"]) > 0
    flips = {(pairing["embeds"], pairing["language"]): pairing["flips"] for pairing in found["injection"]}
    assert flips == {
        ("reference", "reference"): 0,
        ("engine", "reference"): 0,
        ("reference", "engine"): found["flips"],
        ("engine", "engine"): found["flips"],
    }
    assert json.loads((tmp_path / "diagnosis.json").read_text()) == found
    saved = Measurements.model_validate_json((tmp_path / "measurements.json").read_text())
    build, again = found["next"]
    assert result(saved, judge(saved)) == found | {"next": [build]}
    assert build["command"].startswith("llava-trt build ")
    assert ("--calibrate FILE" in build["command"], "at least 40" in build["text"]) == (True, True), "these are too few"
    assert again["command"].startswith("llava-trt diagnose calibrated ")


def test_the_flips_are_those_that_eval_and_compare_find(cli, bench, questions, tmp_path):
    engine = bench.engine(weights="int4")
    llava_trt.evaluate(bench.checkpoint(), questions, tmp_path / "a", backend="hf")
    llava_trt.evaluate(engine, questions, tmp_path / "b")
    compared = cli("compare", tmp_path / "a", tmp_path / "b", "--json").json

    found = llava_trt.diagnose(engine, questions, max_flips=1, controls=1)

    assert {flip["index"] for flip in found["flipped"]} == {flip["index"] for flip in compared["flips"]}
    assert found["accuracy"]["right_to_wrong"] == compared["right_to_wrong"]
    assert any("raise --max-flips" in gap for gap in found["not_checked"])


def test_two_diagnoses_do_not_share_a_folder(cli, bench, tmp_path):
    engine, others = bench.engine(), []

    def embed(token_ids):
        others[:] = others or [cli("diagnose", engine.folder, "--prompt", "hi", "-o", tmp_path)]
        return engine.pipeline.embed(token_ids)

    found = llava_trt.diagnose(engine.replace(embed=embed), output=tmp_path, prompt="hello", max_new_tokens=1)

    assert (others[0].status, "Another diagnosis is writing to" in others[0].err) == (2, True)
    assert json.loads((tmp_path / "diagnosis.json").read_text()) == found
    with claim_folder(tmp_path):  # The first has let go.
        pass


def test_one_prompt_on_a_healthy_engine_matches(cli, bench, tmp_path):
    (tmp_path / "cat.png").write_bytes(tiny.picture())
    asked = ("--prompt", "describe this image", "--image", tmp_path / "cat.png")

    outcome = cli(
        "diagnose", bench.checkpoint("llava"), *ONNX, *asked, "--max-new-tokens", 12, "--sweep", "-o", tmp_path
    )

    assert outcome.status == 0
    assert outcome.out.startswith("MATCH: The answer is the same as transformers'.\nNo fault was found")
    assert "Batches above 8" in outcome.out
    assert "lengths above" not in outcome.out


def test_a_reply_is_compared_only_as_far_as_the_engine_has_room(bench):
    engine = bench.engine(bench.checkpoint("text"), max_seq_len=32)
    assert llava_trt.diagnose(engine, prompt="the cat", max_new_tokens=40)["verdict"] == "match"
    with pytest.raises(llava_trt.UserError, match="No prompt fits in the engine's 32 tokens"):
        llava_trt.diagnose(engine, prompt="the cat " * 40, max_new_tokens=1)


def test_an_engine_that_failed_its_self_check_is_loaded(cli, bench, questions, tmp_path):
    folder = quiz.copy(bench.engine().folder, tmp_path / "engine")
    weights = folder / "projector.weights"
    weights.write_bytes(bytes(weights.stat().st_size))
    quiz.edit_json(folder / "llava-trt-engine.json", "self_check.status", "failed")
    assert cli("generate", folder, "--prompt", "hello").status == 2

    found = cli("diagnose", folder, "--data", questions, "--limit", 2, "-o", tmp_path / "out", "--json").json

    assert [cause["stage"] for cause in found["causes"]] == ["projector"]


def test_a_stage_that_raises_is_named_alone(bench, questions):
    def tower(_):
        raise RuntimeError("illegal memory access")

    found = llava_trt.diagnose(bench.engine().replace(vision=tower), questions, limit=2)

    assert [(cause["stage"], cause["restores"]) for cause in found["causes"]] == [("vision", 2)]
    assert "illegal memory access" in found["causes"][0]["evidence"]


def test_another_format_of_the_same_model_is_no_alarm(bench, questions):
    """The copy has a padded vocabulary, and its image placeholder has swapped ids with the padding token."""
    import torch

    def pad(tensors):
        for name in [name for name in tensors if "embed_tokens" in name or "lm_head" in name]:
            tensors[name] = torch.cat([tensors[name], tensors[name][50:66] / 100])

    copy = bench.copy()
    planted.weights(pad)(copy)
    size = json.loads((copy / "config.json").read_text())["text_config"]["vocab_size"]
    quiz.edit_json(copy / "config.json", "text_config.vocab_size", size + 16)
    quiz.edit_json(copy / "config.json", "image_token_index", 3)
    text = (copy / "tokenizer.json").read_text()
    (copy / "tokenizer.json").write_text(
        text.replace("<pad>", "<x>").replace("<image>", "<pad>").replace("<x>", "<image>")
    )

    found = llava_trt.diagnose(bench.engine(copy), questions, reference=bench.checkpoint(), limit=3)

    assert found["verdict"] == "match", found["summary"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--limit", 2), "--limit needs requests of yours"),
        (("--prompt", "hi", "--data", "x.tsv"), "either a benchmark"),
        (("--prompt", "hi", "--limit", 3), "--limit applies to a benchmark"),
        (("--data", "x.tsv", "--image", "x.png"), "--image belongs to --prompt"),
        (("--prompt", "hi", "--image", "missing.png"), "missing.png"),
        (("--prompt", "hi", "--record-only"), "Give --traces DIR, and leave out -o"),
        (("--prompt", "hi", "--api-key", "k"), "--api-key applies only when"),
        (("--prompt", "hi", "--reference", "/no/such/folder"), "There is no folder"),
        (("--prompt", "hi", "--reference", "~nobody-here/model"), "There is no folder"),
        (("--prompt", "hi", "--controls", 0), "controls"),
    ],
)
def test_mistakes_get_one_line(cli, bench, tmp_path, arguments, message):
    outcome = cli("diagnose", bench.checkpoint(), *arguments, "-o", tmp_path)
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err.splitlines()[-1]


def test_a_closed_model_is_a_mistake_and_not_drift(bench):
    engine = bench.engine()
    engine.close()
    with pytest.raises(llava_trt.UserError, match="closed"):
        llava_trt.diagnose(engine, prompt="hi")


@pytest.mark.parametrize("name", ["report.html", "diagnosis.json", "measurements.json"])
def test_someone_elses_file_is_not_overwritten(cli, bench, tmp_path, name):
    (tmp_path / name).write_text("[1]")
    assert cli("diagnose", bench.checkpoint(), "--prompt", "hi", "-o", tmp_path).status == 2
    assert (tmp_path / name).read_text() == "[1]"


def test_an_any_resolution_models_lost_tiles_are_blamed_on_preprocess(models, questions):
    untiled = models("llava-next").replace(preprocess=models("llava-next", tiling=False).pipeline.preprocess)
    found = llava_trt.diagnose(untiled, questions, limit=1, max_new_tokens=2)
    assert [cause["stage"] for cause in found["causes"]] == ["preprocess"]
