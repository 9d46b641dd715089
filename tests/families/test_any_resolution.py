import io

import numpy as np
import pytest
import torch
from PIL import Image

import llava_trt
from eval.accuracy.parity import Plain
from llava_trt.checkpoint.description import AnyResolution
from llava_trt.vision.any_resolution import best_grid, join_tiles, row_count
from llava_trt.vision.pixels import TileLayout
from tests.families.support import NEW_TOKENS, PICTURES, QUESTION, assert_same, observe
from tests.support import tiny, tiny_original

NAMES = ["llava-next", "llava-onevision"]
PROMPTS = [*([picture] for picture in PICTURES), [tiny.picture(9, (97, 64))], PICTURES[1:4], [PICTURES[1]] * 2]


def assert_equals_plain_transformers(folder, models):
    plain = Plain(folder)
    for pictures in PROMPTS:
        inputs = plain.inputs(QUESTION, *pictures)
        tiles = inputs["pixel_values"].flatten(0, 1)
        reply = plain.generate(inputs, max_new_tokens=NEW_TOKENS)[0]
        with torch.no_grad():
            embeds = plain.model(**inputs, output_hidden_states=True).hidden_states[0][0]
        placeholder, token_ids = plain.model.config.image_token_id, inputs["input_ids"][0].tolist()
        pairs = zip([None, *token_ids], token_ids, strict=False)
        collapsed = [-200 if this == placeholder else this for last, this in pairs if not last == this == placeholder]
        for model in models:
            assert_same(observe(model, *pictures), (tiles[tiles.flatten(1).any(1)], collapsed, embeds, reply))


@pytest.mark.parametrize("name", NAMES)
def test_one_image_or_several_equal_plain_transformers(checkpoints, models, name):
    assert_equals_plain_transformers(checkpoints(name), [models(name), models(name, "hf")])


@pytest.mark.parametrize(
    "settings",
    [
        {"image_aspect_ratio": "anyres", "image_grid_pinpoints": [[32, 64], [64, 32], [96, 32]]},
        {"image_aspect_ratio": "anyres_max_2", "image_grid_pinpoints": "(1x1),...,(3x3)", "tower": "siglip"},
    ],
)
def test_an_original_checkpoint_equals_its_conversion(tmp_path, settings):
    folder = tiny_original.whole(tmp_path / "original", mm_patch_merge_type="spatial_unpad", **settings).folder
    with llava_trt.load(folder, threads=1) as engine, llava_trt.load(folder, backend="hf") as reference:
        assert_equals_plain_transformers(llava_trt.convert(folder, tmp_path / "converted"), [engine, reference])
        # LLaVA lists widths first.
        assert engine.pipeline.preprocess(Image.new("RGB", (96, 32))).layout == TileLayout(96, 32, 1, 3)


@pytest.mark.parametrize("name", NAMES)
def test_no_tiling_gives_one_tile_and_a_newline(models, name):
    engine, reference = (observe(models(name, backend, tiling=False), PICTURES[1]) for backend in ("onnx", "hf"))
    assert len(engine[0]) == 1
    assert len(engine[2]) == len(engine[1]) - 1 + 17
    assert_same(engine, reference)


@pytest.mark.parametrize("name", NAMES)
def test_rows_are_joined_as_transformers_does_at_real_size(models, name):
    """A tower of 24 patches a side and the usual grids, where rounding decides how much padding goes."""
    import transformers
    from transformers.image_processing_utils import select_best_resolution

    onevision, random = name == "llava-onevision", np.random.default_rng(0)
    config = transformers.LlavaOnevisionConfig() if onevision else transformers.LlavaNextConfig()
    tile, pinpoints = config.vision_config.image_size, config.image_grid_pinpoints
    with torch.device("meta"):
        config.text_config.num_hidden_layers = config.vision_config.num_hidden_layers = 1
        pack = transformers.AutoModel.from_config(config).pack_image_features
    grids = [(height // tile, width // tile) for height, width in pinpoints]
    geometry = AnyResolution(tile=tile, grids=grids, shrink_to_tiles=9 if onevision else None)
    vision = models(name).description.vision
    vision = vision.model_copy(
        update={
            "tower": vision.tower.model_copy(update={"image_size": tile, "patch_size": 14}),
            "preprocessing": vision.preprocessing.model_copy(update={"geometry": geometry}),
        }
    )
    newline = np.array([7, 8], np.float32)
    for width, height in [(500, 375), (294, 147), (3000, 1), (2, 2900), *random.integers(1, 2600, (150, 2)).tolist()]:
        layout = TileLayout(width, height, *best_grid(geometry, (width, height)))
        assert [layout.rows * tile, layout.columns * tile] == list(select_best_resolution((height, width), pinpoints))
        tiles = random.standard_normal((1 + layout.rows * layout.columns, vision.rows_per_tile, 2), np.float32)
        own = {} if onevision else {"vision_feature_select_strategy": "default"}
        expected = pack([torch.tensor(tiles)], [(height, width)], image_newline=torch.tensor(newline), **own)[0][0]
        np.testing.assert_allclose(join_tiles(vision, newline, tiles, layout), expected, atol=1e-4)
        assert row_count(vision, layout) == len(expected)


def test_the_default_length_holds_the_largest_image(models):
    description = models("llava-onevision").description
    geometry = AnyResolution(tile=384, grids=[(6, 6)], shrink_to_tiles=9)
    vision = description.vision.model_copy(
        update={
            "tower": description.vision.tower.model_copy(update={"image_size": 384, "patch_size": 14}),
            "preprocessing": description.vision.preprocessing.model_copy(update={"geometry": geometry}),
        }
    )
    decoder = description.decoder.model_copy(update={"max_positions": 32768})
    length = description.model_copy(update={"vision": vision, "decoder": decoder}).default_max_seq_len
    assert max(row_count(vision, TileLayout(2304, height, 6, 6)) for height in range(1, 2305)) + 512 < length <= 10240


@pytest.mark.parametrize("name", [*NAMES, "idefics3"])
@pytest.mark.parametrize("aspect", ["pad", "crop"])
def test_aspect_squares_an_image_before_it_is_tiled(checkpoints, models, name, aspect):
    from llava_trt.checkpoint.reader import read_checkpoint
    from llava_trt.checkpoint.source import locate
    from llava_trt.options import CheckpointOptions
    from llava_trt.vision.preprocess import preprocess

    image = Image.open(io.BytesIO(PICTURES[1]))
    square = image.crop((29, 0, 60, 31))
    if aspect == "pad":
        square = Image.new("RGB", (90, 90), (127, 127, 127) if name == "idefics3" else (122, 116, 104))
        square.paste(image, (0, 29))
    expected = models(name, "hf").pipeline.preprocess(square)
    vision = read_checkpoint(locate(checkpoints(name), options=CheckpointOptions(aspect=aspect))).description.vision
    for pixels in (
        models(name, "hf", aspect=aspect).pipeline.preprocess(image),
        preprocess(vision.preprocessing, True, image),
    ):
        assert pixels.layout == expected.layout
        np.testing.assert_allclose(pixels.values, expected.values, atol=1e-6)
