"""What a model in this process says about itself, and how transformers is made to compute at its precision."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from typing import Any, cast

from llava_trt.backends.base import BuildSettings
from llava_trt.checkpoint.description import ModelDescription
from llava_trt.checkpoint.facts import ModelFacts
from llava_trt.diagnosis.recording.sides import torch_model
from llava_trt.engine.model import Model
from llava_trt.language.request import Capability
from llava_trt.language.sampling import Sampling
from llava_trt.numerics.floor import floor_dtypes
from llava_trt.options import DType, Frozen
from llava_trt.stages import TappedTower, holds_projector


class Precision(Frozen):
    """The dtypes whose rounding counts as noise."""

    dtype: DType
    vision_dtype: DType
    embeds_dtype: DType

    @property
    def name(self) -> str:
        return f"{self.dtype} with {self.vision_dtype} vision, handed over as {self.embeds_dtype}"

    @property
    def is_narrow(self) -> bool:
        return {self.dtype, self.vision_dtype, self.embeds_dtype} != {"float32"}

    @property
    def tower_is_narrow(self) -> bool:
        return self.vision_dtype != "float32"

    def against(self, reference: "Profile") -> "Precision":
        return _AgainstNarrow(**self.model_dump()) if reference.settings.dtype != "float32" else self

    @contextmanager
    def applied(self, reference: Model) -> Iterator[Model]:
        """The float32 reference at the other precision, whose distance from float32 is the floor."""
        from llava_trt.backends.hf.precision import computing_in

        others = [(set(floor_dtypes(dtype)) - {"float32"}).pop() for dtype in (self.dtype, self.vision_dtype)]
        with computing_in(torch_model(reference), *others):
            yield replace(reference, pipeline=replace(reference.pipeline, embeds_dtype=self.embeds_dtype))


class _AgainstNarrow(Precision):
    """The reference has 16 bits, so every comparison holds that much rounding, whatever the engine's dtypes are."""

    @property
    def is_narrow(self) -> bool:
        return True

    @property
    def tower_is_narrow(self) -> bool:
        return True

    @contextmanager
    def applied(self, reference: Model) -> Iterator[Model]:
        """A healthy engine's stand-in. Its distance from the reference holds the rounding of both."""
        from llava_trt.backends.hf.precision import computing_in

        with computing_in(torch_model(reference), self.dtype, self.vision_dtype, afresh=True):
            yield replace(reference, pipeline=replace(reference.pipeline, embeds_dtype=self.embeds_dtype))


class Undescribed(Frozen):
    """What stands in for the description of a model that only transformers runs."""

    facts: ModelFacts
    in_one_piece: bool
    holds_projector: bool


class Profile(Frozen):
    settings: BuildSettings
    description: ModelDescription | None
    undescribed: Undescribed | None = None
    sampling: Sampling
    embeds_dtype: DType
    capabilities: frozenset[Capability]
    tower_taps: bool
    is_transformers: bool
    max_seq_len: int
    max_batch_size: int
    vocab_size: int
    tokenizer_size: int
    environment: dict[str, str]

    @property
    def precision(self) -> Precision:
        settings = self.settings
        return Precision(dtype=settings.dtype, vision_dtype=settings.vision_dtype, embeds_dtype=self.embeds_dtype)

    @cached_property
    def facts(self) -> ModelFacts:
        return self.undescribed.facts if self.undescribed else ModelFacts.of(cast(ModelDescription, self.description))

    @property
    def in_one_piece(self) -> bool:
        return self.undescribed is not None and self.undescribed.in_one_piece

    @property
    def reads_images(self) -> bool:
        return self.facts.reads_images

    @property
    def placeholder(self) -> str | None:
        return self.facts.placeholder

    @property
    def placeholder_id(self) -> int | None:
        return self.facts.placeholder_id

    @property
    def rows_per_tile(self) -> int | None:
        return self.description.vision.rows_per_tile if self.description and self.description.vision else None

    @property
    def tile_size(self) -> int | None:
        return self.description.vision.tower.image_size if self.description and self.description.vision else None

    @property
    def max_positions(self) -> int:
        return self.max_seq_len if self.undescribed else self.facts.max_positions

    @property
    def label(self) -> str:
        settings = self.settings
        stored = settings.backend == "onnx" and settings.dtype != "float32"
        parts = [settings.backend, settings.dtype + (" (storage only)" if stored else "")]
        parts += [f"{settings.weights} decoder"] * bool(settings.weights)
        parts += [f"{settings.vision_weights} tower"] * bool(settings.vision_weights)
        return ", ".join(parts)


def profile(model: Model) -> dict[str, Any]:
    pipeline, limits = model.pipeline, model.pipeline.language.limits
    libraries = {name: version(name) for name in ("transformers", "torch", "pillow")}
    shape = {"in_one_piece": bool(pipeline.hidden), "holds_projector": holds_projector(pipeline.vision)}
    return {
        **({} if model.description else {"undescribed": {"facts": model.facts.model_dump(mode="json"), **shape}}),
        "settings": model.settings.model_dump(mode="json"),
        "description": model.description and model.description.model_dump(mode="json"),
        "sampling": pipeline.sampling.model_dump(mode="json"),
        "embeds_dtype": pipeline.embeds_dtype,
        "capabilities": sorted(pipeline.language.capabilities),
        "tower_taps": isinstance(pipeline.vision, TappedTower),
        "is_transformers": torch_model(model) is not None,
        "max_seq_len": limits.max_seq_len,
        "max_batch_size": limits.max_batch_size,
        "vocab_size": limits.vocab_size,
        "tokenizer_size": model.tokenizer.get_vocab_size(),
        "environment": model.manifest.environment if model.manifest else libraries,
    }
