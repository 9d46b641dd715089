"""The names of a part's files in an engine folder."""

from pathlib import Path
from typing import Literal

Dialect = Literal["portable", "fused"]
Part = Literal["vision", "projector", "decoder"]
INTEGER_PARTS = "integer_parts"
"""The key, in an engine's details, of the parts that run on our kernels. Up to format 3, quantised parts are graphs."""


def graph_path(folder: Path, part: Part, dialect: Dialect, taps: bool = False) -> Path:
    return folder / f"{part}.{dialect}{'.taps' if taps else ''}.onnx"


def index_path(folder: Path, part: Part) -> Path:
    """A quantised part has no graph. This says where its tensors lie among the weights."""
    return folder / f"{part}.index.json"
