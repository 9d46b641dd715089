"""Child processes in TensorRT-LLM's Python: their logs, and their end."""

import os
import queue
import signal
import socket
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from llava_trt.backends.trtllm.worker.wire import Channel, Message
from llava_trt.errors import EngineError, first_line

LOG_LINES = 6
LINE_LENGTH = 300
EXIT_SECONDS = 15
LOG_VARIABLE = "LLAVA_TRT_TRTLLM_LOG"


class Child:
    """A process in a session of its own, so that Ctrl-C reaches only us and its whole group can be ended."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        folder: Path | None = None,
        keep: Sequence[int] = (),
    ) -> None:
        try:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=environment,
                cwd=folder,
                pass_fds=keep,
                start_new_session=True,
            )
        except OSError as error:
            raise EngineError(f"Cannot start {command[0]}: {first_line(error)}. Check --trtllm-python.") from None
        self.pid = self._process.pid
        self._lines: deque[str] = deque(maxlen=LOG_LINES)
        self._logger = _start(self._read_log)

    def end(self, patience: float | None) -> int:
        """Wait for the process, kill what is left of it and of its children, and return its status."""
        family: list[psutil.Process] = []
        with suppress(psutil.Error):  # MPI's daemon leaves the group.
            family = psutil.Process(self.pid).children(recursive=True)
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(patience)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
            for member in family:
                with suppress(psutil.Error):
                    member.kill()
        status = self._process.wait()
        self._logger.join(timeout=2)
        return status

    def account(self, status: int) -> str:
        """How it ended, in one line."""
        ending = f"signal {-status}" if status < 0 else f"status {status}"
        return f"ended with {ending}. Its last lines: {' | '.join(self._lines) or '(none)'}"

    def _read_log(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as output:
            for data in output:
                if os.environ.get(LOG_VARIABLE):
                    with suppress(OSError):
                        os.write(2, data)
                line = " ".join(data.decode(errors="replace").split())
                # The cause of a C++ or Python error would be pushed out by its stack frames.
                if line and not data[:1].isspace() and " 0x" not in line[:8]:
                    self._lines.append(line[:LINE_LENGTH])


def run_step(what: str, command: Sequence[str], environment: Mapping[str, str], folder: Path) -> None:
    child = Child(command, environment, folder)
    if status := child.end(patience=None):
        raise EngineError(f"{what} {child.account(status)}. Set {LOG_VARIABLE}=1 to see its whole log.")


class Worker:
    """One run of the worker. Sending never blocks, so the thread that receives may send too."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        on_message: Callable[[Message], None],
        on_exit: Callable[[str], None],
    ) -> None:
        self._connection, theirs = socket.socketpair()
        with theirs:
            self._child = Child([*command, str(theirs.fileno())], environment, keep=[theirs.fileno()])
        self.pid = self._child.pid
        self._channel = Channel(self._connection)
        self._outbox: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._writer = _start(self._write)
        self._reader = _start(lambda: self._read(on_message, on_exit))

    def send(self, message: Message) -> None:
        self._outbox.put(message)

    def stop(self, at_once: bool = False) -> None:
        """Hang up, and return once the worker has gone."""
        self._hang_up()
        if at_once and self._reader.is_alive():
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
        self._reader.join()

    def _hang_up(self) -> None:
        self._outbox.put(None)
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def _write(self) -> None:
        with suppress(OSError):  # The reader reports the worker's end.
            while message := self._outbox.get():
                self._channel.send(message)

    def _read(self, on_message: Callable[[Message], None], on_exit: Callable[[str], None]) -> None:
        fault = ""
        try:
            while True:
                on_message(self._channel.receive())
        except EOFError:
            pass
        except Exception as error:
            fault = f"sent an unusable message ({first_line(error)}) and "
        self._hang_up()
        status = self._child.end(EXIT_SECONDS)
        self._writer.join()
        self._connection.close()
        on_exit(fault + self._child.account(status))


class Calls:
    """A worker that answers each message with one. If it has died, the next call starts another."""

    def __init__(self, name: str, command: Sequence[str], environment: Mapping[str, str], opening: Message) -> None:
        self._name, self._command, self._environment, self._opening = name, command, environment, opening
        self._worker: Worker | None = None
        self.offer = self._open().fields

    def call(self, message: Message) -> Message:
        if self._worker is None:
            self._open()
        return self._ask(message)

    def close(self, at_once: bool = True) -> None:
        if worker := self._worker:
            self._worker = None
            worker.stop(at_once)

    def _open(self) -> Message:
        self._replies: queue.SimpleQueue[Message | str] = queue.SimpleQueue()
        self._worker = Worker(self._command, self._environment, self._replies.put, self._replies.put)
        return self._ask(self._opening)

    def _ask(self, message: Message) -> Message:
        assert self._worker is not None
        try:
            self._worker.send(message)
            if isinstance(reply := self._replies.get(), str):
                raise EngineError(f"{self._name} in {self._command[0]} {reply.rstrip('.')}.")
        except BaseException:  # After Ctrl-C too, or this reply would be taken for the next one.
            self.close()
            raise
        return reply


def _start(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, daemon=True, name="llava-trt-trtllm")
    thread.start()
    return thread
