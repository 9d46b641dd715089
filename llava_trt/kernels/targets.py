"""What each kind of CPU has for multiplying integers, and compiling a kernel for one."""

import functools
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from llvmlite import binding
from numpy._core._multiarray_umath import __cpu_features__

from llava_trt.kernels.code import I8, I16, Code, Value

_COMPILING = threading.Lock()


@dataclass(frozen=True)
class Target:
    """Any CPU that LLVM knows. Products are spelt out, and each works on vectors of 32-bit lanes."""

    triple: str
    cpu: str = "generic"
    features: str = ""

    lanes = 4
    sums = 12
    """How many vectors of running sums its registers have room for."""
    tile_rows = 6
    """The rows of integers that share each load of weights."""
    byte_offset = 0
    """What `add_bytes` takes off each weight."""

    def add_bytes(self, sums: Value, weights: Value, inputs: Value) -> Value:
        """Add a lane's four unsigned weights times its four signed inputs."""
        for shift in (0, 8, 16, 24):
            sums = sums + ((weights >> shift) & 255) * ((inputs << 24 - shift) >> 24)
        return sums

    def add_words(self, sums: Value, weights: Value, inputs: Value) -> Value:
        """Add a lane's two 16-bit weights times its two 16-bit inputs."""
        return sums + (weights >> 16) * (inputs >> 16) + ((weights << 16) >> 16) * ((inputs << 16) >> 16)


class Avx2(Target):
    lanes, tile_rows = 8, 5

    def add_bytes(self, sums: Value, weights: Value, inputs: Value) -> Value:
        """Pairs are added in 16 bits on the way. The inputs are rounded so that those never saturate."""
        code, words = sums.code, sums.view(I16).raw.type
        pairs = code.call("llvm.x86.avx2.pmadd.ub.sw", words, weights.view(I8), inputs.view(I8))
        return self.add_words(sums, pairs, code.constant([1] * 16, I16))

    def add_words(self, sums: Value, weights: Value, inputs: Value) -> Value:
        return sums + sums.code.call("llvm.x86.avx2.pmadd.wd", sums.raw.type, weights.view(I16), inputs.view(I16))


class Vnni(Target):
    lanes = 8

    def add_bytes(self, sums: Value, weights: Value, inputs: Value) -> Value:
        return self._add("vpdpbusd", sums, weights.view(I8), inputs.view(I8))

    def add_words(self, sums: Value, weights: Value, inputs: Value) -> Value:
        return self._add("vpdpwssd", sums, weights.view(I16), inputs.view(I16))

    def _add(self, instruction: str, sums: Value, weights: Value, inputs: Value) -> Value:
        name = f"llvm.x86.avx512.{instruction}.{32 * self.lanes}"
        return sums.code.call(name, sums.raw.type, sums, weights, inputs)


class Vnni512(Vnni):
    lanes, sums = 16, 24


class ArmDot(Target):
    sums, byte_offset = 24, 128

    def add_bytes(self, sums: Value, weights: Value, inputs: Value) -> Value:
        return self._signed_dot(sums, weights.view(I8) ^ -128, inputs.view(I8))

    def _signed_dot(self, sums: Value, weights: Value, inputs: Value) -> Value:
        return sums.code.call("llvm.aarch64.neon.sdot.v4i32.v16i8", sums.raw.type, sums, weights, inputs)


_BEST_FIRST = {"avx512vnni": Vnni512, "avxvnni": Vnni, "avx2": Avx2, "dotprod": ArmDot}


@functools.cache
def host() -> Target:
    features = binding.get_host_cpu_features()
    if __cpu_features__.get("ASIMDDP"):  # LLVM does not look for it on Linux or macOS.
        features["dotprod"] = True
    kind = next((kind for feature, kind in _BEST_FIRST.items() if features.get(feature)), Target)
    return kind(binding.get_process_triple(), binding.get_host_cpu_name(), features.flatten())


@dataclass(frozen=True)
class Kernel:
    address: int
    names: list[str]
    """Of its arguments, in order."""
    owner: Any


def optimised(target: Target, write: Callable[..., None], *options: Hashable) -> tuple[Any, Any, list[str]]:
    """The module, LLVM's machine for it, and the arguments' names."""
    write(code := Code(), target, *options)
    code.builder.ret_void()
    code.module.triple = target.triple
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(target.triple).create_target_machine(target.cpu, target.features, jit=True)
    module = binding.parse_assembly(str(code.module))
    module.verify()
    tuning = binding.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = False
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return module, machine, code.names


@functools.cache
def compiled(target: Target, write: Callable[..., None], *options: Hashable) -> Kernel:
    """`write(code, target, *options)` writes the kernel. No kernel depends on a model's sizes."""
    with _COMPILING:
        module, machine, names = optimised(target, write, *options)
        engine = binding.create_mcjit_compiler(module, machine)
        engine.finalize_object()
        return Kernel(engine.get_function_address("kernel"), names, engine)
