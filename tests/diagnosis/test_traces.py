import os
import shutil
from weakref import WeakSet

import numpy as np
import pytest

import llava_trt
from eval.planted import quiz
from llava_trt.backends.hf.language import TransformersLanguage
from llava_trt.backends.onnx import runner, session
from llava_trt.diagnosis.recording import sides
from llava_trt.diagnosis.recording.traces import HEADER_FILE, Store
from llava_trt.diagnosis.reference import checkpoint as reference
from llava_trt.diagnosis.subjects import pipeline as candidate
from llava_trt.memory import NotEnoughMemoryError
from tests.support import tiny

FEW = {"limit": 3, "max_new_tokens": 2}


def contents(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def test_traces_made_elsewhere_serve_where_the_checkpoint_is_missing(
    cli, bench, questions, tmp_path, reference_loads, monkeypatch
):
    source, made, carried = bench.copy(), tmp_path / "made", tmp_path / "carried"
    asked = ("--data", questions, "--limit", FEW["limit"], "--max-new-tokens", FEW["max_new_tokens"])
    recording = cli("diagnose", source, *asked, "--dtype", "float32", "--record-only", "--traces", made)
    assert (recording.status, len(reference_loads)) == (0, 1)
    assert {path.suffix for path in contents(made)} == {".json", ".safetensors"}
    engines = {weights: tmp_path / str(weights) for weights in (None, "int4")}
    for weights, folder in engines.items():
        llava_trt.build(source, folder, backend="onnx", weights=weights)
    shutil.rmtree(source)
    shutil.move(made, carried)
    prune = Store.prune
    monkeypatch.setattr(Store, "prune", lambda store: prune(store, max_bytes=0))
    before = contents(carried)

    healthy, quantised = (
        llava_trt.diagnose(engines[kind], questions, traces=carried, threads=1, **FEW) for kind in engines
    )

    assert healthy["verdict"] == "match"
    assert any("cannot run here" in gap for gap in healthy["not_checked"])
    assert [cause["stage"] for cause in quantised["causes"]] == ["language"]
    assert (len(reference_loads), contents(carried)) == (1, before)
    with pytest.raises(llava_trt.UserError, match=r"no measure of rounding for .* handed over as float16"):
        llava_trt.diagnose(engines[None], questions, traces=carried, embeds_dtype="float16", **FEW)
    with pytest.raises(llava_trt.UserError, match="is not on this machine"):
        llava_trt.diagnose(engines[None], prompt="a new question", traces=carried)


def test_a_second_engine_adds_nothing_to_the_traces(bench, questions, tmp_path):
    llava_trt.diagnose(bench.engine(), questions, traces=tmp_path, **FEW)
    before = contents(tmp_path)
    second = bench.engine().replace(embed=bench.engine().pipeline.embed)

    assert llava_trt.diagnose(second, questions, traces=tmp_path, **FEW)["verdict"] == "match"
    assert contents(tmp_path) == before

    for path in list(before)[::3]:
        if path.name != HEADER_FILE:
            path.write_bytes(path.read_bytes()[:-9])
    repaired = llava_trt.diagnose(second, questions, traces=tmp_path, **FEW)
    assert repaired["verdict"] == "match", "damage is recorded again"


def test_a_refusal_does_not_outlast_the_limit_that_caused_it(checkpoints, tmp_path):
    asked = {"prompt": "hi", "images": [tiny.picture(size=(2000, 1))], "max_new_tokens": 1, "traces": tmp_path}
    with pytest.raises(llava_trt.UserError, match=r"reference cannot answer.*--max-image-megapixels"):
        llava_trt.diagnose(checkpoints("llava"), threads=1, max_image_megapixels=1, **asked)
    assert llava_trt.diagnose(checkpoints("llava"), threads=1, **asked)["verdict"] == "match"


def test_a_reference_that_fails_only_in_stages_says_how(models, tmp_path, monkeypatch):
    engine, submit = models("text"), TransformersLanguage.submit

    def without_prompt_logits(language, request):
        if request.logit_positions:
            raise RuntimeError("no kernel")
        return submit(language, request)

    monkeypatch.setattr(TransformersLanguage, "submit", without_prompt_logits)
    with pytest.raises(llava_trt.UserError, match=r"stage by stage \(RuntimeError: no kernel\)"):
        llava_trt.diagnose(engine, prompt="hi", max_new_tokens=1, traces=tmp_path)


@pytest.mark.peers
def test_sides_that_do_not_fit_together_take_turns(bench, questions, tmp_path, monkeypatch):
    loaded = []

    def load(*arguments, **options):
        if any(model.pipeline.language.failure is None for model in loaded):
            raise NotEnoughMemoryError("There is room for one model.", "")
        loaded.append(llava_trt.load(*arguments, **options))
        return loaded[-1]

    for module in (candidate, reference):
        monkeypatch.setattr(module, "load", load)

    found = llava_trt.diagnose(
        bench.checkpoint(), questions, traces=tmp_path, backend="onnx", weights="int4", threads=1, **FEW
    )

    assert [(cause["stage"], cause["restores"]) for cause in found["causes"]] == [("language", found["flips"])]
    assert found["flips"] > 0
    assert 4 <= len(loaded) <= 12
    assert all(model.pipeline.language.failure for model in loaded), "all are closed at the end"


def test_an_engine_whose_graphs_would_not_fit_never_runs_beside_the_reference(bench, tmp_path, monkeypatch):
    """Opening an engine takes no memory, so both sides pass the check that is made as they load."""
    references, sessions, alive, open_session = [], WeakSet(), [], session.open_session

    def load(*arguments, **options):
        references.append(llava_trt.load(*arguments, **options))
        return references[-1]

    def opening(path, threads, **options):
        alive.append((path.name, sum(model.pipeline.language.failure is None for model in references), len(sessions)))
        opened = open_session(path, threads, **options)
        sessions.update([opened] if path.name.startswith("decoder") else [])
        return opened

    folder, run = bench.engine().folder, runner.OnnxRunner._run
    monkeypatch.setattr(
        runner.OnnxRunner, "_run", lambda self, slot, x, *rest, **taps: run(self, slot, 2 * x, *rest, **taps)
    )
    monkeypatch.setattr(reference, "load", load)
    monkeypatch.setattr(session, "open_session", opening)
    for module in (sides, runner):
        monkeypatch.setattr(module, "available_memory", lambda: 1000)

    found = llava_trt.diagnose(folder, prompt="hi", max_new_tokens=2, traces=tmp_path, threads=1)

    assert [cause["stage"] for cause in found["causes"]] == ["language"]
    assert references
    assert {name for name, _, _ in alive} == {"decoder.fused.onnx", "decoder.fused.taps.onnx"}
    assert {(beside, decoders) for _, beside, decoders in alive} == {(0, 0)}


def test_the_wrong_folder_is_refused(bench, tmp_path):
    def diagnose(name):
        return llava_trt.diagnose(bench.engine(bench.checkpoint(name)), prompt="hi", max_new_tokens=1, traces=tmp_path)

    (tmp_path / "notes.txt").touch()
    with pytest.raises(llava_trt.UserError, match="holds other files"):
        diagnose("text")
    with pytest.raises(llava_trt.UserError, match="is a file"):
        llava_trt.diagnose(bench.engine(), prompt="hi", traces=tmp_path / "notes.txt")
    (tmp_path / "notes.txt").unlink()
    diagnose("text")
    with pytest.raises(llava_trt.UserError, match="traces of another checkpoint"):
        diagnose("quiz")
    quiz.edit_json(tmp_path / HEADER_FILE, "format_version", 2)
    with pytest.raises(llava_trt.UserError, match="trace format 2"):
        diagnose("text")


@pytest.mark.parametrize("option", [{"embeds_dtype": "bfloat16"}, {"max_seq_len": 48}])
def test_a_loaded_reference_that_would_spoil_the_traces_is_refused(models, option):
    with pytest.raises(llava_trt.UserError, match="A loaded reference"):
        llava_trt.diagnose(models("text"), prompt="hi", reference=models("text", "hf", **option))


def test_pruning_drops_the_oldest_tensors_that_this_run_did_not_use(tmp_path):
    for age in range(4):
        record = Store(tmp_path).put(f"step-{age}", {"values": np.full(1000, age, np.float32)})
        os.utime(record.tensors["values"], (1000 - age, 1000 - age))
    store = Store(tmp_path)
    assert store.get("step-3")["values"][0] == 3

    store.prune(max_bytes=9000)

    assert [Store(tmp_path).get(f"step-{age}") is not None for age in range(4)] == [True, False, False, True]
