"""The model's own `generate`, from token ids, so that it derives its positions and masks as it always does."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from PIL import Image

from llava_trt.backends.hf.anatomy import Anatomy
from llava_trt.backends.hf.feed import Fed
from llava_trt.backends.hf.generic.extras import placed
from llava_trt.backends.hf.generic.features import ImagePath
from llava_trt.backends.hf.generic.inputs import Prompter
from llava_trt.backends.hf.generic.prompt_inputs import PromptInputs
from llava_trt.backends.hf.internals import one_token_longer
from llava_trt.backends.hf.runtime import to_torch
from llava_trt.errors import EngineError, UserError
from llava_trt.language.request import Capability, LanguageLimits, LanguageRequest
from llava_trt.prompt.conversation import Prompt

_NEEDS_MORE = (
    "This model takes its positions and masks from the prompt and any images, so embeddings alone are not enough. "
    "Give the prompt and the images with them."
)


@dataclass(frozen=True)
class IdsFeed:
    anatomy: Anatomy
    placeholder_id: int | None
    capabilities: frozenset[Capability]
    extends: bool
    """Whether tokens added to a prompt are read as they would be in a reply."""

    @property
    def model(self) -> Any:
        return self.anatomy.model

    @property
    def layers(self) -> Any:
        return self.anatomy.layers

    def check(self, request: LanguageRequest, limits: LanguageLimits) -> None:
        prompt = request.prompt
        if not request.has_token_ids:
            raise UserError(_NEEDS_MORE)
        if missing := request.needs - self.capabilities:
            raise UserError(f"transformers does not offer {', '.join(sorted(missing))} for this model. Do without.")
        # The placeholder's id may lie past the vocabulary.
        token_ids = tuple(0 if token_id == self.placeholder_id else token_id for token_id in prompt.token_ids)
        replace(request, prompt=Prompt(token_ids)).check(limits, self.capabilities)
        made = PromptInputs.read(prompt)
        if made and not (made.fit(prompt) and (self.extends or made.tokens == len(token_ids))):
            raise UserError(
                "These tokens do not fit the positions and masks that the model's processor made for the prompt. "
                "Give the processor's own tokens."
            )

    def start(self, request: LanguageRequest, prefill: ExitStack) -> Fed:
        made, length = PromptInputs.read(request.prompt), len(request.prompt.token_ids)
        arguments = self._arguments(request, made, prefill)
        if made and made.checksum is not None:
            for _ in range(length - made.tokens):
                arguments = one_token_longer(self.model, arguments)
        arguments |= made.marks_for(request.prompt) if made else {}
        arguments["attention_mask"] = torch.ones((1, length), dtype=torch.long)
        return Fed(
            placed(arguments, self.model.device, self.anatomy.vision_dtype), self._watch_logits(request, prefill)
        )

    def _arguments(self, request: LanguageRequest, made: PromptInputs | None, prefill: ExitStack) -> dict[str, Any]:
        raise NotImplementedError

    def _watch_logits(self, request: LanguageRequest, prefill: ExitStack) -> Callable[[], torch.Tensor]:
        """The model's own, since some scale or cap what their head gives."""
        positions, kept = list(request.logit_positions), []

        def ask(_model: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
            if "logits_to_keep" in keywords:
                wanted = torch.tensor([*positions, len(request.embeds) - 1], device=self.model.device)
                return arguments, keywords | {"logits_to_keep": wanted}
            return None

        def keep(_model: Any, _arguments: Any, keywords: dict[str, Any], output: Any) -> None:
            kept.append(output.logits[0, :-1] if "logits_to_keep" in keywords else output.logits[0, positions])

        if positions:
            prefill.enter_context(self.model.register_forward_pre_hook(_in_this_thread(ask), with_kwargs=True))
            prefill.enter_context(self.model.register_forward_hook(_in_this_thread(keep), with_kwargs=True))
        return kept.pop


@dataclass(frozen=True)
class StagedFeed(IdsFeed):
    """The request's text rows replace the embedding table's output, and its image rows that of the tower."""

    path: ImagePath | None
    needs_extras: bool

    def check(self, request: LanguageRequest, limits: LanguageLimits) -> None:
        super().check(request, limits)
        prompt = request.prompt
        if self.needs_extras and not PromptInputs.read(prompt) and self.placeholder_id in prompt.token_ids:
            raise UserError(_NEEDS_MORE)

    def _arguments(self, request: LanguageRequest, made: PromptInputs | None, prefill: ExitStack) -> dict[str, Any]:
        table = self.anatomy.table
        embeds = to_torch(request.embeds, table)
        is_image = torch.tensor([token == self.placeholder_id for token in request.prompt.token_ids]).to(embeds.device)
        text, replaced = embeds[None, :, : table.embedding_dim], []

        def inject(_table: Any, _arguments: Any, output: torch.Tensor) -> torch.Tensor | None:
            if output.shape != text.shape:
                return None
            replaced.append(True)
            return torch.where(is_image[:, None], output, text)

        def confirm(error: Any, *_: Any) -> None:
            if error is None and not replaced:
                raise EngineError("The model did not look the prompt up in its embedding table. Report this model.")

        prefill.push(confirm)
        prefill.enter_context(table.register_forward_hook(_in_this_thread(inject)))
        inputs = made.inputs if made else {}
        if self.path and is_image.any():
            return inputs | {"mm_encoder_outputs": {"image": self.path.output(embeds[is_image])}}
        return dict(inputs)


@dataclass(frozen=True)
class WholeFeed(IdsFeed):
    """The processor and the whole model run here, from the prompt's text and its images."""

    prompter: Prompter

    def check(self, request: LanguageRequest, limits: LanguageLimits) -> None:
        super().check(request, limits)
        prompt = request.prompt
        made = PromptInputs.read(prompt)
        if len(prompt.pixels) != made.images if made else self.placeholder_id in prompt.token_ids:
            raise UserError("This model runs in one piece, so its language stage needs the images. Give them too.")

    def _arguments(self, request: LanguageRequest, made: PromptInputs | None, prefill: ExitStack) -> dict[str, Any]:
        if made is None:
            return {}
        images = [Image.fromarray(pixels.values[0].astype("uint8")) for pixels in request.prompt.pixels]
        inputs = self.prompter.process(self.prompter.processor, str(made.text), images)
        if inputs.pop("input_ids").shape[1] != made.tokens:
            raise UserError("These images take another number of tokens than the prompt has for them. Make it again.")
        inputs.pop("attention_mask", None)
        return inputs


def _in_this_thread(hook: Callable[..., Any]) -> Callable[..., Any]:
    thread = threading.get_ident()
    return lambda *arguments: hook(*arguments) if threading.get_ident() == thread else None
