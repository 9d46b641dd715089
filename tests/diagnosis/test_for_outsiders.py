"""bug-report.md and the script's files hold nothing of the user's, and the script still shows the bug."""

import base64
import json
import runpy
import shutil
from pathlib import Path

import pytest

from eval.planted import quiz
from eval.planted.cases import cases
from eval.planted.server import serving
from tests.diagnosis.test_requests import image, jsonl, url, user
from tests.support import tiny

pytestmark = pytest.mark.usefixtures("searching")
CASES = {case.name: case for case in cases()}
PUBLIC = ("bug-report.md", "reproduce.json", "reproduce.py", "reproduce_steps.py")
SECRET = "Zebediah"


@pytest.fixture
def diagnose(cli, bench, tmp_path):
    """Runs the command on a log of the user's, and checks that none of that is in the files for outsiders."""

    def run(subject, *flags, pictures_each=1, rows=5):
        pictures = [[tiny.picture(10 * row + at) for at in range(pictures_each)] for row in range(rows)]
        system = {"role": "system", "content": f"You serve {SECRET}."}
        talks = [[system, user(*(image(url(one)) for one in some), f"{SECRET} has a dog")] for some in pictures]
        jsonl(tmp_path / "log.jsonl", [{"id": f"{SECRET}-{at}", "messages": talk} for at, talk in enumerate(talks)])
        flags += ("--data", tmp_path / "log.jsonl", "--dtype", "float32", "--max-new-tokens", 2, "--json")
        found = cli("diagnose", subject, "--reference", bench.checkpoint(), *flags, "-o", tmp_path / "report").json
        public = "".join((tmp_path / "report" / name).read_text() for name in PUBLIC).replace("\\", "").replace("`", "")
        private = [SECRET, "u0120dog", "·dog", " dog", "127.0.0.1", str(bench.checkpoint()), str(tmp_path)]
        private += [base64.b64encode(one).decode() for some in pictures for one in some]
        assert [text[:40] for text in private if text in public] == []
        return found, tmp_path / "report"

    return run


@pytest.fixture
def assert_reproduces(capfd, monkeypatch):
    def check(folder, *arguments):
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setattr("sys.argv", ["reproduce.py", *map(str, arguments)])
        runpy.run_path(str(folder / "reproduce.py"))
        lines = [line.partition(":")[2].strip() for line in capfd.readouterr().out.splitlines()]
        assert lines
        for plain, changed, engine in zip(lines[::3], lines[1::3], lines[2::3], strict=True):
            (said, logprob), (expected, theirs) = (line[:-1].rsplit(" ", 1) for line in (changed, engine))
            assert plain != changed
            assert (said, float(logprob)) == (expected, pytest.approx(float(theirs), abs=2e-4))

    return check


def names(found):
    return [cause["bug"]["name"] for cause in found["causes"] if cause["bug"]]


@pytest.mark.parametrize(
    ("planted", "pictures_each", "name"),
    [("an image cache keyed by size", 1, "stale-image"), ("images popped from a stack", 2, "images-reordered")],
)
def test_our_own_requests_show_the_bug(diagnose, assert_reproduces, bench, tmp_path, planted, pictures_each, name):
    with serving(CASES[planted].engine(bench.checkpoint())) as address:
        found, folder = diagnose(address, "--concurrency", 1, pictures_each=pictures_each, rows=9)
    assert (names(found), list(folder.glob("private*"))) == ([name], [])
    (sent := tmp_path / "sent").mkdir()
    for file in PUBLIC:
        shutil.copy(folder / file, sent)
    assert_reproduces(sent, bench.checkpoint())


def test_a_bug_that_only_the_users_words_show_goes_in_a_file_apart(diagnose, assert_reproduces, bench):
    copy = bench.copy()
    quiz.edit_json(
        copy / "tokenizer.json", "normalizer", {"type": "Replace", "pattern": {"String": "dog"}, "content": "cat"}
    )
    found, folder = diagnose(copy, "--backend", "onnx", "--threads", 1)

    assert (names(found), "dog" in found["causes"][0]["bug"]["description"]) == (["prompt-tokens"], True)
    assert SECRET in (folder / "private-requests.json").read_text()
    for name in ("summary.md", "bug-report.md"):
        assert "private-requests.json" in (folder / name).read_text()
    assert "they also need private-requests.json" in (folder / "diagnosis.json").read_text()
    assert_reproduces(folder)


def test_a_first_version_of_the_data_works_with_todays_script(diagnose, assert_reproduces, bench):
    with serving(CASES["two BOS tokens"].engine(bench.checkpoint())) as address:
        _, folder = diagnose(address)
    assert_reproduces(folder)
    shutil.copy(Path(__file__).parents[1] / "formats" / "v1" / "reproduce.json", folder)
    assert json.loads((folder / "reproduce.json").read_text())["format_version"] == 1
    assert_reproduces(folder, bench.checkpoint())
