"""A user's ONNX file as the vision stage, and a user's function as tower and projector."""

import shutil

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper

import llava_trt
from llava_trt.cluster.placement import order_model
from llava_trt.errors import UserError
from llava_trt.stages import holds_projector
from tests.support import tiny
from tests.vision_engine.support import QUESTION, assert_same_answer


@pytest.fixture
def load(checkpoints):
    return lambda name, engine, backend="hf", **options: llava_trt.load(
        checkpoints(name), backend=backend, threads=1, vision_engine=engine, **options
    )


@pytest.mark.parametrize(
    ("name", "backend", "options"),
    [
        ("llava", "hf", {}),
        ("llava", "onnx", {"projector": False}),
        ("idefics3", "onnx", {"batch": 3, "names": ("x", "y")}),
        ("idefics3", "hf", {"projector": False}),
        ("llava-next", "hf", {}),
        ("llava-next", "onnx", {}),
    ],
)
def test_an_export_answers_as_the_plain_model(load, exports, models, name, backend, options):
    with load(name, exports(name, **options), backend) as model:
        assert holds_projector(model.pipeline.vision) == options.get("projector", True)
        assert model.settings.vision_dtype == "float32"
        assert_same_answer(model, models(name, "hf"))
    with pytest.raises(UserError, match="closed"):
        model.pipeline.vision(np.ones((1, 3, 32, 32), np.float32))


def test_the_dtype_is_the_engines_and_can_be_declared_only_where_it_does_not_show(load, exports, models):
    half = exports("llava", dtype="float16")
    model = load("llava", half)
    assert model.settings.vision_dtype == "float16"
    assert_same_answer(model, models("llava", "hf"), tolerance=0.05)
    with pytest.raises(UserError, match="is in float16, so --vision-dtype float32 cannot apply"):
        load("llava", half, vision_dtype="float32")
    assert load("llava", exports("llava"), "onnx", vision_dtype="bfloat16").settings.vision_dtype == "bfloat16"


def test_the_fingerprint_follows_the_content_of_external_weights(load, exports, models, tmp_path):
    first = tmp_path / "first"
    first.mkdir()
    onnx.save(onnx.load(exports("llava")), first / "v.onnx", save_as_external_data=True, location="v.data")
    second = shutil.copytree(first, tmp_path / "second")
    model = load("llava", first / "v.onnx")
    assert_same_answer(model, models("llava", "hf"))
    assert load("llava", second / "v.onnx").fingerprint == model.fingerprint != models("llava", "hf").fingerprint
    (second / "v.data").write_bytes(bytes(4) + (first / "v.data").read_bytes()[4:])
    assert load("llava", second / "v.onnx").fingerprint != model.fingerprint
    (second / "v.data").unlink()
    with pytest.raises(UserError, match=r"v\.data, which is missing"):
        load("llava", second / "v.onnx")


@pytest.mark.parametrize("projector", [True, False])
def test_a_kept_class_token_loads_and_is_refused_on_use(load, exports, projector):
    model = load("llava", exports("llava", projector=projector, keep_class_token=True))
    assert model.pipeline.vision(np.ones((2, 3, 32, 32), np.float32)).shape == (2, 17, 64 if projector else 32)
    with pytest.raises(UserError, match=r"vision\.onnx gave \[1, 17, .*Drop the class token"):
        model.generate(*QUESTION)


def test_the_commands_take_it_and_name_a_wrong_row_count(cli, checkpoints, exports, tmp_path):
    from llava_trt.cli.demo_pictures import QUESTIONS_FILE, write_pictures

    write_pictures(tmp_path)
    (tmp_path / "cat.png").write_bytes(tiny.picture())
    flags = [checkpoints("llava"), "--backend", "hf", "--vision-engine", exports("llava", keep_class_token=True)]
    for command in (
        ["generate", *flags, "--image", tmp_path / "cat.png", "--prompt", "hi"],
        ["eval", *flags, "--data", tmp_path / QUESTIONS_FILE, "-o", tmp_path / "run"],
        ["serve", *flags, "--port", "0"],
    ):
        outcome = cli(*command)
        assert outcome.status in (2, 3), outcome
        assert "Drop the class token" in outcome.err


def test_a_cluster_is_told_the_whole_path(checkpoints, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert (
        order_model(checkpoints("llava"), {"vision_engine": "v.onnx"}).options["vision_engine"] == tmp_path / "v.onnx"
    )


def graph(folder, inputs, outputs):
    """A graph that declares these tensors, and whose outputs are ones."""
    kinds = {name: TensorProto.BOOL if "mask" in name else TensorProto.FLOAT for name in inputs | outputs}
    ones = {name: onnx.numpy_helper.from_array(np.ones(shape, np.float32)) for name, shape in outputs.items()}
    nodes = [helper.make_node("Constant", [], [name], value=value) for name, value in ones.items()]
    sides = ([helper.make_tensor_value_info(n, kinds[n], s) for n, s in side.items()] for side in (inputs, outputs))
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(
        helper.make_model(helper.make_graph(nodes, "g", *sides), opset_imports=opsets, ir_version=8), folder / "g.onnx"
    )
    return folder / "g.onnx"


PIXELS = {"x": ["n", 3, 32, 32]}


@pytest.mark.parametrize(
    ("inputs", "outputs", "fused"),
    [
        (PIXELS, {"pooled": [1, 32], "all": [1, 17, 32], "patches": [1, 16, 32]}, False),
        (PIXELS, {"flat": [16, 64]}, True),
        ({"x": ["b", "n", 3, 32, 32], "mask": ["b", "n", 32, 32]}, {"y": [1, 16, 64]}, True),
    ],
)
def test_the_tensors_are_found_by_their_shapes(load, tmp_path, inputs, outputs, fused):
    vision = load("llava", graph(tmp_path, inputs, outputs)).pipeline.vision
    assert (vision.holds_projector, vision(np.ones((2, 3, 32, 32))).shape) == (fused, (2, 16, 64 if fused else 32))


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        (PIXELS, {"a": [1, 16, 32], "b": [1, 16, 64]}, r"several outputs.*'a' float32 \[1, 16, 32\]; 'b' float32"),
        (PIXELS, {"y": [1, 16, 48]}, r"gives neither.*'y' float32 \[1, 16, 48\]"),
        ({"x": ["n", 3, 64, 64]}, {"y": [1, 16, 64]}, r"\[tiles, 3, 32, 32\].*'x' float32 \[any, 3, 64, 64\]"),
        (PIXELS | {"sizes": ["n", 2]}, {"y": [1, 16, 64]}, "as its one input.*'sizes'"),
    ],
)
def test_an_ambiguous_or_foreign_engine_has_its_tensors_listed(load, tmp_path, inputs, outputs, message):
    with pytest.raises(UserError, match=message):
        load("llava", graph(tmp_path, inputs, outputs))


def test_a_tower_as_wide_as_the_decoder_is_not_guessed_at(tmp_path):
    checkpoint = tiny.llava(tmp_path / "wide", vision={"hidden_size": 64})
    with pytest.raises(UserError, match="may or may not hold the projector"):
        llava_trt.load(checkpoint, backend="hf", vision_engine=graph(tmp_path, PIXELS, {"y": [1, 16, 64]}))


def test_what_cannot_apply_is_refused(load, exports, tmp_path):
    (tmp_path / "text.onnx").write_text("not a model")
    for name, engine, options, message in [
        ("llava", tmp_path / "absent.onnx", {}, "missing or empty"),
        ("llava", tmp_path, {}, "holds none of"),
        ("llava", tmp_path / "text.onnx", {}, "not an ONNX file"),
        ("llava", exports("llava"), {"vision_weights": "int8"}, "--vision-weights quantises our tower"),
        ("llava", exports("llava"), {"trtllm_python": "python"}, "does not support --trtllm-python"),
        ("text", exports("llava"), {}, "no vision stage"),
    ]:
        with pytest.raises(UserError, match=message):
            load(name, engine, **options)


@pytest.mark.parametrize(("name", "flat"), [("idefics3", True), ("llava-next", False)])
def test_a_function_replaces_tower_and_projector(load, exports, models, name, flat):
    options = {"batch": 3, "names": ("x", "y")} if name == "idefics3" else {}
    engine, plain = load(name, exports(name, **options)).pipeline.vision, models(name, "hf")
    model = plain.replace(
        image_embeds=lambda pixels: (
            engine(pixels).reshape(-1, 64) if flat else torch.tensor(engine(pixels), requires_grad=True)
        )
    )
    assert holds_projector(model.pipeline.vision)
    assert_same_answer(model, plain)
    with pytest.raises(UserError, match="image_embeds gave"):
        plain.replace(image_embeds=lambda pixels: engine(pixels)[:, 1:]).generate(*QUESTION)
    with pytest.raises(UserError, match="Give it, or them"):
        plain.replace(image_embeds=engine, projector=engine)
    with pytest.raises(UserError, match="holds its projector"):
        model.replace(vision=plain.pipeline.vision)
