from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch
import transformers

from llava_trt.graphs.files import graph_path
from llava_trt.graphs.quantize import Scheme, quantize, round_trip, scheme_for
from llava_trt.language.scheduler import Scheduler
from llava_trt.numerics.metrics import tensor_error
from tests.graphs.portable_runner import PortableRunner
from tests.support import tiny
from tests.support.engines import random_ids, read, text_request, unchecked_pipeline


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters}}


SCALED = {"factor": 4.0, "original_max_position_embeddings": 128}
VARIANTS = {
    "llama": {},
    "one head per key": {"num_key_value_heads": 4},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "own head_dim, gelu, tied": {"head_dim": 32, "hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": True},
    "mistral window": {"model_type": "mistral", "sliding_window": 7},
    "qwen2, window in late layers": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 20,
        "max_window_layers": 1,
    },
    "linear rope": rope("linear", factor=3.0),
    "dynamic rope": rope("dynamic", factor=3.0),
    "llama3 rope": rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SCALED),
    "yarn": rope("yarn", **SCALED),
    "yarn, tuned": rope("yarn", beta_fast=8.0, beta_slow=2.0, truncate=False, mscale=1.0, mscale_all_dim=0.5, **SCALED),
}


def expected_logits(model, token_ids):
    with torch.no_grad():
        return model(torch.tensor([token_ids])).logits[0].numpy()


def every_logit(language, pipeline, prompts, new_tokens):
    """Each prompt's token ids with its reply, and the logits at every position, from one mixed batch."""
    requests = [
        text_request(pipeline, ids, count, raw_logits=True, logit_positions=tuple(range(len(ids) - 1)))
        for ids, count in zip(prompts, new_tokens, strict=True)
    ]
    for ids, stream in zip(prompts, [language.submit(request) for request in requests], strict=True):
        steps = list(stream)
        rows = [*([] if stream.prefill.logits is None else stream.prefill.logits), *(s.raw_logits for s in steps)]
        yield [*ids, *(step.token_id for step in steps[:-1])], np.stack(rows)


@pytest.mark.parametrize("variant", VARIANTS)
def test_both_dialects_give_transformers_logits_through_chunks_batches_and_slot_reuse(variant, tmp_path):
    folder = tiny.text(tmp_path / "model", **VARIANTS[variant])
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder)
    pipeline = unchecked_pipeline(folder, tmp_path / "engine", max_batch_size=3)
    session = onnxruntime.InferenceSession(graph_path(tmp_path / "engine", "decoder", "portable"))
    portable = Scheduler(PortableRunner(session.run, read(folder).description.decoder), pipeline.embed, 0)
    prompts = [random_ids(length, seed=length) for length in (40, 1, 300, 17, 5)]
    for language in (pipeline.language, portable):
        for token_ids, logits in every_logit(language, pipeline, prompts, [3, 30, 9, 2, 12]):
            np.testing.assert_allclose(logits, expected_logits(reference, token_ids), atol=3e-4)


@pytest.mark.parametrize(("weights", "tolerance"), [(None, 1e-4), ("int16", 1e-2)])
def test_taps_are_each_layers_output(weights, tolerance, checkpoints, tmp_path):
    reference = transformers.AutoModelForCausalLM.from_pretrained(checkpoints("text"))
    outputs = []
    for layer in reference.model.layers:
        layer.register_forward_hook(lambda _module, _inputs, output: outputs.append(output[0].numpy()))
    token_ids, positions = random_ids(300), (0, 100, 270)
    expected_logits(reference, token_ids)
    pipeline = unchecked_pipeline(checkpoints("text"), tmp_path, weights=weights)
    stream = pipeline.language.submit(text_request(pipeline, token_ids, logit_positions=positions, taps=True))
    next(stream)
    np.testing.assert_allclose(stream.prefill.taps, np.stack(outputs)[:, positions], atol=tolerance)


@pytest.mark.parametrize("variant", [*VARIANTS][:7])
def test_the_kernels_give_transformers_logits_through_chunks_batches_and_the_prefix_cache(variant, tmp_path):
    folder = tiny.text(tmp_path / "model", **VARIANTS[variant])
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder)
    pipeline = unchecked_pipeline(folder, tmp_path / "engine", weights="int16", max_batch_size=3)
    prompts = [random_ids(length, seed) for seed, length in enumerate((300, 1, 17, 40, 33))]
    for token_ids, logits in every_logit(pipeline.language, pipeline, prompts, [4, 20, 2, 9, 5]):
        assert tensor_error(expected_logits(reference, token_ids), logits).worst_row_error < 5e-3
    request = partial(text_request, pipeline, prompts[0][:277] + prompts[2], raw_logits=True)
    list(pipeline.language.submit(text_request(pipeline, prompts[0])))
    warm, cold = (pipeline.language.submit(request(bypass_cache=bypass)) for bypass in (False, True))
    np.testing.assert_array_equal(*([step.raw_logits for step in stream] for stream in (warm, cold)))
    assert warm.prefill.cached_tokens > 250


@pytest.mark.parametrize("kind", ["int8", "int8-per-channel", "int4"])
def test_a_quantised_decoder_multiplies_by_the_dequantised_weights(kind, tmp_path):
    folder = tiny.text(tmp_path / "model", intermediate_size=80, attention_bias=True)  # 80 is not whole blocks.
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for name, module in reference.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = torch.from_numpy(
                round_trip(module.weight.detach().numpy(), scheme_for(name, module.in_features, kind))
            )
    pipeline = unchecked_pipeline(folder, tmp_path / "engine", weights=kind)
    [(token_ids, logits)] = every_logit(pipeline.language, pipeline, [random_ids(30)], [8])
    expected = expected_logits(reference, token_ids)
    assert np.linalg.norm(logits - expected) / np.linalg.norm(expected) < 0.03  # Activations are rounded too.
    assert not graph_path(tmp_path / "engine", "decoder", "portable").exists()


@pytest.mark.parametrize(
    ("scheme", "limit"), [(Scheme(8, 32, False), 0.006), (Scheme(8, 64, True), 0.0065), (Scheme(4, 32, False), 0.081)]
)
def test_rounding_error_on_normal_weights(scheme, limit):
    """Plain symmetric rounding to four bits is off by 0.086."""
    weight = np.random.default_rng(0).normal(size=(3000, 192)).astype(np.float32)
    weight[0] = 0
    rounded = round_trip(weight, scheme)
    assert limit / 2 < np.linalg.norm(rounded - weight) / np.linalg.norm(weight) < limit
    assert not rounded[0].any()


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("scheme", [Scheme(8, 64, True), Scheme(4, 32, False)])
def test_a_weight_that_is_not_finite_shows_in_its_scale(scheme, value):
    weight = np.ones((2, 64), np.float16)
    weight[1, 0] = value
    assert np.isfinite(quantize(weight, scheme).scales[:, 0]).tolist() == [True, False]
