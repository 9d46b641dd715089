import errno
import hashlib
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.numpy import load_file, save_file

import llava_trt
from llava_trt.backends.onnx import backend, session
from llava_trt.engine.manifest import MANIFEST_FILE, read_manifest
from llava_trt.engine.publish import locked
from llava_trt.errors import NumericalError, UserError
from tests.support import tiny


@pytest.fixture(scope="module")
def built(checkpoints, tmp_path_factory):
    return llava_trt.build(checkpoints("llava"), tmp_path_factory.mktemp("built") / "引擎 one", backend="onnx")


@pytest.fixture
def engine(built, tmp_path):
    return shutil.copytree(built, tmp_path / "engine")


@pytest.fixture
def builds(monkeypatch):
    """The folders that the back end was asked to write."""
    calls, build = [], backend.build
    monkeypatch.setattr(backend, "build", lambda *arguments: calls.append(arguments[-1]) or build(*arguments))
    return calls


def answer(model, **options):
    with llava_trt.load(model, **options) as loaded:
        return loaded.generate("what is this", [tiny.picture()], max_new_tokens=8).token_ids


def edit_manifest(engine, **changes):
    (engine / MANIFEST_FILE).write_text(json.dumps(json.loads((engine / MANIFEST_FILE).read_text()) | changes))


def test_an_engine_runs_without_its_checkpoint_torch_or_transformers(checkpoints, tmp_path):
    source = shutil.copytree(checkpoints("llava"), tmp_path / "source")
    expected = answer(source, backend="hf")
    engine = llava_trt.build(source, tmp_path / "first", backend="onnx").rename(tmp_path / "moved")
    shutil.rmtree(source)
    (tmp_path / "a.png").write_bytes(tiny.picture())
    program = (
        "import sys, llava_trt\n"
        "print(llava_trt.load(sys.argv[1]).generate('what is this', [sys.argv[2]], max_new_tokens=8).token_ids)\n"
        "print(sorted({'torch', 'transformers'} & set(sys.modules)))"
    )
    before = {path: path.stat().st_mtime_ns for path in engine.iterdir()}
    output = subprocess.check_output([sys.executable, "-c", program, engine, tmp_path / "a.png"], text=True)
    assert output.splitlines() == [str(expected), "[]"]
    assert {path: path.stat().st_mtime_ns for path in engine.iterdir()} == before


def test_the_cache_is_keyed_on_weights_settings_and_versions(checkpoints, tmp_path, builds, monkeypatch):
    monkeypatch.setenv("LLAVA_TRT_CACHE", str(tmp_path / "cache"))
    source = shutil.copytree(checkpoints("llava"), tmp_path / "source")
    answer(source, backend="onnx")
    answer(source, backend="onnx", dtype="float32", tiling=False, embeds_dtype="float16")
    assert len(builds) == 1
    answer(source, backend="onnx", max_seq_len=100)
    tiny.llava(source, seed=1)
    answer(source, backend="onnx")
    monkeypatch.setattr(backend, "environment", lambda _: {"onnxruntime": "99"})
    answer(source, backend="onnx")
    assert len(builds) == 4


def test_two_builders_build_once(checkpoints, tmp_path, builds):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: llava_trt.build(checkpoints("text"), tmp_path / "out", backend="onnx"), range(2)))
    assert len(builds) == 1
    assert read_manifest(tmp_path / "out").self_check.status == "passed"


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_build_that_breaks_off_leaves_the_old_engine_and_no_litter(error, checkpoints, engine, monkeypatch):
    def fail(*_):
        raise error

    expected = answer(engine)
    monkeypatch.setattr("llava_trt.engine.build.write_embeddings", fail)
    with pytest.raises(type(error)):
        llava_trt.build(checkpoints("text"), engine, backend="onnx")
    assert answer(engine) == expected
    assert [path.name for path in engine.parent.iterdir() if path.is_dir()] == ["engine"]


def test_a_rebuild_keeps_the_users_files_and_drops_stale_ones(checkpoints, engine):
    (engine / "notes").mkdir()
    (engine / "notes" / "mine.txt").write_text("keep")
    (engine.parent / ".engine.partial").mkdir()  # As a killed build leaves it.
    llava_trt.build(checkpoints("text"), engine, backend="onnx")
    assert (engine / "notes" / "mine.txt").read_text() == "keep"
    assert not (engine / "vision.weights").exists()


def test_a_folder_of_other_things_is_not_overwritten(checkpoints, tmp_path):
    (tmp_path / "thesis.txt").write_text("keep")
    with pytest.raises(UserError, match="not an engine"):
        llava_trt.build(checkpoints("text"), tmp_path, backend="onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]


@pytest.mark.parametrize("name", ["decoder.weights", "tokenizer.json", MANIFEST_FILE])
def test_a_truncated_engine_is_refused_and_a_rebuild_mends_it(name, checkpoints, engine):
    expected = answer(engine)
    (engine / name).write_bytes((engine / name).read_bytes()[:100])
    with pytest.raises(UserError, match=f"{name}.*rebuild"):
        llava_trt.load(engine)
    llava_trt.build(checkpoints("llava"), engine, backend="onnx")
    assert answer(engine) == expected


def test_a_newer_format_is_refused(engine):
    edit_manifest(engine, format_version=99, unheard_of=1)
    with pytest.raises(UserError, match="Upgrade llava-trt"):
        llava_trt.load(engine)


@pytest.mark.parametrize(("status", "built_again"), [("failed", 1), ("pending", 0), ("not_run", 0)])
def test_a_build_tries_a_check_that_did_not_pass_again(status, built_again, checkpoints, engine, builds):
    files = read_manifest(engine).files
    if status == "not_run":
        (engine / "probe.safetensors").unlink()
    kept = {name: size for name, size in files.items() if (engine / name).exists()}
    (engine / "mine.txt").write_text("keep")
    edit_manifest(engine, self_check={"status": status, "summary": ""}, files=kept)
    manifest = read_manifest(llava_trt.build(checkpoints("llava"), engine, backend="onnx"))
    assert (manifest.self_check.status, len(builds), manifest.files.keys()) == ("passed", built_again, files.keys())


def test_a_cached_engine_s_failed_check_is_tried_again(checkpoints, tmp_path, builds, monkeypatch):
    monkeypatch.setenv("LLAVA_TRT_CACHE", str(tmp_path))

    def status(**options):
        with llava_trt.load(checkpoints("text"), backend="onnx", **options) as model:
            edit_manifest(model.folder, self_check={"status": "failed", "summary": ""})
            return model.manifest.self_check.status

    assert [status(), status(allow_failed_check=True), status(), len(builds)] == ["passed", "failed", "passed", 1]


def test_a_pending_check_runs_at_load_and_a_failed_engine_needs_the_override(engine, caplog):
    edit_manifest(engine, self_check={"status": "pending", "summary": ""})
    with llava_trt.load(engine) as model:
        assert model.manifest.self_check.status == "passed"
    size = (engine / "projector.weights").stat().st_size
    (engine / "projector.weights").write_bytes(bytes(size))
    with pytest.raises(UserError, match=r"failed its self-check.*--allow-failed-check"):
        llava_trt.load(engine)
    assert answer(engine, allow_failed_check=True)
    assert "failed its self-check" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "int8"}, "built without --weights"),
        ({"backend": "hf"}, "built with --backend onnx"),
        ({"device": "cuda"}, "runs on the CPU"),
        ({"tilling": False}, "Unknown option 'tilling'"),
    ],
)
def test_an_option_that_a_built_engine_cannot_honour_is_refused(built, options, message):
    with pytest.raises(UserError, match=message):
        llava_trt.load(built, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "bfloat16"}, "cannot run bfloat16"),
        ({"tp_size": 2}, "--tp-size"),
        ({"max_seq_len": 513}, "512 positions"),
        ({"vision_weights": "int8"}, "no vision stage"),
        ({"backend": "hf"}, "nothing to build"),
    ],
)
def test_an_option_that_a_build_cannot_honour_is_refused(checkpoints, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        llava_trt.build(checkpoints("text"), tmp_path / "out", **{"backend": "onnx"} | options)
    assert not (tmp_path / "out").exists()


def test_an_overflow_in_the_hand_over_or_in_a_weight_is_an_error(checkpoints, tmp_path):
    source = shutil.copytree(checkpoints("llava"), tmp_path / "source")
    tensors = load_file(source / "model.safetensors")
    tensors["multi_modal_projector.linear_2.bias"][0] = 1e5
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    assert answer(source, backend="onnx")
    with pytest.raises(NumericalError, match=r"prompt embeddings.*does not fit float16"):
        answer(source, backend="onnx", embeds_dtype="float16")
    with pytest.raises(NumericalError, match=r"projector\.1\.bias.*does not fit float16"):
        answer(source, backend="onnx", vision_dtype="float16")


def test_a_rebuild_mends_a_file_that_was_damaged_without_a_change_of_size(checkpoints, engine, builds):
    expected = answer(engine)
    llava_trt.build(checkpoints("llava"), engine, backend="onnx")
    assert not builds
    (engine / "tokenizer.json").write_bytes(bytes((engine / "tokenizer.json").stat().st_size))
    with pytest.raises(UserError, match=r"tokenizer\.json is damaged.*rebuild it"):
        llava_trt.load(engine)
    llava_trt.build(checkpoints("llava"), engine, backend="onnx")
    assert answer(engine) == expected


def flip_a_bit(file):
    """As a bad copy would, with the size and the modification time kept."""
    before, content = file.stat(), bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("name", ["decoder.weights", "vision.weights", "embeddings.safetensors"])
def test_one_wrong_bit_is_refused(engine, name):
    flip_a_bit(engine / name)
    with pytest.raises(UserError, match=f"{name} is damaged"):
        llava_trt.load(engine)


def test_a_damaged_engine_in_the_cache_is_built_again(checkpoints, tmp_path, builds, monkeypatch):
    monkeypatch.setenv("LLAVA_TRT_CACHE", str(tmp_path))
    for count in (1, 2):
        with llava_trt.load(checkpoints("text"), backend="onnx") as model:
            assert (model.manifest.self_check.status, len(builds)) == ("passed", count)
        flip_a_bit(model.folder / "decoder.weights")


def test_weights_are_read_for_their_checksums_only_once_after_a_copy(built, engine, monkeypatch):
    read, digest = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda file, kind: read.append(file.name) or digest(file, kind))
    monkeypatch.setattr("llava_trt.checkpoint.folders._REMEMBER_DIGEST_ABOVE", 0)
    for folder in (built, engine, engine):
        assert read_manifest(folder).self_check.status == "passed"
    assert [name for name in read if name.endswith("decoder.weights")] == [str(engine / "decoder.weights")]


def test_a_build_with_nothing_to_do_still_clears_up_after_a_killed_one(checkpoints, engine, builds):
    (left := engine.with_name(".engine.partial")).mkdir()
    with locked(engine):
        llava_trt.build(checkpoints("llava"), engine, backend="onnx")
        assert left.exists()
    llava_trt.build(checkpoints("llava"), engine, backend="onnx")
    assert (left.exists(), builds) == (False, [])


def test_a_rebuild_keeps_the_folders_mode_and_files_named_like_its_own(checkpoints, tmp_path):
    engine = llava_trt.build(checkpoints("text"), tmp_path / "engine", backend="onnx")
    engine.chmod(0o700)
    (engine / "vision.weights").write_text("mine")
    (engine / "projector.weights").mkdir()
    (engine / "projector.weights" / "a").write_text("mine too")
    llava_trt.build(checkpoints("llava"), engine, backend="onnx")
    assert (engine / "vision.weights.kept").read_text() == "mine"
    assert (engine / "projector.weights.kept" / "a").read_text() == "mine too"
    assert engine.stat().st_mode & 0o777 == 0o700
    assert answer(engine)


def test_the_users_files_come_back_after_a_kill_just_past_the_swap(checkpoints, engine, builds):
    old = shutil.copytree(engine, engine.with_name(".engine.replaced"))
    (old / "mine.txt").write_text("keep")
    llava_trt.build(checkpoints("llava"), engine, backend="onnx")
    assert ((engine / "mine.txt").read_text(), old.exists(), builds) == ("keep", False, [])


def test_a_read_only_engine_is_not_half_replaced(checkpoints, engine, monkeypatch):
    access = os.access  # Permissions do not stop root, who runs the tests in a container.
    monkeypatch.setattr(os, "access", lambda path, *rest, **more: path != engine and access(path, *rest, **more))
    with pytest.raises(UserError, match="read-only"):
        llava_trt.build(checkpoints("text"), engine, backend="onnx")
    assert answer(engine)


@pytest.mark.parametrize(("name", "message"), [("loop", "not an engine"), ("caf\udce9", "not valid UTF-8")])
def test_an_output_that_cannot_hold_an_engine_is_refused_first(checkpoints, tmp_path, builds, name, message):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(UserError, match=message):
        llava_trt.build(checkpoints("text"), tmp_path / name, backend="onnx")
    assert not builds


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("~no-such-user/model", {}, "no folder"),
        ("http://127.0.0.1:8000/v1", {}, "Only `eval` and `diagnose` take a URL"),
        (None, {"template": "~no-such-user"}, "Unknown template"),
        (None, {"threads": 10**11}, "threads"),
        (None, {"max_batch_size": 10**15}, "max_batch_size"),
        (None, {"max_image_mib": 10**15}, "max_image_mib"),
        (None, {"backend": "hf", "vision_dtype": "float16"}, "no vision stage"),
    ],
)
def test_odd_names_and_values_are_named(checkpoints, model, options, message):
    with pytest.raises(UserError, match=message):
        llava_trt.load(model or checkpoints("text"), **{"backend": "onnx"} | options)


def test_an_engine_that_is_rebuilt_while_loaded_does_not_mix_its_parts(checkpoints, engine):
    with llava_trt.load(engine) as model:
        model.generate("what is this", max_new_tokens=1)
        llava_trt.build(checkpoints("llava-mistral"), engine, backend="onnx")
        with pytest.raises(UserError, match="rebuilt or deleted while in use"):
            model.generate("what is this", [tiny.picture()], max_new_tokens=1)


@pytest.mark.parametrize(("free", "parallel"), [(2**40, "1"), (1000, "0")])
def test_weights_are_packed_on_every_core_only_with_memory_to_spare(built, checkpoints, monkeypatch, free, parallel):
    settings, opening = [], session.onnxruntime.InferenceSession

    def noting(path, options, **more):
        settings.append(options.get_session_config_entry("session.prepack.enable_parallel"))
        return opening(path, options, **more)

    monkeypatch.setattr(session.onnxruntime, "InferenceSession", noting)
    monkeypatch.setattr(session, "available_memory", lambda: free)
    assert answer(built, threads=2) == answer(checkpoints("llava"), backend="hf")
    assert set(settings) == {parallel}
