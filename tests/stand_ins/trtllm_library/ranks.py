"""The engine in a process of its own, as mpi4py starts it: `__main__` is run again, and all else is pickled."""

import importlib
import os
import pickle
import runpy
import socket
import subprocess
import sys
import threading
import types
from contextlib import suppress

from tests.stand_ins.trtllm_library import ENVIRONMENT, spawn_rank

_IS_WORKER = "STAND_IN_IS_WORKER"


class _Line:
    def __init__(self, connection):
        self.connection, self._reader, self._lock = connection, connection.makefile("rb"), threading.Lock()

    def send(self, message):
        data = pickle.dumps(message)
        with self._lock:
            self.connection.sendall(data)

    def receive(self):
        """None once the other side has gone."""
        with suppress(EOFError, ConnectionError):
            return pickle.load(self._reader)


class Proxy:
    """Looks like an `Engine`. One process computes for all ranks, and idle ones stand for them in the journal."""

    def __init__(self, setup, reply, modules):
        if _IS_WORKER in os.environ:
            raise RuntimeError("The main script or module attempted to spawn new MPI worker processes.")
        late = {name: value for name, value in os.environ.items() if name.startswith(("TLLM", "TRTLLM"))}
        environment = ENVIRONMENT | (late if setup.release >= (1, 3) else {}) | {_IS_WORKER: "1"}
        ours, theirs = socket.socketpair()
        code = f"import tensorrt_llm, {__name__} as ranks; ranks.work({theirs.fileno()})"
        with theirs:  # It shares standard output.
            self._worker = subprocess.Popen(
                [sys.executable, "-c", code], env=environment, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]
            )
        self._line, main = _Line(ours), sys.modules["__main__"]
        self.send = self._line.send
        self.send((sys.path, sys.argv, main.__spec__ and main.__spec__.name, getattr(main, "__file__", None), modules))
        self.send(setup)
        if (started := self._line.receive()) is not True:
            self._worker.wait()
            raise RuntimeError("Executor worker returned error") from started
        self._ranks = [spawn_rank() for _ in range(setup.args.tensor_parallel_size)]
        self.thread = threading.Thread(target=self._listen, args=(reply,), daemon=True)
        self.thread.start()

    def _listen(self, reply):
        while message := self._line.receive():
            reply(*message)
        for process in (self._worker, *self._ranks):
            process.kill()
            process.wait()


def work(descriptor):
    line = _Line(socket.socket(fileno=descriptor))
    sys.path[:], sys.argv[:], name, path, modules = line.receive()
    try:
        main = types.ModuleType("__worker__")
        if name:
            vars(main).update(runpy.run_module(name, run_name="__worker__", alter_sys=True))
        elif path:
            vars(main).update(runpy.run_path(path, run_name="__worker__"))
        sys.modules["__main__"] = sys.modules["__worker__"] = main
        for module in modules:
            importlib.import_module(module)
        from tests.stand_ins.trtllm_library.engine import Engine

        engine = Engine(line.receive(), lambda *message: line.send(message))
    except Exception as error:
        line.send(RuntimeError(f"{type(error).__name__}: {error}"))
        raise
    line.send(True)
    while (message := line.receive()) is not None:
        engine.send(message)
    os._exit(0)
