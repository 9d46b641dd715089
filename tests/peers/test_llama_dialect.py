import numpy as np
import pytest

from llava_trt.client.completion import IMAGE
from llava_trt.client.dialects import dialect_of
from llava_trt.client.server import Server
from llava_trt.numerics.metrics import log_softmax
from tests.client.test_llama_server import ROWS, changes, check_one_tile_build
from tests.peers.conftest import EXACT, ONE_TILE, STOCK, ids_of, llama_server
from tests.stand_ins.recordings import FIRST, STARTED, TEXT, TWO_IMAGES, recording

pytestmark = pytest.mark.peers


def test_the_recording_is_what_the_real_server_answers(reference):
    ids = ids_of(reference, STARTED)
    with llama_server(ONE_TILE) as real, recording("llama-server", real, transformers_ids=ids) as url:
        check_one_tile_build(url, ids)


def test_the_exact_build_and_template_run_transformers_tokens(reference):
    with llama_server(EXACT, exact_prompt=True) as url, Server(url) as server:
        dialect = dialect_of(server)
        for conversation in (TEXT, TWO_IMAGES, STARTED):
            ids = ids_of(reference, conversation)
            for reply in (dialect.chat(conversation, 1), dialect.from_ids(ids, conversation.images, 1)):
                assert (changes(ids, reply.prompt.token_ids), reply.prompt.hidden_rows) == ([], ids.count(IMAGE))
    sampling = reference.sampling.override(max_new_tokens=1)
    expected = log_softmax(reference.stream(STARTED, sampling, raw_logits=True).result().raw_logits[0])
    gaps = [token.logprob - expected[token.id] for token in reply.positions[0].top[:5]]
    print(f"Largest gap among the five likeliest tokens: {np.abs(gaps).max():.3f}")
    assert np.abs(gaps).max() < 0.2


def test_the_stock_build_shows_its_extra_tiles_and_names_its_weights(reference):
    with llama_server(STOCK, "q8_0") as url, Server(url) as server:
        dialect = dialect_of(server)
        given = dialect.from_ids(ids_of(reference, STARTED), [FIRST], 1).prompt
        shown = dialect.chat(STARTED, 1).prompt
    assert (dialect.weights, shown.hidden_rows % ROWS, given.hidden_rows) == ("Q8_0", 0, shown.hidden_rows)
    assert shown.hidden_rows > ROWS
