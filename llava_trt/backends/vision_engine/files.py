"""What the path given as --vision-engine points at."""

import os
from dataclasses import dataclass
from pathlib import Path

from llava_trt.checkpoint.files import read_json, tensors_in
from llava_trt.dtypes import Array
from llava_trt.errors import UserError
from llava_trt.storage import expanded

# What NVIDIA's example calls its plan: in releases 0.9 and 0.10, and since.
_EARLY_PLAN, _LATER_PLAN = "visual_encoder.engine", "model.engine"
_IN_A_FOLDER = (f"vision/{_LATER_PLAN}", _LATER_PLAN, _EARLY_PLAN)
_NEWLINES = "image_newlines.safetensors"
_FIX = "Give --vision-engine an .onnx file, a TensorRT plan, or the folder that NVIDIA's multimodal example wrote."


@dataclass(frozen=True)
class EngineFiles:
    path: Path
    from_nvidia_example: bool

    @property
    def is_onnx(self) -> bool:
        return self.path.suffix.lower() == ".onnx"

    @property
    def newline_file(self) -> Path | None:
        file = self.path.with_name(_NEWLINES)
        return file if self.from_nvidia_example and file.is_file() else None

    def newline(self, hidden_size: int) -> Array | None:
        """The row that ends each line of a LLaVA-NeXT image, if the engine came with one."""
        if (file := self.newline_file) is None:
            return None
        for tensor in tensors_in(file):
            if (tensor.name, tuple(tensor.shape)) == ("image_newline", (hidden_size,)):
                return tensor.read()
        raise UserError(f"{file} has no image_newline of width {hidden_size}. Build the engine from this checkpoint.")


def find_engine(given: Path) -> EngineFiles:
    path = expanded(given).absolute()
    if os.path.isdir(path):  # noqa: PTH112  (Path.is_dir raises on a name that is too long)
        plans = [path / name for name in _IN_A_FOLDER if (path / name).is_file()]
        if not plans:
            raise UserError(f"{given} holds none of {', '.join(_IN_A_FOLDER)}. {_FIX}")
        if plans[1:]:
            raise UserError(f"{given} holds both {plans[0]} and {plans[1]}. Give --vision-engine the one to run.")
        path = plans[0]
    if not os.path.isfile(path) or not path.stat().st_size:  # noqa: PTH113
        raise UserError(f"The vision engine {path} is missing or empty. {_FIX}")
    config = path.with_name("config.json")
    later = path.name == _LATER_PLAN and config.is_file() and "builder_config" in read_json(config)
    return EngineFiles(path, later or path.name == _EARLY_PLAN)
