import numpy as np

from tests.support import tiny

# Wide enough for the families that cut tiles to cut several.
QUESTION = ("describe this image", [tiny.picture(1, size=(90, 40))])


def assert_same_answer(model, plain, tolerance=1e-4):
    ours, theirs = (each.embed(*QUESTION)["inputs_embeds"] for each in (model, plain))
    np.testing.assert_allclose(ours, theirs, atol=tolerance)
    if tolerance <= 1e-4:  # A random model's next token can turn on 16-bit rounding.
        replies = [each.generate(*QUESTION, max_new_tokens=6).token_ids for each in (model, plain)]
        assert replies[0] == replies[1]
