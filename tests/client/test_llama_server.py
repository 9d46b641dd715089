"""The checks of llama-server's dialect. Here they run on its recording, and in tests/peers on the real server."""

from difflib import SequenceMatcher

import pytest

from llava_trt.client.chat import RequestFailed
from llava_trt.client.completion import IMAGE
from llava_trt.client.dialects import dialect_of
from llava_trt.client.options import ServerOptions
from llava_trt.client.server import Server
from llava_trt.prompt.conversation import Conversation, Message
from tests.client.test_dialects import check_damaged_replies
from tests.stand_ins.recordings import BROKEN, FIRST, STARTED, TEXT, TWO_IMAGES, recorded, replaying

ROWS = 64
# In SmolVLM's vocabulary.
SPACE, BLANK_LINE, ANSWER, SPACED_ANSWER, FENCE, OVERVIEW = 216, 1116, 21350, 19842, 49189, 49152


def changes(reference, shown):
    """What became of the reference's text tokens, as (tokens removed, tokens added)."""
    text, shown = [token for token in reference if token != IMAGE], list(shown)
    edits = SequenceMatcher(None, text, shown, autojunk=False).get_opcodes()
    return [(text[a:b], shown[c:d]) for kind, a, b, c, d in edits if kind != "equal"]


def check_one_tile_build(url, transformers_ids):
    with Server(url, ServerOptions(retries=0)) as server:
        dialect = dialect_of(server)
        assert (dialect.name, dialect.weights, dialect.dtype) == ("llama-server", None, "float16")
        assert (dialect.shows, dialect.takes) == ({"input_ids", "output_ids"}, {"input_ids"})

        chat = dialect.chat(STARTED, 2)
        assert changes(transformers_ids, chat.prompt.token_ids) == [
            ([], [SPACE, BLANK_LINE]),
            ([SPACED_ANSWER], [ANSWER]),
        ]
        assert (chat.prompt.hidden_rows, chat.prompt_tokens) == (ROWS, len(transformers_ids) + 2)
        assert chat.text == "".join(position.chosen.text for position in chat.positions)
        assert chat.output_ids == tuple(position.top[0].id for position in chat.positions)

        given = dialect.from_ids(transformers_ids, [FIRST], 2)
        assert (changes(transformers_ids, given.prompt.token_ids), given.prompt.hidden_rows) == (
            [([], [BLANK_LINE])],
            ROWS,
        )

        both = dialect.chat(TWO_IMAGES, 1).prompt
        assert (both.hidden_rows, both.token_ids.count(OVERVIEW), both.token_ids.count(FENCE)) == (2 * ROWS, 2, 4)

        text = dialect.chat(TEXT, 4)
        assert (text.prompt.hidden_rows, len(text.prompt.token_ids)) == (0, text.prompt_tokens)
        assert tuple(position.chosen.id for position in text.positions) == text.output_ids
        assert {bool(position.top) for position in text.positions} == {False, True}
        again = dialect.from_ids(text.prompt.token_ids, [], 4)
        assert (again.prompt, again.output_ids, again.text) == (text.prompt, text.output_ids, text.text)

        with pytest.raises(RequestFailed, match="image"):
            dialect.chat(Conversation((Message("user", (BROKEN,)),)), 1)


def test_the_recorded_server_s_prompt_differs_by_three_tokens():
    with replaying("llama-server", log := []) as url:
        check_one_tile_build(url, recorded("llama-server")["facts"]["transformers_ids"])
    # The probe, the ids with an image, the second image alone, and the ids of the text.
    assert log.count("/completion") == 4


@pytest.mark.parametrize("field", ["prompt", "count"])
def test_a_prompt_that_does_not_add_up_is_not_shown(field):
    with replaying("llama-server") as url, Server(url) as server:
        dialect, complete = dialect_of(server), server.complete
        assert dialect.chat(STARTED, 2).prompt

        def altered(*arguments, **fields):
            reply = complete(*arguments, **fields)
            reply["__verbose"]["prompt"] += "!" * (field == "prompt")
            reply["usage"]["prompt_tokens"] += field == "count"
            return reply

        server.complete = altered
        assert dialect.chat(STARTED, 2).prompt is None


def test_a_malformed_reply_gives_no_traceback():
    ids = recorded("llama-server")["facts"]["transformers_ids"]

    def use():
        dialect = dialect_of(server)
        dialect.chat(STARTED, 2)
        return dialect.from_ids(ids, [FIRST], 2)

    with replaying("llama-server") as url, Server(url) as server:
        server.nearest(STARTED)
        assert check_damaged_replies(server, use) > 500
