"""The stand-ins offer nothing that the real bindings lack, and they do catch mistakes."""

import inspect
import re

import pytest

from llava_trt.backends.tensorrt import availability
from tests.stand_ins import tensorrt as stand_in
from tests.tensorrt.support import build, opened, workout

rtx = pytest.importorskip("tensorrt_rtx")
cuda = pytest.importorskip("cuda.bindings.runtime")
CLASSES = [name for name, value in vars(stand_in).items() if isinstance(value, type) and re.match("I?[A-Z]", name)]


def public(thing):
    return [name for name in dir(thing) if not name.startswith("_")]


def assert_offers_only(offered, real, pattern):
    """Each real function starts its docstring with its signature."""
    for name in public(offered):
        assert hasattr(real, name), name
        if inspect.isfunction(function := inspect.getattr_static(offered, name)):
            signatures = re.findall(rf"{name}\((.*)\)", getattr(real, name).__doc__)
            ours = list(inspect.signature(function).parameters)[1:]
            required = [re.findall(pattern, signature) for signature in signatures]
            assert ours in required, (name, required)


@pytest.mark.parametrize("name", sorted(set(CLASSES) - {"Module", "SimpleNamespace"}))
def test_every_tensorrt_method_is_real_and_has_the_real_parameters(name):
    assert_offers_only(getattr(stand_in, name), getattr(rtx, name), r", (\w+): ")


def test_every_other_tensorrt_name_is_real(tensorrt_stand_in):
    assert set(public(tensorrt_stand_in.module)) <= set(dir(rtx))


def test_every_cuda_function_is_real_and_has_the_real_parameters():
    from tests.stand_ins.cuda_runtime import CudaRuntime

    assert_offers_only(CudaRuntime, cuda, r"(\w+)(?::[^,]*)?(?:,|$)")
    assert {"name", "major", "minor", "totalGlobalMem"} <= set(dir(cuda.cudaDeviceProp))


@pytest.mark.skipif(availability.has_driver(), reason="a real GPU would act on the made-up addresses")
def test_the_real_bindings_accept_the_arguments_of_every_cuda_call(tensorrt_stand_in, checkpoints, tmp_path):
    """They convert their arguments, raising on a wrong type, before they miss the driver."""
    with opened(build(checkpoints("llava"), tmp_path)) as runtime:
        workout(runtime)
    calls = tensorrt_stand_in.gpus.calls
    assert {"cudaMemcpy3DAsync", "cudaMemcpyAsync", "cudaMemsetAsync", "cudaFree"} <= calls.keys()
    for name, arguments in calls.items():
        assert getattr(cuda, name)(*arguments)[0] == cuda.cudaError_t.cudaErrorInsufficientDriver, name


def test_the_context_refuses_what_tensorrt_would(tensorrt_stand_in, checkpoints, tmp_path):
    module = tensorrt_stand_in.module
    logger = type("Quiet", (), {"log": lambda *_: None})()
    plan = build(checkpoints("text"), tmp_path).folder / "decoder.plan"
    context = module.Runtime(logger).deserialize_cuda_engine(plan.read_bytes()).create_execution_context()
    assert context.set_input_shape("positions", (1, 2))
    assert not context.set_input_shape("positions", (2, 1))
    assert not context.set_tensor_address("positions", 256 + 128)
    assert not context.set_tensor_address("position", 256)
    assert not context.execute_async_v3(1)
