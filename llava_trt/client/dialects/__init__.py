"""What each kind of server offers beyond the OpenAI API. A file for each."""

from llava_trt.client.dialects.base import Dialect, Unsupported
from llava_trt.client.server import Server

__all__ = ["Dialect", "Unsupported", "dialect_of"]


def dialect_of(server: Server) -> Dialect:
    return Dialect(server)
