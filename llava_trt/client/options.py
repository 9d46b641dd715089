"""What a user can choose about a server. The docstrings are the flags' help."""

from typing import Annotated

from pydantic import Field

from llava_trt.options import Frozen


class ServerOptions(Frozen):
    """Choices for a model that is a URL."""

    api_key: str | None = Field(default=None, repr=False)
    """The server's key. Default: $LLAVA_TRT_API_KEY. OpenAI and $OPENAI_BASE_URL also get $OPENAI_API_KEY."""
    served_model: str | None = None
    """The model to ask for. Default: the only one that the server lists."""
    concurrency: Annotated[int, Field(ge=1, le=1024)] = 8
    """Requests in flight at once. Default: 8."""
    timeout: Annotated[float, Field(gt=0, le=86400)] = 300
    """Seconds to wait for a reply, or for a server that is restarting. Default: 300."""
    retries: Annotated[int, Field(ge=0, le=100)] = 3
    """Further tries after a time-out, a lost connection or a busy server. Default: 3."""


def is_url(model: object) -> bool:
    return isinstance(model, str) and model.strip().lower().startswith(("http://", "https://"))
