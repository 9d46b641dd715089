"""Free text from end to end: where replies part, the budget, and the files for CI."""

import json
import math
import re
from xml.etree import ElementTree

import pytest
import torch
import transformers
from markdown_it import MarkdownIt

import llava_trt
from llava_trt.diagnosis.gate import gate
from llava_trt.diagnosis.measurements import REFERENCE_CONTROL, Divergence, Measurements
from llava_trt.diagnosis.report.fields import result
from llava_trt.diagnosis.report.junit import junit
from llava_trt.diagnosis.report.markdown import markdown
from llava_trt.diagnosis.verdict import judge
from llava_trt.wording import printable
from tests.diagnosis.test_requests import CAT, DOG, image, jsonl, url, user
from tests.diagnosis.test_verdict import check, flip, measured

MARKUP = "</td><img src=x onerror=alert(1)> | ![a](http://a.example) @team #1 `x`\x1b\u202e"
PROMPTS = ("describe this image", "what is in this picture", "the cat and a dog", "answer the user")


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    reply = {"role": "assistant", "content": "a dog"}
    talks = [[user(image(url(CAT)), prompt)] for prompt in PROMPTS]
    talks += [[user(image(url(CAT)), "what"), reply, user(image(url(DOG)), image(url(CAT)), "<b>and this</b>")]]
    rows = [{"custom_id": f"r{at}", "body": {"messages": talk, "max_tokens": 12}} for at, talk in enumerate(talks)]
    rows[0]["body"] |= {"temperature": 1, "max_tokens": 9}
    jsonl(path := tmp_path_factory.mktemp("log") / "log.jsonl", rows)
    return path


@pytest.fixture(scope="module")
def quantised(bench, log, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    engine = bench.engine(bench.checkpoint("llava"), weights="int4")
    return llava_trt.diagnose(engine, log, folder, allow_kl=50, allow_flips=100, max_flips=2), folder


def test_the_status_follows_the_budget_and_the_verdict_does_not(cli, bench, log, quantised, tmp_path):
    loose, _ = quantised
    engine = (bench.checkpoint("llava"), "--backend", "onnx", "--threads", 1, "--weights", "int4")
    assert (loose["verdict"], loose["gate"]["passed"], loose["rows"]) == ("drift", True, 5)
    assert loose["gate"]["flips"] == {"allowed": 100, "measured": 20 * loose["flips"], "passed": True}
    kl = loose["gate"]["kl"]["measured"]

    for allowed, status in ((kl * 1.01, 0), (kl * 0.99, 1)):
        outcome = cli("diagnose", *engine, "--data", log, "--allow-kl", allowed, "--max-flips", 0, "-o", tmp_path)
        assert (outcome.status, outcome.out[:6]) == (status, "DRIFT:")
        assert ElementTree.parse(tmp_path / "junit.xml").getroot().get("failures") == str(status)
        assert ("Within the budget", "Over the budget")[status] in (tmp_path / "summary.md").read_text()
    assert "set aside: temperature (in 1)" in outcome.out


def test_the_odds_and_the_kl_are_those_of_plain_transformers(bench, tmp_path):
    folder = bench.checkpoint("text")
    plain, spoilt = (transformers.AutoModelForCausalLM.from_pretrained(folder) for _ in range(2))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    spoilt.model.layers[1].mlp.down_proj.weight.data *= 1.3
    jsonl(tmp_path / "prompts.jsonl", [{"prompt": prompt} for prompt in PROMPTS])

    found = llava_trt.diagnose(spoilt, tmp_path / "prompts.jsonl", max_new_tokens=12, allow_kl=0, max_flips=0)

    partings, kl = {one["index"]: one["parting"] for one in found["flipped"]}, []
    for index, prompt in enumerate(PROMPTS, 1):
        asked = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )["input_ids"]
        whole = plain.generate(asked, max_new_tokens=12, do_sample=False)
        with torch.no_grad():
            p, q = (model(whole).logits[0, asked.shape[1] - 1 : -1].softmax(-1) for model in (plain, spoilt))
        kl += (p * (p / q).log()).sum(-1).tolist()
        if parting := partings.get(index):
            step = int((p.argmax(-1) != q.argmax(-1)).nonzero()[0])
            assert parting["step"] == step
            for side, token in (("reference", p[step].argmax()), ("engine", q[step].argmax())):
                odds = [parting[side]["reference"], parting[side]["engine"]]
                assert odds == pytest.approx([float(p[step, token]), float(q[step, token])], rel=1e-3)
    assert any(parting["step"] for parting in partings.values())
    assert found["gate"]["kl"] == {"allowed": 0, "measured": pytest.approx(sum(kl) / len(kl), 1e-3), "passed": False}


def test_a_healthy_engine_matches_on_several_turns_and_images(bench, log):
    found = llava_trt.diagnose(bench.engine(bench.checkpoint("llava")), log, allow_flips=0, allow_kl=1e-6)
    assert (found["verdict"], found["rows"], found["gate"]["passed"]) == ("match", 5, True)


def test_the_page_shows_where_each_pair_of_replies_parts(page, quantised):
    found, folder = quantised
    page.set_viewport_size({"width": 400, "height": 800})
    page.goto((folder / "report.html").as_uri())

    assert page.text_content("#gate").startswith("Within the budget")
    assert page.locator(".flip").count() == found["flips"] > 1
    for one in found["flipped"]:
        card, parting = page.locator(f".flip:has(.note:text-is('prompt {one['index']}'))"), one["parting"]
        for side in ("reference", "engine"):
            assert card.locator(f"samp.{side}").text_content() == printable(one[side]["text"])
            assert card.locator(f"samp.{side} mark").text_content() == printable(
                one[side]["text"][parting["same_text"] :]
            )
            chosen = card.locator(f".share.{side}.chosen").text_content().strip()
            assert float(chosen.rstrip("%")) == pytest.approx(100 * parting[side][side], abs=0.06)
        assert one["engine"]["text"].startswith(one["reference"]["text"][: parting["same_text"]])
    talk = page.locator(".flip:has-text('prompt r4')")
    assert "assistant: a dog\nuser: [image 2] [image 3] <b>and this</b>" in talk.locator("h3").text_content()
    assert talk.locator("img").count() == 3
    assert page.evaluate("document.documentElement.scrollWidth") == 400


KL = Divergence(mean=0.02, rows=1, tokens=1)


@pytest.mark.parametrize(
    ("found", "passed"),
    [
        (measured(allow_flips=0), True),
        (measured(allow_flips=11, flips=[flip(0.01)]), False),
        (measured(check("vision", 11), allow_flips=11.2, flips=[flip(1)]), True),
        (measured(allow_flips=50, answered=False), None),
        (measured(allow_flips=5, uncompared=1), None),
        (measured(allow_flips=10, uncompared=1), True),
        (measured(allow_kl=0.02, divergence=KL), True),
        (measured(allow_kl=9, divergence=Divergence(mean=math.inf, rows=1, tokens=1)), False),
        (measured(allow_kl=1, allow_flips=50), None),
        (measured(allow_kl=1, allow_flips=0, flips=[flip(1)]), False),
        (measured(check(None, 11, REFERENCE_CONTROL), allow_flips=50), None),
    ],
)
def test_what_was_not_measured_never_passes(found, passed):
    found = Measurements.model_validate_json(found.model_dump_json())
    fields = json.loads(json.dumps(result(found, judge(found)), allow_nan=False))
    totals = ElementTree.fromstring(junit(fields, gate(found))).attrib

    assert fields["gate"]["passed"] is passed
    assert (totals["failures"] != "0", totals["failures"] == totals["errors"] == "0") == (passed is False, bool(passed))


def test_replies_stay_text_in_the_files_for_ci():
    changed, fault = flip(1), check("vision", 11)
    changed.index = changed.engine.text = fault.evidence = MARKUP
    found = measured(fault, check("prompt", 1), flips=[changed])
    fields = result(found, judge(found))

    cases = {case.get("name"): case for case in ElementTree.fromstring(junit(fields, None)).iter("testcase")}
    assert [name for name, case in cases.items() if case.find("failure") is not None] == ["verdict", "vision"]
    assert cases["vision"].find("failure").get("message").startswith(MARKUP[:-2])
    assert (len(cases["prompt"]), cases["image"][0].tag) == (0, "skipped")
    html = MarkdownIt().enable("table").render(markdown(fields))
    assert html.count("<td>") == 6
    assert "&lt;/td&gt;&lt;img src=x onerror=alert(1)&gt; | ![a]" in re.sub("</?code>", "", html)
    assert re.findall("<a [^>]*", html) == ['<a href="report.html"']
    assert not [mark for mark in ("<img", "\x1b", "\u202e") if mark in html]
    assert not [mark for mark in ("@team", "#1", "://") if mark in re.sub("<code>.*?</code>", "", html)]
