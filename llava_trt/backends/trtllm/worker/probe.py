"""Says which TensorRT-LLM this Python has. It reads files only, since the import is slow and needs a GPU driver."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

# The file that only a release with that feature has.
_MARKS = {
    "engines": "commands/build.py",
    "pytorch": "_torch/models/modeling_utils.py",
    "prompt_embeds": "inputs/prompt_embeds.py",
}


def features() -> list[str]:
    root = _folder("tensorrt_llm")
    return [name for name, file in _MARKS.items() if root and (root / file).is_file()]


def main() -> None:
    version = None
    if root := _folder("tensorrt_llm"):
        source = root / "version.py"
        found = source.is_file() and re.search(r"__version__ = [\"'](.+)[\"']", source.read_text(encoding="utf-8"))
        version = found.group(1) if found else "of an unknown version"
    libraries = _folder("tensorrt_libs")
    print(json.dumps({"version": version, "features": features(), "tensorrt_libraries": libraries and str(libraries)}))


def _folder(package: str) -> Path | None:
    spec = find_spec(package)
    return Path(spec.origin).parent if spec and spec.origin else None
