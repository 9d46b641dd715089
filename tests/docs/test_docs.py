"""The README is run, on a tiny model. In the other pages, commands are parsed and links are followed."""

import re
import shlex
from pathlib import Path

import pytest

import llava_trt
from eval.planted import quiz
from llava_trt.cli.main import _app
from tests.stand_ins.servers import stand_in_server
from tests.support import tiny
from tests.support.shared_data import SMOLVLM

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("vision/*.md")]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    return [code for language, code in found if language in languages]


def commands(code):
    lines = code.replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("llava-trt ")]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.usefixtures("exploring")
def test_the_readme_runs_and_its_story_ends_as_told(checkpoints, models, cli, tmp_path, monkeypatch, capfd):
    def locally(code):
        code = code.replace(SMOLVLM, str(checkpoints("idefics3"))).replace("http://127.0.0.1:8080", url)
        code = re.sub(r"-kl [\d.]+", "-kl 0.01", code)
        code = re.sub(r"--data .*-o report", r"\g<0> --max-new-tokens 4 --explore 0", code)
        return re.sub(r"MMBench_DEV_\w+|AI2D_TEST|mmbench_\w+\.tsv", "questions.tsv", code)

    monkeypatch.chdir(tmp_path)
    quiz.write_questions(tmp_path / "questions.tsv", 40)
    (tmp_path / "cat.jpg").write_bytes(tiny.picture(format="JPEG"))
    served = []
    monkeypatch.setattr("uvicorn.Server.run", lambda server, _sockets: served.append(server))  # It would never return.
    with stand_in_server("openai", models("idefics3")) as url:
        outcomes = [(words[0], cli(*words)) for code in blocks(README, "sh") for words in commands(locally(code))]

    story = [("build", 0), ("diagnose", 1), ("build", 0), ("diagnose", 0)]
    statuses = [(name, outcome.status) for name, outcome in outcomes]
    alone = ("diagnose", 3)  # Random weights write broken characters.
    assert statuses == [alone, ("diagnose", 0), *story, ("generate", 0), ("eval", 0), ("serve", 0)]
    assert "language" in outcomes[3][1].out
    assert served
    for code in blocks(README, "python"):
        exec(locally(code), {})
        assert capfd.readouterr().out.strip()


@each_page
def test_commands_and_examples_parse_and_links_lead_somewhere(page):
    for words in (words for code in blocks(page, "sh", "") for words in commands(code)):
        _app().parse_args(words, exit_on_error=False, print_error=False)
    for code in blocks(page, "python"):
        compile(code, page, "exec")
        assert set(re.findall(r"llava_trt\.(\w+)", code)) <= set(llava_trt.__all__)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_lists_every_page():
    assert set(re.findall(r"\(docs/([\w-]+\.md)\)", README.read_text(encoding="utf-8"))) == {
        page.name for page in ROOT.glob("docs/*.md")
    }


def test_type_checkers_see_the_same_public_names():
    [listed] = re.findall(r"__all__ = \[(.*?)\]", (ROOT / "llava_trt/__init__.pyi").read_text(), re.DOTALL)
    assert sorted(re.findall(r"\w+", listed)) == sorted(set(llava_trt.__all__) - {"__version__"})
