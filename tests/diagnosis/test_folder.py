"""The report's folder over several runs: it never shows an earlier run's result, and loses nothing of the user's."""

import errno
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest
from filelock import FileLock

import llava_trt
from llava_trt.cli.main import main
from tests.cli.test_mishaps import failing
from tests.cli.test_terminal import MAIN
from tests.stand_ins.json_server import Refusal, json_server

ASKED = ("--backend", "onnx", "--threads", 1, "--max-seq-len", 64, "--prompt", "the cat", "--max-new-tokens", 1)
WRITTEN = ("summary.md", "junit.xml", "diagnosis.json", "report.html", "measurements.json")


@pytest.fixture(scope="module")
def passed(checkpoints, tmp_path_factory):
    folder = tmp_path_factory.mktemp("passed")
    assert main([str(word) for word in ("diagnose", checkpoints("text"), *ASKED, "-o", folder)]) == 0
    return folder


@pytest.fixture
def folder(passed, tmp_path):
    return shutil.copytree(passed, tmp_path / "report")


@pytest.fixture
def diagnose(cli, checkpoints, folder):
    return lambda *flags: cli("diagnose", checkpoints("text"), *ASKED, "-o", folder, *flags)


def contents(folder):
    return {path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def shown(folder):
    return {path.name for path in folder.glob("[!.]*")}


def assert_no_result(folder, passed):
    assert "did not finish" in (folder / "summary.md").read_text()
    assert [ElementTree.parse(path).getroot().get("errors") for path in folder.rglob("*.xml")] == ["1"]
    assert shown(folder) & set(WRITTEN) == {"summary.md", "junit.xml"}
    assert contents(passed) <= contents(folder)


@pytest.mark.parametrize("budget", [(), ("--allow-flips", 0)])
def test_the_files_for_ci_say_what_was_not_checked(diagnose, folder, budget):
    gaps = diagnose(*budget, "--json").json["not_checked"]
    summary = (folder / "summary.md").read_text().replace("`", "")
    skipped = [one.get("message") for one in ElementTree.parse(folder / "junit.xml").iter("skipped")]
    assert gaps
    assert [gap for gap in gaps if gap[1:] not in summary or f"Not checked: {gap}." not in skipped] == []


def test_no_line_of_the_summary_is_left_out_and_the_whole_fits_a_comment(bench, tmp_path):
    notes = [f"Note {number} is {'long ' * 200}and ends here." for number in range(30)] + ["*" * 100_000]

    class Talkative(llava_trt.Subject):
        def reply(self, query):
            return {"text": "a"}

        def notes(self):
            return notes

    llava_trt.diagnose(Talkative(), None, tmp_path, prompt="hi", reference=bench.checkpoint("text"), max_new_tokens=1)
    summary = (tmp_path / "summary.md").read_text()
    assert [note for note in notes[:-1] if note not in summary] == []
    assert ("Not checked" in summary, len(summary) < 65_536) == (True, True)


@pytest.mark.parametrize(
    "flags", [("--alow-kl", 1), ("--controls", 0), ("--data", "x.tsv"), ("--reference", "/no/such")]
)
def test_a_mistake_withdraws_the_last_result_and_keeps_its_report(diagnose, folder, passed, flags):
    for _ in range(2):
        assert diagnose(*flags).status == 2
        assert_no_result(folder, passed)
    assert len(list(folder.glob("earlier*"))) == 1


def test_each_way_to_name_the_folder_withdraws_and_help_does_not(cli, folder, passed):
    assert cli("diagnose", "-o", folder, "--help").status == 0
    assert shown(folder) == set(WRITTEN)
    assert cli("diagnose", f"--output={folder}").status == 2
    assert_no_result(folder, passed)


def test_a_mistake_in_python_withdraws_the_last_result(folder, passed):
    with pytest.raises(llava_trt.UserError):
        llava_trt.diagnose(7, output=folder)
    assert_no_result(folder, passed)


def test_a_server_that_refuses_leaves_no_result_in_a_new_folder_either(cli, checkpoints, folder, passed, tmp_path):
    with json_server(failing(Refusal("No.", 401))) as url:
        for output in (folder, tmp_path / "new"):
            assert cli("diagnose", url, "--reference", checkpoints("text"), "--prompt", "hi", "-o", output).status > 1
    assert_no_result(folder, passed)
    assert "did not finish" in (tmp_path / "new" / "summary.md").read_text()


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt(), 130), (OSError(errno.ENOSPC, "No room"), 2)])
def test_a_run_that_stops_while_it_writes_leaves_no_result(diagnose, folder, passed, monkeypatch, error, status):
    write = Path.write_text

    def stop_at_the_summary(path, text, **options):
        return failing(error)() if text.startswith("### Match") else write(path, text, **options)

    monkeypatch.setattr(Path, "write_text", stop_at_the_summary)
    assert diagnose().status == status
    assert_no_result(folder, passed)


def test_a_killed_run_leaves_no_result_and_the_next_one_clears_up(diagnose, checkpoints, folder, passed):
    words = [str(word) for word in ("diagnose", checkpoints("text"), *ASKED, "-o", folder)]
    with subprocess.Popen([sys.executable, "-c", MAIN, *words]) as process:
        while process.poll() is None and not (list(folder.glob("earlier*/*.txt")) and (folder / "junit.xml").exists()):
            time.sleep(0.02)
        process.kill()
    assert_no_result(folder, passed)
    assert (diagnose().status, shown(folder)) == (0, set(WRITTEN))


def test_a_folder_that_is_busy_or_not_a_diagnosiss_is_left_alone(cli, diagnose, folder, passed, tmp_path):
    with FileLock(folder / ".diagnosis.lock"):
        assert [diagnose("--typo").status, diagnose().status] == [2, 2]
    assert (shown(folder), contents(folder)) == (set(WRITTEN), contents(passed))

    (mine := tmp_path / "mine").mkdir()
    (mine / "summary.md").write_text("Mine.")
    for output in (mine, tmp_path / "new"):
        assert cli("diagnose", "model", "--typo", "-o", output).status == 2
    assert ([path.read_text() for path in mine.iterdir()], (tmp_path / "new").exists()) == (["Mine."], False)


@pytest.mark.parametrize("name", ["summary.md", "bug-report.md", "reproduce.py"])
def test_a_file_of_the_users_is_kept_and_does_not_pass_for_this_runs(diagnose, folder, name):
    (folder / name).write_text("Mine.")
    (folder / "notes.txt").write_text("Mine too.")
    assert "is kept in" in diagnose().err
    assert "is kept in" not in diagnose().err
    assert shown(folder) == {*WRITTEN, "notes.txt", "earlier-report-1"}
    assert (folder / "earlier-report-1" / name).read_text() == "Mine."
    assert (folder / "summary.md").read_text().startswith("### Match")


def test_a_file_that_is_changed_after_it_was_set_aside_is_kept(diagnose, folder):
    diagnose("--typo")
    (folder / "earlier-report-1" / "summary.md").write_text("Mine.")
    (folder / "summary.md").write_text("Mine too.")
    assert diagnose().status == 0
    assert {b"Mine.", b"Mine too."} <= contents(folder)


def test_a_file_that_is_put_there_during_a_run_is_kept(models, folder):
    def embed(token_ids):
        (folder / "bug-report.md").write_text("Mine.")
        return models("text").pipeline.embed(token_ids)

    llava_trt.diagnose(models("text").replace(embed=embed), output=folder, prompt="hi", max_new_tokens=1)
    assert (b"Mine." in contents(folder), "bug-report.md" in shown(folder)) == (True, False)


def test_a_report_without_digests_is_kept_whole(diagnose, folder):
    shutil.rmtree(folder)
    folder.mkdir()
    for name in ("measurements.json", "diagnosis.json"):
        shutil.copy(Path(__file__).parents[1] / "formats" / "v1" / name, folder)
    (folder / "bug-report.md").write_text("Mine.")
    before = contents(folder)
    assert diagnose().status == 0
    assert before <= contents(folder)
    assert json.loads((folder / "diagnosis.json").read_text())["verdict"] == "match"
