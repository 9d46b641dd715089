"""Nobody reads the output, or it holds someone else's text: the status, the files and the lines stay our own."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest
from safetensors.numpy import load_file

from llava_trt.cli import output
from tests.multiple_choice.files import prediction_rows, save

FORGED = "::error::forged"
MAIN = "import sys; from llava_trt.cli.main import main; sys.exit(main())"
ONNX = ("--backend", "onnx", "--threads", 1)


@contextmanager
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:
        yield pipe


@pytest.fixture
def unread(cli):
    def run(streams, *arguments):
        with closed_pipe() as pipe, pytest.MonkeyPatch.context() as patch:
            for name in streams:
                patch.setattr(sys, name, pipe)
            return cli(*arguments)

    return run


@pytest.mark.parametrize("streams", [["stdout"], ["stderr"]])
def test_a_run_over_its_budget_fails_and_reports_with_no_reader(unread, checkpoints, tmp_path, streams):
    asked = ("--weights", "int4", "--prompt", "the cat", "--max-new-tokens", 2, "--allow-kl", 0, "-o", tmp_path)
    assert unread(streams, "diagnose", checkpoints("text"), *ONNX, "--max-seq-len", 64, *asked).status == 1
    assert "Over the budget" in (tmp_path / "summary.md").read_text()


@pytest.mark.parametrize(("flags", "status"), [(["--max-drop=0"], 1), (["--json"], 0), (["--typo"], 2), (["-h"], 0)])
def test_a_process_with_no_reader_keeps_its_status(tmp_path, flags, status):
    runs = save(tmp_path / "a.tsv", prediction_rows()), save(tmp_path / "b.tsv", prediction_rows(wrong=[1]))
    with closed_pipe() as pipe:
        done = subprocess.run([sys.executable, "-c", MAIN, "compare", *runs, *flags], stdout=pipe, stderr=pipe)
    assert done.returncode == status


def test_generate_stops_quietly_with_no_reader_unless_it_has_a_file_to_write(unread, checkpoints, cli, tmp_path):
    asked = ("generate", checkpoints("text"), *ONNX, "--prompt", "hi", "--min-new-tokens", 6, "--max-new-tokens", 6)
    assert "6 new" in cli(*asked).err
    assert unread(["stdout"], *asked) == (0, "", "")
    assert unread(["stdout"], *asked, "--save-logits", tmp_path / "logits").status == 0
    assert len(load_file(tmp_path / "logits")["raw_logits"]) == 6


def assert_nothing_forged(outcome):
    printed = outcome.out + outcome.err
    assert "forged" in printed
    assert not [line for line in printed.splitlines() if line.lstrip().startswith(("::", "forged", "\\u003a"))]
    assert "##[" not in printed


@pytest.mark.parametrize("text", [f"a\n{FORGED}", f"a\r{FORGED}", f"a\u2028{FORGED}", FORGED, "##[error]forged"])
def test_ids_categories_and_file_names_start_no_line(cli, tmp_path, text):
    rows = [
        {**row, "index": text + str(at), "category": f"{'a' * 150} {text}"}
        for at, row in enumerate(prediction_rows(2)[:2])
    ]
    right, wrong = (
        save(tmp_path / "a.jsonl", rows),
        save(tmp_path / "b.jsonl", [row | {"prediction": "D"} for row in rows]),
    )
    for arguments in (("score", right), ("compare", right, wrong), ("score", tmp_path / text)):
        assert_nothing_forged(cli(*arguments))
    flips = cli("compare", right, wrong, "--json")
    assert ("##[" in flips.out, flips.json["flips"][0]["index"]) == (False, rows[0]["index"])


def test_a_rows_id_starts_no_line_of_a_diagnosis(cli, checkpoints, tmp_path):
    rows = [{"id": f"a\n{FORGED}", "prompt": "the cat " * 80}, {"id": "b", "prompt": "the cat"}]
    asked = ("--data", save(tmp_path / "log.jsonl", rows), "--max-new-tokens", 1, "-o", tmp_path / "report")
    assert_nothing_forged(cli("diagnose", checkpoints("text"), *ONNX, "--max-seq-len", 64, *asked))


def test_a_traceback_holds_no_command_for_ci():
    crash = f"import llava_trt.engine.cache as cache; cache.entries = lambda: exec('raise ValueError(text)'); {MAIN}"
    program = f"text = {'a' + chr(10) + FORGED!r}; {crash}"
    done = subprocess.run([sys.executable, "-c", program, "cache", "list"], capture_output=True, text=True)
    assert ("ValueError: a" in done.stderr, "\n::" in done.stderr) == (True, False)


def test_a_reply_that_is_the_result_keeps_its_lines(capsys):
    output.say_reply("one\n::two")
    assert capsys.readouterr().out == "one\n::two"
