"""A request's messages, text or embeddings -> what the language stage is asked. All of it blocks."""

import dataclasses
import json
import re
import tempfile
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path

import pybase64

from llava_trt.dtypes import Array
from llava_trt.engine.model import Model
from llava_trt.errors import UserError
from llava_trt.language.detokenizer import special_ids
from llava_trt.language.injection import injected_request, load_embeds
from llava_trt.language.request import LanguageRequest
from llava_trt.language.sampling import Sampling
from llava_trt.pipeline import Pipeline
from llava_trt.prompt.conversation import Conversation, Message, Prompt
from llava_trt.prompt.messages import parse_data_url
from llava_trt.prompt.placeholders import image_spans
from llava_trt.server.errors import ApiError
from llava_trt.server.grammar import grammar_for
from llava_trt.server.limits import logprob_tokens
from llava_trt.server.metrics import Metrics
from llava_trt.server.schema import ChatRequest, CompletionRequest, ImagePart, TextPart
from llava_trt.server.vocabulary import Vocabulary
from llava_trt.vision.pixels import ImageFile, TileLayout

# 256 MiB in float32, held until the reply ends.
MAX_PROMPT_LOGITS = 2**26


class PromptBuilder:
    def __init__(self, model: Model, vocabulary: Vocabulary, metrics: Metrics) -> None:
        self._pipeline = model.pipeline
        self._vocabulary = vocabulary
        self._metrics = metrics
        self._max_image_bytes = model.options.max_image_bytes
        self._facts = facts = model.facts
        special = set(special_ids(model.tokenizer)) | ({facts.placeholder} if facts.placeholder else set())
        self._special = re.compile("|".join(map(re.escape, sorted(special))) or "(?!)")

    def requests(self, body: ChatRequest | CompletionRequest, fetched: Mapping[str, bytes]) -> list[LanguageRequest]:
        """`n` requests for each prompt. `fetched` has the files of the remote images, by URL."""
        # The cheap refusals come before the images are decoded.
        sampling = body.sampling(self._pipeline.sampling)
        grammar = grammar_for(body, self._vocabulary)
        self._check_format(body)
        tensors = None if body.prompt_embeds is None else _read_embeds(body.prompt_embeds)
        prompts = [self._conversation(body, fetched)] if isinstance(body, ChatRequest) else body.prompts
        given_ids = body.prompt_token_ids if isinstance(body, ChatRequest) else None
        pipeline = self._pipeline if given_ids is None else self._with_ids(given_ids)
        return [
            dataclasses.replace(
                request,
                sampling=_for_choice(self._cut_to(request, logprob_tokens(body)), choice),
                raw_logits=body.top_count is not None,
                constraint=grammar and grammar.copy(),
                logit_positions=() if body.prompt_logprobs is None else self._scored_positions(request),
            )
            for request in (self._request(pipeline, prompt, tensors, sampling) for prompt in prompts)
            for choice in range(body.n)
        ]

    def _request(
        self,
        pipeline: Pipeline,
        source: Conversation | str | list[int] | None,
        tensors: dict[str, Array] | None,
        sampling: Sampling,
    ) -> LanguageRequest:
        prepared = None if source is None else self._prepare(pipeline, source)
        if prepared and tensors is None:
            return LanguageRequest(*prepared, sampling)
        language = self._pipeline.language
        request = injected_request(tensors or {}, prepared[0] if prepared else None, sampling)
        request.check(language.limits, language.capabilities)
        return dataclasses.replace(request, embeds=self._pipeline.hand_over(request.embeds))

    def _cut_to(self, request: LanguageRequest, most: int | None) -> Sampling:
        """A request that gave no max_tokens ends where its log probabilities would pass the limit."""
        if most is None or request.token_budget(self._pipeline.language.limits.max_seq_len) <= most:
            return request.sampling
        return request.sampling.override(max_new_tokens=most)

    def _prepare(self, pipeline: Pipeline, source: Conversation | str | list[int]) -> tuple[Prompt, Array]:
        if isinstance(source, list):
            return self._prepare_ids(source)
        if isinstance(source, str):
            self._check_text([source], "prompt")
            source = Conversation((Message("user", (source,)),), raw=True)
        grouped = self._pipeline.groups(source.images)
        cached = sum(self._pipeline.features.get(image, grouped) is not None for image in source.images)
        prepared = pipeline.prepare(source)
        self._metrics.images.inc(len(source.images))
        self._metrics.cached_images.inc(cached)
        return prepared

    def _prepare_ids(self, ids: list[int]) -> tuple[Prompt, Array]:
        self._check_ids(ids, "prompt")
        if self._facts.placeholder_id in ids:
            raise ApiError(400, "The prompt has an image token. Send images to /v1/chat/completions.", "prompt")
        return Prompt(tuple(ids)), self._pipeline.hand_over(self._pipeline.embed(ids))

    def _check_ids(self, ids: list[int], param: str) -> None:
        limits = self._pipeline.language.limits
        limits.check_prompt_length(len(ids))
        if max(ids) >= limits.vocab_size:
            raise ApiError(400, f"A token id is outside the vocabulary. Use 0 to {limits.vocab_size - 1}.", param)

    def _with_ids(self, ids: list[int]) -> Pipeline:
        """A pipeline that takes a conversation's images, and `ids` for its text."""
        if self._pipeline.hidden:
            message = "This model runs in one piece, so it cannot take prompt_token_ids. Leave them out."
            raise ApiError(400, message, "prompt_token_ids", "unsupported_parameter")
        self._check_ids(ids, "prompt_token_ids")
        prompt = Prompt(tuple(ids), image_spans(ids, self._facts.placeholder_id))

        def splice(prompt: Prompt, text_embeds: Array, image_rows: Sequence[Array]) -> Array:
            room, rows = sum(stop - start for start, stop in prompt.image_spans), sum(map(len, image_rows))
            if room != rows:
                message = f"prompt_token_ids has {room} image tokens, and the images have {rows} rows."
                raise ApiError(400, f"{message} Give one image token for each row.", "prompt_token_ids")
            return self._pipeline.splice(prompt, text_embeds, image_rows)

        def prompter(conversation: Conversation, layouts: Sequence[TileLayout]) -> Prompt:
            extras = "" if self._facts.described else self._pipeline.prompt(conversation, layouts).extras
            return dataclasses.replace(prompt, extras=extras)

        pipeline = dataclasses.replace(self._pipeline, prompt=prompter, splice=splice)
        object.__setattr__(pipeline, "features", self._pipeline.features)  # Its images are encoded as before.
        return pipeline

    def _scored_positions(self, request: LanguageRequest) -> tuple[int, ...]:
        """Those that a text token follows."""
        if not request.has_token_ids:
            raise ApiError(400, "prompt_logprobs needs token ids. Save input_ids with the rows.", "prompt_logprobs")
        rows = {at for span in request.prompt.image_spans for at in range(*span)}
        positions = tuple(at - 1 for at in range(1, len(request.prompt.token_ids)) if at not in rows)
        if len(positions) > (most := MAX_PROMPT_LOGITS // self._vocabulary.size):
            message = f"prompt_logprobs covers at most {most} text tokens, and the prompt has {len(positions)}."
            raise ApiError(400, f"{message} Shorten it.", "prompt_logprobs")
        return positions

    def _conversation(self, body: ChatRequest, fetched: Mapping[str, bytes]) -> Conversation:
        numbers = count(1)

        def read(part: TextPart | ImagePart) -> str | ImageFile:
            if isinstance(part, TextPart):
                return part.text
            url, name = part.image_url.url, image_name(next(numbers))
            return ImageFile(fetched[url], name) if url in fetched else parse_data_url(url, self._max_image_bytes, name)

        messages = []
        for index, message in enumerate(body.messages):
            parts = tuple(map(read, message.parts))
            self._check_text([part for part in parts if isinstance(part, str)], f"messages[{index}].content")
            messages.append(Message("system" if message.role == "developer" else message.role, parts))
        return Conversation(tuple(messages), continue_final=body.continue_final_message)

    def _check_format(self, body: ChatRequest | CompletionRequest) -> None:
        """llguidance would spell a special token's name with that token, which a reply's text leaves out."""
        wanted = body.response_format.json_schema
        for param in body.format_fields:
            self._check_text([json.dumps(wanted.schema_ if wanted else body.choices, ensure_ascii=False)], param)

    def _check_text(self, texts: Sequence[str], param: str) -> None:
        """A typed special token could forge a turn or an image. A template may trim the parts and join them."""
        if found := self._special.search("".join(texts)) or self._special.search("".join(map(str.strip, texts))):
            message = f"{param} contains {found.group()}, which is one of this model's special tokens."
            raise ApiError(400, f"{message} Remove it, or put a space inside it.", param, "special_token")


def image_name(number: int) -> str:
    return f"image {number}"


def _for_choice(sampling: Sampling, choice: int) -> Sampling:
    """With one seed, all `n` replies would be the same."""
    return sampling if sampling.seed is None else sampling.model_copy(update={"seed": sampling.seed + choice})


def _read_embeds(encoded: str) -> dict[str, Array]:
    try:
        content = pybase64.b64decode("".join(encoded.split()), validate=True)
    except ValueError:
        raise ApiError(400, "prompt_embeds is not base64. Encode a safetensors file.", "prompt_embeds") from None
    # safetensors shows a file's metadata, which holds its format version, only when it reads from a path.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "prompt_embeds")
        path.write_bytes(content)
        try:
            return load_embeds(path)
        except UserError as error:
            raise ApiError(400, str(error).replace(str(path), path.name), path.name) from None
