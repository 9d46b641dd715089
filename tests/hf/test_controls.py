from dataclasses import replace

import numpy as np
import pytest

from llava_trt.backends.hf.plain import plain_generate
from llava_trt.backends.hf.resizers import with_torchvision
from llava_trt.prompt.conversation import Conversation, Message
from tests.support import tiny
from tests.support.plain import question

PICTURES = (tiny.picture(1), tiny.picture(2, (30, 70)))
ASKED = question("what is this", *PICTURES)


@pytest.mark.parametrize(
    ("name", "options", "conversation"),
    [
        *((name, {}, question("what") if name == "text" else ASKED) for name in tiny.TRANSFORMERS_RECIPES),
        ("idefics3", {"tiling": False}, ASKED),
        ("llava", {}, replace(ASKED, raw=True)),
        ("llava", {}, question("is <image> like <image>", *PICTURES)),
        ("llava", {}, Conversation((*ASKED.messages, Message("assistant", ("it is",))), continue_final=True)),
    ],
)
def test_plain_generate_gives_the_staged_reply(reference, name, options, conversation):
    pipeline = reference(name, **options)
    greedy = pipeline.sampling.override(max_new_tokens=3, temperature=0)
    staged = pipeline.stream(conversation, greedy, raw_logits=True).result()

    plain = plain_generate(pipeline, conversation, 3)

    assert plain.prompt_ids == pipeline.prepare(conversation)[0].token_ids
    assert list(plain.token_ids) == staged.token_ids
    np.testing.assert_allclose(plain.logits, staged.raw_logits, atol=1e-4)


def test_there_is_no_plain_reply_for_a_choice_that_transformers_lacks(reference):
    pipeline = reference("idefics3")
    padding = replace(pipeline, preprocess=replace(pipeline.preprocess, square="pad"))
    assert plain_generate(padding, ASKED, 1) is None


@pytest.mark.parametrize("name", [name for name in tiny.TRANSFORMERS_RECIPES if name != "text"])
def test_torchvision_gives_the_pixels_of_a_stock_processor(reference, checkpoints, name):
    import transformers

    pipeline = with_torchvision(reference(name))
    image = pipeline.image(ASKED.images[1])
    stock = transformers.AutoImageProcessor.from_pretrained(checkpoints(name), backend="torchvision")

    pixels = pipeline.preprocess(image)

    assert type(pipeline.preprocess.image_processor) is type(stock)
    assert pixels.layout == reference(name).preprocess(image).layout
    np.testing.assert_array_equal(pixels.values.ravel(), stock([image], return_tensors="np")["pixel_values"].ravel())
    assert with_torchvision(pipeline) is None
    assert with_torchvision(reference("text")) is None
