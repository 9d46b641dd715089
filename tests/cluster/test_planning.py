"""What is decided without a cluster: placement, jobs, routing and refusals."""

import json
import pickle
import socket
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace

import pytest

import llava_trt
from llava_trt.cluster.host import Loaded, admit
from llava_trt.cluster.jobs import sharing_images, whole_questions
from llava_trt.cluster.placement import order_model, place
from llava_trt.cluster.routing import Router, image_key
from llava_trt.errors import UserError
from llava_trt.prompt.conversation import Conversation, Message
from llava_trt.vision.pixels import ImageFile
from tests.multiple_choice.files import question_rows, save
from tests.server.support import image, question

CPUS = [{"CPU": 0.0}, {"CPU": 16.0}, {"CPU": 16.0}]
GPUS = [{"CPU": 8.0}, {"CPU": 32.0, "GPU": 4.0}, {"CPU": 32.0, "GPU": 3.0}]


@pytest.mark.parametrize(
    ("nodes", "options", "count", "expected"),
    [
        (CPUS, {}, None, (2, 16, 0)),
        (CPUS, {}, 5, (5, 5, 0)),
        (CPUS, {"threads": 4}, None, (8, 4, 0)),
        (GPUS, {}, None, (7, 1, 1)),
        (GPUS, {"backend": "hf"}, 2, (2, 1, 1)),
        (GPUS, {"tp_size": 2}, None, (3, 1, 2)),
        (GPUS, {"backend": "onnx", "threads": 8}, None, (9, 8, 0)),
        (GPUS, {"backend": "hf", "device": "cpu"}, 2, (2, 32, 0)),
    ],
)
def test_engines_take_a_gpu_each_or_share_out_the_cores(nodes, options, count, expected):
    placement = place(order_model("some/model", options), nodes, count)
    assert (placement.count, placement.cpus, placement.gpus) == expected
    assert placement.order.options.get("threads") == (None if placement.gpus else placement.cpus)


def test_an_engine_folder_says_whether_it_needs_a_gpu(models, monkeypatch):
    folder = models("text").folder
    monkeypatch.chdir(folder.parent)
    order = order_model(folder.name, {})
    assert (order.name, order.location) == (folder.name, str(folder.resolve()))
    assert place(order, GPUS, None).gpus == 0


def test_paths_in_options_do_not_depend_on_the_drivers_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "chat.jinja").touch()
    order = order_model("some/model", {"template": "chat.jinja", "trtllm_python": "python", "base_model": "some/base"})
    paths = {"template": str(tmp_path / "chat.jinja"), "trtllm_python": tmp_path / "python"}
    assert order.options == paths | {"base_model": "some/base"}


def test_a_gpu_back_end_is_refused_on_a_cluster_without_one():
    with pytest.raises(UserError, match="No node of the Ray cluster has 1 CPU and 1 GPU"):
        place(order_model("some/model", {"backend": "trtllm"}), CPUS, None)


def test_a_node_with_another_engine_is_refused():
    first = Loaded("a", "trtllm", "1", 8, [])
    admit(replace(first, node="b"), first)
    with pytest.raises(UserError, match=r"a \(trtllm\) and b \(onnx\) loaded different engines"):
        admit(Loaded("b", "onnx", "2", 8, []), first)


def test_a_job_holds_whole_questions():
    rows = ["a1", "a2", "a3", "b1", "c1", "c2", "d1"]
    assert list(whole_questions(rows, lambda row: row[0], 2)) == [rows[:3], rows[3:6], rows[6:]]


def test_a_job_sends_an_image_once():
    passes = [Conversation((Message("user", (ImageFile(bytes(10_000)), word)),)) for word in "abcd"]
    shared = list(sharing_images(passes))
    assert shared == passes
    assert len(pickle.dumps(shared)) < 11_000 < len(pickle.dumps(passes))


def test_an_image_has_one_key_however_the_request_is_written():
    def key(*parts, **style):
        return image_key(json.dumps(question(*parts), **style).encode())

    plain = key(image(1), "what")
    assert plain == key('a text with "url": "x"', image(1), image(2), indent=2)
    assert plain == image_key(json.dumps(question(image(1))).replace("/", "\\/").replace("png", "x", 1).encode())
    assert plain != key(image(2), "what")
    assert key('only "url": "text"') is None


def test_a_popular_image_spills_over_to_idle_replicas():
    router, chosen = Router(3, slack=2), []
    with ExitStack() as running:
        for _ in range(4):
            chosen.append(router.choose(b"popular", range(3)))
            running.enter_context(router.busy(chosen[-1], b"popular"))
        assert chosen == [0, 0, 1, 1]
        assert router.choose(None, range(3)) == 2
    assert router.choose(b"popular", [1, 2]) == 1
    assert router.choose(b"popular", []) is None


@pytest.fixture
def data(tmp_path):
    return save(tmp_path / "questions.tsv", question_rows(1))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--workers", 2], "--workers applies only with --ray"),
        (["--ray", "local", "--workers", 0], "workers"),
        (["--ray", "local", "--device", "cuda:1"], "Ray chooses each engine's GPU"),
        (["--ray", ""], "is not an address"),
        (["--ray", "127.0.0.1"], "is not an address"),
        (["--ray", "127.0.0.1:70000"], "is not an address"),
        (["--ray", "ray://127.0.0.1:0"], "is not an address"),
    ],
)
def test_a_mistake_in_the_flags_is_one_line(cli, data, tmp_path, flags, message):
    done = cli("eval", tmp_path, "--data", data, "-o", tmp_path / "run", *flags)
    assert (done.status, done.err.count("\n")) == (2, 1)
    assert message in done.err


def test_an_address_where_nothing_listens_is_refused_at_once(cli, tmp_path):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        done = cli("serve", tmp_path, "--port", 0, "--ray", f"127.0.0.1:{ours.getsockname()[1]}")
    assert done.status == 2
    assert "No Ray cluster answers" in done.err


def test_only_a_name_can_be_sent_to_workers(models, data):
    with pytest.raises(UserError, match="A loaded model cannot be sent"):
        llava_trt.evaluate(models("text"), data, ray="local")
    with pytest.raises(UserError, match="--ray cannot apply to a URL"):
        llava_trt.evaluate("http://127.0.0.1:0", data, ray="local")


def test_one_prompt_is_not_spread(cli, tmp_path):
    done = cli("diagnose", tmp_path, "--prompt", "hello", "-o", tmp_path / "report", "--ray", "local")
    assert (done.status, "not to --prompt" in done.err) == (2, True)


def test_without_ray_only_its_flags_are_refused(data, tmp_path):
    script = "import sys; sys.modules['ray'] = None; from llava_trt.cli.main import main; sys.exit(main(sys.argv[1:]))"
    command = [sys.executable, "-c", script, "eval", tmp_path, "--data", data, "-o", tmp_path / "run", "--ray", "local"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "pip install '.[ray]'" in done.stderr
