"""Stand-ins for other people's servers, over one of our models.

Each has the routes and fields of its server's source, and refuses, ignores or crashes on what that source does.
"""

from contextlib import contextmanager

from tests.stand_ins.json_server import json_server
from tests.stand_ins.servers.lmdeploy import LmDeploy
from tests.stand_ins.servers.openai import OpenAi
from tests.stand_ins.servers.sglang import SGLang
from tests.stand_ins.servers.vllm import Vllm

KINDS = {"openai": OpenAi, "vllm": Vllm, "sglang": SGLang, "lmdeploy": LmDeploy}


@contextmanager
def stand_in_server(kind, model, **options):
    """Yield the URL of a stand-in of one of `KINDS`. `options` are those of its class."""
    with json_server(KINDS[kind](model, **options).handle) as url:
        yield url
