"""A file of requests with the replies that some engine gave. It can be asked nothing new."""

import os

from llava_trt.diagnosis.subjects.protocol import Subject
from llava_trt.storage import expanded

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".log", ".txt", ".csv", ".tsv", ".parquet", ".xlsx", ".xls")


class LogSubject(Subject):
    label = "a log of replies"
    takes = frozenset()
    holds_replies = True

    @classmethod
    def recognises(cls, name: str) -> bool:
        """Also if the file is missing, so that the error says so."""
        return name.lower().removesuffix(".gz").endswith(_SUFFIXES) and not os.path.isdir(expanded(name))  # noqa: PTH112
