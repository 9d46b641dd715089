"""Finds a folder of model files, here or on the hub, and identifies it by content."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from llava_trt.checkpoint.files import NON_LORA_FILE, PROJECTOR_FILE
from llava_trt.errors import UserError, first_line
from llava_trt.storage import DISK_FULL, cache_dir, expanded, real_folder, write_text

SETTINGS_SUFFIXES = (".json", ".jinja", ".model", ".txt")
_WEIGHT_SUFFIXES = (".safetensors", ".bin")
# Repositories keep a second copy of their weights under these names, for open_clip and for Mistral's own code.
_OTHER_FORMATS = ("open_clip", "consolidated")
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_REMEMBER_DIGEST_ABOVE = 2**24
_SECONDS_BEFORE_A_BAR = 2


def find(name: str, revision: str | None = None, weights: bool = True, stem: str = "") -> tuple[str, Path, str | None]:
    """A hub id or an absolute path, the folder, and the hub's revision.

    The weights that are fetched are transformers', or else those whose files' names start with `stem`.
    """
    path = expanded(name)
    if name and os.path.isdir(path):  # noqa: PTH112  (Path.is_dir raises on a name that is too long)
        return str(folder := real_folder(path)), folder, None
    if os.path.isfile(path):  # noqa: PTH113
        raise UserError(f"{name} is a file. Give the folder that holds the checkpoint or the engine.")
    if not _HUB_ID.fullmatch(name):
        raise UserError(f"There is no folder {name!r}. Give a checkpoint folder, an engine folder or a hub id.")
    folder = _download(name, revision, weights, stem)
    return name, folder, folder.name


def near(folder: Path, name: str) -> str:
    """A path that a config in `folder` names. Training wrote it relative to some folder at or above this one."""
    places = (parent / name for parent in (folder, *folder.parents[:3]))
    return str(next((place for place in places if name and os.path.exists(place)), name))  # noqa: PTH110


def _download(repository: str, revision: str | None, weights: bool, stem: str, also: tuple[str, ...] = ()) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError

    others = () if stem else _OTHER_FORMATS
    ignored = ["*/*", *(f"{start}*{suffix}" for start in others for suffix in _WEIGHT_SUFFIXES)]

    def fetch(*endings: str) -> Path:
        patterns = [*(f"*{suffix}" for suffix in SETTINGS_SUFFIXES), *(f"{stem}*{ending}" for ending in endings)]
        wanted: dict[str, Any] = {"revision": revision, "allow_patterns": patterns, "ignore_patterns": ignored}
        try:
            return Path(snapshot_download(repository, tqdm_class=_download_bar(), **wanted))
        except Exception:
            with contextlib.suppress(OSError):  # The library falls back on its cache, but not when a proxy fails.
                return Path(snapshot_download(repository, local_files_only=True, **wanted))
            raise

    try:
        if not weights:
            return fetch(*also)
        folder = fetch(".safetensors", NON_LORA_FILE, PROJECTOR_FILE)
        found = any(not file.name.startswith(others) for file in folder.glob(f"{stem}*.safetensors"))
        return folder if found else fetch(".bin")
    except GatedRepoError:
        raise UserError(f"{repository} is gated. Accept its terms on its hub page, then run `hf auth login`.") from None
    except Exception as error:  # Its HTTP client's errors and its own share no base class.
        if isinstance(error, OSError) and error.errno in DISK_FULL:
            raise UserError(f"The disk is too full to download {repository}. Free some, or move HF_HOME.") from None
        raise UserError(
            f"{repository} is not a folder here, and the hub did not supply it ({first_line(error)}). "
            "Check the name and the network; for a gated or private model, run `hf auth login`."
        ) from None


def _download_bar() -> Any:
    """The hub's progress bar, which stays hidden unless something takes time to download."""
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": _SECONDS_BEFORE_A_BAR})

        def display(self, *arguments: Any, **options: Any) -> bool:
            return bool(self.total and super().display(*arguments, **options))

    return Bar


def folder_digest(folder: Path, weights: bool = True) -> str:
    suffixes = SETTINGS_SUFFIXES + (_WEIGHT_SUFFIXES if weights else ())
    files = [file for file in sorted(folder.iterdir()) if file.suffix in suffixes and file.is_file()]
    return joint_digest(f"{file.name}\0{file_digest(file)}" for file in files)


def code_digest(name: str, folder: Path, revision: str | None) -> str:
    """Of a checkpoint's Python files. They are fetched if it is on the hub, and not run."""
    if revision:
        _download(name, revision, weights=False, stem="", also=(".py",))
    return joint_digest(f"{file.name}\0{file_digest(file)}" for file in sorted(folder.glob("*.py")))


def joint_digest(parts: Iterable[str]) -> str:
    return hashlib.sha256(os.fsencode("".join(parts))).hexdigest()


def file_digest(file: Path) -> str:
    """A file's SHA-256. A large file is read once: the digest is remembered until the file changes."""
    real = file.resolve()
    status = real.stat()
    if status.st_size < _REMEMBER_DIGEST_ABOVE:
        return hashlib.sha256(real.read_bytes()).hexdigest()
    state = f"{real}:{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
    memo = cache_dir() / "digests" / hashlib.sha256(os.fsencode(state)).hexdigest()
    with contextlib.suppress(OSError):
        return memo.read_text()
    with real.open("rb") as content:
        digest = hashlib.file_digest(content, "sha256").hexdigest()
    with contextlib.suppress(OSError):  # A read-only cache only costs time.
        memo.parent.mkdir(parents=True, exist_ok=True)
        write_text(memo, digest)
    return digest
