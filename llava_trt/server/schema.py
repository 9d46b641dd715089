"""The requests that the server takes. The docstrings appear on the OpenAPI page."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    NonNegativeInt,
    PositiveInt,
    Tag,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from llava_trt.language.sampling import Sampling

MAX_TOP_LOGPROBS = 20
COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions.
UNSUPPORTED = "unsupported"

Penalty = Annotated[float, Field(ge=-2, le=2)]
Fraction = Annotated[float, Field(ge=0, le=1)]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]
Choices = Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1, max_length=1024)]
TokenIds = Annotated[list[Annotated[int, Field(ge=0, strict=True)]], Field(min_length=1, fail_fast=True)]
Nothing = Annotated[list[Any], Field(max_length=0)]
Texts = Annotated[list[str], Field(fail_fast=True)]


def _otherwise(reason: str) -> WrapValidator:
    """For a field that takes only the values that ask for nothing. Any other is valid in OpenAI's or vLLM's API."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise PydanticCustomError(UNSUPPORTED, "{reason}", {"reason": reason}) from None

    return WrapValidator(validate)


_NO_TOOLS = "is for tool calling, which this server does not support"
NoTools = _otherwise(_NO_TOOLS)
DefaultOnly = _otherwise("is not supported, except at its default")


class Strict(BaseModel):
    """An unknown field is refused, since it may be meant to change the result. A null is a field left out."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if isinstance(fields, dict):
            return {name: value for name, value in fields.items() if value is not None}
        return fields


class TextPart(Strict):
    type: Literal["text"]
    text: str


class ImageUrl(Strict):
    url: str
    """A data URL or, if the server allows its host, an http or https URL."""
    detail: Literal["auto", "high", "low"] = "auto"
    """low is refused where the model cuts images into tiles."""


class ImagePart(Strict):
    type: Literal["image_url"]
    image_url: ImageUrl


def _part_type(part: Any) -> str | None:
    return f"{part.get('type')} part" if isinstance(part, dict) else None


Part = Annotated[
    Annotated[TextPart, Tag("text part")] | Annotated[ImagePart, Tag("image_url part")],
    Discriminator(_part_type, custom_error_type="part", custom_error_message="its type must be text or image_url"),
]


class ChatMessage(Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[list[Part], Field(fail_fast=True)]
    name: str | None = None
    """Not shown to the model."""
    # Clients send a reply back as they got it.
    tool_calls: Annotated[Nothing, NoTools] = []
    annotations: Annotated[Nothing, DefaultOnly] = []

    @model_validator(mode="before")
    @classmethod
    def _an_empty_reply_may_be_null(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and fields.get("role") == "assistant" and fields.get("content") is None:
            return {**fields, "content": ""}
        return fields

    @model_validator(mode="before")
    @classmethod
    def _is_no_tool_result(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and fields.get("role") in ("tool", "function"):
            raise PydanticCustomError(UNSUPPORTED, "{reason}", {"reason": _NO_TOOLS})
        return fields

    @property
    def parts(self) -> list[TextPart | ImagePart]:
        return [TextPart(type="text", text=self.content)] if isinstance(self.content, str) else self.content


class JsonSchema(Strict):
    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None
    """The schema is enforced either way."""


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _schema_goes_with_its_type(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema and the field json_schema go together")
        return self


class StructuredOutputs(Strict):
    choice: Choices
    """The reply is exactly one of these."""


class StreamOptions(Strict):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    """With include_usage, every chunk has the usage so far."""
    include_obfuscation: Annotated[Literal[False], DefaultOnly] = False


class GenerationRequest(Strict):
    """What the two routes share. A sampling setting that is left out comes from the checkpoint."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=128)] = 1
    max_tokens: PositiveInt | None = None
    min_tokens: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    ignore_eos: bool = False
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Fraction | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    """0 and -1 are off."""
    min_p: Fraction | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    """-1 is no seed."""
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    logit_bias: dict[NonNegativeInt, Annotated[float, Field(ge=-100, le=100)]] = Field(default={}, max_length=1024)
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs | None = None
    guided_choice: Choices | None = None
    """vLLM's older name for structured_outputs.choice."""
    prompt_embeds: str | None = None
    """A file from `generate --save-embeds`, in base64. Needs --allow-prompt-embeds."""
    return_token_ids: bool = False
    """Add the prompt's and the reply's token ids. Not with stream."""
    prompt_logprobs: TopCount | None = None
    """Add this many of the likeliest tokens at each text token of the prompt. For one reply, and not with stream."""
    # Accepted only with values that cannot change the reply.
    user: str | None = None
    echo: Annotated[Literal[False], DefaultOnly] = False
    best_of: Annotated[Literal[1], DefaultOnly] = 1
    use_beam_search: Annotated[Literal[False], DefaultOnly] = False
    length_penalty: Annotated[float, Field(ge=1, le=1), DefaultOnly] = 1
    stop_token_ids: Annotated[Nothing, DefaultOnly] = []
    include_stop_str_in_output: Annotated[Literal[False], DefaultOnly] = False
    skip_special_tokens: Annotated[Literal[True], DefaultOnly] = True
    spaces_between_special_tokens: bool = True
    priority: Annotated[Literal[0], DefaultOnly] = 0

    @property
    def images(self) -> list[ImageUrl]:
        return []

    @property
    def reply_count(self) -> int:
        return self.n

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens

    @property
    def top_count(self) -> int | None:
        """How many alternatives go with each token's log probability. None: no log probabilities."""
        return None

    @property
    def format_fields(self) -> list[str]:
        """The fields that constrain the reply."""
        given = {
            "response_format": self.response_format.type != "text",
            "structured_outputs": self.structured_outputs,
            "guided_choice": self.guided_choice,
        }
        return [name for name, value in given.items() if value]

    @property
    def choices(self) -> list[str] | None:
        return self.structured_outputs.choice if self.structured_outputs else self.guided_choice

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if len(self.format_fields) > 1:
            raise ValueError("give only one of response_format, structured_outputs and guided_choice")
        if self.format_fields and (self.ignore_eos or self.min_tokens):
            raise ValueError("a structured reply ends when it is complete, so leave out ignore_eos and min_tokens")
        if self.min_tokens and self.token_limit and self.min_tokens > self.token_limit:
            raise ValueError("min_tokens exceeds max_tokens")
        if self.stream and (self.return_token_ids or self.prompt_logprobs is not None):
            raise ValueError("return_token_ids and prompt_logprobs need stream to be false")
        if self.prompt_logprobs is not None and self.reply_count > 1:
            raise ValueError("prompt_logprobs goes with one prompt and one reply")
        return self

    def sampling(self, defaults: Sampling) -> Sampling:
        top_k = 1 if self.top_p == 0 else self.top_k
        return defaults.override(
            max_new_tokens=self.token_limit,
            min_new_tokens=self.min_tokens,
            eos_token_ids=() if self.ignore_eos else None,
            temperature=self.temperature,
            top_p=self.top_p or None,
            top_k=top_k and max(top_k, 0),
            min_p=self.min_p,
            seed=None if self.seed == -1 else self.seed,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias={**defaults.logit_bias, **self.logit_bias},
            stop=self.stop,
        )


class ChatRequest(GenerationRequest):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 32}]}
    )

    messages: Annotated[list[ChatMessage], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: PositiveInt | None = None
    """Takes precedence over max_tokens."""
    logprobs: bool = False
    top_logprobs: TopCount = 0
    continue_final_message: bool = False
    """The last message is the assistant's, and the reply continues it."""
    add_generation_prompt: bool | None = None
    """If given, the opposite of continue_final_message."""
    prompt_token_ids: TokenIds | None = None
    """Run these in place of the messages' text. They hold the model's image_token_id for each row of the images."""
    # Accepted only with values that cannot change the reply.
    tools: Annotated[Nothing, NoTools] = []
    tool_choice: Annotated[Literal["none", "auto"], NoTools] = "none"
    parallel_tool_calls: bool = False
    modalities: Annotated[list[Literal["text"]], DefaultOnly] = ["text"]
    store: Annotated[Literal[False], DefaultOnly] = False
    metadata: dict[str, str] = {}
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    chat_template_kwargs: Annotated[dict[str, Any], Field(max_length=0), DefaultOnly] = {}

    @property
    def continues_text(self) -> bool:
        return self.continue_final_message

    @property
    def images(self) -> list[ImageUrl]:
        return [part.image_url for message in self.messages for part in message.parts if isinstance(part, ImagePart)]

    @property
    def longest_text(self) -> int:
        """The characters in the longest prompt."""
        return sum(len(part.text) for message in self.messages for part in message.parts if isinstance(part, TextPart))

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def top_count(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @model_validator(mode="after")
    def _chat_settings_agree(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if self.add_generation_prompt == self.continue_final_message:
            raise ValueError("exactly one of add_generation_prompt and continue_final_message must be true")
        if self.continue_final_message and self.messages[-1].role != "assistant":
            raise ValueError("continue_final_message needs the last message to be the assistant's")
        return self


class CompletionRequest(GenerationRequest):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Once upon a time", "max_tokens": 32}]})

    prompt: (
        str | TokenIds | Annotated[Texts | Annotated[list[TokenIds], Field(fail_fast=True)], Field(min_length=1)] | None
    ) = None
    """Text or token ids, or a list of either. No chat template is applied."""
    logprobs: TopCount | None = None
    suffix: Annotated[Literal[""], DefaultOnly] = ""

    @property
    def reply_count(self) -> int:
        return self.n * len(self.prompts)

    @property
    def longest_text(self) -> int:
        return max((len(prompt) for prompt in self.prompts if isinstance(prompt, str)), default=0)

    @property
    def token_limit(self) -> int:
        return self.max_tokens or max(COMPLETION_TOKENS, self.min_tokens or 0)

    @property
    def top_count(self) -> int | None:
        return self.logprobs

    @property
    def continues_text(self) -> bool:
        return self.prompts != [None]

    @property
    def prompts(self) -> list[Any]:
        """Each is text or token ids. None stands for embeddings that came alone."""
        if isinstance(self.prompt, list) and not isinstance(self.prompt[0], int):
            return self.prompt
        # The openai client insists on a prompt, so vLLM's users send an empty one with their embeddings.
        return [self.prompt if self.prompt or self.prompt_embeds is None else None]

    @model_validator(mode="after")
    def _has_a_prompt(self) -> Self:
        if self.prompt is None and self.prompt_embeds is None:
            raise ValueError("it has no prompt")
        if self.prompt_embeds is not None and len(self.prompts) > 1:
            raise ValueError("prompt_embeds stands for one prompt, not for a list")
        return self
