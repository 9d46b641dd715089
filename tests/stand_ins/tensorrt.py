"""A stand-in for TensorRT, whose plans really compute: ONNX Runtime runs the graph from the addresses bound.

Like TensorRT, it answers a mistake with False or None and a line in the log. It enforces profiles, named dimensions,
alignment and set shapes, and reads memory in the graph's dtypes. A plan is a line of JSON, the graph, then its weights.
Its enums are TensorRT-RTX's, and tests/tensorrt/test_stand_ins.py holds its other names against those bindings.
"""

import json
import math
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from llava_trt.backends.tensorrt import availability

_TYPE_NAMES = {"float32": "FLOAT", "float16": "HALF", "bfloat16": "BF16", "int32": "INT32", "bool": "BOOL"}


class _Tensor:
    def __init__(self, api, declared):
        from onnx.helper import tensor_dtype_to_np_dtype

        self.name, kind = declared.name, declared.type.tensor_type
        self._numpy = tensor_dtype_to_np_dtype(kind.elem_type)
        self._dims = [dim.dim_param or dim.dim_value for dim in kind.shape.dim]
        self.dtype = getattr(api.DataType, _TYPE_NAMES[self._numpy.name])
        self.shape = tuple(-1 if isinstance(dim, str) else dim for dim in self._dims)


class _Part:
    def __init__(self, api, logger):
        self._api, self._logger = api, logger

    def _fail(self, message, result=False):
        self._logger.log(self._api.ILogger.Severity.ERROR, message)
        return result


class INetworkDefinition:
    num_inputs = property(lambda self: len(self._inputs))
    num_outputs = property(lambda self: len(self._outputs))

    def get_input(self, index):
        return self._inputs[index]

    def get_output(self, index):
        return self._outputs[index]


class OnnxParser:
    num_errors = 0

    def __init__(self, network, logger):
        self._network = network

    def parse_from_file(self, model):
        import onnx

        network = self._network
        network._model = onnx.load(model)
        graph = network._model.graph
        network._inputs = [_Tensor(network._api, declared) for declared in graph.input]
        network._outputs = [_Tensor(network._api, declared) for declared in graph.output]
        return True


class IOptimizationProfile:
    def __init__(self):
        self._shapes = {}

    def set_shape(self, input, min, opt, max):
        assert all(0 <= low <= usual <= high for low, usual, high in zip(min, opt, max, strict=True))
        self._shapes[input] = min, max


class ITimingCache:
    def __init__(self, builds):
        self._builds = builds

    def serialize(self):
        return b"timings of %d builds" % self._builds


class IBuilderConfig:
    def __init__(self, api):
        self._flags, self._profiles, self._timings = {api.BuilderFlag.TF32}, [], None

    def clear_flag(self, flag):
        self._flags.discard(flag)

    def add_optimization_profile(self, profile):
        self._profiles.append(profile._shapes)
        return len(self._profiles) - 1

    def create_timing_cache(self, serialized_timing_cache):
        words = (bytes(serialized_timing_cache) or b"timings of 0 builds").split()
        return ITimingCache(int(words[2])) if words[:2] == [b"timings", b"of"] else None

    def set_timing_cache(self, cache, ignore_mismatch):
        self._timings = cache
        return True

    def get_timing_cache(self):
        return self._timings


class Builder(_Part):
    def create_network(self, flags):
        assert flags == 1 << int(self._api.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        network = INetworkDefinition()
        network._api = self._api
        return network

    def create_builder_config(self):
        return IBuilderConfig(self._api)

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        assert not config._flags, "TF32 was left on"
        if any(tensor.name not in profile for tensor in network._inputs for profile in config._profiles or [{}]):
            return self._fail("A dynamic input has no optimization profile", None)
        if config._timings:
            config._timings._builds += 1
        header = {"version": self._api.__version__, "profiles": config._profiles}
        return json.dumps(header).encode() + b"\n" + network._model.SerializeToString()


class Runtime(_Part):
    def deserialize_cuda_engine(self, serialized_engine):
        import onnx
        from google.protobuf.message import DecodeError

        line, _, graph = bytes(serialized_engine).partition(b"\n")
        try:
            header, model = json.loads(line), onnx.load_from_string(graph)
        except (ValueError, DecodeError):
            return self._fail("Serialization assertion magicTagRead == kMAGIC_TAG failed", None)
        if header["version"] != self._api.__version__:
            return self._fail("The engine plan file is not compatible with this version of TensorRT", None)
        return ICudaEngine(self._api, self._logger, model, header["profiles"])


def _evaluator(model):
    import onnxruntime
    from onnx.reference import ReferenceEvaluator

    from llava_trt.graphs.builder import element_type

    if any(tensor.data_type == element_type("bfloat16") for tensor in model.graph.initializer):
        return ReferenceEvaluator(model)  # ONNX Runtime has no such kernels for the CPU.
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


class ICudaEngine(_Part):
    num_io_tensors = property(lambda self: len(self._tensors))

    def __init__(self, api, logger, model, profiles):
        super().__init__(api, logger)
        self._inputs, self._profiles = [declared.name for declared in model.graph.input], profiles
        self._tensors = {each.name: _Tensor(api, each) for each in (*model.graph.input, *model.graph.output)}
        self._evaluator, self._device = _evaluator(model), api._gpus.current

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_dtype(self, name):
        return self._tensors[name].dtype

    def get_tensor_shape(self, name):
        return self._tensors[name].shape

    def get_tensor_mode(self, name):
        return self._api.TensorIOMode.INPUT if name in self._inputs else self._api.TensorIOMode.OUTPUT

    def get_tensor_format(self, name):
        return self._api.TensorFormat.LINEAR

    def get_tensor_profile_shape(self, name, profile_index):
        low, high = self._profiles[profile_index][name]
        return [low, high, high]

    def create_execution_context(self):
        return IExecutionContext(self)


class IExecutionContext(_Part):
    def __init__(self, engine):
        super().__init__(engine._api, engine._logger)
        self._engine, self._profile, self._shapes, self._addresses = engine, 0, {}, {}

    def set_optimization_profile_async(self, profile_index, stream_handle):
        if profile_index >= len(self._engine._profiles):
            self._fail("profileIndex is out of range")
            raise RuntimeError("Error in set optimization profile async.")
        self._profile, self._shapes = profile_index, {}
        self._api._gpus.queue(stream_handle, lambda: None)
        return True

    def set_input_shape(self, name, shape):
        low, high = self._engine._profiles[self._profile][name]
        if len(shape) != len(low) or not all(a <= size <= b for a, size, b in zip(low, shape, high, strict=True)):
            return self._fail(f"Set dimension {list(shape)} for tensor {name} does not satisfy the profile")
        self._shapes[name] = tuple(shape)
        return True

    def get_tensor_shape(self, name):
        """TensorRT works out the sizes that an export left open. This runs the graph to see them."""
        import numpy as np

        tensors, shapes = self._engine._tensors, self._shapes
        if name in shapes:
            return shapes[name]
        named = {dim: size for each in shapes for dim, size in zip(tensors[each]._dims, shapes[each], strict=True)}
        shape = tuple(named.get(dim, dim) for dim in tensors[name]._dims)
        if all(isinstance(size, int) for size in shape):
            return shape
        ones = {each: np.ones(shapes[each], tensors[each]._numpy) for each in shapes}
        return self._engine._evaluator.run([name], ones)[0].shape

    def set_tensor_address(self, name, memory):
        if name not in self._engine._tensors or memory % 256:
            return self._fail(f"Invalid tensor name, or an address that is not aligned to 256 bytes: {name}")
        self._addresses[name] = memory
        return True

    def execute_async_v3(self, stream_handle):
        engine, gpus = self._engine, self._api._gpus
        assert engine._device == gpus.current, "the plan was loaded on another device"
        if unset := (set(engine._inputs) - set(self._shapes)) | (set(engine._tensors) - set(self._addresses)):
            return self._fail(f"No shape or address is set for {sorted(unset)}")
        named = {}
        for name, shape in self._shapes.items():
            for dim, size in zip(engine._tensors[name]._dims, shape, strict=True):
                if named.setdefault(dim, size) != size:
                    return self._fail(f"Dimensions with name {dim} must be equal")
        addresses = dict(self._addresses)
        gpus.runs.append(SimpleNamespace(profile=self._profile, shapes=dict(self._shapes), addresses=addresses))
        shapes = {name: self.get_tensor_shape(name) for name in engine._tensors}

        def bound(name):
            tensor, shape = engine._tensors[name], shapes[name]
            memory = gpus.memory(addresses[name], math.prod(shape) * tensor._numpy.itemsize)
            return memory.view(tensor._numpy).reshape(shape)

        def run():
            outputs = [name for name in engine._tensors if name not in engine._inputs]
            results = engine._evaluator.run(outputs, {name: bound(name) for name in engine._inputs})
            for name, values in zip(outputs, results, strict=True):
                assert values.shape == bound(name).shape
                bound(name)[...] = values

        gpus.queue(stream_handle, run)
        return True


class Module:
    """What `import tensorrt` gives."""

    __version__ = "10.14.1.48"
    OnnxParser = OnnxParser

    def __init__(self, gpus):
        real = pytest.importorskip("tensorrt_rtx")
        self._gpus = gpus
        self.ILogger = type("ILogger", (), {"Severity": real.ILogger.Severity})
        self.DataType, self.BuilderFlag = real.DataType, real.BuilderFlag
        self.TensorIOMode, self.TensorFormat, self.Logger = real.TensorIOMode, real.TensorFormat, real.Logger
        self.NetworkDefinitionCreationFlag = real.NetworkDefinitionCreationFlag

    def Builder(self, logger):
        return Builder(self, logger)

    def Runtime(self, logger):
        return Runtime(self, logger)


def take_over_process(version):
    """For a process of its own, whose `import tensorrt` and CUDA bindings then give the stand-ins."""
    import cuda.bindings

    from tests.stand_ins.cuda_runtime import CudaRuntime, Gpus

    gpus = Gpus()
    sys.modules["tensorrt"] = module = Module(gpus)
    module.__version__ = version
    sys.modules["cuda.bindings.runtime"] = cuda.bindings.runtime = CudaRuntime(gpus)


@contextmanager
def standing_in(real_gpu=False):
    """Yield a machine with `gpus`, a `module`, and the names of the libraries `installed`. Tests may change each.

    A model that was loaded inside the block keeps working after it. With `real_gpu`, CUDA is the real one.
    """
    pytest.importorskip("cuda.bindings.runtime")
    from tests.stand_ins.cuda_runtime import CudaRuntime, Gpus, RealGpu

    gpus = RealGpu() if real_gpu else Gpus()
    machine = SimpleNamespace(gpus=gpus, module=Module(gpus), installed={availability.TENSORRT})
    with pytest.MonkeyPatch.context() as patch:
        if not real_gpu:
            patch.setattr(availability, "has_driver", lambda: True)
            patch.setattr(availability, "cuda_runtime", lambda: CudaRuntime(gpus))
        patch.setattr(availability, "installed", lambda name: name in machine.installed)
        patch.setattr(availability, "import_library", lambda name: machine.module)
        yield machine


@pytest.fixture
def tensorrt_stand_in():
    with standing_in() as machine:
        yield machine
