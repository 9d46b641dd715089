import threading

import numpy as np
import pytest

import llava_trt
from llava_trt.language.request import Capability
from llava_trt.multiple_choice.local import shrink_prefix_cache
from llava_trt.requests.benchmarks.data import load_questions
from llava_trt.requests.benchmarks.prompts import to_conversation
from tests.multiple_choice.files import question_rows, read_lines, save, without


class Watched:
    """A language stage that passes requests on, and keeps their streams."""

    def __init__(self, language, capabilities=None):
        self.language, self.streams, self.most_open = language, [], 0
        self.limits, self.failure = language.limits, None
        self.capabilities = language.capabilities if capabilities is None else capabilities

    def submit(self, request):
        request.check(self.limits, self.capabilities)
        self.streams.append(self.language.submit(request))
        self.most_open = max(self.most_open, sum(not stream.closed for stream in self.streams))
        return self.streams[-1]


@pytest.mark.parametrize("name", ["llava", "idefics3"])
def test_onnx_and_hf_give_the_same_run(cli, models, data, tmp_path, name):
    for backend in ("onnx", "hf"):
        llava_trt.evaluate(models(name, backend, tiling=False), data, tmp_path / backend, max_new_tokens=3, limit=2)
    ours, theirs = read_lines(tmp_path / "onnx"), read_lines(tmp_path / "hf")
    assert len(ours) == 8
    for one, other in zip(ours, theirs, strict=True):
        assert (one["prediction"], one["prompt_tokens"]) == (other["prediction"], other["prompt_tokens"])
        assert one["logprobs"] == pytest.approx(other["logprobs"], abs=1e-3)
    assert cli("compare", tmp_path / "onnx", tmp_path / "hf", "--min-agreement", 100).status == 0


def test_each_row_gets_the_reply_and_the_probabilities_that_it_would_alone(models, data, tmp_path):
    model = models("llava")
    llava_trt.evaluate(model, data, tmp_path / "run", max_new_tokens=1, prompt_style="vlmevalkit")
    rows = [row for question in load_questions(data) for row in question.rows]
    letter_b = [model.tokenizer.token_to_id(token) for token in ("B", "ĠB")]
    for row, line in zip(rows, read_lines(tmp_path / "run"), strict=True):
        sampling = model.pipeline.sampling.override(max_new_tokens=1)
        alone = model.pipeline.stream(to_conversation(row, "vlmevalkit"), sampling, raw_logits=True, bypass_cache=True)
        reply = alone.result()
        weights = np.exp(reply.raw_logits[0].astype(np.float64))
        assert line["prediction"] == reply.text
        assert line["logprobs"]["B"] == pytest.approx(np.log(weights[letter_b].sum() / weights.sum()), abs=1e-3)


def test_images_are_encoded_once_and_ahead_prefixes_are_reused_and_requests_batched(models, tmp_path):
    rows = question_rows(6)
    rows[5]["image"] = rows[0]["image"]
    model, threads, tiles = models("llava"), [], []
    language, stages = Watched(model.pipeline.language), model.pipeline
    watched = model.replace(
        image=lambda file: threads.append(threading.current_thread()) or stages.image(file),
        vision=lambda pixels: tiles.append(len(pixels)) or stages.vision(pixels),
        language=language,
    )
    llava_trt.evaluate(watched, save(tmp_path / "q.tsv", rows), max_new_tokens=2, prompt_style="lmms-eval")
    assert (tiles, len(threads), threading.current_thread() in threads) == ([1] * 5, 5, False)
    image_tokens = model.description.vision.rows_per_tile
    assert sum(stream.prefill.cached_tokens > image_tokens for stream in language.streams) >= 24 - 5
    assert language.most_open == language.limits.max_batch_size


def test_without_raw_logits_there_is_no_second_score(models, data):
    model = models("llava")
    language = Watched(model.pipeline.language, frozenset(Capability) - {Capability.RAW_LOGITS})
    result = llava_trt.evaluate(model.replace(language=language), data, max_new_tokens=1, limit=1)
    assert (result["failed"], result["by_logprobs"]) == (0, None)


def test_a_prompt_that_is_too_long_fails_its_row_alone(models, tmp_path):
    rows = question_rows(2)
    rows[0]["question"] = "x" * 5000
    result = llava_trt.evaluate(models("llava"), save(tmp_path / "q.tsv", rows), max_new_tokens=1)
    assert (result["failed"], result["rows"]) == (1, 8)


def test_the_command_follows_the_family_and_refuses_another_engine(cli, checkpoints, data, tmp_path):
    flags = ["--data", data, "-o", tmp_path / "run", "--max-new-tokens", 1, "--limit", 1, "--backend", "onnx"]
    outcome = cli("eval", checkpoints("idefics3"), *flags, "--no-tiling")
    assert (outcome.status, "smolvlm prompt" in outcome.err, "By letter probabilities" in outcome.out) == (
        0,
        True,
        True,
    )
    assert "tiling false, not true" in cli("eval", checkpoints("idefics3"), *flags).err
    assert "only when the model is a server" in cli("eval", checkpoints("idefics3"), *flags, "--retries", 1).err


def test_a_text_model_takes_only_questions_without_images(models, data, tmp_path):
    with pytest.raises(llava_trt.UserError, match="reads text only"):
        llava_trt.evaluate(models("text"), data)
    text_only = save(tmp_path / "text.tsv", without(question_rows(1), "image"))
    assert llava_trt.evaluate(models("text"), text_only, max_new_tokens=1)["failed"] == 0


def test_the_prefix_cache_shrinks_to_one_prompt(checkpoints):
    with llava_trt.load(checkpoints("llava"), backend="onnx", threads=1) as model:
        shrink_prefix_cache(model)
        language, decoder = model.pipeline.language, model.description.decoder
        kv_width = decoder.kv_heads * decoder.head_dim
        assert language.cache.max_bytes == language.limits.max_seq_len * decoder.layers * kv_width * 8


def test_load_options_are_refused_for_a_loaded_model(models, data):
    with pytest.raises(llava_trt.UserError, match="already loaded"):
        llava_trt.evaluate(models("llava"), data, tiling=False)
