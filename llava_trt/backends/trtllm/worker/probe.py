"""Says which TensorRT-LLM this Python has. It reads files only, since the import is slow and needs a GPU driver."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

# The file that only a release with that API has.
_MARKS = {"llm": "inputs/prompt_embeds.py", "executor": "commands/build.py"}


def main() -> None:
    spec = find_spec("tensorrt_llm")
    version = api = None
    if spec and spec.origin:
        root = Path(spec.origin).parent
        source = root / "version.py"
        found = source.is_file() and re.search(r"__version__ = [\"'](.+)[\"']", source.read_text(encoding="utf-8"))
        version = found.group(1) if found else "of an unknown version"
        api = next((name for name, file in _MARKS.items() if (root / file).is_file()), None)
    libraries = find_spec("tensorrt_libs")
    folder = str(Path(libraries.origin).parent) if libraries and libraries.origin else None
    print(json.dumps({"version": version, "api": api, "tensorrt_libraries": folder}))
