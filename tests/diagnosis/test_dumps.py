"""A folder of dumped tensors as the subject."""

import json
import os
import re
import shutil
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import llava_trt
from eval.planted.bugs import BUGS
from eval.planted.engine import Engine
from llava_trt.diagnosis.subjects.dump_files import read_request, read_tensor
from tests.docs.test_docs import ROOT, blocks
from tests.support import tiny
from tests.support.dumps import REQUESTS, save, write_dump

PAGE = ROOT / "docs/dumps.md"
ONE = {"one": REQUESTS["one"]}
BEFORE_LOGITS = ("pixel_values", "input_ids", "image_embeds", "inputs_embeds")


@pytest.fixture(scope="module")
def diagnose(models):
    def run(dump, name="llava", dtype="float32", **options):
        return llava_trt.diagnose(dump, reference=models(name, "hf", dtype="float32"), dtype=dtype, **options)

    return run


@pytest.fixture(scope="module")
def healthy(checkpoints, tmp_path_factory):
    return write_dump(tmp_path_factory.mktemp("dump"), Engine(checkpoints("llava")), ONE)


@pytest.fixture
def folder(healthy, tmp_path):
    """The one request of a healthy dump, to be changed."""
    return shutil.copytree(healthy, tmp_path / "dump") / "one"


def spans(result):
    return [" ".join(cause["stages"]) for cause in result["causes"]]


def planted(checkpoint, title, **parameters):
    BUGS[title].plant(engine := Engine(checkpoint), **parameters)
    return engine


def edit(path, change):
    np.save(path, change(np.load(path)))


def test_a_healthy_dump_matches_from_the_command_line(cli, checkpoints, tmp_path):
    dump = write_dump(tmp_path / "dump", Engine(checkpoints("llava")))
    (dump / "photos").mkdir()
    np.save(dump / "one/attention_mask.npy", np.ones(3))
    arguments = ("diagnose", dump, "--dtype", "float32", "-o", tmp_path / "report")
    outcome = cli(*arguments, "--reference", checkpoints("llava"), "--json")

    assert (outcome.status, outcome.json["verdict"], outcome.json["rows"]) == (0, "match", 3)
    agreeing = {stage for stage, status in outcome.json["stages"].items() if status == "agrees"}
    assert agreeing >= {"preprocess", "prompt", "vision", "projector", "splice", "prefill", "decode", "sampling"}
    assert any("attention_mask.npy" in gap for gap in outcome.json["not_checked"])
    assert "Name that with --reference" in cli(*arguments).err
    assert "--prompt cannot apply" in cli(*arguments, "--reference", checkpoints("llava"), "--prompt", "hi").err


@pytest.mark.parametrize(
    ("name", "dtype", "suffix"), [("llava", "float16", ".npy"), ("idefics3", "bfloat16", ".safetensors")]
)
def test_a_healthy_dump_in_16_bits_matches(diagnose, checkpoints, tmp_path, name, dtype, suffix):
    result = diagnose(write_dump(tmp_path, Engine(checkpoints(name), dtype), suffix=suffix), name, dtype)
    assert result["verdict"] == "match", result["summary"]


@pytest.mark.parametrize("name", ["idefics3", "llava-next"])
def test_the_manuals_python_dumps_what_stock_transformers_gives(diagnose, checkpoints, tmp_path, name):
    """So the pixels are torchvision's, images are padded to one size, and the prompt comes before the reply."""
    (code,), scope = blocks(PAGE, "python"), {}
    exec(code, scope)
    prompt, pictures = REQUESTS["two"]
    files = [tmp_path / f"{number}.png" for number in range(2)]
    for file, picture in zip(files, pictures, strict=True):
        file.write_bytes(picture)
    content = [*({"type": "image", "image": Image.open(file)} for file in files), {"type": "text", "text": prompt}]
    inputs = transformers.AutoProcessor.from_pretrained(checkpoints(name), backend="pil").apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained(checkpoints(name))
    output = model.generate(**inputs, max_new_tokens=4, output_logits=True, return_dict_in_generate=True)
    tensors = {"pixel_values": inputs["pixel_values"], "input_ids": inputs["input_ids"]}
    scope["dump"](
        tmp_path / "dump/a", prompt, files, **tensors, logits=torch.stack(output.logits), output_ids=output.sequences
    )
    result = diagnose(tmp_path / "dump", name)
    assert result["verdict"] == "match", result["summary"]


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_the_manuals_cpp_writes_files_that_are_read(tmp_path):
    function, calls = blocks(PAGE, "cpp")
    values = "std::vector<int> input_ids{1, 2, 3}, output_ids{4, 5}; std::vector<float> logits{0, 1, 2, 3, 4, 5.5};"
    (tmp_path / "a.cpp").write_text(f"{function}int main() {{ {values} size_t vocabulary_size = 3;\n{calls}}}")
    (folder := tmp_path / "dump/cat").mkdir(parents=True)
    (folder / "cat.jpg").write_bytes(tiny.picture(format="JPEG"))
    for command in (["g++", "-Wall", "-Werror", "a.cpp"], ["./a.out"]):
        subprocess.run(command, cwd=tmp_path, check=True)
    found = {name: read_tensor(path).tolist() for name, path in read_request(folder, 2**20).files.items()}
    assert found == {"input_ids": [1, 2, 3], "output_ids": [4, 5], "logits": [[0, 1, 2], [3, 4, 5.5]]}


@pytest.mark.parametrize(
    ("name", "title", "parameters", "without", "span"),
    [
        ("llava", "a bilinear resize", {}, (), "image preprocess"),
        ("idefics3", "tiling off", {}, (), "preprocess"),
        ("llava", "a second BOS after the image", {}, (), "prompt"),
        ("llava", "the wrong feature layer", {"layer": -1}, (), "vision projector"),
        ("llava", "the class token kept", {}, (), "vision projector"),
        ("idefics3", "pixel shuffle in another order", {"slip": "unshuffle"}, (), "vision projector"),
        ("llava", "another RoPE base", {"base": 1e6}, (), "language"),
        ("llava", "new tokens' positions are off", {"by": 1}, (), "decode"),
        ("llava", "a hidden repetition penalty", {"penalty": 1.5}, (), "sampling"),
        ("llava", "a bilinear resize", {}, ("pixel_values",), "image preprocess vision projector"),
        ("llava", "a second BOS after the image", {}, ("input_ids",), "prompt splice language"),
        ("llava", "the wrong feature layer", {"layer": -1}, ("image_embeds",), "vision projector splice"),
        (
            "llava",
            "two BOS tokens",
            {},
            BEFORE_LOGITS,
            "image preprocess prompt vision projector splice language prefill decode",
        ),
    ],
)
def test_a_fault_is_blamed_on_its_own_span_alone(
    diagnose, checkpoints, tmp_path, name, title, parameters, without, span
):
    result = diagnose(write_dump(tmp_path, planted(checkpoints(name), title, **parameters), without=without), name)
    assert (result["verdict"], spans(result)) == ("drift", [span]), result["summary"]


def test_a_splice_that_is_off_by_one(diagnose, checkpoints, tmp_path):
    engine = Engine(checkpoints("llava"))
    engine.splice = lambda embeds, places, rows: Engine.splice(engine, embeds, places.roll(1), rows)
    assert spans(diagnose(write_dump(tmp_path, engine, ONE))) == ["splice language"]


def test_every_request_is_checked_with_the_files_that_it_has(diagnose, checkpoints, tmp_path):
    checkpoint = checkpoints("llava")
    write_dump(tmp_path, Engine(checkpoint), {str(number): REQUESTS["one"] for number in (1, 2, 4, 5)})
    write_dump(tmp_path, planted(checkpoint, "a bilinear resize"), {"3": REQUESTS["one"]}, without=["pixel_values"])
    result = diagnose(tmp_path)
    assert (result["flips"], spans(result)) == (0, ["image preprocess vision projector"])
    assert "prompt 3" in result["causes"][0]["evidence"]
    assert "pixel_values in 1 request without that file" in result["not_checked"]


def test_tensorrt_llms_layout_is_read(diagnose, folder):
    ids, reply, logits = (np.load(folder / f"{name}.npy") for name in ("input_ids", "output_ids", "logits"))
    end, placeholder = tiny.tokenizer().convert_tokens_to_ids(["</s>", "<image>"])
    ids[ids == placeholder] = logits.shape[1] + np.arange(16)
    np.save(folder / "input_ids.npy", ids[None].astype(np.int32))
    np.save(folder / "output_ids.npy", np.concatenate([ids, reply])[None, None].astype(np.int32))
    np.save(folder / "logits.npy", logits[None, None])
    edit(folder / "image_embeds.npy", lambda rows: rows[None].astype(np.float16))
    assert diagnose(folder.parent, dtype="float16")["verdict"] == "match"

    np.save(folder / "output_ids.npy", [*reply[:2], end, end, end, end])
    result = diagnose(folder.parent, dtype="float16")
    assert spans(result) == ["sampling"]
    assert "passes an end token" not in result["causes"][0]["evidence"]


def test_what_is_missing_or_broken_never_passes(diagnose, folder):
    edit(folder / "logits.npy", lambda logits: logits * np.nan)
    assert "language" in spans(diagnose(folder))
    (folder / "logits.npy").unlink()
    result = diagnose(folder)
    assert (result["verdict"], result["stages"]["vision"]) == ("inconclusive", "agrees")
    assert "save logits too" in " ".join(result["summary"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "gb18030"])
def test_request_json_as_windows_saves_it(folder, encoding):
    (folder / "my images").mkdir()
    (folder / "0.png").rename(folder / "my images/猫.png")
    parts = [{"type": "image_url", "image_url": {"url": "my images\\猫.png"}}, {"type": "text", "text": "这是什么"}]
    text = json.dumps({"messages": [{"role": "user", "content": parts}]}, ensure_ascii=False, indent=2)
    (folder / "request.json").write_text(text, encoding, newline="\r\n")
    image, words = read_request(folder, 2**20).conversation.messages[0].parts
    assert (image.data, words) == (REQUESTS["one"][1][0], "这是什么")


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("suffix", [".npy", ".pt"])
def test_nothing_is_run(diagnose, folder, suffix):
    (folder / "logits.npy").unlink()
    path, trap = folder / f"logits{suffix}", Touch(folder / "ran")
    torch.save(trap, path) if suffix == ".pt" else np.save(path, np.array([trap]))
    with pytest.raises(llava_trt.UserError, match="Nothing in a dump is ever run"):
        diagnose(folder)
    assert not trap.path.exists()


def request(text):
    return lambda folder: (folder / "request.json").write_text(text)


def edited(name, change):
    return lambda folder: edit(folder / f"{name}.npy", change)


def as_pt(write):
    return lambda folder: ((folder / "logits.npy").unlink(), write(folder / "logits.pt"))


def claiming_two_gib(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("logits/data/0", b"0")
        archive.infolist()[0].file_size = 2**31


def forward_pass_logits(folder):
    (folder / "output_ids.npy").unlink()
    edit(folder / "logits.npy", lambda logits: logits[:1].repeat(len(np.load(folder / "input_ids.npy")), axis=0))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "request.json").unlink(), "request.json is missing"),
        (lambda folder: (folder / "0.png").unlink(), "The image '0.png' is missing"),
        (lambda folder: (folder / "0.png").write_text("words"), "0.png: it is damaged"),
        (lambda folder: [path.unlink() for path in folder.glob("*.npy")], "no tensor to check"),
        (lambda folder: save(folder / "logits.pt", torch.ones(1)), "both logits.npy and logits.pt"),
        (request('{"prompt": "a", "images": ["C:\\photos\\a.png"]}'), "double each backslash"),
        (request('{"prompt": "a", "image": "0.png"}'), "the key 'image'"),
        (request('{"prompt": "a"}'), "pixel_values.npy belongs to an image"),
        (request('{"prompt": 3}'), "request.json: The prompt must be a string"),
        (request("[]"), "either a prompt or messages"),
        (lambda folder: os.truncate(folder / "logits.npy", 200), "logits.npy is damaged"),
        (lambda folder: os.truncate(folder / "logits.npy", 2**31), "2.0 GiB, and the limit is 1 GiB"),
        (as_pt(lambda path: torch.save(torch.ones(1).expand(2**15, 2**15), path)), "4.0 GiB"),
        (as_pt(claiming_two_gib), "2.0 GiB"),
        (as_pt(lambda path: torch.save({"a": torch.ones(1), "b": torch.ones(1)}, path)), "not hold one tensor"),
        (edited("pixel_values", lambda pixels: pixels.transpose(0, 2, 3, 1)), "Give [tiles, 3, height, width]"),
        (edited("image_embeds", lambda rows: rows[:, :32]), "has shape [16, 32]. Give [image rows, 64]"),
        (edited("inputs_embeds", lambda rows: rows[1:]), "as input_ids has"),
        (edited("input_ids", lambda ids: np.stack([ids, ids])), "for one request"),
        (edited("input_ids", lambda ids: ids.astype(np.float32)), "holds float32"),
        (edited("input_ids", lambda ids: np.array([1, 40, -200, 41])), "one id for each image"),
        (edited("output_ids", lambda ids: ids + 1000), "outside the vocabulary"),
        (edited("logits", lambda logits: logits[1:]), "has 5 rows. Give 6"),
        (edited("logits", lambda logits: logits[:, :20]), "has 20 columns"),
        (edited("logits", lambda logits: logits.astype(np.float16)), "or give --dtype float16"),
        (forward_pass_logits, "about as many as the prompt"),
    ],
)
def test_a_bad_dump_gets_a_clear_error(diagnose, folder, spoil, message):
    spoil(folder)
    with pytest.raises(llava_trt.UserError, match=re.escape(message)):
        diagnose(folder.parent)
