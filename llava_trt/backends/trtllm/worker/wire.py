"""Messages between llava-trt and the worker: a length, a JSON header, then each tensor's raw bytes.

To the worker: `open` first, then `submit`, `cancel`, and `choose`, which answers `logits`.
From the worker: `ready` first, then `tokens`, `error`, and `logits` at each step of a steered request.
A vision plan's worker answers `open` with `ready`, and each `run` with a `result`.
A whole checkpoint's worker answers `rgb`, `prepare` and `reply` with a `result` or an `error`.
"""

import json
import math
import socket
import struct
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt

# A worker that is restarted after an upgrade runs newer files than its parent.
VERSION = 1
_PREFIX = struct.Struct("<II")  # The version, and the header's size.
_DTYPES = ("float16", "float32")
_READ_BYTES = 2**18


@dataclass(frozen=True)
class Message:
    kind: str
    fields: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, npt.NDArray[Any]] = field(default_factory=dict)


class Channel:
    """One end of a socket pair. Any thread may send; one receives."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._sending = threading.Lock()

    def send(self, message: Message) -> None:
        layout = {name: [_checked(tensor.dtype.name), tensor.shape] for name, tensor in message.tensors.items()}
        header = json.dumps([message.kind, message.fields, layout]).encode()
        with self._sending:
            self._connection.sendall(_PREFIX.pack(VERSION, len(header)) + header)
            for tensor in message.tensors.values():
                self._connection.sendall(np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data)

    def receive(self) -> Message:
        """Raises EOFError once the other end has gone, and ValueError if what it sent is not a message."""
        version, size = _PREFIX.unpack(self._read(_PREFIX.size))
        if version != VERSION:
            raise ValueError(f"A message has format {version}, not {VERSION}. Restart llava-trt after an upgrade.")
        kind, fields, layout = _parsed(self._read(size))
        tensors = {}
        for name, (dtype, shape) in layout.items():
            data = self._read(np.dtype(_checked(dtype)).itemsize * math.prod(shape))
            tensors[name] = np.frombuffer(data, dtype).reshape(shape)
        return Message(kind, fields, tensors)

    def _read(self, size: int) -> bytearray:
        """Takes memory as the bytes arrive, since a damaged size can be any number."""
        data = bytearray()
        while len(data) < size:
            try:
                piece = self._connection.recv(min(size - len(data), _READ_BYTES))
            except ConnectionError:
                piece = b""
            if not piece:
                raise EOFError
            data += piece
        return data


def _parsed(header: bytearray) -> tuple[str, dict[str, Any], dict[str, Any]]:
    with suppress(AttributeError, RecursionError, TypeError, ValueError):
        kind, fields, layout = json.loads(header)
        shapes = [shape for _, shape in layout.values()]
        sized = all(isinstance(shape, list) and all(type(n) is int and n >= 0 for n in shape) for shape in shapes)
        if sized and isinstance(kind, str) and isinstance(fields, dict):
            return kind, fields, layout
    raise ValueError("A message's header is damaged.")


def _checked(dtype: str) -> str:
    if dtype not in _DTYPES:
        raise ValueError(f"Tensors cross as {' or '.join(_DTYPES)}, not as {dtype}.")
    return dtype
