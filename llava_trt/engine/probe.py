"""Records a probe: runs transformers in float32, and measures its noise at the engine's precision."""

import gc
import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import astuple
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers

from llava_trt.backends.base import BuildSettings
from llava_trt.backends.hf import precision
from llava_trt.backends.hf.load import wrap_model
from llava_trt.backends.hf.pretrained import load_model, load_processor
from llava_trt.checkpoint.reader import Checkpoint
from llava_trt.dtypes import Array
from llava_trt.engine import probe_inputs
from llava_trt.engine.manifest import SelfCheck
from llava_trt.engine.probe_file import Case, Floor, Header, Inputs, Probe, ask, sample_pixels, write_probe
from llava_trt.errors import EngineError
from llava_trt.graphs.weight_plan import PlannedWeights
from llava_trt.language.request import LanguageRequest
from llava_trt.language.sampling import Sampling
from llava_trt.memory import NotEnoughMemoryError
from llava_trt.numerics.floor import floor_dtypes
from llava_trt.numerics.metrics import centred, tensor_error
from llava_trt.options import LoadOptions
from llava_trt.prompt.conversation import Prompt

TABLE_ROWS = 16
# The logits that are kept: each step's likeliest tokens, and an even spread of the rest.
LIKELIEST, SPREAD = 64, 1024


def record_probe(
    checkpoint: Checkpoint,
    settings: BuildSettings,
    folder: Path,
    threads: int | None = None,
    rounded: PlannedWeights | None = None,
) -> SelfCheck:
    for device in ("cuda", "cpu") if torch.cuda.is_available() else ("cpu",):
        try:
            write_probe(folder, _Recorder(checkpoint, settings, device, threads, rounded).record())
            return SelfCheck(status="pending", summary="The engine has not been compared with transformers yet.")
        except NotEnoughMemoryError as error:
            reason = error.shortage
        except EngineError as error:  # The weights fitted, and the activations did not.
            reason = str(error)
        finally:
            if device == "cuda":  # The engine needs that memory next.
                gc.collect()
                torch.cuda.empty_cache()
    return SelfCheck(status="not_run", summary=f"The engine was not compared with the reference: {reason}")


class _Recorder:
    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: BuildSettings,
        device: str,
        threads: int | None,
        rounded: PlannedWeights | None,
    ) -> None:
        self.settings = settings
        self.has_vision = checkpoint.description.vision is not None
        self.model = load_model(checkpoint, device=device)
        self.model.generation_config = transformers.GenerationConfig()  # The probe is about raw logits.
        processor = load_processor(checkpoint)
        options = partial(LoadOptions, max_seq_len=settings.max_seq_len, threads=threads)
        self.untiled = wrap_model(self.model, processor, checkpoint.description, options(tiling=False))
        self.tiled = wrap_model(self.model, processor, checkpoint.description, options(tiling=True))
        self.cases = probe_inputs.Cases(checkpoint, settings.max_seq_len)
        self.tensors: dict[str, Array] = {}
        self.floors: dict[str, Floor | None] = {}
        # TensorRT-LLM rounds weights by its own scheme.
        foreign = settings.backend == "trtllm"
        self.weights = None if foreign else rounded or settings.weights
        self.foreign_rounding = {"language": str(settings.weights)} if foreign and settings.weights else {}

    def record(self) -> Probe:
        try:
            inputs = self._record_inputs()
            if self.has_vision:
                self._record_vision()
            batch, long = self._record_language()
        finally:
            self.untiled.language.close()
        header = Header(
            reference=f"transformers {transformers.__version__}, torch {torch.__version__}, {self.model.device.type}",
            question=probe_inputs.QUESTION,
            inputs=inputs,
            layout=astuple(self.layout) if self.has_vision else (),
            batch=batch,
            long=long,
            floors=self.floors,
            foreign_rounding=self.foreign_rounding,
        )
        return Probe(header, self.tensors)

    def _record_inputs(self) -> tuple[Inputs, ...]:
        """Tiling is chosen when an engine is loaded, so both forms are kept."""
        if not self.has_vision:
            return (Inputs(token_ids=self.untiled.prompt(ask(probe_inputs.QUESTION, None), []).token_ids),)
        self.tensors["picture"] = probe_inputs.picture()
        conversation = ask(probe_inputs.QUESTION, self.tensors["picture"])
        image = self.untiled.image(conversation.images[0])
        forms = [pipeline.preprocess(image) for pipeline in (self.untiled, self.tiled)]
        self.tensors["pixels"], self.layout = forms[0].values, forms[0].layout
        self.tensors["pixel_samples"] = np.stack([sample_pixels(form.values) for form in forms])
        return tuple(
            Inputs(token_ids=self.untiled.prompt(conversation, [form.layout]).token_ids, pixel_shape=form.values.shape)
            for form in forms
        )

    def _record_vision(self) -> None:
        pipeline, tensors, settings = self.untiled, self.tensors, self.settings
        if settings.vision_weights:
            tensors["original_features"] = pipeline.vision(tensors["pixels"])
            precision.dequantize(self.model, None, settings.vision_weights)
        features = tensors["features"] = self._with_floor(
            "tower", lambda: pipeline.vision(tensors["pixels"]), settings.vision_dtype, bool(settings.vision_weights)
        )
        tensors["projected"] = self._with_floor(
            "projector", lambda: pipeline.projector(features, self.layout), settings.vision_dtype
        )

    def _record_language(self) -> tuple[tuple[Case, ...], Case]:
        tensors, vocab_size = self.tensors, self.untiled.language.limits.vocab_size
        tensors["table_ids"] = np.linspace(0, vocab_size - 1, TABLE_ROWS).astype(np.int64)
        tensors["table_rows"] = self.untiled.embed(tensors["table_ids"].tolist())
        batch, rows = zip(*map(self._continue, self.cases.batch(self.settings.max_batch_size)), strict=True)
        logits = {"batch_logits": np.stack(rows)}
        if self.weights:
            precision.dequantize(self.model, self.weights, None)
            logits = {"original_logits": np.stack(rows), "batch_logits": np.stack(list(map(self._replay, batch)))}
        long, long_logits = self._continue(self.cases.long())
        logits["long_logits"] = long_logits[None]
        likeliest = [
            np.argpartition(-values, min(LIKELIEST, vocab_size - 1))[..., :LIKELIEST] for values in logits.values()
        ]
        spread = np.linspace(0, vocab_size - 1, SPREAD).astype(np.int64)
        columns = tensors["columns"] = np.unique(np.concatenate([spread, *likeliest], axis=None))
        tensors.update({name: values[..., columns] for name, values in logits.items()})

        sample = self.cases.floor_sample()
        text = [position for position in range(len(sample.token_ids)) if position not in range(*sample.span or (0,))]
        self._with_floor(
            "language",
            lambda: centred(self._prefill(sample, text)[:, columns]),
            self.settings.dtype,
            bool(self.weights),
        )
        return batch, long

    def _with_floor(self, stage: str, run: Callable[[], Array], dtype: str, quantized: bool = False) -> Array:
        """Run a stage in float32, and again at the other precision, whose distance from that is the floor."""
        result = run()
        with ExitStack() as conditions:
            if quantized and self.settings.backend == "onnx":
                conditions.enter_context(
                    precision.rounded_inputs(self.model, self.weights, self.settings.vision_weights)
                )
            else:
                (dtype,) = set(floor_dtypes(dtype)) - {"float32"}
            dtypes = (dtype, "float32") if stage == "language" else ("float32", dtype)
            conditions.enter_context(precision.computing_in(self.model, *dtypes))
            error = tensor_error(result, run())
        floor = Floor(overall=error.relative, worst_row=error.worst_row_error)
        self.floors[stage] = floor if math.isfinite(floor.worst_row) else None
        return result

    def _continue(self, case: Case) -> tuple[Case, Array]:
        """The case with its greedy reply, which an engine that cannot be forced should follow too."""
        prompt, embeds = case.embed(self.untiled, self.tensors.get("projected"))
        request = LanguageRequest(prompt, embeds, Sampling(max_new_tokens=self.cases.steps), raw_logits=True)
        steps = list(self.untiled.language.submit(request))
        reply = tuple(step.token_id for step in steps)
        return case.model_copy(update={"reply": reply}), np.array([step.raw_logits for step in steps])

    def _replay(self, case: Case) -> Array:
        """The logits before each token of the case's reply, in one pass."""
        length = len(case.token_ids)
        return self._prefill(case, list(range(length - 1, length - 1 + len(case.reply))))

    def _prefill(self, case: Case, positions: list[int]) -> Array:
        prompt, embeds = case.embed(self.untiled, self.tensors.get("projected"))
        if fed := case.reply[:-1]:
            prompt, embeds = Prompt(prompt.token_ids + fed), np.concatenate([embeds, self.untiled.embed(fed)])
        # With a forced token, logits that overflowed come back as they are.
        request = LanguageRequest(prompt, embeds, Sampling(), forced_tokens=(0,), logit_positions=tuple(positions))
        stream = self.untiled.language.submit(request)
        list(stream)
        return np.asarray(stream.prefill.logits)
