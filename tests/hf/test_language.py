import subprocess
import sys

import numpy as np
import pytest
import torch

from eval.accuracy.parity import Plain
from llava_trt.backends.hf.load import wrap_model
from llava_trt.errors import EngineError, NumericalError
from llava_trt.language.injection import injected_request
from llava_trt.language.sampling import Sampling
from llava_trt.options import LoadOptions
from tests.support import tiny
from tests.support.plain import question, read

TEXT, PICTURE = "describe the cat in this picture", tiny.picture()
ASK = question(TEXT, PICTURE)


def answer(pipeline, wants=None, **settings):
    sampling = pipeline.sampling.override(**{"max_new_tokens": 10, **settings})
    return pipeline.stream(ASK, sampling, raw_logits=True, processed_logits=True, **wants or {}).result()


@pytest.fixture
def own(checkpoints):
    """A model that the test may change, and a function that wraps it."""
    plain, description = Plain(checkpoints("llava")), read(checkpoints("llava")).description
    return plain, lambda: wrap_model(plain.model, plain.processor, description, LoadOptions())


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.7, "no_repeat_ngram_size": 2},
        {"min_new_tokens": 5, "suppress_tokens": [7, 8], "begin_suppress_tokens": [9], "bad_words_ids": [[11]]},
        {"temperature": 1.5},
        {"temperature": 0.9, "top_k": 20, "top_p": 0.9, "min_p": 0.01},
    ],
)
def test_sampling_is_that_of_plain_generate(reference, plain, settings):
    torch.manual_seed(5)
    token_ids, raw, processed = plain("llava").generate(
        plain("llava").inputs(TEXT, PICTURE), max_new_tokens=10, do_sample="temperature" in settings, **settings
    )
    state = torch.get_rng_state()

    reply = answer(reference("llava"), seed=5, **settings)

    assert reply.token_ids == token_ids
    np.testing.assert_allclose(reply.raw_logits, raw, atol=1e-4)
    np.testing.assert_allclose(reply.processed_logits, processed, atol=1e-4)
    assert torch.equal(torch.get_rng_state(), state)


def test_openai_penalties_count_the_reply_only(reference):
    wants = {"forced_tokens": (20, 20, 21, 22)}
    reply = answer(reference("llava"), wants, presence_penalty=0.5, frequency_penalty=2.0, logit_bias={30: 3.0})
    expected = np.zeros(reply.raw_logits.shape[1])
    expected[[20, 21, 30]] = -4.5, -2.5, 3
    np.testing.assert_allclose(reply.processed_logits[3] - reply.raw_logits[3], expected, atol=1e-5)


def test_forced_tokens_run_past_the_end_token_and_match_one_forward_pass(reference, plain):
    pipeline, forced = reference("llava"), (20, 2, 21, 22)
    inputs = plain("llava").inputs(TEXT, PICTURE)
    length = inputs["input_ids"].shape[1]
    token_ids = torch.cat([inputs["input_ids"], torch.tensor([forced])], dim=1)
    with torch.no_grad():
        whole = plain("llava").model(token_ids, inputs["pixel_values"], output_hidden_states=True)

    stream = pipeline.stream(ASK, forced_tokens=forced, raw_logits=True, logit_positions=(0, 9), taps=True)
    reply = stream.result()

    assert (tuple(reply.token_ids), reply.finish_reason) == (forced, "length")
    np.testing.assert_allclose(reply.raw_logits, whole.logits[0, length - 1 : -1], atol=1e-4)
    np.testing.assert_allclose(stream.tokens.prefill.logits, whole.logits[0, [0, 9]], atol=1e-4)
    assert stream.tokens.prefill.taps.shape == (3, 2, 64)
    np.testing.assert_allclose(stream.tokens.prefill.taps[1], whole.hidden_states[2][0, [0, 9]], atol=1e-4)


@pytest.mark.filterwarnings("ignore:Passing `repetition_penalty`")
def test_embeddings_without_ids_are_penalised_as_transformers_does(reference, plain):
    pipeline, settings = reference("llava"), {"max_new_tokens": 10, "repetition_penalty": 3.0}
    _, embeds = pipeline.prepare(ASK)
    expected = plain("llava").model.generate(inputs_embeds=torch.from_numpy(embeds)[None], **settings)
    request = injected_request(embeds, None, pipeline.sampling.override(**settings))
    assert pipeline.submit(request).result().token_ids == expected[0].tolist()


def test_asking_for_logits_and_taps_changes_nothing(reference):
    watched = answer(reference("llava"), {"logit_positions": (1, 2), "taps": True})
    np.testing.assert_array_equal(watched.raw_logits, answer(reference("llava")).raw_logits)


def test_a_constraint_steers_the_reply_to_its_end_token(reference):
    class Script:
        def __init__(self):
            self.left = [40, 41, 2]

        def allowed(self):
            return np.arange(reference("llava").language.limits.vocab_size) == self.left[0]

        def advance(self, token_id):
            self.left.remove(token_id)

    reply = answer(reference("llava"), {"constraint": Script()}, temperature=1.0)
    assert (reply.token_ids, reply.finish_reason) == ([40, 41, 2], "stop")


def test_the_config_gives_the_defaults_and_its_other_keys_stay_in_force(own, caplog):
    plain, wrap = own
    plain.model.generation_config.update(
        do_sample=True,
        temperature=0.5,
        eos_token_id=[2, 3],
        sequence_bias=[[[33], 99.0], [[33, 34], 300.0]],
        num_beams=2,
        top_p=0,
    )
    pipeline = wrap()
    assert pipeline.sampling == Sampling(temperature=0.5, top_k=50, eos_token_ids=(2, 3), logit_bias={33: 99})
    assert answer(pipeline).token_ids == [33, 34] * 5
    assert "num_beams, top_p=0" in caplog.text


def test_a_length_penalty_favours_the_end_token_only_if_there_is_one(own):
    plain, wrap = own
    unpenalised = answer(wrap(), eos_token_ids=()).token_ids
    plain.model.generation_config.exponential_decay_length_penalty = (2, 1e6)
    assert answer(wrap()).token_ids == [*unpenalised[:3], 2]
    assert answer(wrap(), eos_token_ids=()).token_ids == unpenalised


def test_a_patch_is_in_force_and_a_nan_is_an_error(own):
    plain, wrap = own
    plain.model.model.language_model.layers[1].register_forward_hook(lambda _, __, output: output * torch.nan)
    with pytest.raises(NumericalError, match="NaN"):
        answer(wrap())


def test_cancelling_stops_the_work_and_closing_refuses_more(own):
    plain, wrap = own
    pipeline, passes = wrap(), []
    plain.model.lm_head.register_forward_hook(lambda *_: passes.append(1))
    endless = Sampling(max_new_tokens=400)
    first, second = pipeline.stream(ASK, endless), pipeline.stream(ASK, endless)
    next(first.tokens)
    first.cancel()
    next(second.tokens)
    pipeline.language.close()

    assert len(passes) < 400
    with pytest.raises(EngineError, match="closed"):
        second.result()
    with pytest.raises(EngineError, match="closed"):
        answer(pipeline)


@pytest.mark.peers
def test_the_interpreter_exits_cleanly_and_quietly_in_the_middle_of_a_reply(checkpoints):
    script = (
        "import sys, llava_trt\n"
        "model = llava_trt.load(sys.argv[1], backend='hf')\n"
        "streams = [model.stream('the cat', min_new_tokens=400) for _ in range(2)]\n"
        "next(streams[0])\n"
    )
    done = subprocess.run([sys.executable, "-c", script, checkpoints("text")], capture_output=True, text=True)
    assert done.returncode == 0
    assert [line for line in done.stderr.splitlines() if not line.startswith("Loading ") or "%" in line] == []
