"""Every command on every kind of release, and on the one that is installed where there is a GPU."""

import base64
from contextlib import ExitStack

import pytest

import llava_trt
from eval.planted import quiz
from llava_trt.backends.trtllm.interpreter import PYTHON_VARIABLE
from tests.server.support import serving
from tests.stand_ins.tensorrt import standing_in
from tests.stand_ins.trtllm import REPOSITORY, release
from tests.support import tiny
from tests.trtllm.support import ON_A_GPU, releases, require_gpu

ROUTES = {"1.2.1": "a prompt table", "1.3.0": "a model class of llava-trt's", "1.4.0": "prompt_embeds"}


def test_the_manual_gives_a_source_for_each_row_of_its_table_of_releases():
    page = (REPOSITORY / "docs" / "tensorrt-llm.md").read_text()
    section = page.partition("## Releases")[2].partition("\n## ")[0]
    header, _, *rows = (line.strip("|").split("|") for line in section.splitlines() if line.startswith("|"))
    assert [cell.strip() for cell in header[1:]] == ["1.0 to 1.2", "1.3", "1.4", "source"]
    assert all(cell.strip() for row in rows if "**" not in row[0] for cell in row)
    assert "Nothing on this page has run on a GPU" in page


@pytest.mark.parametrize("version", ROUTES)
def test_doctor_says_what_the_release_can_do(cli, tmp_path_factory, monkeypatch, version):
    monkeypatch.setenv(PYTHON_VARIABLE, str(release(tmp_path_factory, version).python))
    found, text = cli("doctor", "--json").json["tensorrt_llm"], " ".join(cli("doctor").out.split())
    assert (found["version"], "engines" in found["features"]) == (version, version == "1.2.1")
    assert f"takes embeddings through {ROUTES[version]}" in text
    assert ("has no engines" in text) == (version != "1.2.1")


@pytest.mark.parametrize("version", [*releases("1.3.0"), ON_A_GPU])
def test_build_generate_serve_eval_and_diagnose(cli, tmp_path_factory, tmp_path, monkeypatch, version):
    checkpoint = tiny.llava(tmp_path / "llava", decoder={"hidden_size": 256, "num_hidden_layers": 2})
    engine, picture = tmp_path / "engine", tmp_path / "picture.png"
    picture.write_bytes(tiny.picture())
    data = ("--data", quiz.write_questions(tmp_path / "questions.tsv", count=1), "--max-new-tokens", 3, "--json")
    asking = ("--prompt", "what is this", "--image", picture, "--max-new-tokens", 3, "--json")
    on_cpu = ("--backend", "hf", "--device", "cpu")
    with ExitStack() as stack:
        if version is None:
            require_gpu()
        else:
            stack.enter_context(standing_in())
            monkeypatch.setenv("TLLM_WORKER_USE_SINGLE_PROCESS", "1")  # test_language.py has the second process.
            monkeypatch.setenv(PYTHON_VARIABLE, str(release(tmp_path_factory, version).python))
        sizes = ("--max-seq-len", 400, "--max-batch-size", 2)
        built = cli("build", checkpoint, "--backend", "trtllm", *sizes, "-o", engine)
        assert built.status == 0, built.err

        # One worker serves the rest, since each takes seconds to start.
        model = stack.enter_context(llava_trt.load(engine))
        assert model.manifest.self_check.status == "passed"
        expected = cli("generate", checkpoint, *on_cpu, *asking).json["text"]
        assert model.generate("what is this", [picture], max_new_tokens=3).text == expected

        url = f"data:image/png;base64,{base64.b64encode(picture.read_bytes()).decode()}"
        with serving(model) as server:
            content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "what is this"}]
            body = {"messages": [{"role": "user", "content": content}], "max_tokens": 3, "temperature": 0}
            assert server.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"] == expected

        scored = llava_trt.evaluate(model, data[1], tmp_path / "run", max_new_tokens=3)
        wanted = cli("eval", checkpoint, *on_cpu, *data, "-o", tmp_path / "wanted").json
        assert (scored["failed"], scored["accuracy"]) == (0, wanted["accuracy"])

        found = llava_trt.diagnose(model, data[1], max_new_tokens=3)
    assert found["verdict"] in ("match", "noise"), found["summary"]
    pairings = {(one["embeds"], one["language"]): one["kl"] for one in found["injection"]}
    assert (len(pairings), max(pairings.values()) < 1e-3) == (4, True)
