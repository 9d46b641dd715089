"""trtllm-serve's dialect, against the stand-in for each kind of release."""

from contextlib import contextmanager

import numpy as np
import pytest

from llava_trt.client.dialects import Unsupported, dialect_of
from llava_trt.client.server import Server
from tests.client.test_dialects import PICTURE, QUESTION, TEXT, Truth
from tests.stand_ins.trtllm_library.serve import trtllm_serve

EMBEDS = "--enable_prompt_embeds"


@contextmanager
def speaking(folder, version, *flags, renders=False):
    env = {"STAND_IN_TAKES_FLOAT32": "1", "TRTLLM_ENABLE_RENDER_ENDPOINTS": str(int(renders))}
    with trtllm_serve(folder, *flags, version=version, env=env) as url, Server(url) as server:
        yield dialect_of(server)


@pytest.mark.parametrize(
    ("version", "flags", "takes"),
    [("1.2.1", (), set()), ("1.3.0", (), {"image_embeds"}), ("1.4.0", (EMBEDS,), {"image_embeds"})],
)
def test_it_finds_what_a_release_takes_for_llava_next(checkpoints, models, version, flags, takes):
    """That model does not opt in to whole prompts, whatever the flag says."""
    truth = Truth(models("llava-next", "hf"), TEXT)
    with speaking(checkpoints("llava-next"), version, *flags) as dialect:
        assert (dialect.shows, dialect.takes, dialect.server.concessions) == (set(), {"input_ids", *takes}, [])
        truth.check(dialect.from_ids(truth.ids, [], 3))
        with pytest.raises(Unsupported, match="without images"):
            dialect.from_ids([1, -1], [PICTURE], 1)
        with pytest.raises(Unsupported, match=EMBEDS):
            dialect.from_embeds(truth.embeds, truth.ids, 1)


def test_features_never_meet_the_kv_blocks_of_other_features(checkpoints, models):
    truth = Truth(models("llava-next", "hf"), QUESTION)
    (span,) = truth.prompt.image_spans
    features = truth.embeds[span.start : span.stop]
    with speaking(checkpoints("llava-next"), "1.3.0") as dialect:
        dialect.from_features(QUESTION, [features[::-1].copy()], 3)
        truth.check(dialect.from_features(QUESTION, [features], 3))


def test_a_text_model_shows_its_ids_and_takes_whole_prompts(checkpoints, models):
    truth = Truth(models("text", "hf"), TEXT)
    with speaking(checkpoints("text"), "1.4.0") as plain:
        assert (plain.shows, "inputs_embeds" in plain.takes) == (set(), False)
        assert "TRTLLM_ENABLE_RENDER_ENDPOINTS=1" in plain.hints["shows input_ids"]
    with speaking(checkpoints("text"), "1.4.0", EMBEDS, renders=True) as dialect:
        assert dialect.chat(TEXT, 1).prompt.token_ids == truth.prompt.token_ids
        completion = dialect.from_embeds(truth.embeds, truth.ids, 3)
    # Many of this vocabulary's bytes are spelt alike, so a list of 20 would have lost some.
    lengths = [len(position.top) for position in completion.positions]
    assert (completion.text, min(lengths) < 20, max(lengths) > 1) == (truth.reply.text, True, True)
    for position, logits in zip(completion.positions, truth.reply.raw_logits, strict=True):
        best = np.sort(logits)[::-1][: len(position.top)] - np.logaddexp.reduce(logits)
        assert [token.logprob for token in position.top] == pytest.approx(best, abs=1e-4)
