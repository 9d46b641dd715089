"""The rules of evidence: agreement is measured, every flip is accounted for, and an error is not a finding."""

from unittest.mock import Mock

import pytest
import torch
import transformers

import llava_trt
from eval.diagnosis.stages import named
from eval.planted import faults as planted
from eval.planted.bench import Subject, before
from llava_trt.diagnosis.checks import tensors
from llava_trt.diagnosis.recording import input_steps
from llava_trt.diagnosis.recording.distances import margins
from llava_trt.diagnosis.recording.sides import Unavailable
from llava_trt.diagnosis.recording.survey import Answer
from llava_trt.diagnosis.report.fields import result as result_of
from llava_trt.diagnosis.subjects.advice import advice_for
from llava_trt.diagnosis.verdict import judge
from tests.diagnosis.test_verdict import check, flip, measured


def test_rows_that_the_engine_has_no_room_for_are_no_changed_answers_and_no_pass(bench):
    lengths = sorted(row["prompt_tokens"] for row in _prompt_lengths(bench))
    over = sum(length >= lengths[0] + 2 for length in lengths)
    found = bench.diagnose(Subject(bench.engine(max_seq_len=lengths[0] + 2), bench.checkpoint()))
    assert (found["verdict"], found["rows"], found["flips"]) == ("inconclusive", 8 - over, 0)
    assert f"{over} prompts too long for the engine's" in " ".join(found["summary"])


def _prompt_lengths(bench):
    from llava_trt.diagnosis.recording.survey import survey
    from llava_trt.requests.benchmarks.data import load_questions
    from llava_trt.requests.cases import benchmark_cases

    engine = bench.engine()
    cases = benchmark_cases(load_questions(bench.questions[True]), engine.facts.benchmark_prompt)
    return [answer.model_dump() for answer in survey(engine, cases, 1)]


def test_a_cause_hides_no_flip_and_the_costliest_comes_first():
    flips = [flip(margin).model_copy(update={"index": index}) for index, margin in enumerate([5, 5, 5, 0.1])]
    restored = {"preprocess": [], "language": [0, 1]}
    found = measured(check("preprocess", 11), check("language", 11), flips=flips, restored=restored)

    result = result_of(found, judge(found))

    assert (
        result["summary"][0]
        == "4 of 9 answers differ from transformers': 2 traced to a fault, 1 close call and 1 unexplained."
    )
    assert ([cause["stage"] for cause in result["causes"]], result["unexplained"]) == (["language", "preprocess"], 1)


def test_a_quantised_engines_own_error_does_not_hide_a_fault_in_batches(bench):
    engine = bench.engine(weights="int4")
    before(engine.pipeline.language._runner, "decode", lambda at, embeds: ([min(at)] * len(at), embeds))
    found = bench.diagnose(Subject(engine, bench.checkpoint()))
    assert found["stages"]["batching"] != "agrees"


def test_a_confident_answer_that_the_reference_never_considered_is_no_near_tie():
    reference = Answer(text="A", token_ids=(1,), text_lengths=(1,), rivals=({1: 0, 2: 0.01, 3: 4},), top=((-1, -1),))

    def near_tie(text, top):
        close = margins(reference, Answer(text=text, top=(top,)), lambda ids: "".join(" ABCD"[at] for at in ids))
        return bool(judge(measured(flips=[flip(None).model_copy(update=close._asdict())])).near_ties)

    assert near_tie("B", (-0.7, -0.71))
    assert not near_tie("D", (-0.7, -0.71))
    assert not near_tie("B", (0, -9))


def test_a_failure_while_measuring_a_floor_is_not_called_overflow(bench, tmp_path, monkeypatch):
    linear = torch.nn.Linear.forward

    def no_kernel(layer, values):
        if values.dtype == torch.float64:
            raise RuntimeError("no kernel for this dtype")
        return linear(layer, values)

    engine = bench.engine()
    monkeypatch.setattr(torch.nn.Linear, "forward", no_kernel)
    with pytest.raises(llava_trt.UserError, match=r"failed while measuring rounding .*no kernel"):
        bench.diagnose(Subject(engine, bench.checkpoint()), limit=1, traces=tmp_path)


@pytest.mark.parametrize(("module", "name"), [(input_steps, "_float32"), (tensors, "tensor_distance")])
def test_a_bug_of_ours_crashes(bench, monkeypatch, module, name):
    bench.diagnose(subject := Subject(bench.engine(), bench.checkpoint()), limit=1)
    monkeypatch.setattr(module, name, lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        bench.diagnose(subject, limit=1)


def test_a_stage_with_the_wrong_signature_is_the_callers_slip(bench):
    with pytest.raises(llava_trt.UserError, match=r"projector\(features, layout\)"):
        bench.diagnose(bench.replaced(projector=lambda _: lambda features: features))


def test_either_of_transformers_resizers_is_right_and_a_bilinear_one_is_not(bench):
    source = bench.checkpoint("llava")
    subject = Subject(bench.transformers(source), source)
    processor = transformers.AutoProcessor.from_pretrained(source)
    assert not type(processor.image_processor).__name__.endswith("Pil")

    found = bench.diagnose(subject, processor=processor, limit=2)
    assert found["verdict"] == "match"
    assert "torchvision" in found["summary"][-1]

    processor.image_processor.resample = 2
    assert named(bench.diagnose(subject, processor=processor, limit=2)) == {"preprocess"}


def test_a_staged_reference_that_parts_from_plain_generate_blames_nobody(bench, tmp_path, monkeypatch):
    from llava_trt.backends.hf.vision import Splicer

    engine, splice = bench.engine(), Splicer.__call__
    monkeypatch.setattr(Splicer, "__call__", lambda *inputs: 1.1 * splice(*inputs))
    found = bench.diagnose(Subject(engine, bench.checkpoint()), limit=1, traces=tmp_path)
    assert (found["verdict"], found["causes"]) == ("inconclusive", [])
    assert "plain generate" in " ".join(found["summary"])


def test_record_only_measures_the_floor_that_the_same_flags_ask_for_later(bench, questions, tmp_path, monkeypatch):
    flags = {"traces": tmp_path, "dtype": "float16", "limit": 1, "max_new_tokens": 2}
    llava_trt.diagnose(bench.checkpoint(), questions, record_only=True, **flags)
    monkeypatch.setattr("llava_trt.diagnosis.reference.checkpoint.load", Mock(side_effect=Unavailable("Not here.")))
    found = llava_trt.diagnose(bench.checkpoint(), questions, backend="onnx", **flags)
    assert found["verdict"] == "match"


def test_advice_names_only_what_would_change_something(bench):
    assert "--dtype float16" in advice_for(bench.engine(weights="int8"))["language"]
    assert "--weights int8" not in advice_for(bench.engine(weights="int8"))["language"]
    assert (
        "--dtype float16" in advice_for(llava_trt.load(bench.checkpoint(), backend="hf", dtype="bfloat16"))["language"]
    )
    assert "language" not in advice_for(bench.engine())
    assert advice_for(planted.FAULTS["projector scale"].plant(bench).model) == {}


def test_a_new_subject_needs_no_edit_to_a_check(bench):
    """It shows its tokens and logits alone, and has a second BOS."""
    model = bench.transformers(bench.checkpoint("text"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(bench.checkpoint("text"))

    class Runtime(llava_trt.Subject):
        shows, takes, dtype = {"input_ids", "logits", "output_ids"}, {"requests", "input_ids"}, "float32"

        def show(self, point, query):
            messages = [{**turn, "content": turn["content"][0]["text"]} for turn in query.messages]
            return tokenizer.encode(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))

        def reply(self, query):
            ids = torch.tensor([query.given.get("input_ids") or self.show("input_ids", query)])
            wanted = {"output_logits": True, "return_dict_in_generate": True}
            made = model.generate(ids, max_new_tokens=query.max_new_tokens, **wanted)
            return {"output_ids": made.sequences[0, ids.shape[1] :], "logits": torch.cat(made.logits)}

    found = bench.diagnose(Subject(Runtime(), bench.checkpoint("text")))
    assert [(cause["stages"], cause["restores"]) for cause in found["causes"]] == [(["prompt"], found["flips"])]
    assert found["stages"]["language"] == "agrees"
