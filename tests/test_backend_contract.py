"""What every back end promises, held against transformers in float32 on the CPU.

The GPU back ends run through stand-ins everywhere, and on real hardware under the `gpu` marker: `make test-gpu`.
"""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

import llava_trt
from llava_trt.backends.base import get_backend
from llava_trt.backends.tensorrt import availability
from llava_trt.errors import UserError
from llava_trt.language.request import Capability
from llava_trt.options import BuildOptions
from tests.stand_ins import tensorrt, trtllm
from tests.support import tiny

MAX_SEQ_LEN, BATCH = 160, 4
# How far a logit may be from the reference's. The logits have a spread of about 3.
TOLERANCE = {"float32": 2e-3, "float16": 0.1}
QUESTIONS = ["describe this image", "what is in the picture", "a cat", "what is this " * 9, "答案", "a dog"]


@dataclasses.dataclass(frozen=True)
class Target:
    backend: str
    dtype: str = "float32"
    on_gpu: bool = False
    cuda_alone: bool = False
    """The GPU's memory and stream are real, and TensorRT is a stand-in."""

    def lack(self):
        if self.cuda_alone:
            return availability.gpu_problem()
        if self.backend != "hf":
            return get_backend(self.backend).cannot_run(BuildOptions())
        import torch

        return None if torch.cuda.is_available() else "torch finds no GPU"

    def as_parameter(self):
        place = "gpu" if self.on_gpu else "cpu" if self.backend in ("hf", "onnx") else "stand-in"
        place += "-stand-in" * self.cuda_alone
        return pytest.param(self, id=f"{self.backend}-{self.dtype}-{place}", marks=[pytest.mark.gpu] * self.on_gpu)


TARGETS = [*map(Target, ("hf", "onnx", "tensorrt", "trtllm")), Target("tensorrt", "float16")]
if availability.has_driver():
    TARGETS += [Target(backend, "float16", on_gpu=True) for backend in ("hf", "tensorrt", "trtllm")]
    TARGETS += [Target(backend, on_gpu=True) for backend in ("hf", "tensorrt")]
    TARGETS += [Target("tensorrt", dtype, on_gpu=True, cuda_alone=True) for dtype in TOLERANCE]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Its heads are 64 wide, as TensorRT-LLM has no attention kernels for the usual tiny ones."""
    return tiny.llava(tmp_path_factory.mktemp("contract"), decoder={"hidden_size": 256, "num_hidden_layers": 2})


@pytest.fixture(scope="module")
def reference(checkpoint):
    with llava_trt.load(checkpoint, backend="hf", device="cpu") as loaded:
        yield loaded


@pytest.fixture(scope="module", params=[target.as_parameter() for target in TARGETS])
def model(request, checkpoint, tmp_path_factory):
    target = request.param
    options = {"backend": target.backend, "dtype": target.dtype, "max_seq_len": MAX_SEQ_LEN}
    options |= {"device": "cuda" if target.on_gpu else "cpu"} if target.backend == "hf" else {"max_batch_size": BATCH}
    with ExitStack() as stack:
        if target.on_gpu:
            if lack := target.lack():
                pytest.skip(lack)
            if target.cuda_alone:
                stack.enter_context(tensorrt.standing_in(real_gpu=True))
        elif target.backend in ("tensorrt", "trtllm"):
            stack.enter_context(tensorrt.standing_in())
            if target.backend == "trtllm":
                options["trtllm_python"] = trtllm.release(tmp_path_factory).python
        yield stack.enter_context(llava_trt.load(checkpoint, **options))


def start(model, index=0, wants=None, pictures=None, **sampling):
    images = [tiny.picture(seed) for seed in ([index] if pictures is None else pictures)]
    settings = model.pipeline.sampling.override(**{"max_new_tokens": 8, "eos_token_ids": (), **sampling})
    conversation = model.conversation(QUESTIONS[index], images, None)
    return model.pipeline.stream(conversation, settings, **{"raw_logits": True, **(wants or {})})


def expect(reference, index=0, wants=None, **keywords):
    return start(reference, index, {"processed_logits": True, **(wants or {})}, **keywords).result()


def assert_close(model, actual, expected):
    np.testing.assert_allclose(actual, expected, atol=TOLERANCE[model.settings.dtype], rtol=0, equal_nan=False)


def assert_same(model, reply, expected):
    """In 16 bits, two replies may part at a near tie, and nothing after it can be compared."""
    assert reply.prompt_tokens == expected.prompt_tokens
    for step, (ours, theirs) in enumerate(zip(reply.token_ids, expected.token_ids, strict=False)):
        if reply.raw_logits is not None:
            assert_close(model, reply.raw_logits[step], expected.raw_logits[step])
        if ours != theirs:
            assert model.settings.dtype != "float32", (reply.token_ids, expected.token_ids)
            scores = expected.processed_logits[step]
            assert scores[theirs] - scores[ours] < 2 * TOLERANCE[model.settings.dtype]
            return
    assert (reply.token_ids, reply.text) == (expected.token_ids, expected.text)
    assert reply.finish_reason == expected.finish_reason


def need(model, *capabilities):
    if missing := set(capabilities) - model.pipeline.language.capabilities:
        pytest.skip(f"{model.backend} does not offer {', '.join(sorted(missing))}")


def test_an_engine_has_passed_its_self_check(model):
    assert model.manifest is None if model.backend == "hf" else model.manifest.self_check.status == "passed"


@pytest.mark.parametrize("pictures", [[], [1], [1, 2]])
def test_prompt_embeddings_and_the_greedy_reply_are_the_reference_s(model, reference, pictures):
    ours, theirs = (side.embed(QUESTIONS[0], [tiny.picture(seed) for seed in pictures]) for side in (model, reference))
    assert ours["inputs_embeds"].dtype == model.settings.dtype
    np.testing.assert_array_equal(ours["input_ids"], theirs["input_ids"])
    # The vision stage is float32 at any language dtype, so only the hand-over may round.
    rounding = np.finfo(model.settings.dtype).eps
    np.testing.assert_allclose(ours["inputs_embeds"], theirs["inputs_embeds"], atol=1e-4, rtol=rounding)
    assert_same(model, start(model, pictures=pictures).result(), expect(reference, pictures=pictures))


def test_each_request_of_an_overfull_batch_gets_its_own_reply(model, reference):
    lengths = [3, 12, 5, 9, 1, 7]
    streams = [start(model, index, max_new_tokens=length) for index, length in enumerate(lengths)]
    for index, stream in enumerate(streams):
        assert_same(model, stream.result(), expect(reference, index, max_new_tokens=lengths[index]))


def test_one_question_about_different_images_gets_different_answers(model, reference):
    expected = [expect(reference, pictures=[seed]) for seed in range(BATCH)]
    assert len({tuple(reply.token_ids) for reply in expected}) > 1
    for _ in range(2):  # The second round meets whatever the first has cached.
        streams = [start(model, wants={"raw_logits": False}, pictures=[seed]) for seed in range(BATCH)]
        for stream, reply in zip(streams, expected, strict=True):
            assert_same(model, stream.result(), reply)


def test_threads_may_share_a_model(model, reference):
    with ThreadPoolExecutor(BATCH) as pool:
        replies = list(pool.map(lambda index: start(model, index).result(), range(BATCH)))
    for index, reply in enumerate(replies):
        assert_same(model, reply, expect(reference, index))


def test_cancelled_requests_free_their_places_and_disturb_no_other(model, reference):
    for _ in range(BATCH + 1):
        abandoned = start(model, 1, max_new_tokens=MAX_SEQ_LEN)
        next(abandoned.tokens)
        survivor = start(model, 2)
        abandoned.cancel()
        assert_same(model, survivor.result(), expect(reference, 2))


def test_an_end_token_stops_the_reply_and_is_its_last(model):
    free = start(model).result().token_ids
    reply = start(model, eos_token_ids=[free[3]]).result()
    assert (reply.token_ids, reply.finish_reason) == (free[: free.index(free[3]) + 1], "stop")


def test_a_reply_ends_at_the_length_limit_and_a_longer_prompt_is_refused(model, reference):
    rows = np.random.default_rng(0).standard_normal((MAX_SEQ_LEN, 256), np.float32)
    with pytest.raises(UserError, match="--max-seq-len"):
        model.generate(inputs_embeds=rows)
    need(model, Capability.INJECT_TEXT_ROWS)
    settings = {"inputs_embeds": rows[3:], "logits": True, "eos_token_ids": ()}
    assert_same(model, model.generate(**settings, max_new_tokens=9), reference.generate(**settings, max_new_tokens=3))


@pytest.mark.parametrize("rule", ["repetition_penalty", "presence_penalty", "logit_bias", "suppress_tokens"])
def test_a_logit_rule_has_the_reference_s_effect(model, reference, rule):
    plain = expect(reference, max_new_tokens=24).token_ids
    value = {"logit_bias": {plain[0]: -50}, "suppress_tokens": plain[:1], "presence_penalty": -4}.get(rule, 3)
    expected = expect(reference, max_new_tokens=24, **{rule: value})
    assert expected.token_ids != plain
    assert_same(model, start(model, max_new_tokens=24, **{rule: value}).result(), expected)


def test_sampling_follows_its_seed_and_its_top_k(model):
    first, again, other = (start(model, temperature=5, top_k=5, seed=seed).result() for seed in (1, 1, 2))
    assert first.token_ids == again.token_ids != other.token_ids
    ranks = (first.raw_logits > first.raw_logits[range(8), first.token_ids][:, None]).sum(axis=1)
    assert 0 < ranks.max() < 5


def test_injected_embeddings_replace_the_prompt_s_own(model, reference):
    need(model, Capability.INJECT_TEXT_ROWS)
    question, images = QUESTIONS[0], [tiny.picture()]
    own = model.generate(question, images, max_new_tokens=1, logits=True)  # It fills any cache.
    tensors = reference.embed(question, images)
    tensors["inputs_embeds"] = tensors["inputs_embeds"][::-1]
    reply, expected = (
        side.generate(question, images, inputs_embeds=tensors, max_new_tokens=4, logits=True)
        for side in (model, reference)
    )
    assert np.abs(own.raw_logits[0] - expected.raw_logits[0]).max() > 1
    assert_same(model, reply, expected)


def test_forced_tokens_are_decoded_as_the_reference_decodes_them(model, reference):
    need(model, Capability.FORCED_TOKENS)
    wants = {"forced_tokens": (40, 2, 41, 42)}
    reply = start(model, wants=wants, eos_token_ids=[2]).result()
    assert reply.token_ids == [40, 2, 41, 42]
    assert_close(model, reply.raw_logits, expect(reference, wants=wants).raw_logits)


@pytest.mark.parametrize(("capability", "field"), [(Capability.PROMPT_LOGITS, "logits"), (Capability.TAPS, "taps")])
def test_prompt_positions_are_shown_or_refused(model, reference, capability, field):
    wants = {"logit_positions": (0, 5, 20), "taps": field == "taps"}
    if capability not in model.pipeline.language.capabilities:
        with pytest.raises(UserError, match="does not offer"):
            start(model, wants=wants)
        return
    ours, theirs = (start(side, wants=wants, max_new_tokens=1) for side in (model, reference))
    ours.result()
    theirs.result()
    assert_close(model, getattr(ours.tokens.prefill, field), getattr(theirs.tokens.prefill, field))


def test_a_constraint_decides_what_may_come(model):
    need(model, Capability.CONSTRAINT)

    class Counting:
        next_token = 50

        def allowed(self):
            return np.arange(model.description.decoder.vocab_size) == self.next_token

        def advance(self, token_id):
            self.next_token = token_id + 1

    assert start(model, wants={"constraint": Counting()}, max_new_tokens=3).result().token_ids == [50, 51, 52]
