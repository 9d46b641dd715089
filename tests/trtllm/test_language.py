"""Each way in for embeddings against transformers, through one worker each."""

import dataclasses
import os
from unittest.mock import patch

import numpy as np
import pytest

from llava_trt.errors import UserError
from llava_trt.language.request import Capability, LanguageRequest
from tests.server.support import wait_until
from tests.stand_ins.trtllm import release
from tests.support.tiny import picture
from tests.trtllm.support import MAX_SEQ_LEN, build, endless, opened, releases, start, tokens


@pytest.fixture(scope="module", params=releases("1.2.1", "1.3.0"))
def stand_in(request, tmp_path_factory):
    with patch.dict(os.environ, STAND_IN_TAKES_FLOAT32="1"):  # For exact comparisons.
        yield release(tmp_path_factory, request.param)


@pytest.fixture(scope="module")
def model(stand_in, reference, checkpoints, tmp_path_factory):
    # The converter expects other weight names if it sees "llava" in a path, as in our cache folder's.
    engine = build(checkpoints("llava"), stand_in, tmp_path_factory.mktemp("llava-trt"))
    with opened(engine, stand_in) as language:
        yield reference.replace(language=language)


@pytest.fixture
def steers(stand_in, engines):
    return stand_in == engines


def test_each_request_of_a_batch_gets_its_own_image(model, reference, stand_in):
    neighbour = endless(model)
    words = model.pipeline.stream(
        model.conversation("the cat", [], None), model.pipeline.sampling.override(max_new_tokens=6)
    )
    streams = [start(model, seed) for seed in range(5)]
    assert words.result() == reference.generate("the cat", max_new_tokens=6)
    replies = [stream.result().token_ids for stream in streams]
    neighbour.cancel()
    assert replies == [tokens(reference, seed) for seed in range(5)]
    assert len(set(map(tuple, replies))) > 2
    assert max(event["running"] for event in stand_in.events("admit")[-5:]) > 1


def test_blocks_are_not_reused_from_one_image_for_the_next(model, reference, stand_in):
    first, second = tokens(model, 1), tokens(model, 2)
    assert first != second == tokens(reference, 2)
    assert not any(event["block_reuse"] for event in stand_in.events("open"))


def test_an_engine_sums_a_prompts_attention_in_float32(model, stand_in, steers):
    assert stand_in.events("open")[-1].get("sums_in_float32", False) == steers


def test_text_keeps_its_ids_and_only_image_rows_are_virtual(model, stand_in, steers):
    prompt, _ = model.pipeline.prepare(model.conversation("describe this image", [picture()], None))
    tokens(model)
    expected, (span,) = list(prompt.token_ids), prompt.image_spans
    if steers:
        vocab_size = model.description.decoder.vocab_size
        expected[span.start : span.stop] = range(vocab_size, vocab_size + span.stop - span.start)
    assert stand_in.events("admit")[-1]["token_ids"] == expected


def test_a_text_prompt_needs_no_table(model, reference):
    assert model.generate("the cat", max_new_tokens=6) == reference.generate("the cat", max_new_tokens=6)


def test_a_reply_ends_with_one_end_token_and_its_logits(model, reference):
    plain = tokens(reference, eos_token_ids=())
    ends = (399_999, 1, plain[3])  # Neither the first nor the only one.
    reply, expected = (
        start(each, wants={"raw_logits": True}, eos_token_ids=ends).result() for each in (model, reference)
    )
    assert reply.token_ids == plain[: plain.index(plain[3]) + 1]
    assert reply.finish_reason == "stop"
    np.testing.assert_allclose(reply.raw_logits, expected.raw_logits, atol=1e-4)


def test_a_reply_may_fill_the_context(model):
    embeds = np.random.default_rng(0).normal(size=(MAX_SEQ_LEN - 2, 64)).astype(np.float32)
    reply = model.generate(inputs_embeds=embeds, eos_token_ids=())
    assert (len(reply.token_ids), reply.finish_reason) == (2, "length")


def test_temperature_zero_is_greedy_whatever_else_is_set(model, reference, stand_in, steers):
    assert tokens(model, temperature=0, top_k=5000, top_p=0.5, min_p=0.1, seed=3) == tokens(reference)
    if steers:
        assert stand_in.events("request")[-1] == {"event": "request", "top_k": 1, "temperature": 1.0, "by": None}


def test_sampling_settings_reach_the_sampler(model):
    greedy, hot = tokens(model, eos_token_ids=()), {"temperature": 5.0, "top_k": 0, "eos_token_ids": ()}
    assert tokens(model, **hot, seed=-1) == tokens(model, **hot, seed=-1) != tokens(model, **hot, seed=2)
    assert greedy != tokens(model, **hot) != tokens(model, **hot)
    for narrow in ({"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}):
        assert tokens(model, **hot | narrow) == greedy


@pytest.mark.parametrize(
    "setting",
    [
        {"repetition_penalty": 0.3},
        {"presence_penalty": -9.0},
        {"frequency_penalty": -6.0},
        {"logit_bias": {7: 50.0}},
        {"suppress_tokens": tuple(range(300))},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_penalties_and_biases_act_as_in_transformers(model, reference, setting):
    # TensorRT-LLM's repetition penalty cannot see the image placeholder.
    common = {"suppress_tokens": (model.description.vision.placeholder_id,)}
    assert tokens(model, **common | setting) == tokens(reference, **common | setting) != tokens(reference, **common)


def test_a_reply_of_fixed_length_needs_no_steering(model, reference):
    fixed = {"eos_token_ids": tokens(reference)[:1], "min_new_tokens": 8}
    assert len(reply := tokens(model, **fixed)) == 8
    assert reply == tokens(reference, **fixed)


def test_other_settings_go_to_our_sampler_or_are_refused(model, reference, steers):
    first, second = tokens(reference)[:2]
    for setting in (
        {"min_new_tokens": 3, "eos_token_ids": (first,)},
        {"min_new_tokens": 1, "min_length": MAX_SEQ_LEN, "eos_token_ids": (first, 9), "logit_bias": {9: 50.0}},
        {"begin_suppress_tokens": (first,)},
        {"bad_words_ids": ((first, second),)},
        {"forced_eos_token_ids": (9,)},
        {"no_repeat_ngram_size": 1, "logit_bias": {9: 50.0}},
    ):
        if steers:
            assert tokens(model, **setting) == tokens(reference, **setting) != tokens(reference)
        else:
            with pytest.raises(UserError, match=f"cannot apply {next(iter(setting))}"):
                tokens(model, **setting)


def test_an_injected_prompt_is_read_from_its_rows_and_penalised_by_its_ids(model, reference):
    prompt, embeds = reference.pipeline.prepare(reference.conversation("what is this", [picture()], None))
    sampling = reference.pipeline.sampling.override(max_new_tokens=6, repetition_penalty=0.3)
    request = LanguageRequest(prompt, embeds[::-1].copy(), sampling, injected=True, raw_logits=True)
    reply, expected = model.pipeline.submit(request).result(), reference.pipeline.submit(request).result()
    assert reply.token_ids == expected.token_ids
    np.testing.assert_allclose(reply.raw_logits, expected.raw_logits, atol=1e-4)
    looked_up = model.pipeline.submit(dataclasses.replace(request, injected=False)).result()
    assert np.abs(looked_up.raw_logits[0] - reply.raw_logits[0]).max() > 0.1


def test_no_penalty_counts_the_filler_ids_of_embeddings_that_came_alone(model, reference, stand_in, steers):
    _, embeds = reference.pipeline.prepare(reference.conversation("what is this", [picture()], None))
    # If it were counted, the filler would win every step.
    settings = {"max_new_tokens": 6, "repetition_penalty": 1e-3, "logit_bias": {0: 30.0, 9: 60.0}}
    if not steers:
        with pytest.raises(UserError, match="cannot apply repetition_penalty"):
            model.generate(inputs_embeds=embeds, **settings)
        return
    reply, expected = (each.generate(inputs_embeds=embeds, **settings).token_ids for each in (model, reference))
    with_ids = {"inputs_embeds": embeds, "input_ids": np.zeros(len(embeds), int)}
    assert reply == expected != reference.generate(inputs_embeds=with_ids, **settings).token_ids
    assert stand_in.events("request")[-1]["by"] is None


def test_prompt_logits(model, reference):
    streams = [start(each, wants={"logit_positions": (0, 5, 20)}) for each in (model, reference)]
    assert streams[0].result() == streams[1].result()
    np.testing.assert_allclose(streams[0].tokens.prefill.logits, streams[1].tokens.prefill.logits, atol=1e-4)


def test_forced_tokens_go_through_decoding(model, reference, steers):
    wants = {"forced_tokens": (9, 2, 11, 12), "raw_logits": True}
    if not steers:
        with pytest.raises(UserError, match="does not offer forced tokens"):
            start(model, wants=wants)
        return
    reply, expected = (start(each, wants=wants).result() for each in (model, reference))
    assert reply.token_ids == [9, 2, 11, 12]
    np.testing.assert_allclose(reply.raw_logits, expected.raw_logits, atol=1e-4)


@dataclasses.dataclass
class Spelling:
    remaining: list
    vocab_size: int

    def allowed(self):
        return np.arange(self.vocab_size) == self.remaining[0]

    def advance(self, token_id):
        self.remaining.remove(token_id)


def test_a_constraint_is_followed_and_its_failure_costs_one_request(model, reference, steers):
    language = model.pipeline.language
    assert (Capability.CONSTRAINT in language.capabilities) == steers
    if steers:
        assert tokens(model, wants={"constraint": Spelling([20, 21, 2], language.limits.vocab_size)}) == [20, 21, 2]
        with pytest.raises(UserError, match="rule out every token"):
            tokens(model, wants={"constraint": Spelling([20, -1], language.limits.vocab_size)})
        assert tokens(model) == tokens(reference)


@pytest.mark.parametrize("steered", [False, True])
def test_cancelling_stops_the_work(model, reference, stand_in, steers, steered):
    tokens(model)
    before = len(stand_in.events("cancel"))
    endless(model, **{"no_repeat_ngram_size": 50} if steered and steers else {}).cancel()
    wait_until(lambda: len(stand_in.events("cancel")) > before, seconds=60)
    assert stand_in.events("cancel")[-1]["generated"] < MAX_SEQ_LEN / 2
    assert tokens(model) == tokens(reference)
    assert model.pipeline.language.open_requests == 0
