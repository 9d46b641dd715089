import json
import shutil
from functools import partial

import numpy as np
import pytest
import sentencepiece
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import llava_trt
from llava_trt.backends.hf.load import wrap_model
from llava_trt.backends.hf.pretrained import load_model, load_processor
from llava_trt.checkpoint.source import locate
from llava_trt.errors import UserError
from llava_trt.options import LoadOptions
from llava_trt.prompt.conversation import Conversation, Message
from llava_trt.prompt.prompter import TemplatePrompter
from llava_trt.vision.pixels import ImageFile, TileLayout
from llava_trt.vision.preprocess import preprocess
from tests.families.support import (
    PICTURES,
    VICUNA,
    assert_same,
    by_the_recipe,
    canonical_ids,
    edit_json,
    observe,
    side_by_side,
)
from tests.support import tiny_original
from tests.support.plain import question, read
from tests.support.shared_data import shared
from tests.support.tiers import quick_only
from tests.support.tiny_original import whole

pytestmark = pytest.mark.usefixtures("no_hub")
QWEN = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\n<image>\n{}<|im_end|>\n"
CASES = {
    "llama": (whole, VICUNA),
    "held-tower-bfloat16": (partial(whole, held=True, dtype="bfloat16", mm_projector_type="mlp3x_gelu"), VICUNA),
    "mistral-crop": (
        partial(whole, decoder="mistral", image_aspect_ratio="square", mm_vision_select_feature="cls_patch"),
        "[INST] <image>\n{} [/INST]",
    ),
    "qwen2-siglip": (
        partial(whole, decoder="qwen2", tower="siglip", safetensors=True, dtype="float16", mm_projector_type="linear"),
        QWEN + "<|im_start|>assistant\n",
    ),
    "lora": (tiny_original.lora, VICUNA),
    "projector-only": (tiny_original.projector_only, VICUNA),
    "open-clip-quick-gelu": (partial(whole, tower="open-clip"), VICUNA),
    "open-clip-gelu-held": (partial(whole, tower="open-clip-gelu", held=True, mm_vision_select_layer=1), VICUNA),
}


@pytest.fixture
def folder(checkpoints, tmp_path):
    return shutil.copytree(checkpoints("original"), tmp_path / "copy")


@pytest.mark.parametrize("case", quick_only(CASES, ["llama", "qwen2-siglip", "lora", "open-clip-gelu-held"]))
def test_the_engine_the_reference_and_the_conversion_follow_the_recipe(case, tmp_path):
    make, frame = CASES[case]
    saved = make(tmp_path / "original")
    expected = [by_the_recipe(saved, picture, frame) for picture in PICTURES]
    loads = [(saved.folder, "onnx"), (saved.folder, "hf")]
    if saved.config["mm_projector_type"] != "mlp3x_gelu":
        loads.append((llava_trt.convert(saved.folder, tmp_path / "converted"), "hf"))
    for folder, backend in loads:
        with llava_trt.load(folder, backend=backend, threads=1) as model:
            for picture, results in zip(PICTURES, expected, strict=True):
                assert_same(observe(model, picture), results)


def raw(text):
    first, *rest = text.split("<image>")
    parts = (first, *(part for side in rest for part in (ImageFile(b""), side)))
    return Conversation((Message("user", parts),), raw=True), [TileLayout(1, 1)] * len(rest)


def prompters(folder):
    checkpoint = read(folder)
    reference = wrap_model(load_model(checkpoint), load_processor(checkpoint), checkpoint.description, LoadOptions())
    return TemplatePrompter(checkpoint.tokenizer, checkpoint.description), reference.prompt


@pytest.mark.parametrize("legacy", [False, True])
def test_each_side_of_an_image_is_tokenised_as_sentencepiece_does_it(folder, tmp_path, legacy):
    edit_json(folder / "tokenizer_config.json", legacy=legacy)
    encode = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model")).encode
    texts = ["the<image>cat", "A:  <image> what", "<image>\nthe <image>\n猫", "cat <image>", "a<image> <image>  b"]
    for prompter in (*prompters(folder), *prompters(llava_trt.convert(folder, tmp_path / "converted"))):
        for text in texts:
            assert canonical_ids(prompter(*raw(text))) == [1, *side_by_side(encode, text)], text
        after_a_reply = prompter(*raw("a</s>USER<image>")).token_ids[1 + len(encode("a")) :]
        assert (list(after_a_reply[1 : 1 + len(encode("USER"))]) == encode("USER")) == legacy


def test_the_real_tokenizer_gives_the_published_ids(tmp_path, monkeypatch):
    monkeypatch.setattr(tiny_original, "VOCAB_SIZE", 32000)
    monkeypatch.setattr(
        tiny_original, "sentencepiece_model", shared("configs/llava-1.5-7b-hf/tokenizer.model").read_bytes
    )
    folder = whole(tmp_path / "original").folder
    encode = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model")).encode
    awkward = "USER:  <image> x  y\n\ndef f():\n        return  1.50  # 请直接回答 🙂 "
    converted = llava_trt.convert(folder, tmp_path / "converted")
    for prompter in (*prompters(folder), *prompters(converted)):
        token_ids = canonical_ids(prompter(*raw("USER: <image>\nWhat")))
        assert token_ids == [1, 3148, 1001, 29901, 29871, -200, 29871, 13, 5618]
        assert canonical_ids(prompter(*raw(awkward))) == [1, *side_by_side(encode, awkward)]
    config = json.loads((converted / "config.json").read_text())
    assert (config["image_token_index"], config["text_config"]["vocab_size"]) == (32000, 32064)


def test_the_real_config_is_understood(folder):
    from llava_trt.checkpoint.reader import describe_checkpoint

    real = json.loads(shared("configs/llava-v1.5-7b-original/config.json").read_text())
    tiny_original.write_json(folder / "config.json", real | {"mm_vision_tower": "tower"})
    decoder = describe_checkpoint(locate(folder))[1].decoder
    assert (decoder.layers, decoder.hidden_size, decoder.vocab_size, decoder.norm_eps) == (32, 4096, 32000, 1e-5)


def test_the_padding_is_the_published_colour(models):
    image = Image.new("RGB", (64, 8))
    settings = models("original").description.vision.preprocessing
    for pixels in (models("original", "hf").pipeline.preprocess(image), preprocess(settings, True, image)):
        corner = (pixels.values[0, :, 0, 0] * settings.std + settings.mean) * 255
        np.testing.assert_allclose(corner, (122, 116, 104), atol=1e-3)


def test_image_fences_are_added_as_llava_adds_them(folder, monkeypatch):
    monkeypatch.setattr(tiny_original, "sentencepiece_model", (folder / "tokenizer.model").read_bytes)
    size = tiny_original.VOCAB_SIZE
    monkeypatch.setattr(tiny_original, "VOCAB_SIZE", size + 3)
    for prompter in prompters(whole(folder, mm_use_im_start_end=True, mm_use_im_patch_token=True).folder):
        token_ids = canonical_ids(prompter(question("what", b""), [TileLayout(1, 1)]))
        assert token_ids[token_ids.index(-200) - 1 :][:3] == [size + 1, -200, size + 2]


def test_a_tower_without_its_unused_last_block_converts(tmp_path):
    saved = whole(tmp_path / "original", tower="siglip", held=True, safetensors=True)
    file = saved.folder / "model.safetensors"
    save_file({name: values for name, values in load_file(file).items() if "encoder.layers.2." not in name}, file)
    with llava_trt.load(llava_trt.convert(saved.folder, tmp_path / "converted"), backend="hf") as model:
        assert_same(observe(model, PICTURES[1]), by_the_recipe(saved, PICTURES[1]))


@pytest.mark.parametrize(("key", "value"), [("ls_init_value", 0.1), ("timm_model_name", "vit"), ("layers", [1] * 4)])
def test_an_open_clip_tower_that_is_no_plain_vit_is_refused(checkpoints, tmp_path, key, value):
    file = shutil.copytree(checkpoints("original-open-clip"), tmp_path / "copy") / "tower" / "open_clip_config.json"
    config = json.loads(file.read_text())["model_cfg"]
    edit_json(file, model_cfg=config | {"vision_cfg": config["vision_cfg"] | {key: value}})
    with pytest.raises(UserError, match=key):
        read(tmp_path / "copy")


def test_an_open_clip_architecture_takes_its_weights_from_a_file(checkpoints, tmp_path, monkeypatch):
    import open_clip

    folder = shutil.copytree(checkpoints("original-open-clip"), tmp_path / "copy")
    before, settings = read(folder), json.loads((folder / "tower" / "open_clip_config.json").read_text())
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "ViT-tiny", settings["model_cfg"])
    tensors = torch.load(folder / "tower" / "open_clip_pytorch_model.bin")
    torch.save({"epoch": 3, "state_dict": {f"module.{name}": tensors[name] for name in tensors}}, folder / "epoch_3.pt")
    edit_json(folder / "config.json", mm_vision_tower="open_clip_hub:ViT-tiny", vision_tower_pretrained="epoch_3.pt")
    after = read(folder)
    assert after.description.vision.tower == before.description.vision.tower
    assert all(np.array_equal(after.weights[name], before.weights[name]) for name in before.weights)


def test_the_hub_is_asked_only_for_what_is_needed(checkpoints, tmp_path, monkeypatch):
    asked = {}

    def download(repository, allow_patterns, **_):
        asked[repository] = allow_patterns
        return {"some/lora": lora, "some/base": lora / "base", "some/tower": lora / "tower"}[repository]

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    lora = shutil.copytree(checkpoints("original-lora"), tmp_path / "lora")
    save_file(torch.load(lora / "adapter_model.bin"), lora / "adapter_model.safetensors")
    edit_json(lora / "adapter_config.json", base_model_name_or_path="some/base")
    edit_json(lora / "config.json", mm_vision_tower="some/tower")
    assert locate("some/lora").base == lora / "base"
    assert "*non_lora_trainables.bin" in asked["some/lora"]
    assert "*.safetensors" in asked["some/tower"]
    locate(whole(tmp_path / "held", held=True, mm_vision_tower="some/tower").folder)
    assert not {"*.safetensors", "*.bin"} & set(asked["some/tower"])


def test_a_build_that_cannot_fit_is_refused_before_it_starts(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("llava_trt.memory.available_memory", lambda: 1000)
    with pytest.raises(UserError, match="This build needs"):
        llava_trt.build(folder, tmp_path / "engine", backend="onnx")
    assert not (tmp_path / "engine").exists()
    with pytest.raises(UserError, match="--weights int8"):
        llava_trt.load(folder, backend="hf")


def test_a_typed_unknown_token_is_no_image(models):
    texts = [observe(models("original", backend), PICTURES[0], text="a<unk>") for backend in ("onnx", "hf")]
    assert 0 in texts[0][1]
    assert_same(*texts)


def test_a_held_tower_needs_only_the_settings_of_its_folder(tmp_path):
    saved = whole(tmp_path, held=True)
    before = locate(tmp_path).identity
    (tmp_path / "tower" / "model.safetensors").unlink()
    assert locate(tmp_path).identity == before
    assert np.array_equal(read(tmp_path).weights["tower.pre_norm.bias"], saved.tower.pre_layrnorm.bias.detach())


def test_a_projector_file_beside_a_whole_model_is_not_loaded(folder):
    before = read(folder).weights["projector.0.bias"]
    torch.save({"model.mm_projector.0.bias": torch.zeros(64)}, folder / "mm_projector.bin")
    assert np.array_equal(read(folder).weights["projector.0.bias"], before)


class MakesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_code_in_a_checkpoint_is_never_run(folder, tmp_path):
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for name in ("config.json", "tower/config.json"):
        edit_json(folder / name, auto_map={"AutoConfig": "custom.Config", "AutoTokenizer": ["custom.Words", None]})
    read(folder)
    torch.save({"lm_head.weight": MakesAFile(tmp_path / "ran")}, folder / "pytorch_model-00001-of-00002.bin")
    with pytest.raises(UserError, match="never run"):
        read(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"architectures": ["LlavaMptForCausalLM"]}, "LlavaMpt.*LlavaLlama.*LlavaMistral.*LlavaQwen"),
        ({"mm_projector_type": "pooler"}, "mm_projector_type"),
        ({"mm_projector_type": "mlp3x_gelu"}, "lacks the weight projector.2"),
        ({"mm_projector_type": "mlp1x_gelu"}, "mm_projector_type"),
        ({"image_aspect_ratio": "highres"}, "image_aspect_ratio"),
        ({"image_aspect_ratio": "anyres"}, "mm_patch_merge_type"),
        ({"mm_resampler_type": "perceiver"}, "mm_resampler_type"),
        ({"mm_vision_tower": "openai/clip-vit-large-patch14-336"}, "--vision-tower"),
        ({"mm_vision_tower": "/data/someone/clip"}, "--vision-tower"),
        ({"mm_vision_tower": "open_clip_hub:ViT-B-32", "vision_tower_pretrained": "x"}, "vision_tower_pretrained"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(folder, changes, named):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(UserError, match=named):
        read(folder)


@pytest.mark.parametrize("name", ["pytorch_model-00002-of-00002.bin", "tokenizer.model", "tower/model.safetensors"])
@pytest.mark.parametrize("damage", ["truncated", "deleted"])
def test_a_damaged_file_gives_one_line(folder, name, damage):
    content = (folder / name).read_bytes()
    (folder / name).unlink()
    if damage == "truncated":
        (folder / name).write_bytes(content[: len(content) // 2])
    with pytest.raises(UserError) as caught:
        read(folder)
    assert "\n" not in str(caught.value)
