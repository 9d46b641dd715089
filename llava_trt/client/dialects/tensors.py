"""Tensors as vLLM and trtllm-serve take them."""

import base64
import io

from llava_trt.dtypes import Array

NO_TENSOR = base64.b64encode(b"probe").decode()
"""Bytes that are no tensor never reach the engine, as rows of the wrong width might."""


def encoded_rows(embeds: Array) -> str:
    import torch

    torch.save(torch.tensor(embeds), file := io.BytesIO())
    return base64.b64encode(file.getvalue()).decode()
