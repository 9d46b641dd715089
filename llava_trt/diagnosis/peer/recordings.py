"""A server's replies in a folder of traces, against which a later server is judged."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from llava_trt.diagnosis.recording.traces import Header, Store, read_header, write_header
from llava_trt.errors import UserError

_IDENTITY = "a recording of a server"


def is_recording(folder: Path) -> bool:
    header = read_header(folder)
    return header is not None and header.identity == _IDENTITY


@contextmanager
def new_recording(folder: Path, name: str) -> Iterator[Store]:
    """It appears whole or not at all, and never mixes two servers' replies."""
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} is not empty, and a recording is never overwritten. Give --traces a new folder.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".recording-") as scratch:
        write_header(draft := Path(scratch, "draft"), Header(reference=name, identity=_IDENTITY, transformers=""))
        yield Store(draft)
        draft.replace(folder.resolve())
