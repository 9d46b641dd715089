import json
import os
import re
import sys
import threading
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from llvmlite import binding

from llava_trt.calibration.decoder import _ACTIVATIONS
from llava_trt.graphs.files import index_path
from llava_trt.graphs.quantize import round_trip, scheme_for
from llava_trt.kernels import attention, products, program, targets
from llava_trt.kernels.layers import LayerSteps
from llava_trt.kernels.weights import StoredWeights, write_weights
from llava_trt.numerics.metrics import tensor_error
from tests.stand_ins import cpus
from tests.support.engines import random_ids, text_request, unchecked_pipeline

PRODUCT = "decoder.layers.0.mlp.down_proj"
X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"


class OneMatrix(dict):
    @property
    def shapes(self):
        return {name: values.shape for name, values in self.items()}


def multiplier(folder, matrix, kind, target=None, threads=1, **how):
    write_weights(OneMatrix({f"{PRODUCT}.weight": matrix}), folder, "decoder", kind)
    layers = LayerSteps(
        StoredWeights(index_path(folder, "decoder")), target or targets.host(), threads, 16, len(matrix.T)
    )
    x, y = map(layers.buffer, matrix.shape[::-1])
    layers.linear(PRODUCT, x, y, **how)

    def multiply(rows):
        layers.program.finish()
        x[: len(rows)] = rows
        layers.set_rows(len(rows))
        layers.program.run()
        return y[: len(rows)].copy()

    return multiply


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("kind", ["int16", "int8", "int4"])
def test_every_cpu_gives_the_same_product_and_a_row_does_not_depend_on_the_others(kind, tmp_path):
    matrix, rows = normal(70, 80), normal(15, 80)
    multiply = multiplier(tmp_path, matrix, kind)
    result = multiply(rows)
    expected = rows @ round_trip(matrix, scheme_for(PRODUCT, 80, kind)).T
    assert tensor_error(expected, result).worst_row_error < (5e-4 if kind == "int16" else 0.015)
    np.testing.assert_array_equal(result, np.concatenate([multiply(row[None]) for row in rows]))
    for other in (targets.Target, cpus.Vnni, cpus.Vnni512, cpus.ArmDot):
        np.testing.assert_array_equal(result, multiplier(tmp_path, matrix, kind, cpus.on_this_cpu(other))(rows))


@pytest.mark.parametrize("kind", ["int16", "int8"])
def test_the_largest_codes_neither_saturate_nor_overflow(kind, tmp_path):
    scheme = scheme_for(PRODUCT, 128, kind)
    patterns = np.array([[1, 1], [-1, -1], [1, -1], [1, 0]], np.float32)
    highest = scheme.rotate(np.tile(patterns, 64))  # Rotating them again gives the patterns.
    np.testing.assert_allclose(multiplier(tmp_path, highest, kind)(highest), highest @ highest.T, rtol=0.01, atol=0.1)


def test_a_row_that_is_not_finite_stays_so_and_spoils_no_other(tmp_path):
    rows = normal(5, 64)
    rows[1], rows[2, 7], rows[3, 9] = 0, np.nan, np.inf
    result = multiplier(tmp_path, normal(8, 64), "int8")(rows)
    assert np.isfinite(result).mean(1).tolist() == [1, 1, 0, 0, 1]
    assert not result[1].any()


@pytest.mark.parametrize("name", _ACTIVATIONS)
def test_activations_are_torchs(name, tmp_path):
    rows = np.repeat(np.float32([[-1e4, -90, -9, -3, -1, -0.1, 0, 0.1, 0.7, 2, 5, 90, 1e4]]).T, 32, 1)
    result = multiplier(tmp_path, np.full((1, 32), 1 / 32, np.float32), "int16", source=name)(rows)
    np.testing.assert_allclose(result[:, 0], _ACTIVATIONS[name](torch.from_numpy(rows[:, 0])), rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize(
    ("target", "instructions"),
    [
        (targets.Vnni512(X86, "icelake-server"), (r"vpdpbusd.*zmm", r"vpdpwssd.*zmm")),
        (targets.Vnni(X86, "alderlake"), (r"vpdpbusd.*ymm", r"(vpdpwssd|vpmaddwd).*ymm")),
        (targets.Avx2(X86, "haswell"), ("vpmaddubsw", "vpmaddwd")),
        (targets.ArmDot(ARM, "neoverse-n1"), ("sdot", "mla|smlal")),
        (targets.Target(X86, "x86-64"), ("pmul|pmadd", "pmul|pmadd")),
    ],
    ids=lambda value: type(value).__name__,
)
def test_each_kind_of_cpu_gets_its_own_instructions(target, instructions):
    for bits, instruction in zip((8, 16), instructions, strict=True):
        module, machine, _ = targets.optimised(target, products.multiply, bits, 128)
        assert re.search(instruction, machine.emit_assembly(module))


@pytest.mark.parametrize("reported", [{"neon": True, "lse": True}, {}], ids=["Linux", "macOS"])
@pytest.mark.parametrize("has_dot", [True, False])
def test_arms_dot_product_is_found_though_llvm_does_not_report_it(reported, has_dot, monkeypatch):
    monkeypatch.setattr(binding, "get_host_cpu_features", lambda: binding.FeatureMap(reported))
    monkeypatch.setattr(binding, "get_process_triple", lambda: ARM)
    monkeypatch.setattr(binding, "get_host_cpu_name", lambda: "generic")
    monkeypatch.setattr(targets, "__cpu_features__", {"ASIMDDP": has_dot})
    module, machine, _ = targets.optimised(targets.host.__wrapped__(), products.multiply, 8, 16)
    assert ("sdot" in machine.emit_assembly(module)) == has_dot


def test_attention_is_the_same_with_wider_tiles(checkpoints, tmp_path, monkeypatch):
    def logits(name):
        pipeline = unchecked_pipeline(checkpoints("text"), tmp_path / name, weights="int8")
        return [
            step.raw_logits
            for step in pipeline.language.submit(text_request(pipeline, random_ids(90), raw_logits=True))
        ]

    own, wide, compiled = logits("own"), cpus.on_this_cpu(cpus.Vnni512), program.compiled
    monkeypatch.setattr(
        program, "compiled", lambda target, *kernel: compiled(wide if attention.attend in kernel else target, *kernel)
    )
    np.testing.assert_array_equal(own, logits("wide"))


def test_a_thread_that_comes_late_leaves_the_next_run_alone(tmp_path, monkeypatch):
    late = []
    helpers = SimpleNamespace(jobs=SimpleNamespace(put=late.append), count=1, process=os.getpid())
    monkeypatch.setattr(program, "_Helpers", lambda _: helpers)
    multiply, rows = multiplier(tmp_path, normal(200, 64), "int8", threads=2, adds=True), normal(9, 64)
    multiply(rows[:1])
    before = multiply(rows)
    thread = threading.Thread(target=late[0], daemon=True)
    thread.start()
    thread.join(5)
    assert not thread.is_alive()
    np.testing.assert_array_equal(multiply(np.zeros_like(rows)), before)


def test_threads_start_again_after_a_fork_and_end_with_their_program(tmp_path, monkeypatch):
    others = set(threading.enumerate())
    multiply = multiplier(tmp_path, normal(8, 64), "int8", threads=3)
    parents = set(threading.enumerate()) - others
    monkeypatch.setattr(program, "os", SimpleNamespace(getpid=lambda: -1))
    multiply(normal(1, 64))
    childs = set(threading.enumerate()) - others - parents
    assert len(parents) == len(childs) == 2
    del multiply
    for thread in parents | childs:
        thread.join(5)
        assert not thread.is_alive()


def test_without_threads_the_caller_does_the_work_and_queues_none(monkeypatch):
    monkeypatch.setattr(threading.Thread, "start", Mock(side_effect=RuntimeError("can't start new thread")))
    (alone := program.Program(targets.host(), 3)).run()
    assert alone._helpers.jobs.empty()


def test_ctrl_c_at_any_call_leaves_the_next_run_right(tmp_path):
    multiply, rows = multiplier(tmp_path, normal(200, 64), "int8", threads=3), normal(9, 64)
    expected, results, points = multiply(rows), [], 150

    def interrupt(countdown, _frame, event, _argument):
        if event in ("call", "c_return") and not next(countdown, 1):
            raise KeyboardInterrupt

    def try_every_point():
        for point in range(points):
            with suppress(KeyboardInterrupt):
                sys.setprofile(partial(interrupt, iter(range(point, -1, -1))))
                multiply(-rows)
                sys.setprofile(None)
            results.append(multiply(rows))

    (thread := threading.Thread(target=try_every_point, daemon=True)).start()
    thread.join(30)
    np.testing.assert_array_equal(results, [expected] * points)


def test_more_threads_than_cores_give_the_same_result(tmp_path):
    matrix, rows = normal(700, 128), normal(16, 128)
    expected, multiply = multiplier(tmp_path, matrix, "int8")(rows), multiplier(tmp_path, matrix, "int8", threads=7)
    for count in [*range(1, 17)] * 10:
        np.testing.assert_array_equal(multiply(rows[:count]), expected[:count])


@pytest.mark.parametrize("damage", [{"bits": 4}, {"bits": 16}, {"block": 128}, {"block": 7}])
def test_an_index_that_does_not_fit_the_model_is_refused(damage, tmp_path):
    multiplier(tmp_path, normal(70, 64), "int8")
    index = json.loads((path := index_path(tmp_path, "decoder")).read_text())
    index["products"][PRODUCT] |= damage
    path.write_text(json.dumps(index))
    with pytest.raises(ValueError, match=r"wrong size|block"):
        StoredWeights(path).matrix(PRODUCT, 70, 64)
