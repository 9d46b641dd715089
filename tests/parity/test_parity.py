import pytest
import transformers

import llava_trt
from eval.accuracy.parity import MAX_MEAN_KL, Plain, compare
from tests.server.support import image, serving, text_of
from tests.support import tiny
from tests.support.shared_data import ROOT, SMOLVLM, sample_questions, shared


def assert_parity(result):
    assert result.same_tokens
    assert len(result.kl) == 32
    assert result.kl.mean() < MAX_MEAN_KL


@pytest.fixture(scope="module")
def smolvlm():
    # A short limit keeps the self-check's longest request short.
    with llava_trt.load(SMOLVLM, backend="onnx", tiling=False, max_seq_len=320, threads=1) as model:
        yield model


@pytest.mark.real_model
def test_smolvlm_gives_the_tokens_of_transformers(smolvlm):
    from llava_trt.cli.demo_pictures import PICTURES

    question, picture = sample_questions()[0] if ROOT.exists() else (PICTURES[-1].question, PICTURES[-1].png())
    assert smolvlm.manifest.self_check.status == "passed"
    assert_parity(compare(Plain(SMOLVLM), smolvlm, question, [picture]))


@pytest.mark.real_model
def test_smolvlm_names_a_colour_when_served(smolvlm):
    asked = (image(b"P6 8 8 255 " + b"\xff\x00\x00" * 64), "What colour is this image?")
    with serving(smolvlm) as server:
        assert "red" in text_of(server.chat(*asked, max_tokens=12)).lower()
        assert text_of(server.chat(*asked, guided_choice=[" Blue", " Red", " Green"])) == " Red"


@pytest.fixture(scope="module")
def real_processor(tmp_path_factory):
    """A small random LLaVA on LLaVA-1.5's tokenizer and processor: in transformers, and as an engine."""
    folder = tiny.llava(
        tmp_path_factory.mktemp("llava-1.5"),
        processor=transformers.AutoProcessor.from_pretrained(shared("configs/llava-1.5-7b-hf")),
        vision={"image_size": 336, "patch_size": 14},
        decoder={"max_position_embeddings": 768},
    )
    with llava_trt.load(folder, backend="onnx", threads=1) as model:
        yield Plain(folder), model


@pytest.mark.parametrize("question", ["What is unusual about this picture?", "这张图片里有什么？请用中文详细回答。"])
def test_a_llava_with_the_real_processor_gives_the_tokens_of_transformers(real_processor, question):
    assert_parity(compare(*real_processor, question, [tiny.picture(3, (500, 375), "JPEG")]))


def test_other_weights_are_not_taken_for_parity(checkpoints, models):
    result = compare(Plain(checkpoints("llava")), models("llava", weights="int4"), "what", [tiny.picture()])
    assert not result.same_tokens
    assert result.kl.mean() > MAX_MEAN_KL
