"""What a user can choose about the data. The docstrings are the flags' help."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import Field, PositiveInt, field_validator

from llava_trt.errors import UserError
from llava_trt.options import Frozen


class FileOptions(Frozen):
    """What a question or prediction file can leave unclear."""

    encoding: str | None = None
    """The encoding of the text files, such as cp1252, gb18030 or shift_jis. Default: told from each file."""
    answers_from: Annotated[int, Field(ge=0, le=1)] | None = None
    """0 or 1: where answers are numbers, the one that means the first option. Default: 0."""

    @field_validator("encoding")
    @classmethod
    def _known(cls, name: str | None) -> str | None:
        try:
            "a".encode("utf-8" if name is None else name)
        except (LookupError, ValueError):
            raise UserError(f"--encoding {name!r} is unknown. Give a name such as utf-8, cp1252 or gb18030.") from None
        return name


class EvalOptions(Frozen):
    limit: PositiveInt | None = None
    """Ask only the first N questions, each with all of its passes."""
    max_new_tokens: PositiveInt = 128
    """The longest reply. Default: 128."""
    prompt_style: str | None = None
    """llava, llava-chat, smolvlm, smolvlm-general, vlmevalkit, vlmevalkit-llava or lmms-eval. Default: the model's."""
    rotate: bool = False
    """Make CircularEval's passes for data that has none."""


class RunOptions(FileOptions, EvalOptions):
    """The flags of `eval` that are not the model's."""


class DataOptions(RunOptions):
    """For data that may also be a log."""

    allow_image_host: tuple[str, ...] = ()
    """Fetch the requests' image URLs from this host: a name, *.example.com, * for any public host, or a network."""
    image_timeout: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 10
    """Seconds allowed for fetching one image. Default: 10."""

    @property
    def benchmark_flag(self) -> str | None:
        """One that was given, and that only a benchmark can honour."""
        flags = {"--prompt-style": self.prompt_style, "--rotate": self.rotate}
        return first_given(flags | {"--answers-from": self.answers_from is not None})

    @property
    def log_flag(self) -> str | None:
        timed = "image_timeout" in self.model_fields_set
        return first_given({"--allow-image-host": self.allow_image_host, "--image-timeout": timed})


def first_given(flags: Mapping[str, object]) -> str | None:
    return next((flag for flag, value in flags.items() if value), None)
