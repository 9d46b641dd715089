"""The llama.cpp plug-in on a tiny LLaVA, where every fault is cheap to plant."""

import os
import signal
from contextlib import closing

import pytest
import torch
from transformers.models.clip.modeling_clip import CLIPVisionEmbeddings

import llava_trt
from llava_trt_llama_cpp.subject import LlamaCpp
from tests.peers.tiny_gguf import write_gguf
from tests.support.tiny import llava, picture

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("bindings")]


@pytest.fixture(autouse=True)
def class_token_last(monkeypatch):
    """llama.cpp puts CLIP's class token after the patches. With that in the reference too, healthy files agree."""

    def forward(self, pixel_values, **_):
        patches = self.patch_embedding(pixel_values.to(self.class_embedding.dtype)).flatten(2).transpose(1, 2)
        return (
            torch.cat([patches, self.class_embedding.expand(len(patches), 1, -1)], 1) + self.position_embedding.weight
        )

    right = CLIPVisionEmbeddings.forward
    monkeypatch.setattr(CLIPVisionEmbeddings, "forward", forward)
    return right


@pytest.fixture
def files(checkpoints, tmp_path):
    return lambda *change, **fields: write_gguf(checkpoints("llava"), tmp_path, *change, **fields)


@pytest.fixture
def diagnose(checkpoints, tmp_path):
    def run(model, mmproj, prompt="What is this?", **options):
        asked = {"prompt": prompt, "images": [picture(size=(32, 32))], "max_new_tokens": 6}
        options |= {"reference": checkpoints("llava"), "traces": tmp_path / "traces"}  # They hold the patched tower.
        return llava_trt.diagnose(model, mmproj=mmproj, threads=1, **asked, **options)

    return run


def blamed(result):
    """stb_image ignores EXIF rotation and transparency, which every diagnosis finds."""
    causes = {cause["stage"]: cause for cause in result["causes"]}
    assert "EXIF" in causes.pop("image")["evidence"]
    return causes


def scaled(part):
    return lambda name, values: values * 1.5 if name == part else values


def test_it_keeps_the_contract(files, models):
    with closing(LlamaCpp(*files(), threads=1)) as subject:
        assert llava_trt.check_subject(subject, models("llava", "hf")) == []


def test_llama_cpp_s_misplaced_class_token_is_found(files, diagnose, class_token_last, monkeypatch):
    monkeypatch.setattr(CLIPVisionEmbeddings, "forward", class_token_last)
    assert list(blamed(diagnose(*files()))) == ["vision"]


def test_healthy_files_agree_from_the_pixels_on(files, diagnose):
    result = diagnose(*files())
    assert not blamed(result)
    assert {stage for stage, status in result["stages"].items() if status not in ("agrees", "absent")} == {"image"}


def test_a_prompt_longer_than_one_piece_of_the_batch(tmp_path):
    folder = llava(tmp_path / "long", decoder={"max_position_embeddings": 1024})
    model, mmproj = write_gguf(folder, tmp_path, scaled("blk.2.ffn_down.weight"))
    asked = {"prompt": "the cat " * 300, "images": [picture(size=(32, 32))], "max_new_tokens": 4}
    causes = blamed(llava_trt.diagnose(model, mmproj=mmproj, reference=folder, threads=1, **asked))
    assert list(causes) == ["language"]
    assert "in layer 2" in causes["language"]["evidence"]


@pytest.mark.parametrize(
    ("change", "fields", "stage", "words"),
    [
        (scaled("blk.1.ffn_down.weight"), {}, "language", "in layer 1"),
        (scaled("v.blk.1.ffn_down.weight"), {}, "vision", "in layer 1"),
        (scaled("token_embd.weight"), {}, "language", "token embeddings"),
        (scaled(None), {"vision_image_mean": [0.5] * 3}, "preprocess", "pixel tensors differ"),
        (scaled(None), {"add_bos_token": False}, "prompt", "<s>"),
    ],
)
def test_a_planted_fault_is_the_one_cause(files, diagnose, change, fields, stage, words):
    causes = blamed(diagnose(*files(change, **fields)))
    assert list(causes) == [stage]
    assert words in causes[stage]["evidence"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"clip_projector_type": "gemma3"}, "is 'gemma3'.*llama-server"),
        ({"chat_template": None}, "no chat template"),
        ({"chat_template": "{{ messages[0].content + '!' }}"}, "refuses the messages"),
        ({"chat_template": "USER:"}, "does not write <image>"),
        ({"block_count": 4}, r"cannot load .*blk\.3"),
    ],
)
def test_files_that_cannot_be_diagnosed_are_refused(files, diagnose, fields, message):
    with pytest.raises(llava_trt.UserError, match=message):
        diagnose(*files(**fields))


def test_swapped_and_cut_files_are_refused(files, diagnose):
    model, mmproj = files()
    with pytest.raises(llava_trt.UserError, match=r"cannot load .*mmproj"):
        diagnose(mmproj, model)
    with pytest.raises(llava_trt.UserError, match="holds no vision projector"):
        diagnose(model, model)
    for path in (mmproj, model):
        path.write_bytes(path.read_bytes()[:-20_000])
        with pytest.raises(llava_trt.UserError, match=f"cannot load .*{path.name}"):
            diagnose(model, mmproj)


def test_a_crash_midway_is_an_error_and_no_finding(files, models):
    class Crashing(LlamaCpp):
        def show(self, point, query):
            if point == "decoder_layers":
                os.kill(self._worker._process.pid, signal.SIGSEGV)
            return super().show(point, query)

    with closing(Crashing(*files(), threads=1)) as subject, pytest.raises(llava_trt.UserError, match="signal 11"):
        llava_trt.diagnose(subject, prompt="What?", reference=models("llava", "hf"), max_new_tokens=2)
