"""Runs a plan's decoder on the requests that were held back, and compares it with the original weights."""

from collections.abc import Iterable, Iterator

import numpy as np

from llava_trt.backends.base import BuildSettings, Engine
from llava_trt.backends.onnx.integer import IntegerRunner
from llava_trt.backends.onnx.session import Cores
from llava_trt.calibration.margin import estimate
from llava_trt.calibration.samples import Sample, count_groups
from llava_trt.checkpoint.reader import Checkpoint
from llava_trt.dtypes import Array
from llava_trt.engine.cache import scratch_folder
from llava_trt.engine.manifest import HeldBack
from llava_trt.graphs.weight_plan import PlannedWeights
from llava_trt.kernels.weights import write_weights
from llava_trt.numerics.metrics import kl_divergence


def check(
    checkpoint: Checkpoint,
    settings: BuildSettings,
    weights: PlannedWeights,
    samples: list[Sample],
    expected: Iterable[Array],
) -> HeldBack:
    divergences, changed = [], 0
    with scratch_folder() as folder:
        write_weights(checkpoint.weights, folder, "decoder", weights)
        runner = IntegerRunner(Engine(folder, checkpoint.description, settings, {}, ""), Cores(None), lambda: None)
        try:
            for sample, original in zip(samples, expected, strict=True):
                logits = np.concatenate(list(_logits(runner, sample)))
                divergences.append(kl_divergence(original, logits))
                changed += bool((original.argmax(-1) != logits.argmax(-1)).any())
        finally:
            runner.close()
    groups = [sample.group for sample in samples]
    # Certain tokens, such as the end of a one-letter answer, would water down a mean over all of them.
    both = estimate(divergences, groups), estimate([own[:1] for own in divergences], groups)
    larger = max(both, key=lambda one: one.mean)
    return HeldBack(
        requests=len(samples),
        groups=count_groups(samples),
        changed=changed,
        kl=larger.mean,
        kl_error=larger.error,
        kl_bound=max(one.bound for one in both),
    )


def _logits(runner: IntegerRunner, sample: Sample) -> Iterator[Array]:
    for start in range(0, len(sample.embeds), runner.max_chunk):
        chunk = sample.embeds[start : start + runner.max_chunk]
        yield runner.prefill(0, start, chunk, range(max(sample.asked.start - start, 0), len(chunk)))[0]
