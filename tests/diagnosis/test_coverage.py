"""What a verdict rests on: nothing passes unmeasured, and no stage gets another's blame or share."""

import json
from dataclasses import replace

import numpy as np
import pytest

import llava_trt
from eval.diagnosis.stages import named
from eval.planted import faults as planted
from eval.planted.bench import Subject
from llava_trt.prompt.conversation import Span
from llava_trt.vision.pixels import TileLayout


def test_a_prompt_with_no_image_says_that_the_tower_was_not_checked(bench):
    found = llava_trt.diagnose(bench.engine(), prompt="the cat", max_new_tokens=1)
    assert found["stages"]["vision"] == "not checked"
    assert "the image stages, as no prompt that was compared has a picture" in found["not_checked"]


def test_a_row_on_which_the_reference_crashes_rules_out_a_pass(bench, questions, tmp_path):
    with llava_trt.load(bench.checkpoint(), backend="hf", threads=1) as reference:
        failures = [RuntimeError("out of memory")]

        def fail_once(*_):
            if failures:
                raise failures.pop()

        reference.pipeline.language.model.model.multi_modal_projector.register_forward_pre_hook(fail_once)
        options = {"reference": reference, "traces": tmp_path, "limit": 2, "max_new_tokens": 1}
        found = llava_trt.diagnose(bench.engine(), questions, **options)

    assert (found["verdict"], found["rows"]) == ("inconclusive", 1)
    assert "out of memory" in found["summary"][1]


def test_a_slight_drift_gets_no_credit_for_what_a_hidden_penalty_costs(bench):
    slight = bench.misconverted(planted.scaled("language_model", "layers.1.mlp.down_proj", by=1.005), "llava")
    both = slight.model.replace(language=planted.with_penalty(slight.model.pipeline.language))

    found = bench.diagnose(Subject(both, slight.reference))

    assert found["flips"] > 0
    assert {cause["stage"]: cause["restores"] for cause in found["causes"]} == {
        "language": 0,
        "sampling": found["flips"],
    }


def test_an_embedding_table_that_raises_is_not_blamed_on_the_splice(bench, questions):
    def embed(_):
        raise KeyError("no such row")

    assert named(llava_trt.diagnose(bench.engine().replace(embed=embed), questions, limit=1)) == {"language"}


def test_a_callers_stages_may_count_in_numpy_integers(bench):
    def prompt(right):
        def tokenize(*inputs):
            made = right(*inputs)
            return replace(made, image_spans=tuple(Span(*np.array(span)) for span in made.image_spans))

        return tokenize

    def preprocess(right):
        return lambda image: replace(right(image), layout=TileLayout(*np.array(image.size)))

    assert bench.diagnose(bench.replaced(prompt=prompt, preprocess=preprocess), limit=1)["verdict"] == "match"


def test_a_stage_that_gives_nothing_usable_is_the_callers_slip(bench):
    subject = bench.replaced(image=lambda _: lambda _file: None)
    with pytest.raises(llava_trt.UserError, match="The image stage returned NoneType"):
        bench.diagnose(subject, limit=1)


def test_an_empty_string_from_a_scorer_is_no_letter(bench):
    subject = Subject(bench.engine(bench.checkpoint("text")), bench.checkpoint("text"), {"scorer": lambda *_: ""})
    assert bench.diagnose(subject, limit=1)["verdict"] == "match"


def test_an_error_that_is_not_valid_unicode_is_reported(bench, tmp_path):
    def tower(_):
        raise OSError("no file \udcff.plan")

    bench.diagnose(bench.replaced(vision=lambda _: tower), tmp_path, limit=1)
    assert "no file" in json.loads((tmp_path / "diagnosis.json").read_text())["causes"][0]["evidence"]


def test_the_bench_does_not_hand_an_original_checkpoint_to_transformers(bench, checkpoints):
    with pytest.raises(ValueError, match="original format"):
        bench.transformers(checkpoints("original"))
