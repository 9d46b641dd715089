"""The worker. It reads calls from its standard input until that closes, and answers each with a result or an error."""

import os
import pickle
import shlex
import sys
from operator import attrgetter
from typing import Any, BinaryIO

from llava_trt_llama_cpp.messages import RELEASE, Refusal, Settings, Unusable


def _open(settings: Settings) -> Any:
    command = shlex.join([sys.executable, "-m", "pip", "install", f"llama-cpp-python=={RELEASE}"])
    fix = f"Run `{command}`, or in a clone `pip install '.[llama-cpp]'`."
    try:
        import llama_cpp

        if llama_cpp.__version__ != RELEASE:
            raise Unusable(f"A GGUF file needs llama-cpp-python {RELEASE}, and this is {llama_cpp.__version__}. {fix}")
        from llava_trt_llama_cpp.library.runtime import Runtime
    except (ImportError, OSError, RuntimeError, AttributeError) as error:  # The last three are a library that is off.
        raise Unusable(f"A GGUF file needs llama-cpp-python, which does not load ({error}). {fix}") from None
    return Runtime(settings)


def serve(calls: BinaryIO, answers: BinaryIO) -> None:
    runtime = None
    while True:
        try:
            name, arguments = pickle.load(calls)
        except EOFError:
            return
        try:
            runtime = runtime or _open(*arguments)
            answer = runtime.facts() if name == "open" else attrgetter(name)(runtime)(*arguments)
        except (Refusal, Unusable) as error:
            answer = error
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    own_output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What the library prints goes to the log.
    serve(sys.stdin.buffer, own_output)
