"""Runs a plan's decoder on the requests that were held back, and compares it with the original weights."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from llava_trt.backends.base import BuildSettings, Engine
from llava_trt.backends.onnx.runner import OnnxRunner
from llava_trt.backends.onnx.session import Cores
from llava_trt.calibration.samples import Sample
from llava_trt.checkpoint.reader import Checkpoint
from llava_trt.dtypes import Array
from llava_trt.engine.cache import scratch_folder
from llava_trt.engine.manifest import HeldBack
from llava_trt.graphs.weight_plan import PlannedWeights
from llava_trt.graphs.write import write_decoder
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
        runner = _runner(checkpoint, settings, weights, folder)
        try:
            for sample, original in zip(samples, expected, strict=True):
                logits, _ = runner.prefill(0, 0, sample.embeds, range(len(sample.embeds))[sample.asked])
                divergences.append(kl_divergence(original, logits))
                changed += bool((original.argmax(-1) != logits.argmax(-1)).any())
        finally:
            runner.close()
    # Certain tokens, such as the end of a one-letter answer, would water down a mean over all of them.
    values = max(np.concatenate(divergences), np.array([row[0] for row in divergences]), key=np.mean)
    # KL is heavy-tailed, so a few values that happen to be close prove nothing.
    error = max(values.std(), values.mean()) / np.sqrt(len(values))
    return HeldBack(requests=len(samples), changed=changed, kl=float(values.mean()), kl_error=float(error))


def _runner(checkpoint: Checkpoint, settings: BuildSettings, weights: PlannedWeights, folder: Path) -> OnnxRunner:
    write_decoder(checkpoint, folder, ("fused",), settings.dtype, settings.max_seq_len, weights)
    return OnnxRunner(Engine(folder, checkpoint.description, settings, {}, ""), Cores(None), lambda: None)
