"""Finds the kind of subject that a name means."""

from importlib.metadata import entry_points

from llava_trt.diagnosis.subjects.dump import DumpSubject
from llava_trt.diagnosis.subjects.log import LogSubject
from llava_trt.diagnosis.subjects.protocol import Subject
from llava_trt.diagnosis.subjects.server import ServerSubject
from llava_trt.diagnosis.subjects.trtllm import TrtllmSubject
from llava_trt.errors import UserError, first_line

ENTRY_POINT = "llava_trt.subjects"


def kind_of(name: str) -> type[Subject] | None:
    """None for a name that `load` takes."""
    for built_in in (ServerSubject, TrtllmSubject, DumpSubject):
        if built_in.recognises(name):
            return built_in
    for entry in sorted(entry_points(group=ENTRY_POINT), key=lambda entry: entry.name):
        try:
            kind = entry.load()
            if kind.recognises(name):
                return kind
        except UserError:
            raise
        except Exception as error:
            raise UserError(
                f"The plug-in {entry.name} ({entry.value}) is broken: {first_line(error)}. Update or uninstall it."
            ) from error
    return LogSubject if LogSubject.recognises(name) else None  # Last, as a plug-in may have files of such a name.
