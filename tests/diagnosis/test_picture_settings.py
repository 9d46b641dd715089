"""What transformers does in one of its own settings is no fault, and the summary says which settings were used."""

import io

import pytest
import transformers
from PIL import Image, ImageOps

import llava_trt
from eval.planted.engine import Engine
from eval.planted.questions import write_questions
from eval.planted.server import serving
from tests.diagnosis.test_no_false_pass import asking
from tests.diagnosis.test_requests import image, jsonl, url
from tests.support import tiny


@pytest.fixture
def diagnose(bench, tmp_path):
    def run(engine, pictures="plain", **options):
        data = write_questions(tmp_path / "questions.tsv", pictures)
        options |= {"dtype": "float32", "limit": 2, "max_new_tokens": 2}
        with serving(engine) as url:
            result = llava_trt.diagnose(url, data, reference=engine.checkpoint, **options)
        return result["verdict"], result["summary"][-1]

    return run


@pytest.fixture
def engine(bench):
    return Engine(bench.checkpoint("llava"))


def test_the_resizer_is_the_engine_s_unless_the_user_chooses(diagnose, engine):
    other = transformers.AutoImageProcessor.from_pretrained(engine.checkpoint, backend="torchvision")
    engine.processor.image_processor = other
    verdict, settings = diagnose(engine)
    assert (verdict, "resizes with torchvision" in settings) == ("match", True)
    verdict, settings = diagnose(engine, resizer="pillow")
    assert (verdict, "resizes with Pillow" in settings) == ("drift", True)


def test_dropping_alpha_is_no_fault(diagnose, engine):
    engine.to_rgb = lambda image: image.convert("RGB")
    verdict, settings = diagnose(engine, "transparent")
    assert (verdict, "drops alpha" in settings) == ("match", True)


@pytest.mark.parametrize(("mode", "format", "verdict"), [("LA", "PNG", "match"), ("RGBA", "WEBP", "inconclusive")])
def test_a_server_that_drops_alpha_still_gets_the_user_s_file(engine, tmp_path, mode, format, verdict):
    def no_webp(image):
        if image.format == "WEBP":
            raise ValueError("WebP is not supported.")
        return image

    engine.upright, engine.to_rgb = (
        lambda image: ImageOps.exif_transpose(no_webp(image)),
        lambda image: image.convert("RGB"),
    )
    picture = Image.open(io.BytesIO(tiny.picture())).convert(mode)
    picture.putalpha(Image.linear_gradient("L").resize(picture.size))
    picture.save(file := io.BytesIO(), format)
    jsonl(
        data := tmp_path / "log.jsonl", [asking(image(url(one)), "a cat") for one in (file.getvalue(), tiny.picture())]
    )
    with serving(engine) as address:
        result = llava_trt.diagnose(address, data, reference=engine.checkpoint, dtype="float32", max_new_tokens=2)
    assert result["verdict"] == verdict, result["summary"]


def test_a_model_with_no_pictures_refuses_a_resizer(bench):
    with pytest.raises(llava_trt.UserError, match="--resizer cannot apply"):
        llava_trt.diagnose(bench.engine(bench.checkpoint("text")), prompt="a cat", resizer="pillow")
