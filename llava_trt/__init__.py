"""Run LLaVA-style models on compiled engines, and find out why their answers differ from transformers."""

import os
from importlib import import_module
from typing import Any

# These libraries read the switches when they are first imported.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__version__ = "0.2.0"

# The whole public API. Each name is imported on first use, so that `--help` stays instant; `__init__.pyi` lists
# them again for editors.
_PUBLIC = {
    "Model": "engine.model",
    "Reply": "language.reply",
    "Subject": "diagnosis.subjects.protocol",
    "UserError": "errors",
    "build": "calibration.build",
    "check_subject": "diagnosis.contract",
    "convert": "checkpoint.convert",
    "diagnose": "diagnosis.command",
    "evaluate": "multiple_choice.evaluate",
    "load": "engine.load",
}
__all__ = sorted(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_PUBLIC[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
