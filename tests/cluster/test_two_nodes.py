"""A real Ray cluster of two nodes on loopback. One file, so that one pytest process starts it once."""

import json
import os
import re
import shutil
import signal
import socket
import time
from contextlib import suppress
from ipaddress import ip_address
from itertools import count

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from safetensors.numpy import load_file, save_file

import llava_trt
from llava_trt.cluster import workers as pool
from llava_trt.cluster.connection import connect
from llava_trt.cluster.library import ray
from llava_trt.cluster.loopback import loopback_cluster
from llava_trt.cluster.options import ClusterOptions
from llava_trt.cluster.replicas import PULSE_SECONDS
from llava_trt.diagnosis.options import RESULT_FILE
from llava_trt.diagnosis.recording.survey import _Surveyor
from llava_trt.errors import UserError
from llava_trt.multiple_choice.run import Run
from tests.multiple_choice.files import question_rows, read_lines, save
from tests.server.support import CHAT, error_of, image, question, serve_command, serving, text_of, wait_until

PATIENCE = 240
KEY = "the-real-key"


@pytest.fixture(scope="module")
def cluster():
    """Each node offers Ray a GPU that is only a number."""
    with loopback_cluster() as started:
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)  # Ray offers no GPU that this hides.
            for _ in range(2):
                started.add_node(cpus=1, gpus=1)
        yield started
        processes = ray_processes()
    wait_until(lambda: not any(map(is_alive, processes)))


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def ray_processes(title=""):
    """Those that this process started, and no others."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            command = " ".join(process.cmdline())
            if (command.startswith("ray::") or "/ray/" in command) and command.startswith(title):
                found.append(process)
    return found


@pytest.fixture(scope="module")
def engine(models):
    return models("llava", max_batch_size=2).folder


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return save(tmp_path_factory.mktemp("data") / "questions.tsv", question_rows(24))


@pytest.fixture(scope="module")
def local_run(engine, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("local")
    llava_trt.evaluate(engine, data, folder, max_new_tokens=4, threads=1)
    return folder


def after_rows(monkeypatch, rows, action):
    added, add = count(1), Run.add

    def add_and_act(run, *reply):
        add(run, *reply)
        if next(added) == rows:
            action()

    monkeypatch.setattr(Run, "add", add_and_act)


def assert_same_run(folder, local):
    for name in ("questions.jsonl", "score.json"):
        assert (folder / name).read_bytes() == (local / name).read_bytes()
    ours, theirs = (json.loads((run / "run.json").read_text()) | {"started": None} for run in (folder, local))
    assert ours == theirs
    for one, other in zip(read_lines(folder), read_lines(local), strict=True):
        # What a prefix cache holds decides how a prompt is cut up, and so the last bits of a sum.
        for name in ("logprobs", "margin"):
            assert one.pop(name) == pytest.approx(other.pop(name), abs=1e-4)
        assert one == other


def test_a_run_with_a_worker_killed_part_way_equals_the_local_run(
    cli, cluster, engine, data, local_run, tmp_path, monkeypatch
):
    def kill_one_of_two():
        first, second = ray_processes("ray::_Engine")
        assert first.ppid() != second.ppid()  # One on each node.
        first.kill()

    after_rows(monkeypatch, 20, kill_one_of_two)
    done = cli(
        "eval", engine, "--data", data, "-o", tmp_path, "--max-new-tokens", 4, "--ray", cluster.address, "--json"
    )
    assert done.status == 0, done.err
    assert "Lost a worker" in done.err
    assert (done.json["rows"], done.json["failed"]) == (96, 0)
    assert len({line["prediction"] for line in read_lines(tmp_path)}) > 1
    assert_same_run(tmp_path, local_run)
    wait_until(lambda: not ray_processes("ray::_Engine"), PATIENCE)


def test_a_mistake_on_a_node_is_one_line_that_names_it(cli, cluster, data, tmp_path):
    done = cli("eval", tmp_path / "absent", "--data", data, "-o", tmp_path, "--ray", cluster.address, "--workers", 1)
    assert done.status == 2
    assert done.err.splitlines()[-1].startswith(f"error: On the Ray node {socket.gethostname()}: There is no folder")
    assert "Traceback" not in done.err


@pytest.mark.peers
def test_each_worker_has_its_gpu_and_a_job_that_kills_workers_ends_the_run(cluster, checkpoints, models, monkeypatch):
    def where(model, _):
        return ray.get_runtime_context().get_node_id(), os.environ["CUDA_VISIBLE_DEVICES"]

    models("llava")  # Into the cache, which the nodes share.
    monkeypatch.setattr(pool, "TRIES", 2)
    monkeypatch.setattr(pool, "STRAGGLER_SECONDS", PATIENCE)
    with pool.open_workers(ClusterOptions(ray=cluster.address), checkpoints("llava"), {}) as workers:
        places = {place for _, place in workers.map(where, range(4))}
        assert [gpu for _, gpu in places] == ["0", "0"]
        with pytest.raises(UserError, match="Workers keep dying on the same questions"):
            workers.call(lambda model: os._exit(1))


@pytest.mark.peers
def test_a_diagnosis_on_the_cluster_equals_the_local_one(
    cli, cluster, engine, data, checkpoints, tmp_path, monkeypatch
):
    """The reference has another projector, so that there are flips to count and a stage to name."""
    reference = shutil.copytree(checkpoints("llava"), tmp_path / "reference")
    weights = load_file(reference / "model.safetensors")
    changed = {name: -values for name, values in weights.items() if "projector.linear_2" in name}
    save_file(weights | changed, reference / "model.safetensors", {"format": "pt"})

    def diagnose(name, *flags):
        common = ("--data", data, "--limit", 4, "--max-new-tokens", 2, "--max-flips", 1, "--reference", reference)
        done = cli("diagnose", engine, *common, "--traces", tmp_path / f"{name}-traces", "-o", tmp_path / name, *flags)
        assert done.status == 1, done.err
        return done, json.loads((tmp_path / name / RESULT_FILE).read_text())

    _, local = diagnose("local", "--threads", 1)
    asked_here, start = [], _Surveyor.start
    monkeypatch.setattr(_Surveyor, "start", lambda self, case: asked_here.append(self) or start(self, case))
    done, spread = diagnose("spread", "--threads", 1, "--ray", cluster.address)
    assert len(re.findall(r"on Ray \(2 x .*\)\.\.\.$", done.err, re.MULTILINE)) == 2
    assert not asked_here
    assert [cause["stage"] for cause in spread["causes"]] == ["projector"]
    assert spread["flips"]
    assert spread | {"next": []} == local | {"next": []}, "only the commands name the folder and the cluster"


def replica_metric(client, name):
    families = text_string_to_metric_families(client.get("/metrics").text)
    found = {s.labels["replica"]: s.value for f in families for s in f.samples if s.name == f"llava_trt_{name}"}
    return [found.get(replica) for replica in "01"]


class TestReplicas:
    @pytest.fixture(scope="class")
    @staticmethod
    def served(cluster, engine, tmp_path_factory):
        log = tmp_path_factory.mktemp("serve") / "log"
        flags = ("--replicas", 2, "--ray", cluster.address, "--max-body-mib", 1, "--max-images", 1, "--max-queue", 1)
        with serve_command(engine, log, *flags, env={"LLAVA_TRT_API_KEY": KEY}) as (process, client):
            client.headers["Authorization"] = f"Bearer {KEY}"
            yield process, client, log

    def test_the_api_is_a_single_servers(self, served, models):
        _, client, _ = served
        with serving(models("llava", max_batch_size=2), api_key=KEY) as single:
            assert client.get("/openapi.json").json() == single.get("/openapi.json").json()
            single.headers["Authorization"] = f"Bearer {KEY}"
            expected = text_of(single.chat(image(1), "what is this", temperature=0))
            for method, path in [("GET", "/"), ("GET", "/ready"), ("POST", "/ready"), ("GET", "/v1/absent")]:
                ours, theirs = client.request(method, path), single.request(method, path)
                assert (ours.status_code, ours.text) == (theirs.status_code, theirs.text)
        api = client.openai(KEY)
        model = api.models.list().data[0].id
        chunks = api.chat.completions.create(
            model=model, stream=True, temperature=0, **question(image(1), "what is this")
        )
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
        wait_until(lambda: client.metric("requests_total"))
        assert (client.metric("requests_total", status="200"), client.metric("requests_total", status="499")) == (1, 0)

    def test_the_guards_hold(self, served):
        _, client, _ = served
        for key in ("wrong", "checked-by-the-front"):
            error_of(client.post(CHAT, json=question(), headers={"Authorization": f"Bearer {key}"}), 401)
        error_of(client.chat("x" * 2**20), 413)
        error_of(client.post(CHAT, content=b'{"url": "', headers={"Content-Type": "application/json"}))
        assert "--max-images" in error_of(client.chat(image(1), image(2)))["message"]
        assert "--allow-image-host" in error_of(client.chat(image(f"{client.url}/health")))["message"]
        assert client.metric("requests_total", status="401") == 2

    def test_a_repeated_image_goes_to_the_replica_that_has_it(self, served):
        _, client, _ = served
        before = replica_metric(client, "images_total"), client.metric("cached_images_total")
        # Taking turns would send each repeat to the other replica.
        for turn, seed in enumerate([11, 12, 13, 11, 12, 13, 13]):
            text_of(client.chat(image(seed), f"question {turn}"))
        assert client.metric("cached_images_total") - before[1] == 4
        assert all(now > then for now, then in zip(replica_metric(client, "images_total"), before[0], strict=True))

    def test_every_socket_is_on_loopback(self, served):
        process, _, _ = served
        processes = [psutil.Process(process.pid), *ray_processes()]
        assert len(ray_processes("ray::ServeReplica")) == 2
        assert not [p for p in processes if "dashboard.py" in " ".join(p.cmdline())]
        ends = [end.ip for p in processes for c in p.net_connections() for end in (c.laddr, c.raddr) if end]
        assert {ip_address(end.removeprefix("::ffff:")).compressed for end in ends} == {"127.0.0.1"}

    def test_a_client_that_leaves_stops_its_reply(self, served):
        _, client, _ = served
        before = client.metric("generated_tokens_total")
        room = client.get("/v1/models").json()["data"][0]["max_model_len"]
        long = question(stream=True, max_tokens=None, ignore_eos=True, n=3)
        with client.stream("POST", CHAT, json=long) as response:
            assert response.status_code == 200, response.read()
        wait_until(lambda: client.slots_in_use() == 0, PATIENCE)
        assert client.metric("generated_tokens_total") - before < 2 * room

    def test_a_lost_replica_costs_no_request_and_comes_back(self, served):
        process, client, log = served
        text_of(client.chat(image(11)))
        replica = ray_processes("ray::ServeReplica")[0]
        # The worst moment: the server has been too busy to ask after its replicas.
        process.send_signal(signal.SIGSTOP)
        try:
            time.sleep(2 * PULSE_SECONDS)
            replica.kill()
        finally:
            process.send_signal(signal.SIGCONT)
        for seed in (11, 12, 13):
            text_of(client.chat(image(seed)))
        assert client.get("/ready").status_code == 200
        with suppress(AssertionError):  # The log says more than a timeout does.
            wait_until(lambda: "is back" in log.read_text(), PATIENCE)
        assert re.search("(?s)Lost replica.*is back", log.read_text()), log.read_text()
        assert replica_metric(client, "replica_up") == [1, 1]

    def test_sigterm_leaves_nothing_on_the_cluster(self, served, cluster):
        process, _, log = served
        process.send_signal(signal.SIGTERM)
        assert process.wait(PATIENCE) == 0
        wait_until(lambda: not ray_processes("ray::Serve"), PATIENCE)
        assert "POST /v1/chat/completions 200" in log.read_text()
        assert not re.search("Traceback|raylet|INFO", log.read_text())


@pytest.mark.peers
def test_a_local_run_resumes_on_the_cluster_and_a_lost_node_costs_no_rows(
    cluster, engine, data, local_run, tmp_path, monkeypatch
):
    """Last, as it leaves one node."""

    def interrupt():
        raise KeyboardInterrupt

    after_rows(monkeypatch, 10, interrupt)
    with pytest.raises(KeyboardInterrupt):
        llava_trt.evaluate(engine, data, tmp_path, max_new_tokens=4)
    assert len(read_lines(tmp_path)) == 10
    after_rows(monkeypatch, 87, interrupt)  # Only 86 are left.
    after_rows(monkeypatch, 20, lambda: cluster.remove_node(cluster.nodes[1]))
    with connect(cluster.address):
        llava_trt.evaluate(engine, data, tmp_path, max_new_tokens=4, ray="auto")
        assert ray.is_initialized()
    assert len(cluster.nodes) == 1
    assert_same_run(tmp_path, local_run)
