"""Each dialect must show what the model behind it computes."""

import copy
from contextlib import contextmanager, suppress

import numpy as np
import pytest

from llava_trt.client.chat import RequestFailed
from llava_trt.client.completion import IMAGE, PromptIds
from llava_trt.client.dialects import Unsupported, dialect_of
from llava_trt.client.dialects.image_runs import expanded, text_around_images
from llava_trt.client.options import ServerOptions
from llava_trt.client.server import Server
from llava_trt.numerics.metrics import log_softmax
from llava_trt.prompt.conversation import Conversation, Message
from llava_trt.vision.pixels import ImageFile
from tests.server.support import serving
from tests.stand_ins.servers import stand_in_server
from tests.stand_ins.servers.sglang import LLAVA, QWEN
from tests.support.tiny import picture

PICTURE = ImageFile(picture(1))
QUESTION = Conversation((Message("user", (PICTURE, "what is this")),))
TEXT = Conversation((Message("user", ("what is a cat",)),))
EVERYTHING = {"input_ids", "output_ids", "prompt_odds"}, {"input_ids", "inputs_embeds"}


@contextmanager
def speaking(kind, model, **options):
    if kind == "own":
        with serving(model, allow_prompt_embeds=options.get("embeds", True)) as running, Server(running.url) as server:
            yield dialect_of(server)
    else:
        with stand_in_server(kind, model, **options) as url, Server(url) as server:
            yield dialect_of(server)


class Truth:
    def __init__(self, model, conversation):
        self.prompt, self.embeds = model.pipeline.prepare(conversation)
        rows = {at for span in self.prompt.image_spans for at in range(*span)}
        self.ids = [IMAGE if at in rows else token for at, token in enumerate(self.prompt.token_ids)]
        sampling = model.pipeline.sampling.override(temperature=0, max_new_tokens=3)
        stream = model.pipeline.stream(conversation, sampling, raw_logits=True, logit_positions=(len(self.ids) - 2,))
        self.reply, self.last_but_one = stream.result(), log_softmax(stream.tokens.prefill.logits[0])

    def check(self, completion, top=20):
        assert (completion.text, completion.prompt_tokens) == (self.reply.text, len(self.ids))
        assert completion.output_ids in (None, tuple(self.reply.token_ids))
        for position, logits in zip(completion.positions, self.reply.raw_logits, strict=True):
            values = log_softmax(logits)
            assert position.chosen.logprob == pytest.approx(values.max(), abs=1e-4)
            _check_top(position.top[:top], values, top)

    def check_prompt(self, completion):
        assert (completion.prompt.token_ids, completion.prompt.hidden_rows) == (self.prompt.token_ids, 0)
        assert completion.output_ids == tuple(position.chosen.id for position in completion.positions)
        odds = completion.prompt_odds[len(self.ids) - 2]
        _check_top(odds, self.last_but_one, 20)
        assert odds[0].id == self.last_but_one.argmax()


def _check_top(tokens, values, count):
    assert [token.logprob for token in tokens] == pytest.approx(np.sort(values)[::-1][:count], abs=1e-4)
    assert all(token.id is None or values[token.id] == pytest.approx(token.logprob, abs=1e-4) for token in tokens)


@pytest.mark.parametrize(
    ("kind", "name", "family"),
    [
        ("own", "llava-trt serve", "idefics3"),
        ("vllm", "vLLM", "llava"),
        ("vllm", "vLLM", "idefics3"),
    ],
)
def test_tokens_and_embeddings_go_in_and_come_out(models, kind, name, family):
    model = models(family)
    with speaking(kind, model) as dialect:
        assert (dialect.name, (dialect.shows, dialect.takes), dialect.hints) == (name, EVERYTHING, {})
        for conversation in (QUESTION, TEXT):
            truth = Truth(model, conversation)
            for completion in (
                dialect.chat(conversation, 3, True),
                dialect.from_ids(truth.ids, conversation.images, 3, True),
            ):
                truth.check(completion)
                truth.check_prompt(completion)
            truth.check(injected := dialect.from_embeds(truth.embeds, truth.ids, 3))
            assert (injected.prompt, dialect.chat(conversation, 1).prompt_odds) == (None, {})
        other = [*Truth(model, QUESTION).ids, 101]
        assert dialect.from_ids(other, [PICTURE], 1).prompt.token_ids[-1] == 101


@pytest.mark.parametrize("architecture", [LLAVA, QWEN])
def test_sglang_shows_and_takes_tokens(models, architecture):
    model = models("llava")
    with speaking("sglang", model, architecture=architecture) as dialect:
        assert (dialect.shows, dialect.takes, dialect.dtype) == (EVERYTHING[0], {"input_ids"}, "float32")
        for conversation in (QUESTION, TEXT):
            truth = Truth(model, conversation)
            for completion in (
                dialect.chat(conversation, 3, True),
                dialect.from_ids(truth.ids, conversation.images, 3, True),
            ):
                truth.check(completion)
                truth.check_prompt(completion)


def test_sglang_outlives_an_id_beyond_its_vocabulary(models):
    with speaking("sglang", models("llava")) as dialect:
        with pytest.raises(RequestFailed, match="logit_bias"):
            dialect.from_ids([101, 10**5], [], 1)
        assert dialect.from_ids([101, 102], [], 1).prompt_tokens == 2


def test_placeholders_are_expanded_only_where_each_one_s_share_is_known():
    assert expanded([1, 9, 2, 9], 9, 2, 6) == PromptIds((1, 9, 9, 2, 9, 9))
    assert expanded([1, 9, 2, 9], 9, 1, 6) == PromptIds((1, 9, 9, 9, 2, 9))
    assert expanded([1, 9, 2, 9], 9, 2, 7) == PromptIds((1, 2), hidden_rows=5)


@pytest.mark.parametrize(
    ("kind", "flag"),
    [("own", "--allow-prompt-embeds"), ("vllm", "--enable-prompt-embeds")],
)
def test_embeddings_that_are_off_name_their_flag(models, kind, flag):
    with speaking(kind, models("llava"), embeds=False) as dialect:
        assert (dialect.takes, list(dialect.hints)) == ({"input_ids"}, ["takes inputs_embeds"])
        assert dialect.dtype == (None if kind == "vllm" else "float32")
        with pytest.raises(Unsupported, match=flag):
            dialect.from_embeds(np.zeros((2, 8), np.float32), [1, 2], 1)


def test_servers_that_offer_less(models):
    model = models("llava")
    image, text = Truth(model, QUESTION), Truth(model, TEXT)
    with speaking("openai", model) as plain:
        image.check(completion := plain.chat(QUESTION, 3))
        assert (plain.shows, plain.takes, completion.prompt, completion.output_ids) == (set(), set(), None, None)
        with pytest.raises(Unsupported, match="takes no token ids"):
            plain.from_ids(text.ids, [], 1)
        with pytest.raises(Unsupported, match="over the prompt"):
            plain.chat(TEXT, 1, prompt_odds=True)
    with speaking("vllm", model, images_with_ids=False, max_top_logprobs=5) as vllm:
        text.check(vllm.from_ids(text.ids, [], 3, prompt_odds=True), top=5)
        with pytest.raises(Unsupported, match="--enable-scale-out"):
            vllm.from_ids(image.ids, [PICTURE], 1)


@pytest.mark.parametrize(
    ("ids", "markups", "expected"),
    [
        ([1, 2, IMAGE, IMAGE, 3], [[]], [[1, 2], [3]]),
        ([1, 7, 8, IMAGE, 7, 3], [[9, 7, 8, 7]], [[1], [3]]),
        ([1, 7, 5, IMAGE, 9, 7, 8, IMAGE, 7, 7], [[7, 5, 9, 7, 8, 7]], [[1], [7]]),
        ([7, 8, IMAGE, 7, 7, 8, IMAGE, 7], [[7, 8, 7]] * 2, [[], [], []]),
    ],
)
def test_the_tokens_that_a_server_adds_are_left_out(ids, markups, expected):
    assert text_around_images(ids, markups) == expected


def test_tiles_that_cannot_be_told_apart_by_image_are_refused():
    with pytest.raises(Unsupported, match="3 runs of image rows for 2"):
        text_around_images([IMAGE, 1, IMAGE, 1, IMAGE], [[], []])


def damaged(value):
    """Copies of a reply with one part replaced by something else. Of a list, only the first and last items."""
    yield from (None, "\ud800", -1, 10**400, [[]], {"a": {}})
    keys = {0, len(value) - 1} if isinstance(value, list) and value else value if isinstance(value, dict) else ()
    for key in keys:
        for part in damaged(value[key]):
            changed = copy.copy(value)
            changed[key] = part
            yield changed


def check_damaged_replies(server, use):
    """Run `use` with each reply that it gets damaged in each way. Returns how many runs there were."""
    replies, send = [], server._request
    server._request = lambda *arguments, **named: replies.append(send(*arguments, **named)) or replies[-1]
    use()
    runs = 0
    for number, reply in enumerate(replies):
        for bad in damaged(reply):
            script, runs = iter([*replies[:number], bad, *replies[number + 1 :]]), runs + 1
            server._request = lambda *_, script=script, **__: next(script, None)
            with suppress(RequestFailed, Unsupported):
                completion = use()
                (completion.text + completion.finish_reason).encode()
    return runs


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_a_malformed_reply_gives_no_traceback(models, kind):
    model, tiny = models("llava"), Conversation((Message("user", (PICTURE,)),))
    with stand_in_server(kind, model, max_top_logprobs=1) as url, Server(url, ServerOptions(retries=0)) as server:
        dialect, ids = dialect_of(server), Truth(model, tiny).ids
        uses = [
            lambda: dialect.chat(tiny, 1, True),
            lambda: dialect.from_ids(ids, [PICTURE], 1, True),
            lambda: dialect.from_ids([101, 102], [], 1, True),
        ]
        send = server._request
        for use in uses:
            server._request = send
            use()
            assert check_damaged_replies(server, use) > 50
