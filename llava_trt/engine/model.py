"""A loaded model: the object that `llava_trt.load` returns."""

import dataclasses
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast

from tokenizers import Tokenizer

from llava_trt.backends.base import BuildSettings
from llava_trt.backends.vision_engine.engine import VisionEngine
from llava_trt.checkpoint.description import ModelDescription, Vision
from llava_trt.checkpoint.facts import ModelFacts
from llava_trt.checkpoint.reader import read_checkpoint
from llava_trt.checkpoint.source import locate
from llava_trt.checkpoint.weights import NEWLINE
from llava_trt.dtypes import Array
from llava_trt.engine.assemble import read_newline
from llava_trt.engine.image_embeds import FusedTower, joining
from llava_trt.engine.manifest import Manifest
from llava_trt.errors import UserError
from llava_trt.language.injection import injected_request, named_tensors
from llava_trt.language.reply import Reply, ReplyStream, TextDecoder
from llava_trt.language.request import Capability, LanguageRequest
from llava_trt.options import LoadOptions
from llava_trt.pipeline import Pipeline
from llava_trt.prompt.conversation import Conversation
from llava_trt.prompt.messages import ImageSource, to_conversation
from llava_trt.stages import holds_projector

PromptInput = str | Sequence[Mapping[str, Any]]
STAGES = ("image", "preprocess", "prompt", "vision", "projector", "embed", "splice", "language", "detokenize")


@dataclass(frozen=True, repr=False)
class Model:
    """Public: `generate`, `stream`, `embed`, `replace`, `close`, `name` and `backend`. Threads may share one."""

    name: str
    """The hub id or folder that was loaded."""
    pipeline: Pipeline
    description: ModelDescription | None
    """None for a model that only the hf back end runs."""
    tokenizer: Tokenizer
    settings: BuildSettings
    options: LoadOptions
    fingerprint: str
    """Changes with the checkpoint, the build settings and the library versions."""
    folder: Path
    """The engine folder or, on the hf back end, the checkpoint folder."""
    manifest: Manifest | None
    """None on the hf back end."""
    undescribed_facts: ModelFacts | None = None

    @cached_property
    def facts(self) -> ModelFacts:
        return self.undescribed_facts or ModelFacts.of(cast(ModelDescription, self.description))

    @property
    def backend(self) -> str:
        return self.settings.backend

    def generate(
        self,
        prompt: PromptInput | None = None,
        images: Sequence[ImageSource] = (),
        *,
        prefill: str | None = None,
        inputs_embeds: Mapping[str, Array] | Array | None = None,
        logits: bool = False,
        **sampling: Any,
    ) -> Reply:
        """Answer a question, or a list of chat messages. `prefill` is the start of the reply.

        `inputs_embeds` replaces the prompt's embeddings; with no prompt, it is the prompt. `logits` adds the raw and
        processed logits to the reply. Other keywords override the checkpoint's generation config.
        """
        return self.start(prompt, images, prefill, inputs_embeds, logits, sampling).result()

    def stream(
        self,
        prompt: PromptInput | None = None,
        images: Sequence[ImageSource] = (),
        *,
        prefill: str | None = None,
        inputs_embeds: Mapping[str, Array] | Array | None = None,
        **sampling: Any,
    ) -> Iterator[str]:
        """Yield `generate`'s text as it comes. Closing the iterator cancels the request."""
        for piece in self.start(prompt, images, prefill, inputs_embeds, False, sampling):
            if piece.text:
                yield piece.text

    def embed(
        self, prompt: PromptInput, images: Sequence[ImageSource] = (), *, prefill: str | None = None
    ) -> dict[str, Array]:
        """What the language model would be handed, in the form that `inputs_embeds` takes on any back end."""
        if self.pipeline.hidden:
            raise UserError(f"{self.name} runs in one piece, so its embeddings cannot be read. Use `generate`.")
        return named_tensors(*self.pipeline.prepare(self.conversation(prompt, images, prefill)))

    def replace(self, **stages: Any) -> "Model":
        """This model with some stages swapped for the caller's. Both share the remaining stages.

        `image_embeds` takes the place of `vision` and `projector` together.
        """
        if unknown := sorted(set(stages) - {*STAGES, "image_embeds"}):
            raise UserError(f"Unknown stage {unknown[0]!r}. Choose from: {', '.join(STAGES)}, image_embeds.")
        if "image_embeds" in stages:
            if stages.keys() & {"vision", "projector"}:
                raise UserError("image_embeds replaces vision and projector together. Give it, or them.")
            stages |= _fused_stages(self, stages.pop("image_embeds"))
        elif "vision" in stages and "projector" not in stages and holds_projector(self.pipeline.vision):
            raise UserError("This model's tower holds its projector. Replace image_embeds, or vision and projector.")
        if hidden := sorted(set(stages) & self.pipeline.hidden):
            raise UserError(f"{self.name} runs in one piece, so its {hidden[0]} cannot be replaced. Patch the model.")
        if "preprocess" in stages:
            stages["preprocess_grouped"] = None
        pipeline = dataclasses.replace(self.pipeline, **stages)
        return dataclasses.replace(self, pipeline=pipeline, fingerprint=custom_fingerprint())

    def close(self) -> None:
        self.pipeline.language.close()
        if isinstance(self.pipeline.vision, VisionEngine):
            self.pipeline.vision.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<llava_trt.Model {self.name!r} on {self.backend}>"

    def conversation(self, prompt: PromptInput, images: Sequence[ImageSource], prefill: str | None) -> Conversation:
        return to_conversation(prompt, images, prefill=prefill, max_image_bytes=self.options.max_image_bytes)

    def start(
        self,
        prompt: PromptInput | None,
        images: Sequence[ImageSource],
        prefill: str | None,
        inputs_embeds: Mapping[str, Array] | Array | None,
        logits: bool,
        sampling: Mapping[str, Any],
    ) -> ReplyStream:
        settings = self.pipeline.sampling.override(**sampling)
        if prompt is None and (inputs_embeds is None or len(images) or prefill is not None):
            raise UserError("There is no prompt. Give one, or give inputs_embeds alone.")
        conversation = None if prompt is None else self.conversation(prompt, images, prefill)
        prepared = conversation and self.pipeline.prepare(conversation)
        if inputs_embeds is not None:
            request = injected_request(inputs_embeds, prepared[0] if prepared else None, settings)
            request = dataclasses.replace(request, embeds=self.pipeline.hand_over(request.embeds))
        elif prepared:
            request = LanguageRequest(*prepared, settings)
        processed = logits and Capability.PROCESSED_LOGITS in self.pipeline.language.capabilities
        request = dataclasses.replace(request, raw_logits=logits, processed_logits=processed)
        return self.submit(request, mid_text=conversation is not None and conversation.continue_final)

    def submit(self, request: LanguageRequest, mid_text: bool) -> ReplyStream:
        """SentencePiece drops the space before a text's first word. A reply that starts `mid_text` keeps it."""
        return self.pipeline.submit(request, self._decoder_after_a_word() if mid_text else None)

    def _decoder_after_a_word(self) -> TextDecoder:
        decoder = self.pipeline.detokenize()
        for token_id in self.tokenizer.encode("0", add_special_tokens=False).ids:
            decoder.push(token_id)
        return decoder


def _fused_stages(model: Model, function: Callable[[Array], Any]) -> dict[str, Any]:
    vision, hidden_size = described_vision(model, "image_embeds")
    projector = joining(vision, hidden_size, image_newline(model, vision), "image_embeds")
    return {"vision": FusedTower(function), "projector": projector}


def described_vision(model: Model, wanted: str) -> tuple[Vision, int]:
    """What a stage of the user's must fit: the vision half, and the decoder's width."""
    if model.description is None:
        raise UserError(f"{wanted} needs a model that `llava-trt build` takes, and {model.name} is none. Leave it out.")
    if model.description.vision is None:
        raise UserError(f"This model has no vision stage. Leave out {wanted}.")
    return model.description.vision, model.description.decoder.hidden_size


def image_newline(model: Model, vision: Vision) -> Array | None:
    """The row that ends each line of an image's tiles, in the families that have one."""
    if not vision.any_resolution:
        return None
    if model.manifest:
        return read_newline(model.folder)
    return read_checkpoint(locate(model.folder, options=model.options)).weights[NEWLINE]


def custom_fingerprint() -> str:
    """Nothing identifies a caller's code, so no stored result may be taken for that of a model which runs it."""
    return f"custom-{uuid.uuid4().hex}"


def is_custom(model: Model) -> bool:
    return model.fingerprint.startswith("custom-")
