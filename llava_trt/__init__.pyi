# What `__getattr__` gives, for editors and type checkers.
from llava_trt.calibration.build import build
from llava_trt.checkpoint.convert import convert
from llava_trt.diagnosis.command import diagnose
from llava_trt.diagnosis.contract import check_subject
from llava_trt.diagnosis.subjects.protocol import Subject
from llava_trt.engine.load import load
from llava_trt.engine.model import Model
from llava_trt.errors import UserError
from llava_trt.language.reply import Reply
from llava_trt.multiple_choice.evaluate import evaluate

__all__ = [
    "Model",
    "Reply",
    "Subject",
    "UserError",
    "build",
    "check_subject",
    "convert",
    "diagnose",
    "evaluate",
    "load",
]
__version__: str
