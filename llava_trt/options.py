"""What a user can choose when building or loading a model. The docstrings are the flags' help."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, field_validator

BackendName = Literal["hf", "onnx", "tensorrt", "trtllm"]
DType = Literal["float32", "float16", "bfloat16"]
Quantization = Literal["int16", "int8", "int8-per-channel", "int4", "fp8"]
Aspect = Literal["pad", "crop"]

MIB = 2**20


class Frozen(BaseModel):
    """A value that cannot change, and that refuses a misspelt key."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, defer_build=True)


class CheckpointOptions(Frozen):
    """Choices in how a checkpoint is read. None keeps what the checkpoint says."""

    aspect: Aspect | None = None
    """Make images square by padding with the mean colour, or by cropping the centre. Default: the checkpoint's way."""
    template: str | None = None
    """A Jinja chat template file, or one of LLaVA's, such as vicuna_v1. Default: the checkpoint's."""
    base_model: str | None = None
    """The folder or hub id of the model beneath a LoRA or projector-only checkpoint. Default: the one it names."""
    vision_tower: str | None = None
    """The folder or hub id to use for an original checkpoint's mm_vision_tower."""

    @field_validator("template", "base_model", "vision_tower", mode="before")
    @classmethod
    def _path_as_text(cls, value: object) -> object:
        if value == "":
            raise ValueError("it is empty")
        return str(value) if isinstance(value, Path) else value


class ConvertOptions(CheckpointOptions):
    dtype: DType | None = None
    """Store every weight in this dtype. Default: each as it is, and those with a LoRA merged in as float32."""


class BuildOptions(CheckpointOptions):
    """Choices that are baked into an engine. None leaves the choice to the back end."""

    backend: BackendName | None = None
    """Where the model runs. Default: the best one available."""
    dtype: DType | None = None
    """The language model's dtype. Default: float16 on a GPU, float32 on a CPU."""
    vision_dtype: DType | None = None
    """The dtype of the vision tower and the projector. Default: float32, or what --vision-engine shows."""
    weights: Quantization | None = None
    """Quantise the language model's weights. int16 and int8-per-channel are for onnx, and fp8 is for trtllm."""
    vision_weights: Literal["int16", "int8"] | None = None
    """Quantise the vision tower's weights."""
    max_seq_len: PositiveInt | None = None
    """The most tokens in a prompt and its reply together. Default: 4096, or what the model allows or an image needs."""
    max_batch_size: Annotated[PositiveInt, Field(le=4096)] | None = None
    """The most requests decoded together. Default: 8."""
    tp_size: PositiveInt | None = None
    """Split the language model over this many GPUs (trtllm)."""
    language_engine: Path | None = None
    """A folder written by your own trtllm-build, to use as the language stage (trtllm)."""
    trtllm_python: Path | None = None
    """The Python that has TensorRT-LLM installed (trtllm). Default: $LLAVA_TRT_TRTLLM_PYTHON."""


class LoadOptions(BuildOptions):
    """Build options, and the choices that can change from one load to the next."""

    vision_engine: Path | None = None
    """Your own vision stage: an .onnx file, a TensorRT plan, or a folder from NVIDIA's multimodal example."""
    tiling: bool = True
    """Split large images into tiles, if the model does. --no-tiling gives one tile per image."""
    embeds_dtype: DType | None = None
    """The dtype in which prompt embeddings are handed over. Default: the language model's."""
    device: str | None = None
    """cpu, cuda or cuda:N."""
    threads: Annotated[PositiveInt, Field(le=1024)] | None = None
    """CPU threads. Default: one per available core."""
    allow_failed_check: bool = False
    """Run an engine even though it failed its self-check."""
    trust_remote_code: bool = False
    """Let transformers run the Python code that a checkpoint brings. Only for a checkpoint that you trust."""
    feature_cache_mib: NonNegativeInt = 256
    """Memory for the features of recent images."""
    prefix_cache_mib: NonNegativeInt | None = None
    """Memory for the keys and values of recent prompts (onnx, tensorrt). Default: 8192 tokens' worth, at most 1024."""
    max_image_mib: Annotated[PositiveInt, Field(le=16384)] = 64
    """Refuse an image file larger than this."""
    max_image_megapixels: PositiveInt = 128
    """Refuse an image with more pixels than this."""

    @property
    def max_image_bytes(self) -> int:
        return self.max_image_mib * MIB

    @property
    def max_image_pixels(self) -> int:
        return self.max_image_megapixels * 10**6


def flag_for(option: str) -> str:
    return "--" + option.replace("_", "-")


def is_coarse(weights: str | None) -> bool:
    """Whether an engine with such weights rounds its activations to 8 bits, which magnifies any small change."""
    return weights not in (None, "int16")
