import io
import signal

from llava_trt.cli.output import say_table
from llava_trt.engine.manifest import Measurement, SelfCheck, read_manifest, write_manifest


def test_build_shows_the_self_check_and_fails_with_it(cli, checkpoints, tmp_path, monkeypatch):
    engine = tmp_path / "engine"
    arguments = ("build", checkpoints("text"), "-o", engine, "--backend", "onnx", "--max-seq-len", 96)
    built = cli(*arguments, "--json")
    assert built.status == 0
    assert (built.json["engine"], built.json["max_seq_len"]) == (str(engine), 96)
    assert (built.json["self_check"]["status"], "Passing means" in built.err) == ("passed", False)

    measurements = (Measurement(name="decode [KL]", value=0.5, limit=1e-6), Measurement(name="distance", value=None))
    failed = SelfCheck(status="failed", summary="Decoding drifts.", measurements=measurements)
    monkeypatch.setattr("llava_trt.engine.self_check.run_self_check", lambda *_: failed)
    write_manifest(engine, read_manifest(engine).model_copy(update={"self_check": failed}))
    status, out, _ = cli(*arguments)
    assert status == 1
    assert "Self-check failed: Decoding drifts. | measurement" in " ".join(out.split())
    assert "decode [KL] 0.5 1e-06 FAILED | distance no result not judged" in " ".join(out.split())


def test_a_quantised_engine_s_pass_is_told_apart_from_a_diagnosis(cli, checkpoints, tmp_path):
    status, out, _ = cli(
        "build", checkpoints("text"), "-o", tmp_path / "engine", "--backend", "onnx", "--weights", "int4"
    )
    said = " ".join(out.split())
    assert (status, "Self-check passed" in said) == (0, True)
    assert "int4 weights correctly, not that it answers as the original" in said


def test_build_needs_an_output_folder(cli):
    status, _, err = cli("build", "model")
    assert status == 2
    assert "--output" in err


def test_a_terminated_build_leaves_no_unfinished_folder(cli, checkpoints, tmp_path, monkeypatch):
    def terminate(*_):
        assert signal.getsignal(signal.SIGTERM) != before
        signal.raise_signal(signal.SIGTERM)

    before = signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr("llava_trt.engine.build.write_embeddings", terminate)
    assert cli("build", checkpoints("text"), "-o", tmp_path / "engine", "--backend", "onnx").status == 130
    assert not any(path.is_dir() for path in tmp_path.iterdir())
    assert signal.getsignal(signal.SIGTERM) == before


def test_a_table_prints_where_the_terminal_lacks_its_characters(monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    monkeypatch.setattr("sys.stdout", terminal)
    say_table(("name",), [("猫",)])
    assert rb"\u732b" in terminal.buffer.getvalue()
