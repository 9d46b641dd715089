"""Runs a vision plan that this Python's TensorRT built, until the parent hangs up."""

import socket
from contextlib import suppress
from pathlib import Path

import tensorrt

from .plan import PlanError, PlanRunner
from .wire import Channel, Message

try:
    from cuda.bindings import runtime as cuda
except ImportError:  # Its name before cuda-python 12.6, which the releases of 2024 came with.
    from cuda import cudart as cuda


def main(path: str, descriptor: str) -> None:
    channel = Channel(socket.socket(fileno=int(descriptor)))
    logger = tensorrt.Logger(tensorrt.Logger.ERROR)
    try:
        with suppress(EOFError, BrokenPipeError):
            channel.receive()
            runner = PlanRunner(tensorrt.Runtime(logger), cuda, Path(path), 0)
            channel.send(Message("ready", {"inputs": runner.inputs, "outputs": runner.outputs}))
            while True:
                request = channel.receive()
                channel.send(Message("result", {}, runner.run(request.tensors, request.fields["outputs"])))
    except PlanError as error:
        raise SystemExit(f"In TensorRT {tensorrt.__version__}, {error}") from None
