"""A full disk, a kill or a missing package: the message names the cause and the fix, and the next try works."""

import errno
import os
import shlex
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors import SafetensorError

from llava_trt.diagnosis.recording.traces import HEADER_FILE, Store, read_header
from llava_trt.engine import cache as engine_cache
from llava_trt.engine.publish import locked, staged
from llava_trt.errors import UserError, install_hint
from llava_trt.requests.files.images import ImageStore
from llava_trt.storage import atomic_file, explain


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAVA_TRT_CACHE", str(tmp_path / "缓 存"))
    return tmp_path / "缓 存"


def failing(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize("pip", [True, None])
def test_an_install_line_needs_no_clone_and_names_this_python(pip, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda _: pip)
    words = shlex.split(install_hint("tensorrt").split("`")[1])
    assert words[0] == (sys.executable if pip else "uv")
    assert sys.executable in words
    assert [word[:8] for word in sorted(words[-2:])] == ["cuda-bin", "tensorrt"]
    assert "rtx" not in " ".join(words[-3:]).replace(sys.executable, "")


@pytest.mark.parametrize("writer", [atomic_file, staged])
@pytest.mark.parametrize(("number", "fix"), [(errno.ENOSPC, "Free some space"), (errno.EFBIG, "ulimit")])
@pytest.mark.parametrize("cached", [True, False])
def test_a_write_without_room_names_its_place_and_the_fix(writer, number, fix, cached, cache, tmp_path):
    cache.mkdir()
    path = (cache if cached else tmp_path) / "result"
    with pytest.raises(OSError, match=os.strerror(number)) as caught, writer(path):
        raise OSError(number, os.strerror(number))
    message = explain(caught.value)
    assert (f"{path}." in message, fix in message, "LLAVA_TRT_CACHE" in message) == (True, True, cached)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_temporary_folder_is_named_and_fails_only_once(tmp_path, monkeypatch):
    with Path("/dev/full").open("r+b") as full:
        monkeypatch.setattr("tempfile.TemporaryFile", lambda: full)
        with pytest.raises(UserError, match="TMPDIR"):
            ImageStore(tmp_path).store(b"picture", "row 1")


def test_any_command_cleans_up_when_it_is_terminated(cli, monkeypatch):
    def terminate():
        assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(engine_cache, "entries", terminate)
    assert cli("cache", "list").status == 130


def test_a_running_diagnosis_keeps_its_scratch_and_a_killed_one_loses_it(cache, cli):
    with engine_cache.scratch_folder() as running:
        assert cli("cache", "prune", "--all", "--json").json["removed"] == []
        killed, another_machines = running.with_name(f"{running.name}0"), running.with_name("elsewhere-0")
        killed.mkdir()
        another_machines.mkdir()
        with engine_cache.scratch_folder():
            assert (running.exists(), killed.exists()) == (True, False)
    assert list(running.parent.iterdir()) == [another_machines]


def test_what_a_kill_left_goes_with_a_later_write_and_nothing_else_does(tmp_path):
    def leave(name, days, make=Path.mkdir):
        make(tmp_path / name)
        os.utime(tmp_path / name, (time.time() - days * 86400,) * 2)
        return tmp_path / name

    (tmp_path / ".killed.lock").touch()
    gone = [leave(".killed.partial", 2), leave(".a.0123abcd.partial", 2), leave(".b.0123abcd.partial", 2, Path.touch)]
    kept = [leave(".busy.partial", 2), leave(".mine.partial", 2), leave(".new.0123abcd.partial", 0.5, Path.touch)]
    with locked(tmp_path / "busy"), atomic_file(tmp_path / "result") as scratch:
        scratch.touch()
    assert [path for path in gone + kept if path.exists()] == kept


def test_converting_again_clears_up_after_a_kill(checkpoints, cli, tmp_path):
    (tmp_path / ".out.partial" / "shards").mkdir(parents=True)
    assert cli("convert", checkpoints("llava"), "-o", tmp_path / "out").status == 0
    assert [*tmp_path.glob(".*.partial"), *tmp_path.glob("out/shards")] == []


def test_a_damaged_trace_header_stops_a_diagnosis_only_in_the_users_own_folder(cache, tmp_path):
    for folder in (cache / "traces" / "a", tmp_path / "traces"):
        folder.mkdir(parents=True)
        (folder / HEADER_FILE).write_text('{"format_ver')
    assert read_header(cache / "traces" / "a") is None
    with pytest.raises(UserError, match="is damaged"):
        read_header(tmp_path / "traces")


def test_reading_cached_traces_counts_as_using_them(cache, cli):
    (folder := cache / "traces" / "a").mkdir(parents=True)
    os.utime(folder, (0, 0))
    Store(folder)
    assert cli("cache", "prune", "--older-than", 30, "--json").json["removed"] == []


def test_a_tensor_that_finds_no_room_is_an_os_error_like_any_other(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "llava_trt.diagnosis.recording.traces.save_file", failing(SafetensorError(f"os error {errno.ENOSPC}"))
    )
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        Store(tmp_path).put("key", {"values": np.zeros(1)})


def test_recording_fails_if_a_trace_could_not_be_kept(cli, checkpoints, tmp_path):
    flags = ("--prompt", "hi", "--max-new-tokens", 1, "--dtype", "float32", "--max-seq-len", 64, "--record-only")
    with pytest.MonkeyPatch.context() as patch:
        put, full = Store._put, failing(OSError(errno.ENOSPC, "No space left"))
        patch.setattr(Store, "_put", lambda store, *rest: (full if store._lasting else put)(store, *rest))
        status, out, err = cli("diagnose", checkpoints("text"), *flags, "--traces", tmp_path / "traces")
    assert (status, out, "Free some space" in err) == (2, "", True)
