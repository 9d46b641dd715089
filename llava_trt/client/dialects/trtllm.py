"""trtllm-serve. It refuses any field that it does not know, and shows no token ids."""

from llava_trt.client.dialects.base import Dialect


class TrtllmServe(Dialect):
    name = "trtllm-serve"

    def _probe(self) -> None:
        self.advice = {
            "prompt": "Compare its chat template with the checkpoint's. --chat_template replaces it.",
            "image": "Check --media_io_kwargs, which sets how it loads images.",
        }
        self._probe_tokens()
