"""What each kind of server offers beyond the OpenAI API. A file for each."""

from llava_trt.client.dialects.base import Dialect, Unsupported
from llava_trt.client.dialects.llama_server import LlamaServer
from llava_trt.client.dialects.own import OwnServer
from llava_trt.client.dialects.sglang import SGLang
from llava_trt.client.dialects.trtllm import TrtllmServe
from llava_trt.client.dialects.vllm import Vllm
from llava_trt.client.server import Server

__all__ = ["Dialect", "Unsupported", "dialect_of"]

_BY_OWNER: dict[str, type[Dialect]] = {
    "llamacpp": LlamaServer,
    "llava-trt": OwnServer,
    "sglang": SGLang,
    "tensorrt_llm": TrtllmServe,
    "vllm": Vllm,
}


def dialect_of(server: Server) -> Dialect:
    """This sends a few tiny requests, since what a server offers depends on its release and its flags."""
    return _BY_OWNER.get(str(server.card.get("owned_by")), Dialect)(server)
