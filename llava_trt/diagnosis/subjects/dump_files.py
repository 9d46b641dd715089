"""The files of a dump: a folder for each request, with request.json and tensors. They are read, and never run."""

import json
import math
import os
import warnings
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from llava_trt.dtypes import Array, numpy_dtype
from llava_trt.errors import UserError, first_line
from llava_trt.prompt.conversation import Conversation
from llava_trt.prompt.messages import to_conversation
from llava_trt.requests.files.encoding import detect_encoding
from llava_trt.wording import listed

FORMAT_VERSION = 1
REQUEST_FILE = "request.json"
NAMES = ("pixel_values", "input_ids", "image_embeds", "inputs_embeds", "logits", "output_ids")
SUFFIXES = (".npy", ".pt", ".safetensors")
MAX_REQUEST_BYTES = 2**26
MAX_TENSOR_BYTES = 2**30
"""For the file, and for its values as float32."""
_KEYS = ("prompt", "messages", "images", "format_version")
_FORM = 'Write it as {"prompt": "...", "images": ["photo.jpg"]} or {"messages": [...]}.'


@dataclass(frozen=True)
class Request:
    folder: Path
    conversation: Conversation
    files: Mapping[str, Path]
    """By tensor."""
    unread: list[str]
    """Tensor files under other names."""


def request_folders(dump: Path) -> list[Path]:
    """Empty if this is no dump. Folders of other things, such as images, are passed over."""

    def holds_request(folder: Path) -> bool:
        files = [REQUEST_FILE, *(name + suffix for name in NAMES for suffix in SUFFIXES)]
        return not folder.name.startswith(".") and any(os.path.lexists(folder / file) for file in files)

    inner = sorted(filter(holds_request, dump.iterdir()), key=lambda folder: (len(folder.name), folder.name))
    return [dump] * os.path.lexists(dump / REQUEST_FILE) + inner


def read_request(folder: Path, max_image_bytes: int) -> Request:
    conversation, files, unread = _conversation(folder / REQUEST_FILE, max_image_bytes), dict[str, Path](), []
    for path in sorted(folder.iterdir()):
        if path.suffix in SUFFIXES and path.stem in files:
            raise UserError(f"{folder} has both {files[path.stem].name} and {path.name}. Keep one.")
        if path.suffix in SUFFIXES and path.stem in NAMES:
            files[path.stem] = path
        elif (path.suffix in SUFFIXES or path.stem in NAMES) and not path.name.startswith("."):
            unread.append(path.name)
    if not files:
        raise UserError(
            f"{folder} has no tensor to check. Save any of {listed(NAMES, joiner='or')} in it, "
            f"as {listed(SUFFIXES, joiner='or')}."
        )
    return Request(folder, conversation, files, unread)


def _conversation(path: Path, max_image_bytes: int) -> Conversation:
    if not path.is_file():
        raise UserError(f"{path} is missing. {_FORM}")
    if path.stat().st_size > MAX_REQUEST_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_REQUEST_BYTES >> 20} MiB. Give its images as files.")
    try:
        request = json.loads(path.read_text(detect_encoding(path)).removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        fix = "Write paths with /, or double each backslash." if "\\escape" in str(error) else _FORM
        raise UserError(f"{path} is not valid JSON: {first_line(error)}. {fix}") from None
    if not isinstance(request, dict) or ("prompt" in request) == ("messages" in request):
        raise UserError(f"{path} needs either a prompt or messages. {_FORM}")
    if unknown := [key for key in request if key not in _KEYS]:
        raise UserError(f"{path} has the key {unknown[0]!r:.40}, which a dump does not take. {_FORM}")
    if request.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise UserError(f"{path} is not in version {FORMAT_VERSION} of the format. Update llava-trt.")

    def beside(source: object) -> object:
        if not isinstance(source, str) or source[:5].lower() == "data:" or "://" in source:
            return source
        if not os.path.isfile(file := path.parent / source.replace("\\", "/")):  # noqa: PTH113  (it never raises)
            raise UserError(f"The image {source!r:.200} is missing. Copy it into this folder, and give its name.")
        return file

    try:
        prompt, images = request.get("prompt", request.get("messages")), request.get("images")
        return to_conversation(prompt, images, max_image_bytes=max_image_bytes, find=beside)  # type: ignore[arg-type]
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def read_tensor(path: Path) -> Array:
    """As it was stored."""
    if not path.is_file():
        raise UserError(f"{path} is not a file. Copy it again.")
    _refuse_over_limit(path, path.stat().st_size)
    try:
        values = np.lib.format.open_memmap(path, "r") if path.suffix == ".npy" else _read_with_torch(path)
    except UserError:
        raise
    except Exception as error:  # A damaged file can raise anything.
        raise UserError(
            f"{path} is damaged, or holds more than numbers ({first_line(error):.100}). Nothing in a dump is "
            "ever run: save one plain tensor in it."
        ) from None
    _refuse_over_limit(path, 4 * values.size)
    return np.array(values)


def _read_with_torch(path: Path) -> Array:
    import torch
    from safetensors.torch import load_file

    if path.suffix == ".pt" and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            _refuse_over_limit(path, sum(member.file_size for member in archive.infolist()))
    with warnings.catch_warnings(action="ignore"):
        content: Any = torch.load(path, "cpu", weights_only=True) if path.suffix == ".pt" else load_file(path)
    if isinstance(content, dict):
        content = next(iter(content.values())) if len(content) == 1 else content.get(path.stem)
    if not isinstance(content, torch.Tensor):
        raise UserError(f"{path} does not hold one tensor, or one named {path.stem}. Save it with one.")
    # A view can repeat one stored value any number of times.
    _refuse_over_limit(path, 4 * math.prod(content.shape))
    if content.dtype == torch.bfloat16:
        return content.detach().view(torch.int16).numpy().view(numpy_dtype("bfloat16"))
    return content.detach().numpy()


def _refuse_over_limit(path: Path, size: int) -> None:
    if size > MAX_TENSOR_BYTES:
        raise UserError(
            f"{path} takes {size / 2**30:,.1f} GiB, and the limit is {MAX_TENSOR_BYTES >> 30} GiB a tensor. "
            "Dump a shorter request, or fewer tokens of its reply."
        )
