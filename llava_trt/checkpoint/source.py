"""Finds a checkpoint and whatever it builds on. Nothing here imports transformers, so a cached engine loads fast."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llava_trt.checkpoint.configs import DESCRIBED_TYPES
from llava_trt.checkpoint.files import ADAPTER_CONFIG, PROJECTOR_FILE, has_weights, mentions, read_json
from llava_trt.checkpoint.folders import code_digest, file_digest, find, folder_digest, joint_digest, near
from llava_trt.checkpoint.templates import TEMPLATE_NAMES
from llava_trt.checkpoint.tower_source import OPEN_CLIP_FOLDER, TowerSource, locate_tower
from llava_trt.errors import UserError
from llava_trt.options import CheckpointOptions
from llava_trt.storage import expanded, real_folder


@dataclass(frozen=True)
class CheckpointSource:
    name: str
    """A hub id, or an absolute path."""
    folder: Path
    revision: str | None
    identity: str
    """A digest of the weights, the settings and the options, the same on every machine."""
    options: CheckpointOptions
    """With absolute paths, so that the checkpoint can be found again from anywhere."""
    base: Path | None
    """The model beneath a LoRA or projector-only folder."""
    tower: TowerSource | None
    """What an original checkpoint's `mm_vision_tower` names."""

    def holding(self, *names: str) -> Path:
        """The folder to read one of these files from: the checkpoint's own if it has one, or else its base's."""
        return _holding(self.folder, self.base, *names)


def is_original(config: dict[str, Any]) -> bool:
    """Both formats may have the model_type "llava", so fine-tuning can leave a stray `vision_config` in an original."""
    causal = "ForCausalLM" in str(config.get("architectures"))
    return "mm_vision_tower" in config and (causal or "vision_config" not in config)


def brings_code(config: dict[str, Any]) -> bool:
    """Whether the checkpoint names Python files of its own, and is of no family that is read without them."""
    own = (
        any(str(key).startswith("AutoModel") for key in code)
        if isinstance(code := config.get("auto_map"), dict)
        else False
    )
    return own and config.get("model_type") not in DESCRIBED_TYPES and not is_original(config)


def locate(
    model: str | os.PathLike[str], revision: str | None = None, options: CheckpointOptions | None = None
) -> CheckpointSource:
    given = absolute(options or CheckpointOptions())
    name, folder, revision = find(os.fspath(model), revision)
    base = _locate_base(name, folder, given.base_model)
    settings = _holding(folder, base, "config.json")
    config, tower = read_json(settings / "config.json"), None
    if is_original(config):
        if base and _is_converted(base):
            raise UserError(
                f"{name} is in LLaVA's original format, and its base is a LLaVA in transformers' format. "
                "Give --base-model the model that it was trained on."
            )
        held = any(mentions(place, "vision_tower.") for place in (folder, base) if place)
        tower = locate_tower(config, settings, given.vision_tower, weights=not held)
    elif given.vision_tower:
        raise UserError(f"{name} is not in LLaVA's original format, so it names no tower. Leave out --vision-tower.")
    parts = {
        "base": base and folder_digest(base),
        "tower": tower and tower.identity,
        "code": brings_code(config) and code_digest(name, folder, revision),
        "aspect": given.aspect,
        "template": given.template and _template_identity(given.template),
    }
    others = [f"\0{key}={value}" for key, value in parts.items() if value]
    identity = joint_digest([folder_digest(folder), *others])
    return CheckpointSource(name, folder, revision, identity, given, base, tower)


def absolute(options: CheckpointOptions) -> CheckpointOptions:
    """Only the options that say how a checkpoint is read, with each path made absolute."""
    values = options.model_dump(include=set(CheckpointOptions.model_fields), exclude_none=True)
    for key in values.keys() - {"aspect"}:
        prefix = OPEN_CLIP_FOLDER if values[key].startswith(OPEN_CLIP_FOLDER) else ""
        path = expanded(values[key].removeprefix(prefix))
        if os.path.exists(path) and not (key == "template" and values[key] in TEMPLATE_NAMES):  # noqa: PTH110
            values[key] = prefix + str(real_folder(path))
    return CheckpointOptions(**values)


def companions(model: str | os.PathLike[str]) -> set[str]:
    """Which of the options `base_model` and `vision_tower` apply to a checkpoint. None, if it cannot be found."""
    try:
        folder = find(os.fspath(model))[1]
        config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    except UserError:
        return set()
    return {
        key for key, applies in (("base_model", _is_partial(folder)), ("vision_tower", is_original(config))) if applies
    }


def _is_converted(folder: Path) -> bool:
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    return "vision_config" in config and not is_original(config)


def _is_partial(folder: Path) -> bool:
    return not has_weights(folder) and any((folder / name).is_file() for name in (ADAPTER_CONFIG, PROJECTOR_FILE))


def _holding(folder: Path, base: Path | None, *names: str) -> Path:
    return folder if base is None or any((folder / name).is_file() for name in names) else base


def _locate_base(name: str, folder: Path, given: str | None) -> Path | None:
    lora = (folder / ADAPTER_CONFIG).is_file()
    if not _is_partial(folder):
        if lora:
            raise UserError(
                f"{name} holds both a whole model and a LoRA adapter, which may or may not be merged into it. "
                f"If it is, remove {ADAPTER_CONFIG}; if not, move the adapter's files to a folder of their own."
            )
        if given:
            raise UserError(f"{name} is not a LoRA or projector-only folder. Leave out --base-model.")
        return None
    file, key = (ADAPTER_CONFIG, "base_model_name_or_path") if lora else ("config.json", "_name_or_path")
    wanted = given or near(folder, str(read_json(folder / file).get(key) or ""))
    if not wanted:
        raise UserError(f"{name} needs a base model, and its {file} names none. Give --base-model one.")
    try:
        base = find(wanted)[1]
    except UserError as error:
        if given:
            raise
        raise UserError(
            f"{name} needs its base model, and {wanted!r}, its {key}, is no folder here and did not come from the "
            "hub. Give --base-model a folder or a hub id."
        ) from error
    if not has_weights(base):
        raise UserError(f"{wanted} holds no whole model, so it cannot be the base of {name}. Give --base-model one.")
    return base


def _template_identity(template: str) -> str:
    if template in TEMPLATE_NAMES:
        return template
    if not os.path.isfile(template):  # noqa: PTH113
        raise UserError(f"Unknown template {template!r:.80}. Give a Jinja file, or: {', '.join(TEMPLATE_NAMES)}.")
    return file_digest(Path(template))
