"""Servers that cannot run here, through their stand-ins and the command line."""

import json
from dataclasses import replace

import numpy as np
import pytest

from eval.planted import quiz
from eval.planted.bench import Intercepted
from llava_trt.client.chat import chat_request
from llava_trt.prompt.conversation import Conversation, Message
from llava_trt.vision.pixels import ImageFile
from tests.stand_ins.servers import stand_in_server
from tests.stand_ins.servers.sglang import LLAVA, QWEN
from tests.support import tiny, tiny_sentencepiece


@pytest.fixture
def diagnose(cli, bench, questions, tmp_path):
    def run(kind, model, reference=None, data=questions, **options):
        flags = ("--data", data, "--limit", 3, "--max-new-tokens", 4, "--dtype", "float32", "-o", tmp_path / "report")
        with stand_in_server(kind, model, **options) as url:
            return cli("diagnose", url, "--reference", reference or bench.checkpoint(), *flags, "--json").json

    return run


def stages(found):
    return [cause["stages"] for cause in found["causes"]]


@pytest.mark.parametrize("architecture", [LLAVA, QWEN])
def test_sglang_is_sent_no_embeddings_and_its_tokens_are_compared(diagnose, bench, architecture):
    log = []
    found = diagnose("sglang", bench.engine(), architecture=architecture, log=log)
    assert (found["verdict"], found["stages"]["prompt"]) == ("match", "agrees")
    assert not any("input_embeds" in (body or ()) for _, body in log)
    said = json.dumps(found)
    assert ("they can shut it down" in said, "--disable-radix-cache" in said) == (True, False)


def test_an_image_in_another_place_is_seen_on_sglang(diagnose, bench):
    def one_token_later(right):
        def tokenize(conversation, layouts):
            made = right(conversation, layouts)
            if conversation.raw or not made.image_spans:
                return made
            ids, (span,) = made.token_ids, made.image_spans
            moved = (*ids[: span.start], ids[span.stop], *ids[span.start : span.stop], *ids[span.stop + 1 :])
            return replace(made, token_ids=moved, image_spans=(type(span)(span.start + 1, span.stop + 1),))

        return tokenize

    assert stages(diagnose("sglang", bench.replaced(prompt=one_token_later).model)) == [["prompt"]]


def test_the_second_image_that_sglang_s_llava_drops_is_found(diagnose, bench, tmp_path):
    parts = (ImageFile(tiny.picture(1)), ImageFile(tiny.picture(2)), "what is this")
    (data := tmp_path / "log.jsonl").write_text(json.dumps(chat_request(Conversation((Message("user", parts),)))))
    found = diagnose("sglang", bench.engine(), data=data)
    assert found["verdict"] == "drift"
    assert "has 17 image rows and the reference's 32" in found["causes"][0]["evidence"]


def test_a_healthy_lmdeploy_matches(diagnose, bench):
    found = diagnose("lmdeploy", bench.engine())
    assert (found["verdict"], found["stages"]["sampling"]) == ("match", "agrees")


def test_lmdeploy_without_log_probabilities_is_judged_by_its_text(diagnose, bench):
    found = diagnose(
        "lmdeploy", bench.engine(bench.checkpoint("llava")), bench.checkpoint("llava"), logprobs_mode=False
    )
    assert (found["verdict"], "on their text alone" in " ".join(found["summary"])) == ("match", True)


@pytest.mark.parametrize("rank", [1, 30])
def test_a_faulty_sampler_behind_lmdeploy_is_found(diagnose, bench, rank):
    def at_the_last_token(_request, number, step):
        ranked = np.argsort(-step.raw_logits) if step.finish_reason and step.raw_logits is not None else None
        return step if ranked is None else replace(step, token_id=int(ranked[rank]))

    model = bench.replaced("llava", language=lambda right: Intercepted(right, step=at_the_last_token))
    assert stages(diagnose("lmdeploy", model.model, model.reference)) == [["sampling"]]


@pytest.fixture(scope="module")
def another_rope_base(bench, tmp_path_factory):
    reference = tiny_sentencepiece.llava(tmp_path_factory.mktemp("sentencepiece"))
    quiz.edit_json((wrong := bench.copy(reference)) / "config.json", "text_config.rope_parameters.rope_theta", 1e6)
    return bench.engine(wrong), reference


@pytest.mark.parametrize("kind", ["openai", "lmdeploy"])
def test_a_bug_is_named_from_bytes_and_from_pieces(diagnose, another_rope_base, searching, kind):
    (cause,) = diagnose(kind, *another_rope_base)["causes"]
    assert (cause["bug"]["name"], "rope_theta were 1000000," in cause["bug"]["description"]) == ("rope", True)


def test_the_report_has_the_version_that_the_server_gives(diagnose, bench, tmp_path):
    diagnose("vllm", bench.engine())
    assert "The engine: version 0.9.1." in (tmp_path / "report" / "report.html").read_text()
