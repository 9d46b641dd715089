import pytest

import llava_trt
from eval.planted import FAULTS
from llava_trt.diagnosis.stages import STAGES

MARKUP = "<img src=x onerror=alert(1)></h3><script>alert(2)</script>"


@pytest.fixture(scope="module")
def diagnosed(bench, questions, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    subject = FAULTS["two at once: a tower layer and a decoder layer"].plant(bench)
    return bench.diagnose(subject, folder), (folder / "report.html").as_uri()


def test_the_report_shows_the_verdict_the_stages_and_each_flip(page, diagnosed):
    found, url = diagnosed
    page.goto(url)

    assert page.text_content("#verdict") == "drift"
    assert page.locator("#pipeline li b").all_text_contents() == list(STAGES)
    assert page.locator("#pipeline .drifts b").all_text_contents() == ["vision", "language", "prefill", "decode"]
    assert page.locator(".cause h2").all_text_contents() == ["Fault: vision", "Fault: language"]
    assert page.locator("#injection td b").count() == 4
    titles = ["KL by position", "Error by layer: tower", "Error by layer: decoder"]
    assert page.locator("figure h2").all_text_contents() == titles
    assert page.locator(".flip").count() == found["flips"] > 0
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth > 0).length") == found["flips"]
    assert page.locator(".flip").first.locator(".share:has-text('%')").count() == 8
    assert page.locator("#not-checked li").count() == len(found["not_checked"])


def test_the_layer_chart_leaves_the_noise_at_the_bad_layer(page, diagnosed):
    page.goto(diagnosed[1])
    inside = """svg => [...svg.querySelectorAll("circle")].map(dot =>
        svg.querySelector(".noise").isPointInFill(new DOMPoint(
            Math.min(Math.max(dot.cx.baseVal.value, 43), 347), dot.cy.baseVal.value - 0.5)))"""
    assert page.locator("figure:has-text('decoder') svg").evaluate(inside) == [True, False, False]


def test_the_report_fits_a_phone(page, diagnosed):
    page.set_viewport_size({"width": 400, "height": 800})
    page.goto(diagnosed[1])
    assert page.evaluate("document.documentElement.scrollWidth") == 400


def test_questions_and_errors_stay_text(page, bench, tmp_path):
    def detokenizer():
        raise ValueError(MARKUP)

    engine = bench.engine(bench.checkpoint("text")).replace(detokenize=detokenizer)
    found = llava_trt.diagnose(engine, output=tmp_path, prompt=MARKUP + "\u202e", max_new_tokens=2)
    page.goto((tmp_path / "report.html").as_uri())

    assert [cause["stage"] for cause in found["causes"]] == ["detokenize"]
    assert page.text_content(".flip h3") == MARKUP + "\ufffd"
    assert MARKUP in page.text_content(".flip em")
    assert page.locator("script, img").count() == 0
