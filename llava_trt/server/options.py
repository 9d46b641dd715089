"""What a user can choose when serving a model. The docstrings are the flags' help."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt

from llava_trt.options import Frozen

Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class ServeOptions(Frozen):
    served_model_name: Annotated[str, Field(min_length=1)] | None = None
    """The name by which clients ask for the model. Default: MODEL as given."""
    api_key: str | None = Field(default=None, repr=False)
    """The key that clients must send. Default: $LLAVA_TRT_API_KEY, or none."""
    max_queue: NonNegativeInt = 64
    """Replies that may wait beyond one full batch. Further requests get status 429."""
    max_body_mib: PositiveInt = 32
    """Refuse a larger request. Its remote images together get as much again."""
    max_images: NonNegativeInt = 8
    """Refuse a request with more images."""
    allow_image_host: tuple[str, ...] = ()
    """Fetch image URLs from this host: a name, *.example.com, * for any public host, an address or a network."""
    allow_prompt_embeds: bool = False
    """Let a request carry its own prompt embeddings."""
    image_timeout: Seconds = 10
    """Seconds allowed for fetching one remote image."""
    client_timeout: Seconds = 60
    """Seconds that a client may take to send its headers, and again its body, or may leave a reply unread."""
