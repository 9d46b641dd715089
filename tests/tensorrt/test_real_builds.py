"""Real plans, built by TensorRT-RTX with no GPU. They cannot be loaded here."""

from types import SimpleNamespace

import pytest

from llava_trt.backends.tensorrt import availability
from llava_trt.backends.tensorrt.builder import compile_graph
from llava_trt.backends.tensorrt.library import load_library
from llava_trt.backends.tensorrt.signatures import Signature, Tensor
from llava_trt.errors import EngineError
from llava_trt.graphs.builder import Graph, WeightFile
from tests.stand_ins.cuda_runtime import CudaRuntime, Gpus
from tests.stand_ins.tensorrt import standing_in
from tests.support.tiers import quick_only
from tests.support.tiny import RECIPES
from tests.tensorrt.support import build, opened, workout

rtx = pytest.importorskip("tensorrt_rtx")
without_gpu = pytest.mark.skipif(availability.has_driver(), reason="this machine has an NVIDIA driver")


@pytest.fixture(autouse=True)
def only_rtx(monkeypatch):
    monkeypatch.setattr(availability, "installed", lambda name: name == availability.RTX)


@pytest.fixture
def networks(monkeypatch):
    """What the real builder held at each build, by the name of the network's first input."""
    seen, profiles = {}, []
    add_profile, serialize = rtx.IBuilderConfig.add_optimization_profile, rtx.Builder.build_serialized_network

    def adding(config, profile):
        profiles.append(profile)
        return add_profile(config, profile)

    def serializing(builder, network, config):
        inputs = [network.get_input(index) for index in range(network.num_inputs)]
        outputs = [network.get_output(index) for index in range(network.num_outputs)]
        seen[inputs[0].name] = SimpleNamespace(
            dtypes={tensor.name: tensor.dtype.name for tensor in inputs + outputs},
            profiles=[{t.name: list(map(tuple, each.get_shape(t.name))) for t in inputs} for each in profiles],
            shape_inputs=[tensor.name for tensor in inputs if tensor.is_shape_tensor],
            strongly_typed=network.get_flag(rtx.NetworkDefinitionCreationFlag.STRONGLY_TYPED),
            tf32=config.get_flag(rtx.BuilderFlag.TF32),
        )
        profiles.clear()
        return serialize(builder, network, config)

    monkeypatch.setattr(rtx.IBuilderConfig, "add_optimization_profile", adding)
    monkeypatch.setattr(rtx.Builder, "build_serialized_network", serializing)
    return seen


BUILDS = [*((name, "float16") for name in RECIPES), ("llava", "float32"), ("llava", "bfloat16")]
QUICK = [("llava", "float32"), ("llava-siglip-qwen2", "float16"), ("idefics3", "float16"), ("text", "float16")]


@pytest.mark.parametrize(("name", "dtype"), quick_only(BUILDS, QUICK))
def test_plans_take_what_the_runner_binds(checkpoints, networks, tmp_path, name, dtype):
    engine = build(checkpoints(name), tmp_path / "real", dtype=dtype)
    has_vision = engine.description.vision is not None
    parts = ["decoder", "projector", "vision"] if has_vision else ["decoder"]
    assert {path.name for path in engine.folder.iterdir()} == {"table.npy", *(f"{part}.plan" for part in parts)}
    assert engine.details["built_with"] == {"tensorrt_rtx": rtx.__version__}
    for network in networks.values():
        assert network.strongly_typed
        assert not network.tf32
        assert not network.shape_inputs  # TensorRT would read those from the host, and we bind device memory.
    language = {"float16": "HALF", "float32": "FLOAT", "bfloat16": "BF16"}[dtype]
    types = networks["inputs_embeds"].dtypes
    assert types["inputs_embeds"] == types["past_value.2"] == types["new_kv"] == language
    assert (types["positions"], types["logits"]) == ("INT32", "FLOAT")

    with standing_in() as machine, opened(build(checkpoints(name), tmp_path / "stand-in", dtype=dtype)) as runtime:
        workout(runtime, has_vision)
    used = set()
    for run in machine.gpus.runs:
        first = next(iter(run.shapes))
        network, profile = networks[first], networks[first].profiles[run.profile]
        assert run.addresses.keys() == network.dtypes.keys()
        assert run.shapes.keys() == profile.keys()
        for tensor, (low, _, high) in profile.items():
            assert all(a <= size <= b for a, size, b in zip(low, run.shapes[tensor], high, strict=True)), tensor
        used.add((first, run.profile))
    assert used == {(first, index) for first, network in networks.items() for index in range(len(network.profiles))}


def compile_sum(folder, other="float32", operator="Add", bound="float32"):
    with (folder / "weights").open("wb") as file:
        graph = Graph(WeightFile(file))
        total = graph.op(operator, graph.input("x", "float32", ["rows", 4]), graph.constant([[1] * 4], other))
        graph.output("y", total, "float32", ["rows", 4])
        graph.save(folder / "graph.onnx")
    tensor = Tensor(bound, ("rows", 4))
    signature = Signature("projector", {"x": tensor}, {"y": tensor}, ({"rows": (1, 2, 3)},))
    return compile_graph(load_library(availability.RTX), folder / "graph.onnx", signature)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"other": "float16"}, "cannot parse the projector graph .*must have same input types"),
        ({"operator": "BitwiseAnd"}, "cannot parse the projector graph .*UNSUPPORTED_NODE BitwiseAnd"),
        ({"bound": "float16"}, r"x is float32 \[-1, 4\], not float16"),
    ],
)
def test_a_failed_build_gives_its_real_cause(tmp_path, fault, cause):
    with pytest.raises(EngineError, match=cause) as raised:
        compile_sum(tmp_path, **fault)
    assert "cudaError" not in str(raised.value)
    assert "\n" not in str(raised.value)


@without_gpu
def test_a_build_with_no_gpu_leaves_its_check_for_the_first_load(cli, checkpoints, tmp_path, monkeypatch):
    from llava_trt.engine.manifest import read_manifest

    engine = tmp_path / "engine"
    assert cli("build", checkpoints("text"), "--backend", "tensorrt", "--max-seq-len", 64, "-o", engine).status == 0
    assert read_manifest(engine).self_check.status == "pending"
    assert not [path for path in engine.rglob("*") if path.suffix in (".onnx", ".weights")]

    reason = cli("doctor", "--json").json["backends"]["tensorrt"]
    assert (reason["can_build"], reason["can_run"]) == (True, False)
    assert "No NVIDIA driver" in reason["fix"]
    for model in ([engine], [checkpoints("text"), "--backend", "tensorrt"]):
        outcome = cli("generate", *model, "--prompt", "hi")
        assert outcome.status == 2
        assert reason["fix"] in outcome.err

    # With only CUDA stood in for, the real runtime takes the mapped plan, and then misses the driver.
    monkeypatch.setattr(availability, "has_driver", lambda: True)
    monkeypatch.setattr(availability, "cuda_runtime", lambda gpus=Gpus(): CudaRuntime(gpus))  # noqa: B008
    outcome = cli("generate", engine, "--prompt", "hi")
    assert outcome.status == 2
    assert "TensorRT-RTX cannot load" in outcome.err
    assert "driver version is insufficient" in outcome.err
