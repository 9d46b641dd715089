import json
import re
import runpy
import shlex
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from markdown_it import MarkdownIt

import llava_trt
from eval.planted.cases import cases
from eval.planted.engine import Engine
from eval.planted.faults import FAULTS
from eval.planted.server import serving
from llava_trt.cli.diagnose import show_diagnosis
from llava_trt.diagnosis.checks.phrases import beside
from llava_trt.diagnosis.checks.prompts import compare_counts
from llava_trt.diagnosis.explore.requests import Request, Turn
from llava_trt.diagnosis.measurements import (
    AGAINST_ITSELF,
    AGAINST_ODDS,
    Bug,
    Measurements,
    Reproduction,
    SearchResult,
    Tried,
    Trigger,
)
from llava_trt.diagnosis.report import summary
from llava_trt.diagnosis.report.bug_report import bug_report
from llava_trt.diagnosis.report.fields import result as result_of
from llava_trt.diagnosis.report.markdown import as_text, markdown
from llava_trt.diagnosis.report.page import render
from llava_trt.diagnosis.report.steps import Run, next_steps
from llava_trt.diagnosis.stages import STAGES
from llava_trt.diagnosis.verdict import judge
from llava_trt.options import LoadOptions
from tests.diagnosis.test_verdict import check, flip, measured

MARKUP = "<img src=x onerror=alert(1)></h3><script>alert(2)</script>"
BROKEN_WORDS = """elements => elements.flatMap(element => {
    const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT), broken = [];
    while (walker.nextNode()) for (const word of walker.currentNode.data.matchAll(/\\S+/g)) {
        const range = new Range();
        range.setStart(walker.currentNode, word.index);
        range.setEnd(walker.currentNode, word.index + word[0].length);
        if (range.getClientRects().length > 1) broken.push(word[0]);
    }
    return broken;
})"""


@pytest.fixture(scope="module")
def diagnosed(bench, questions, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    subject = FAULTS["two at once: a tower layer and a decoder layer"].plant(bench)
    return bench.diagnose(subject, folder), (folder / "report.html").as_uri()


def test_the_report_shows_the_verdict_the_stages_and_each_flip(page, diagnosed):
    found, url = diagnosed
    page.goto(url)

    assert page.text_content("#verdict") == "drift"
    assert page.locator("#pipeline li b").all_text_contents() == [
        one for one in STAGES if found["stages"][one] != "absent"
    ]
    assert page.locator("#pipeline .drifts b").all_text_contents() == ["vision", "language", "prefill", "decode"]
    assert page.locator(".cause h2").all_text_contents() == ["Fault: vision", "Fault: language"]
    assert page.locator("#injection td b").count() == 4
    titles = ["KL by position", "Error by layer: tower", "Error by layer: decoder"]
    assert page.locator("figure h2").all_text_contents() == titles
    assert page.locator(".flip").count() == found["flips"] > 0
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth > 0).length") == found["flips"]
    assert page.locator(".flip").first.locator(".share:has-text('%')").count() == 8
    assert page.locator("#not-checked li").count() == len(summary.gaps(found))


def test_the_layer_chart_leaves_the_noise_at_the_bad_layer(page, diagnosed):
    page.goto(diagnosed[1])
    inside = """svg => [...svg.querySelectorAll("circle")].map(dot =>
        svg.querySelector(".noise").isPointInFill(new DOMPoint(
            Math.min(Math.max(dot.cx.baseVal.value, 43), 347), dot.cy.baseVal.value - 0.5)))"""
    assert page.locator("figure:has-text('decoder') svg").evaluate(inside) == [True, False, False]


@pytest.mark.parametrize("width", [320, 400])
def test_the_report_reads_on_a_phone(page, diagnosed, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(diagnosed[1])
    assert page.evaluate("document.documentElement.scrollWidth") == width
    ends = page.locator("#checks .tag").evaluate_all("tags => tags.map(tag => tag.getBoundingClientRect().right)")
    assert 0 < min(ends) <= max(ends) < width
    assert page.locator("th, dt, .tag, nav, #pipeline, #injection").evaluate_all(BROKEN_WORDS) == []

    link = page.locator("nav a", has_text="Not checked")
    assert link.bounding_box()["y"] < 400
    link.click()
    assert 0 <= round(page.locator("#not-checked").bounding_box()["y"]) < 800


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


def rendered(text):
    return MarkdownIt().enable("table").render(text)


@pytest.mark.usefixtures("searching")
def test_from_a_faulty_server_through_the_page_to_the_script_and_the_recheck(
    page, cli, bench, questions, tmp_path, capfd, monkeypatch
):
    [case] = [one for one in cases() if one.name == "whitespace ends the prompt"]
    checkpoint, folder = bench.checkpoint(), tmp_path / "my report"
    flags = ("--data", questions, "--limit", 4, "--max-new-tokens", 2, "--dtype", "float32", "--explore", 0)
    with serving(engine := case.engine(checkpoint)) as url:
        outcome = cli("diagnose", url, "--reference", checkpoint, *flags, "--api-key", "hush", "-o", folder)
        page.set_viewport_size({"width": 400, "height": 800})
        page.goto((folder / "report.html").as_uri())
        script, recheck = commands = page.locator("#next pre").all_inner_texts()
        assert "is still there" in cli(*shlex.split(recheck)[1:]).out
        vars(engine).clear()
        vars(engine).update(vars(Engine(checkpoint)))
        assert cli(*shlex.split(recheck)[1:]).status == 0

    links = {
        link.inner_text(): Path(urlsplit(link.evaluate("a => decodeURI(a.href)")).path)
        for link in page.locator("#next a").all()
    }
    assert all(path.is_file() for path in links.values())
    assert shlex.split(script) == ["python", str(links["reproduce.py"])]
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr("sys.argv", ["reproduce.py"])
    runpy.run_path(str(links["reproduce.py"]))
    plain, changed, served = (line.partition(":")[2].strip() for line in capfd.readouterr().out.splitlines())
    assert plain != changed == served

    assert page.locator("pre, #causes code").evaluate_all(BROKEN_WORDS.replace("\\S+", "--\\S+")) == []
    assert "· stands for a space" in page.inner_text(".cause .legend")
    assert "· stands for a space" in links["bug-report.md"].read_text()

    # Every view says all of the same.
    result, comment = json.loads((folder / "diagnosis.json").read_text()), (folder / "summary.md").read_text()
    views = [outcome.out, page.inner_text("body")]
    page.set_content(rendered(comment))
    views.append(page.inner_text("body"))
    said = [re.sub(r"^(What [a-z ]+|Evidence): ", "", line) for line in result["summary"]]
    said += [*summary.gaps(result), *(step["text"] for step in result["next"]), *commands]
    assert [[line for line in said if line not in view] for view in views] == [[], [], []]
    assert page.locator("pre").all_inner_texts() == [f"{command}\n" for command in commands]
    assert set(page.locator("a").evaluate_all("links => links.map(a => a.getAttribute('href'))")) > set(links)
    assert ("adds a space" in outcome.out, "hush" in "".join(views), "\u2060" in comment) == (True, False, False)

    [agreeing] = [line for line in said if "beyond rounding was found" in line]
    assert not [
        noun
        for noun in re.split(", | and ", agreeing.partition(": ")[2].partition(".")[0])
        if noun in str(result["not_checked"])
    ]
    assert "costs" not in str(result["not_checked"])


def test_a_value_that_was_not_seen_is_not_said_to_agree():
    found = measured(check("vision", 1), check("projector", 1), shown=["image_embeds"])
    assert (
        summary.agreement(found, judge(found))
        == "Nothing beyond rounding was found in the following: image embeddings."
    )


def test_a_score_says_that_it_counts_questions_and_is_left_out_if_it_says_nothing():
    def quality(score):
        accuracy = {"reference": score, "engine": score, "right_to_wrong": 0, "wrong_to_right": 0, "p_value": 1}
        return summary.quality(measured(flips=[flip(1)], questions=3, accuracy=accuracy))

    assert quality(0) == ""
    assert ("every order of its options" in quality(50), "not shown" in quality(50)) == (True, False)


def partly_proved(**fields):
    about = {"name": "rope", "stages": ("language",), "description": "has another base", "fix": "Set it."}
    empty = {"rivals": {}, "also": [], "flips": [], "tokens": [], "crops": []}
    bug = Bug(**about, **empty, reproduces=Reproduction(rows=1, of=4, within_rounding=1), probes=0)
    search = SearchResult(bugs=[bug], whole=False, ruled_out=[], out_of_time=False, requests=1, seconds=1)
    return measured(search=search, **fields)


def test_a_partial_proof_is_never_told_as_a_whole_one():
    found = partly_proved()
    result = result_of(found, judge(found))
    [evidence] = [line for line in result["summary"] if line.startswith("Evidence")]
    assert evidence == f"Evidence: {result['causes'][0]['evidence']}"
    assert ("1 of 4" in evidence, "may be another fault" in evidence) == (True, True)


@pytest.mark.parametrize(("known", "said"), [({"version": "0.9.1"}, "(version 0.9.1)"), ({}, "is not known")])
def test_the_bug_report_has_no_blank_and_no_empty_count(known, said):
    found = partly_proved(environment={"engine": known, "reference": {"torch": "2"}})
    text = bug_report(found, found.search.bugs, None, "Llava", ())
    assert (said in text, re.findall(r": *$|\b0 of", text, re.MULTILINE)) == (True, [])


def steps_of(found, model="http://127.0.0.1:1/v1", **given):
    found.model = model
    return next_steps(found, judge(found), Run({"model": model, **given}, Path("out"), (), True))


def test_a_triggers_files_are_linked_and_its_script_is_given_the_url(page):
    files = {"request": "trigger-1.json", "neighbour": "trigger-1-passes.json", "script": "trigger-1.py"}
    trigger = Trigger(description="It fails only with a stream.", **files)
    found = measured(
        conditions=[Tried(name="a stream", family="reply", status="differs", span=("detokenize",), trigger=trigger)]
    )
    fields = result_of(found, judge(found)) | {"next": [step.fields() for step in steps_of(found)]}
    for html in (render(found, judge(found), fields, [], LoadOptions()), rendered(markdown(fields))):
        page.set_content(html)
        assert [name for name in files.values() if not page.locator(f"a[href='{name}']").count()] == []
        assert page.locator("pre").first.inner_text().strip() == "python out/trigger-1.py http://127.0.0.1:1/v1"


@pytest.mark.parametrize(
    ("found", "given", "words"),
    [
        (measured(), {"tiling": False, "ignore": ("a", "b")}, "m --no-tiling --ignore a --ignore b --sweep -o out-2"),
        (measured(), {"data": "it's; rm"}, """m --data 'it'"'"'s; rm' --sweep -o out-2"""),
        (measured(own_data=True), {}, "m --data FILE -o out-2"),
        (measured(check("vision", 11)), {"weights": "int8", "allow_flips": 1}, "m --weights int8 --recheck out"),
        (measured(check("vision", 5), followed=[1]), {"limit": 2}, "m --controls 32 -o out-2"),
        (measured(unmeasured=["its dtype (give it with --dtype)"]), {}, "m --dtype DTYPE -o out-2"),
        (Measurements(model="", engine="", reference=""), {}, "m --reference CHECKPOINT -o out-2"),
    ],
)
def test_each_verdict_says_what_to_type(found, given, words):
    assert [step.command for step in steps_of(found, "m", **given)] == [f"llava-trt diagnose {words}"]


def test_a_command_repeats_no_prompt():
    [step] = steps_of(measured(), prompt="Zebediah")
    assert (step.command, step.text.endswith("Add --sweep to your command.")) == (None, True)


def test_a_narrow_terminal_breaks_no_command_and_no_quotation(monkeypatch, capsys):
    found = measured(check("language", 11), reasons={"language": "It puts 'a b c d e f g h i j k l m n o p  ' there."})
    command = "llava-trt build model -o calibrated --max-kl 0.01"
    found.advice["language"] = f"Calibrate it. This does so: {command}"
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "30")
    show_diagnosis(result_of(found, judge(found)), None)
    out = capsys.readouterr().out
    assert (f"\n    {command}\n" in out, "'a b c d e f g h i j k l m n o p  '" in out) == (True, True)


@pytest.mark.parametrize(
    "text",
    [
        "It has '  ' for ' ', and \"it's  so\".",
        "See http://127.0.0.1:80/v1, (www.a.example) or GH-1 :x: @team #1.",
        "<|im_start|> *a* _b_ ~~c~~ $d$ &amp; \\ ``e` ![f](g) [h]: i",
        "1. one",
        "- one",
        "# one",
    ],
)
def test_markdown_keeps_every_character_and_makes_nothing_of_it(page, text):
    page.set_content(html := rendered(as_text(text)))
    assert page.text_content("p") == text
    assert set(re.findall(r"<(\w+)", html)) <= {"p", "code"}
    assert not re.search(r"://|www|GH-|:x|[@#$]", re.sub("<code>.*?</code>", "", html))


def views_of(found):
    fields = result_of(found, judge(found))
    return fields, render(found, judge(found), fields, [], LoadOptions()), markdown(fields)


def test_a_condition_that_was_not_tried_is_a_gap_and_is_not_counted_as_explored(capsys):
    untried = [
        Tried(name=name, family="reply", status="not tried", detail="it is hard") for name in ("a stop", "seeds")
    ]
    fields, html, comment = views_of(
        measured(explored=5, conditions=[Tried(name="a stream", family="reply", status="agrees"), *untried])
    )
    show_diagnosis(fields, None)
    for view in (capsys.readouterr().out, html, comment):
        assert "explored 1 condition: 1 agreed. 2 other conditions could not be checked." in view
        assert "A stop and seeds, each because it is hard." in view.rpartition("Not checked")[2]


def test_a_condition_that_agrees_says_what_it_was_held_against(bench, tmp_path):
    checkpoint = bench.checkpoint()
    with serving(Engine(checkpoint)) as url:
        result = llava_trt.diagnose(url, output=tmp_path, reference=checkpoint, dtype="float32", explore=20)
    found = Measurements.model_validate_json((tmp_path / "measurements.json").read_text())
    details = {one.name: one.detail for one in found.conditions if one.status == "agrees"}
    assert (details["a short text"], set(details.values())) == (AGAINST_ODDS, {AGAINST_ODDS, AGAINST_ITSELF})
    assert "held only against the engine itself" in str(result["summary"])
    assert ("On our own prompts" in str(found.checks), "your prompts" in str(found.checks)) == (True, False)
    assert "neither shows" not in str(result["not_checked"])


def test_a_fault_that_only_a_condition_shows_leads_the_headline_and_has_a_row_among_the_checks():
    differing = Tried(name="a stream", family="reply", status="differs", span=("detokenize",), detail="it is cut")
    fields, html, _ = views_of(measured(conditions=[differing], absent=["encoder"]))
    assert fields["summary"][0].startswith("1 fault was found, though all 9 answers")
    row = html.partition('id="check-detokenize"')[2].partition("</tbody>")[0]
    assert (">differs</span>" in row, "With a stream, it is cut." in row, "exact" in row) == (True, True, False)
    assert (fields["stages"]["encoder"], "check-encoder" in html) == ("absent", False)


@pytest.mark.parametrize(("other", "overlap"), [([1], True), ([3], False)])
def test_costs_that_overlap_say_so(other, overlap):
    restored = {"vision": [1, 2], "language": other}
    found = measured(check("vision", 11), check("language", 11), flips=[flip(1)], restored=restored)
    costs = [line for line in summary.summary(found, judge(found)) if line.startswith("What it costs")]
    assert ["overlap: 1 answer here is also counted" in line for line in costs] == [overlap] * 2


@pytest.mark.parametrize(("first", "doubled"), [("<s>", True), ("Hi", False)])
def test_a_token_that_is_added_beside_its_like_is_called_a_second_one(first, doubled):
    found = partly_proved()
    [bug] = found.search.bugs
    bug.description, bug.tokens = "adds '<s>' at the start", [[([], ["<s>"], True), ([first], [first], False)]]
    said = str(summary.summary(found, judge(found)))
    assert ("a second '<s>'" in said, "the search" in said) == (doubled, False)


def test_token_counts_say_which_prompts_were_counted():
    ours, theirs = (Request((Turn("user", (text,)),)).case() for text in "ab")
    study = SimpleNamespace(found=measured(), reference=SimpleNamespace(profile=SimpleNamespace(rows_per_tile=None)))
    compare_counts(study, {ours: (5, 4), theirs: (5, 4)}, [ours])
    assert study.found.checks[0].evidence.endswith("2 of 2 such prompts, of which we added 1 for this check.")


def test_the_comment_names_the_engines_settings_and_shows_the_lead_that_orders_its_rows():
    found = measured(flips=[flip(0.3), flip(2.5)])
    found.model, found.engine = found.reference, "onnx, int4 decoder"
    comment = markdown(result_of(found, judge(found)))
    assert "\ncheckpoint (onnx, int4 decoder) against transformers in float32.\n" in comment
    assert (re.findall(r"([\d.]+) \| beyond rounding", comment), "confident" in comment) == (["2.5", "0.3"], False)


@pytest.mark.parametrize(
    ("error", "floor", "said"), [(0.11, 2e-5, "0.002%"), (0.5, 1e-8, "0.000001%"), (1e-5, 0.02, "0.02")]
)
def test_an_error_and_its_rounding_have_one_unit(error, floor, said):
    assert beside(error, floor) == f"(rounding alone gives {said})"


def test_a_new_build_is_followed_by_its_diagnosis():
    advice = {"language": "Calibrate it. This does so: llava-trt build m -o calibrated --max-kl 0.01"}
    found = measured(check("language", 11), reasons={"language": "It is quantised."}, advice=advice)
    _, again = steps_of(found, "m", data="d", weights="int4", limit=2)
    assert again.command == "llava-trt diagnose calibrated --data d --limit 2 --allow-kl 0.01 -o out-2"


def test_the_next_diagnosis_replaces_no_report(tmp_path):
    (tmp_path / "out-2").mkdir()
    assert Run({}, tmp_path / "out", (), True).other_folder == tmp_path / "out-3"
