"""Results on disk: a JSON file for each, and a safetensors file for each distinct tensor."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save_file

from llava_trt.dtypes import Array
from llava_trt.engine.cache import mark_used
from llava_trt.engine.plan import fingerprint
from llava_trt.errors import UserError, validated
from llava_trt.options import Frozen
from llava_trt.storage import atomic_file, cache_dir, write_text

HEADER_FILE = "llava-trt-traces.json"
FORMAT_VERSION = 1
MAX_BYTES = 4 * 2**30
_DIGEST = re.compile("[0-9a-f]{32}")


@dataclass(frozen=True)
class Record:
    """What one step gave. Its tensors stay on disk until they are asked for."""

    fields: Mapping[str, Any] = field(default_factory=dict)
    tensors: Mapping[str, Path] = field(default_factory=dict)
    lasting: bool = False
    """It depends on the reference alone, so a later diagnosis can use it."""
    error: str | None = None
    """What the step raised."""
    blocked: bool = False
    """The step did not run, since an earlier one raised."""
    unavailable: bool = False
    """It is no evidence: the reference cannot run here, or a request to another engine failed."""

    @property
    def ok(self) -> bool:
        return not (self.error or self.blocked or self.unavailable)

    @property
    def obstacle(self) -> str:
        """Why there is no result. It follows "as"."""
        if self.error:
            return f"the request failed ({self.error})"
        return self.fields.get("reason") or "the reference cannot run here, or the engine cannot be given its values"

    @cached_property
    def digest(self) -> str:
        return fingerprint(self.fields, {name: path.stem for name, path in self.tensors.items()})

    def __contains__(self, name: str) -> bool:
        return name in self.tensors or name in self.fields

    def __getitem__(self, name: str) -> Any:
        return load_file(self.tensors[name])["values"] if name in self.tensors else self.fields[name]


class Store:
    """Records by key. Every file is written whole or not at all, so several processes may share a folder."""

    def __init__(self, folder: Path, lasting: bool = False) -> None:
        self.folder = folder
        self.grew = False
        self.write_error: OSError | None = None
        if _is_cached(folder):
            mark_used(folder)
        self._lasting = lasting
        self._used: set[Path] = set()

    def get(self, key: str) -> Record | None:
        """A record that is damaged, or whose tensors were pruned, counts as absent."""
        try:
            content = json.loads(self._record_path(key).read_bytes())
            tensors = {name: self._tensor_path(digest) for name, digest in content["tensors"].items()}
            record = Record(dict(content["fields"]), tensors, self._lasting)
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return None
        if not all(path in self._used or _is_whole(path) for path in tensors.values()):
            return None
        self._used.update(tensors.values())
        return record

    def put(self, key: str, values: Mapping[str, Any]) -> Record:
        """`values` are arrays, and whatever JSON can hold."""
        try:
            return self._put(key, values)
        except OSError as error:
            self.write_error = error
            raise

    def _put(self, key: str, values: Mapping[str, Any]) -> Record:
        digests = {name: self._put_tensor(value) for name, value in values.items() if isinstance(value, np.ndarray)}
        fields = {name: value for name, value in values.items() if name not in digests}
        text, path = json.dumps({"fields": fields, "tensors": digests}), self._record_path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, text)
        tensors = {name: self._tensor_path(digest) for name, digest in digests.items()}
        return Record(json.loads(text)["fields"], tensors, self._lasting)

    def prune(self, max_bytes: int = MAX_BYTES) -> None:
        """Delete the oldest tensors that this run has not used, until the folder fits."""
        with suppress(OSError):
            found = self.folder.glob("tensors/*.safetensors")
            files = {path: path.stat() for path in found if _DIGEST.fullmatch(path.stem)}
            excess = sum(status.st_size for status in files.values()) - max_bytes
            for path in sorted(files.keys() - self._used, key=lambda path: files[path].st_mtime_ns):
                if excess <= 0:
                    return
                path.unlink()
                excess -= files[path].st_size

    def _put_tensor(self, values: Array) -> str:
        values = np.ascontiguousarray(values)
        content = hashlib.sha256(f"{values.dtype}{values.shape}".encode())
        content.update(values.data)
        path = self._tensor_path(content.hexdigest()[:32])
        if path not in self._used and not _is_whole(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_file(path) as scratch:
                scratch.touch()
                mode = scratch.stat().st_mode  # safetensors would leave the file to its owner alone.
                try:
                    save_file({"values": values}, scratch)
                except SafetensorError as error:
                    if not (number := re.search(r"os error (\d+)", str(error))):
                        raise
                    raise OSError(int(number[1]), os.strerror(int(number[1])), os.fspath(path)) from None
                scratch.chmod(mode)
            self.grew = True
        self._used.add(path)
        return path.stem

    def _record_path(self, key: str) -> Path:
        return self.folder / "records" / f"{key}.json"

    def _tensor_path(self, digest: str) -> Path:
        if not _DIGEST.fullmatch(digest):
            raise ValueError("not a digest")
        return self.folder / "tensors" / f"{digest}.safetensors"


def _is_cached(folder: Path) -> bool:
    return folder.parent == cache_dir() / "traces"


def _is_whole(path: Path) -> bool:
    try:
        with safe_open(path, "numpy") as file:
            return file.keys() == ["values"]
    except (OSError, SafetensorError):
        return False


class Header(Frozen):
    """Whose traces a folder holds."""

    format_version: int = FORMAT_VERSION
    reference: str
    identity: str
    transformers: str


def read_header(folder: Path) -> Header | None:
    try:
        return _read_header(folder)
    except UserError:
        if _is_cached(folder):  # Its name says whose traces it holds, so the header can be written again.
            return None
        raise


def _read_header(folder: Path) -> Header | None:
    path, fix = folder / HEADER_FILE, "Record the traces again in an empty folder."
    if not path.is_file():
        return None
    try:
        content = json.loads(path.read_bytes())
        version = content["format_version"]
    except (ValueError, LookupError, TypeError, RecursionError):
        raise UserError(f"{path} is damaged. {fix}") from None
    if version != FORMAT_VERSION:
        raise UserError(f"{folder} has trace format {version!r:.20}, and this release reads {FORMAT_VERSION}. {fix}")
    return validated(Header, content, f"field in {path}:")


def write_header(folder: Path, header: Header) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_text(folder / HEADER_FILE, header.model_dump_json(indent=1))
