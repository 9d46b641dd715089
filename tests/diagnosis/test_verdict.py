import math

import pytest

from llava_trt.diagnosis.checks.flips import is_degenerate
from llava_trt.diagnosis.measurements import REFERENCE_CONTROL, Finding, Flip, Measurements, Said
from llava_trt.diagnosis.reference.floors import Floor
from llava_trt.diagnosis.report import summary
from llava_trt.diagnosis.verdict import judge
from llava_trt.numerics.floor import NoiseFloor


def check(stage, multiple, name="logits"):
    return Finding(stage=stage, name=name, error=multiple / 100, floor=NoiseFloor(0.01, 0), evidence="")


def flip(margin):
    sides = {"reference": Said(text="A", choice="A"), "engine": Said(text="B", choice="B")}
    return Flip(index=1, question="", options={}, answer=None, margin=margin, **sides)


def measured(*checks, **fields):
    return Measurements(
        model="", engine="", reference="checkpoint", rows=9, logit_noise=0.1, checks=list(checks), **fields
    )


@pytest.mark.parametrize(
    ("found", "verdict", "causes"),
    [
        (measured(check("vision", 2.9)), "match", []),
        (measured(check("vision", 2.9), flips=[flip(0.19)]), "noise", []),
        (measured(check("vision", 2.9), flips=[flip(0.21)]), "inconclusive", []),
        (measured(check("vision", 2.9), flips=[flip(None)]), "inconclusive", []),
        (measured(check("vision", 5)), "inconclusive", []),
        (measured(check("vision", 1), unmeasured=["logits"]), "inconclusive", []),
        (measured(check("vision", 11)), "drift", ["vision"]),
        (measured(check("vision", math.inf), check("splice", 5)), "drift", ["vision"]),
        (measured(check("vision", 11), check(None, 11, REFERENCE_CONTROL)), "inconclusive", []),
        (measured(check("prefill", 11), check("decode", 1)), "drift", ["prefill"]),
        (measured(check("prefill", 1), check("decode", 11)), "drift", ["decode"]),
        (measured(check("prefill", 11), check("decode", 5)), "drift", ["language"]),
        (measured(check("prefill", 11)), "drift", ["language"]),
        (measured(check("language", 11), check("prefill", 1), check("decode", 11)), "drift", ["language"]),
    ],
)
def test_the_verdict(found, verdict, causes):
    judged = judge(Measurements.model_validate_json(found.model_dump_json()))
    assert (judged.verdict, [cause.stage for cause in judged.causes]) == (verdict, causes)


def test_what_is_unsettled_beside_a_cause_is_said_too():
    checks = [check("vision", 11), check("decode", 5), check(None, 11, "engine against itself"), check(None, 11)]
    for number, one in enumerate(checks):
        one.evidence = f"Finding {number}."
    checks[-1].span = ("vision", "language")
    found = measured(*checks)
    assert summary.summary(found, judge(found))[-2:] == ["Unclear, in decode: Finding 1.", "Finding 2."]


@pytest.mark.parametrize(
    ("lost", "gained", "p_value", "opening"),
    [(9, 0, 0.004, "Different, and worse"), (4, 3, 1, "Different, but not shown"), (0, 9, 0.004, "Different, and it")],
)
def test_different_is_told_from_worse(lost, gained, p_value, opening):
    accuracy = {"reference": 50, "engine": 40, "right_to_wrong": lost, "wrong_to_right": gained, "p_value": p_value}
    assert summary.quality(measured(flips=[flip(1)], accuracy=accuracy)).startswith(opening)


@pytest.mark.parametrize(
    ("text", "degenerate"),
    [
        ("the cat and " * 9, True),
        ("这\ufffd\ufffd猫", True),
        ("这是一只\ufffd", False),
        ("A red boat left the harbour before dawn, with seven people and two dogs.", False),
    ],
)
def test_degenerate_text(text, degenerate):
    assert is_degenerate(text) == degenerate


@pytest.mark.parametrize(("worst_row", "verdict"), [(3.2e-4, "match"), (1e-2, "drift")])
def test_a_patch_that_magnifies_rounding_is_no_fault_of_the_tower(worst_row, verdict):
    """The floor and the first error are those of SmolVLM-256M's healthy float32 tower, on different MMBench images."""
    fields = Floor.of_tower([(3.6e-6, 2.7e-5)]).applied(1.3e-5, worst_row)
    assert judge(measured(Finding(stage="vision", name="tower features", evidence="", **fields))).verdict == verdict
