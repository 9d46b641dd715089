"""What a language engine can take. For a folder written by trtllm-build, that is read from its config."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llava_trt.backends.base import BuildSettings
from llava_trt.backends.trtllm.interpreter import Interpreter
from llava_trt.checkpoint.description import Decoder
from llava_trt.checkpoint.files import read_json
from llava_trt.errors import UserError
from llava_trt.language.request import LanguageLimits
from llava_trt.options import Quantization, flag_for

_FIX = "Give --language-engine the folder that trtllm-build wrote with --output_dir."
# The settings that a run may lower.
_LIMITS = ("max_seq_len", "max_batch_size")


@dataclass(frozen=True)
class LanguageEngine:
    folder: Path
    dtype: str
    limits: LanguageLimits
    gpus: int
    table_rows: int | None
    """How many rows of the prompt table one request gets. None: rows go in by position, under their real ids."""
    context_logits: bool

    @property
    def takes_whole_prompts(self) -> bool:
        return self.table_rows is None or self.table_rows >= self.limits.max_seq_len - 1


@dataclass(frozen=True)
class _Config:
    settings: dict[str, Any]
    """Under the names of `BuildSettings`."""
    hidden_size: int
    vocab_size: int
    table_size: int
    context_logits: bool


def exported_decoder(folder: Path, decoder: Decoder, settings: BuildSettings) -> LanguageEngine:
    """For the LLM API, which has no engines, and takes its limits when it starts."""
    return LanguageEngine(folder, settings.dtype, settings.limits(decoder), settings.tp_size, None, True)


def built_engine(folder: Path, decoder: Decoder, settings: BuildSettings) -> LanguageEngine:
    """Refuses an engine that is not this model's, or that cannot run with these settings."""
    config = _read_config(folder)
    if (config.hidden_size, config.vocab_size) != (decoder.hidden_size, decoder.vocab_size):
        raise UserError(
            f"The engine in {folder} has hidden size {config.hidden_size} and {config.vocab_size} tokens, but this "
            f"model has {decoder.hidden_size} and {decoder.vocab_size}. Build the engine from this checkpoint."
        )
    for name, built in config.settings.items():
        wanted, flag = getattr(settings, name), flag_for(name)
        if wanted > built if name in _LIMITS else wanted != built:
            raise UserError(f"The engine in {folder} cannot run with {flag} {wanted}, as it has {built}. Leave it out.")
    for rank in range(settings.tp_size):
        if not (folder / f"rank{rank}.engine").is_file():
            raise UserError(f"{folder} has no rank{rank}.engine. {_FIX}")
    # The executor splits the table over the batch size that it runs with, which may be less than the engine's.
    limits, rows = settings.limits(decoder), config.table_size // settings.max_batch_size
    return LanguageEngine(folder, settings.dtype, limits, settings.tp_size, rows, config.context_logits)


def engine_folder(given: Path) -> Path:
    """NVIDIA's multimodal example keeps the language engine in DIR/llm, beside DIR/vision."""
    nested = given / "llm"
    return (nested if (nested / "config.json").is_file() and not (given / "config.json").exists() else given).resolve()


def engine_settings(given: Path) -> dict[str, Any]:
    """The build settings that trtllm-build has already decided."""
    return _read_config(engine_folder(given)).settings


def check_release(folder: Path, interpreter: Interpreter) -> None:
    """Before the rest of the config is read, since other releases lay it out differently."""
    if (built_by := _read_json(folder).get("version")) not in (None, interpreter.version):
        raise UserError(
            f"The engine in {folder} was built by TensorRT-LLM {built_by}, and {interpreter.python} has "
            f"{interpreter.version}. Run trtllm-build again in that Python, or give the --trtllm-python that built it "
            "if it has release 1.0 to 1.2."
        )


def engine_stamp(folder: Path) -> str:
    """Changes when trtllm-build writes the folder again."""
    files = [file for file in (folder / "config.json", *sorted(folder.glob("*.engine"))) if file.is_file()]
    facts = [(file.name, file.stat().st_size, int(file.stat().st_mtime)) for file in files]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _read_json(folder: Path) -> dict[str, Any]:
    if not (folder / "config.json").is_file():
        raise UserError(f"{folder} has no config.json. {_FIX}")
    return read_json(folder / "config.json")


def _read_config(folder: Path) -> _Config:
    config = _read_json(folder)
    try:
        model, build = config["pretrained_config"], config["build_config"]
        # With packed input and fused attention, the executor disregards max_input_len.
        packed = build["plugin_config"]["context_fmha"] and build["plugin_config"]["remove_input_padding"]
        longest_prompt = int(build["max_num_tokens" if packed else "max_input_len"])
        settings: dict[str, Any] = {
            "dtype": {name: name for name in ("float32", "float16", "bfloat16")}[model["dtype"]],
            "weights": _nearest_format(model["quantization"]["quant_algo"]),
            "max_seq_len": min(int(build["max_seq_len"]), longest_prompt + 1),
            "max_batch_size": int(build["max_batch_size"]),
            "tp_size": int(model["mapping"]["world_size"]),
        }
        if min(settings[name] for name in (*_LIMITS, "tp_size")) < 1:
            raise ValueError("a limit is below 1")
        table = int(build["max_prompt_embedding_table_size"])
        return _Config(
            settings, int(model["hidden_size"]), int(model["vocab_size"]), table, bool(build["gather_context_logits"])
        )
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{folder}/config.json does not describe an engine ({error!r}). {_FIX}") from None


def _nearest_format(algorithm: object) -> Quantization | None:
    """Algorithms have names such as FP8, W8A16, W4A16_AWQ and NVFP4."""
    if algorithm in (None, "NO_QUANT"):
        return None
    return "fp8" if str(algorithm).startswith("FP8") else "int8" if str(algorithm).startswith("W8") else "int4"
