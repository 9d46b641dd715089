"""Each recipe is followed as its page gives it, on a tiny model that has the recipe's fault."""

import base64
import csv
import io
import json
import os
import re
import runpy
import shlex
import sys
import threading
from contextlib import redirect_stdout
from itertools import product
from pathlib import Path

import pytest
import uvicorn
import yaml

import llava_trt
from eval.planted import quiz
from eval.planted.faults import with_penalty
from llava_trt.prompt.conversation import Prompt, Span
from llava_trt.server.listen import bind, url_of
from tests.docs import pages
from tests.stand_ins.servers import stand_in_server
from tests.support import tiny
from tests.support.shared_data import SMOLVLM

ADDRESS = "http://127.0.0.1:8000"
DEFAULT_VLLM = {"embeds": False, "images_with_ids": False}


class Reader:
    """Saves a page's files in the working folder, and types its commands in order."""

    def __init__(self, page, cli, monkeypatch):
        self.page, self.steps = page, pages.steps(page)
        self.own = {}
        """What this reader has in the place of a name on the page."""
        self._cli, self._monkeypatch = cli, monkeypatch

    def localised(self, text):
        for name, own in self.own.items():
            text = re.sub(rf"(?<![\w.]){re.escape(name)}\b", str(own), text)
        return text

    def save(self, name):
        Path(name).write_text(self.localised(pages.saved_files(self.page)[name]))

    def save_requests(self):
        """The page's lines, and more of their kind."""
        self.save("requests.jsonl")
        with Path("requests.jsonl").open("a") as file:
            for number, words in enumerate(quiz.WORDS):
                Path(f"{number}.png").write_bytes(tiny.picture(number))
                print(json.dumps({"image": f"{number}.png", "prompt": f"is this {words}", "max_tokens": 4}), file=file)

    def types(self, status):
        """Run the next command, and return what it printed."""
        words, shown = self.steps.pop(0)
        program, *arguments = map(self.localised, words)
        ended, printed = {"llava-trt": self._llava_trt, "python": self._python}[program](*arguments)
        assert ended == status, printed
        assert pages.missing(self.localised(shown), printed) == [], pages.wording(printed)
        return printed

    def _llava_trt(self, *arguments):
        outcome = self._cli(*arguments)
        return outcome.status, outcome.err + outcome.out

    def _python(self, script):
        self._monkeypatch.setattr(sys, "argv", [script])
        self._monkeypatch.syspath_prepend(Path(script).parent.resolve())
        with redirect_stdout(io.StringIO()) as printed:
            runpy.run_path(script, run_name="__main__")
        return 0, printed.getvalue()


@pytest.fixture
def reader(request, cli, checkpoints, tmp_path, monkeypatch):
    """For the page that the test is named after. It must follow that page to the end."""
    monkeypatch.chdir(tmp_path)
    Path("photo.jpg").write_bytes(tiny.picture(format="JPEG"))
    page = pages.RECIPES / (request.node.name.removeprefix("test_").replace("_", "-") + ".md")
    reader = Reader(page, cli, monkeypatch)
    reader.own[SMOLVLM] = checkpoints("idefics3")
    yield reader
    assert reader.steps == []


def causes():
    found = json.loads(Path("report/diagnosis.json").read_bytes())["causes"]
    return [(cause["stage"], cause["bug"] and cause["bug"]["name"]) for cause in found]


@pytest.mark.usefixtures("searching")
def test_wrong_answers(reader, tmp_path):
    def without_its_first_token(conversation, layouts):
        prompt = healthy.pipeline.prompt(conversation, layouts)
        return Prompt(prompt.token_ids[1:], tuple(Span(start - 1, stop - 1) for start, stop in prompt.image_spans))

    # As in SmolVLM, the template writes the first token, and the tokenizer adds none.
    reader.own[SMOLVLM] = checkpoint = quiz.copy(reader.own[SMOLVLM], tmp_path / "checkpoint")
    (checkpoint / "chat_template.jinja").write_text("<s>" + tiny.PARTS_TEMPLATE)
    quiz.edit_json(checkpoint / "tokenizer.json", "post_processor", None)
    reader.save_requests()
    with llava_trt.load(checkpoint, backend="onnx", tiling=False, threads=1) as healthy:
        faulty = healthy.replace(prompt=without_its_first_token)
        with stand_in_server("vllm", faulty, **DEFAULT_VLLM) as reader.own[ADDRESS]:
            reader.types(1)
        assert causes() == [("prompt", "prompt-tokens")]
        plain, planted, engine = (line.partition(":")[2].strip() for line in reader.types(0).strip().split("\n"))
        assert plain != planted == engine
        with stand_in_server("vllm", healthy, **DEFAULT_VLLM) as reader.own[ADDRESS]:
            assert "is gone" in reader.types(0)


def test_upgrade(reader, models):
    old = models("idefics3", tiling=False)
    new = old.replace(language=with_penalty(old.pipeline.language))
    reader.save_requests()
    for model, status in ((old, 0), (new, 1), (old, 0)):
        with stand_in_server("vllm", model, **DEFAULT_VLLM) as reader.own[ADDRESS]:
            printed = reader.types(status)
    assert causes() == [("sampling", "penalty")]
    assert "is gone" in printed


def test_ci(reader):
    [workflow] = pages.blocks(reader.page, "yaml")
    gate, publish = (shlex.split(step["run"]) for step in yaml.safe_load(workflow))
    assert gate == reader.steps[1][0] == reader.steps[3][0]
    reader.own["0.05"] = "0.01"
    reader.save_requests()
    for status, finding in ((1, "Over the budget"), (0, "Within the budget")):
        reader.types(0)
        reader.types(status)
        assert causes() == [("language", None)]
        assert finding in Path(publish[1]).read_text()
        assert ("<failure" in Path("report/junit.xml").read_text()) == bool(status)


@pytest.mark.usefixtures("searching")
def test_own_engine(reader):
    Path("photos").mkdir()
    for number in range(4):
        Path(f"photos/{number}.jpg").write_bytes(tiny.picture(number, format="JPEG"))
    reader.save("my_engine.py")
    reader.types(0)
    reader.types(1)
    assert causes() == [("image", "channel-order")]
    script = Path("my_engine.py")
    script.write_text("\n".join(line for line in script.read_text().splitlines() if "planted bug" not in line))
    reader.types(0)
    assert "is gone" in reader.types(0)


def test_serve(reader, checkpoints, monkeypatch):
    def run_for_one_question(server, sockets):
        """The real `run` would never return."""
        thread = threading.Thread(target=run, args=(server, sockets))
        thread.start()
        try:
            reader.own[ADDRESS] = url_of(sockets[0])
            reader.save("ask.py")
            replies.append(reader.types(0))
        finally:
            server.should_exit = True
            thread.join()

    run, replies, build, start = uvicorn.Server.run, [], reader.steps[0], reader.steps[1]
    monkeypatch.setattr(uvicorn.Server, "run", run_for_one_question)
    monkeypatch.setattr("llava_trt.server.listen.bind", lambda host, _port: bind(host, 0))
    reader.own |= {SMOLVLM: checkpoints("llava"), "1024": 256}
    reader.types(0)
    reader.types(0)
    assert replies[0].strip() != "Reply: ''"
    os.truncate("engine/decoder.weights", 1000)
    reader.types(2)
    reader.steps += [build, start]
    monkeypatch.setattr(uvicorn.Server, "run", lambda *_: None)
    reader.types(0)
    reader.types(0)


def test_mmbench(reader, tmp_path):
    reader.own |= {SMOLVLM: quiz.llava(tmp_path / "quiz"), "MMBench_DEV_EN": write_rotated(tmp_path / "mmbench.tsv")}
    reader.own["1024"] = 512
    reader.steps += [([word.replace("int4", "int16") for word in words], "") for words, _ in reader.steps[1:]]
    reader.types(0)
    assert Path("runs/float32/submission.xlsx").exists()
    for status, finding in ((1, "Gate failed"), (0, "Gate passed")):
        reader.types(0)
        assert finding in reader.types(status)


def write_rotated(path):
    """Eight questions in MMBench's layout, which has a row for each order of the options."""
    with path.open("w", newline="") as file:
        rows = csv.writer(file, delimiter="\t")
        rows.writerow(["index", "question", *"ABCD", "answer", "image"])
        for index, turn in product(range(1, 9), range(4)):
            image = index if turn else base64.b64encode(tiny.picture(index)).decode()
            options = quiz.WORDS[turn:] + quiz.WORDS[:turn]
            rows.writerow([index + turn * 1_000_000, "what is this", *options, "ABCD"[(index - turn) % 4], image])
    return path


def test_every_recipe_has_a_test():
    assert {f"test_{page.stem.replace('-', '_')}" for page in pages.RECIPES.glob("*.md")} <= globals().keys()


def test_stale_wording_is_noticed_and_other_figures_are_not():
    shown = "DRIFT: 7 of 12 answers differ\n  from transformers'. ...\nIt drops '<s>' in int4."
    printed = "DRIFT: 3 of 1,024 answers differ from transformers'. More.\nIt drops 'x' in int4. More."
    assert pages.missing(shown, printed) == []
    for old, new in [("answers", "replies"), ("int4", "int8"), ("DRIFT", "MATCH")]:
        assert len(pages.missing(shown, printed.replace(old, new))) == 1
