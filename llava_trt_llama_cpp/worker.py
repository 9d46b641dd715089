"""llama.cpp in a process of its own. It ends the process on a failed assertion, and that must not end ours."""

import hashlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import suppress
from typing import Any

from llava_trt import UserError
from llava_trt_llama_cpp.messages import Array, Refusal, Unusable

REMEMBERED_BYTES = 128 * 2**20
LOG_LINES, LINE_LENGTH = 3, 200


class Worker:
    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "llava_trt_llama_cpp.library"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            # ggml would otherwise start a debugger on itself, and bury the failed assertion in its output.
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GGML_NO_BACKTRACE": "1"},
        )
        self._remembered: dict[str, dict[bytes, Array]] = defaultdict(dict)

    def call(self, name: str, *arguments: Any) -> Any:
        calls, answers = self._process.stdin, self._process.stdout
        assert calls
        assert answers
        logged = os.fstat(self._log.fileno()).st_size
        try:
            pickle.dump((name, arguments), calls)
            calls.flush()
            answer = pickle.load(answers)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = self._process.wait()
            ending = f"signal {-status}" if status < 0 else f"status {status}"
            raise UserError(
                f"llama.cpp ended with {ending} in {name}{self._said(logged)}. "
                "Check that both GGUF files are whole, and that there is memory for them."
            ) from None
        if isinstance(answer, Unusable):
            cause, stop, fix = str(answer).partition(". ")
            raise UserError(cause + self._said(logged) + stop + fix)
        if isinstance(answer, Refusal):
            raise answer
        return answer

    def recall(self, name: str, *arguments: Any) -> Array:
        """As `call`, for a function of its arguments alone. The latest results of each are kept."""
        known, key = self._remembered[name], hashlib.sha256(pickle.dumps(arguments)).digest()
        known[key] = result = known.pop(key) if key in known else self.call(name, *arguments)
        while sum(array.nbytes for array in known.values()) > REMEMBERED_BYTES:
            del known[next(iter(known))]
        return result

    def close(self) -> None:
        self._process.kill()
        with suppress(OSError), self._log, self._process:
            pass

    def _said(self, start: int) -> str:
        self._log.seek(start)
        lines = [line for line in self._log.read().decode(errors="replace").splitlines() if line[:1].strip()]
        shown = ["".join(filter(str.isprintable, line))[:LINE_LENGTH] for line in lines[-LOG_LINES:]]
        return f" ({' | '.join(shown)})" if shown else ""
