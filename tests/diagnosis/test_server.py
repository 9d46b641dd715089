"""A URL as the candidate: our own server on loopback, around healthy and broken models."""

import io
from dataclasses import replace

import pytest
from PIL import Image

import llava_trt
from eval.diagnosis.stages import named, run_served, served_mark
from eval.planted.bench import Subject
from eval.planted.faults import FAULTS
from llava_trt.backends.onnx.runner import OnnxRunner
from llava_trt.client.server import Server
from llava_trt.diagnosis.explore import pictures, probes
from llava_trt.vision.pixels import ImageFile
from tests.server.support import serving
from tests.stand_ins.servers import stand_in_server
from tests.support import tiny
from tests.support.tiers import quick_only


def diagnose_served(model, bench, reference=None, **options):
    with serving(model) as server:
        reference = reference or bench.checkpoint()
        # As many tokens as in the fault matrix, so that both use the same traces.
        options |= {"limit": 2, "max_new_tokens": 4}
        return llava_trt.diagnose(server.url, bench.questions[True], reference=reference, **options)


def test_a_healthy_server_matches_as_far_as_it_shows(cli, bench, questions, tmp_path):
    with serving(bench.engine()) as server:
        arguments = ("diagnose", server.url, "--data", questions, "--limit", 2, "--max-new-tokens", 4, "-o", tmp_path)
        outcome = cli(*arguments, "--reference", bench.checkpoint(), "--json")
        page = (tmp_path / "report.html").read_text()
        assert "Name the checkpoint with --reference" in cli(*arguments).err
        assert "cannot apply to a URL" in cli(*arguments, "--reference", bench.checkpoint(), "--weights", "int4").err

    assert (outcome.status, outcome.json["verdict"]) == (0, "match")
    assert outcome.json["stages"]["projector"] == "not checked"
    assert "match" in page


SERVED = ["double BOS", "crop for pad", "int4 decoder", "EXIF and alpha ignored", "tiling lost", "one bad tower layer"]


@pytest.mark.parametrize("name", quick_only(SERVED, SERVED[:3]))
def test_a_servers_fault_is_named(bench, name):
    subject = FAULTS[name].plant(bench)
    found = diagnose_served(subject.model, bench, subject.reference, dtype="float32")
    assert named(found) == FAULTS[name].stages, found["summary"]


@pytest.mark.parametrize(
    "name", ["bilinear resize", "int4 decoder", "splice off by one", "an error only past 300 tokens"]
)
def test_behind_a_plain_server_a_span_holds_the_fault(bench, name):
    found = run_served(bench, FAULTS[name].plant(bench))
    assert served_mark(FAULTS[name], found) == "found", found["summary"]
    assert len(found["causes"][0]["stages"]) > 1
    assert "--" not in found["causes"][0]["fix"], "our flags mean nothing to another server"


def with_another_token(bench):
    """As many tokens as the reference has."""

    def prompt(right):
        def tokenize(*inputs):
            made = right(*inputs)
            return made if inputs[0].raw else replace(made, token_ids=(*made.token_ids[:-1], 70))

        return tokenize

    return bench.replaced(prompt=prompt).model


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_a_server_that_shows_and_takes_tokens_has_them_spelt_out_and_swapped(bench, kind):
    with stand_in_server(kind, with_another_token(bench)) as url:
        found = bench.diagnose(Subject(url, bench.checkpoint()), dtype="float32")

    (cause,) = found["causes"]
    assert cause["stages"] == ["prompt"]
    assert "has 'b' for ':'" in cause["evidence"]
    assert (cause["restores"], cause["breaks"], found["unexplained"]) == (found["flips"], 0, 0)
    assert found["flips"] > 0


def test_equal_counts_do_not_clear_the_prompt(bench):
    found = run_served(bench, Subject(with_another_token(bench), bench.checkpoint()))
    assert all("prompt" in cause["stages"] for cause in found["causes"])
    assert (found["verdict"], found["stages"]["prompt"]) == ("drift", "unclear")


def test_a_server_gets_the_nearest_request_and_so_does_the_reference(bench):
    with stand_in_server("openai", bench.engine(), continues=False, max_top_logprobs=5) as url:
        found = bench.diagnose(Subject(url, bench.checkpoint()), dtype="float32", prompt_style="smolvlm", limit=2)

    assert found["verdict"] == "match"
    assert "continue_final_message" in (said := " ".join(found["summary"]))
    assert "5" in said


def test_a_placeholder_typed_in_a_question_is_no_fault(bench):
    with stand_in_server("vllm", bench.engine()) as url:
        asked = {"prompt": "what is <image> this", "images": [tiny.picture()], "max_new_tokens": 2}
        assert llava_trt.diagnose(url, reference=bench.checkpoint(), dtype="float32", **asked)["verdict"] == "match"


def test_what_a_warm_cache_changes_is_not_blamed_on_decoding_images(bench, monkeypatch):
    """An engine that rounds activations does this unaided: to some images, on some CPUs."""
    prefill, pair, decoded = OnnxRunner.prefill, pictures.disguises()[-1], []

    def otherwise_when_cached(runner, slot, start, embeds, *rest):
        warm = len(embeds) == 1 and decoded and decoded[-1] in [file.data for file in pair]
        return prefill(runner, slot, start, -embeds if warm else embeds, *rest)

    def noting(right):
        return lambda file: decoded.append(file.data) or right(file)

    monkeypatch.setattr(OnnxRunner, "prefill", otherwise_when_cached)
    found = diagnose_served(bench.replaced(image=noting).model, bench, dtype="float32")
    assert pair[1].data in decoded
    assert "image" not in named(found), found["summary"]


def test_a_server_that_ignores_the_image(bench):
    engine = bench.engine()
    blind = engine.replace(image=lambda _: engine.pipeline.image(ImageFile(tiny.picture())))
    found = diagnose_served(blind, bench)
    assert named(found) == {"image"}
    assert "ignores them" in found["causes"][0]["evidence"]


def test_a_probe_that_the_server_fails_on_does_not_pass(bench):
    def opaque_only(right):
        def decode(file):
            if Image.open(io.BytesIO(file.data)).mode == "RGBA":
                raise llava_trt.UserError("Cannot write mode RGBA as JPEG.")
            return right(file)

        return decode

    found = diagnose_served(bench.replaced(image=opaque_only).model, bench)
    assert (found["verdict"], found["causes"]) == ("inconclusive", [])
    assert "transparency, as a request failed (HTTP 400: Cannot write mode RGBA as JPEG)" in found["summary"][1]


def test_probes_that_come_without_log_probabilities_neither_pass_nor_blame(bench, monkeypatch):
    request = Server._request

    def bare_probes(server, route, body):
        completion = request(server, route, body)
        if any(question in str(body) for question in probes.QUESTIONS):
            completion["choices"][0]["logprobs"] = None
        return completion

    monkeypatch.setattr(Server, "_request", bare_probes)
    found = diagnose_served(bench.engine(), bench)
    assert (found["verdict"], found["stages"]["vision"]) == ("inconclusive", "not checked")
