"""The text stages: transformers' chat template, placeholder expansion, embedding table and `decode`."""

import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
import torch

from llava_trt.backends.hf.assembly import TOKENISES_SIDES
from llava_trt.backends.hf.families import VisionFamily
from llava_trt.backends.hf.runtime import quiet_and_exact, to_numpy
from llava_trt.dtypes import Array
from llava_trt.errors import UserError, first_line
from llava_trt.prompt.conversation import Conversation, Prompt
from llava_trt.prompt.placeholders import image_spans, raw_text, skips_template, template_messages, with_images
from llava_trt.vision.pixels import TileLayout

_LLAVA_IMAGE_ID = -200
_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
# Cleaning up spaces rewrites text such as " n't", so a space this near the end may still go.
_SPACE_NEAR_THE_END = re.compile(r" .{0,4}\Z", re.DOTALL)


class Prompter:
    def __init__(
        self,
        processor: Any,
        template: str | None,
        content_parts: bool,
        placeholder: str | None,
        family: VisionFamily | None = None,
    ) -> None:
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self.processor = processor
        self.template = processor.chat_template or template
        self._vision = family
        self._placeholder = placeholder
        self._content_parts = content_parts
        self.lock = threading.Lock()  # Each call sets the tokenizer's truncation and padding.

    def __call__(self, conversation: Conversation, layouts: Sequence[TileLayout]) -> Prompt:
        with self.lock, quiet_and_exact:
            text, raw = self._text(conversation)
            # As `apply_chat_template(tokenize=True)` decides, which differs between processors and tokenizers.
            has_bos = bool(self.tokenizer.bos_token) and text.startswith(self.tokenizer.bos_token)
            add_special_tokens = not has_bos and (raw or self._vision is not None)
            if self._vision:
                text = self._expand(self._vision, text, layouts)
                if getattr(self._vision.model.config, TOKENISES_SIDES, False):
                    return self._each_side(text, add_special_tokens, self._vision.model.config.image_token_id)
            token_ids = tuple(self.tokenizer(text, add_special_tokens=add_special_tokens)["input_ids"])
        return Prompt(token_ids, image_spans(token_ids, self.processor.image_token_id) if layouts else ())

    def _text(self, conversation: Conversation) -> tuple[str, bool]:
        """The prompt with one placeholder for each image, and whether it skipped the chat template."""
        raw = skips_template(conversation, self.template)
        return raw_text(conversation, self._placeholder) if raw else self._render(conversation), raw

    def _each_side(self, text: str, add_special_tokens: bool, placeholder_id: int) -> Prompt:
        """As LLaVA's own code does: the text between images is tokenised as if it stood alone."""
        first, *rest = text.split(self._placeholder)
        token_ids = self.tokenizer.encode(first, add_special_tokens=add_special_tokens)
        # SentencePiece, which LLaVA uses, puts its leading space even before another. transformers may not.
        lost_space = " " * (self.tokenizer.tokenize(" a") == self.tokenizer.tokenize("a"))
        for side in rest:
            spaced = lost_space + side if side.startswith(" ") else side
            token_ids += [_LLAVA_IMAGE_ID, *(self.tokenizer.encode(spaced, add_special_tokens=False) if side else ())]
        return with_images(token_ids, _LLAVA_IMAGE_ID, placeholder_id)

    def _render(self, conversation: Conversation) -> str:
        try:
            return self.processor.apply_chat_template(
                template_messages(conversation, self._placeholder, self._content_parts),
                chat_template=None if self.processor.chat_template else self.template,
                tokenize=False,
                add_generation_prompt=not conversation.continue_final,
                continue_final_message=conversation.continue_final,
            )
        except (jinja2.TemplateError, ValueError, TypeError) as error:
            raise UserError(f"The chat template refused these messages: {first_line(error)}. Change them.") from None

    def _expand(self, family: VisionFamily, text: str, layouts: Sequence[TileLayout]) -> str:
        if (found := text.count(self.processor.image_token)) != len(layouts):
            raise UserError(
                f"The prompt has {found} {self._placeholder} placeholders for {len(layouts)} images. Give one for each."
            )
        expansions = [family.expansion(self.processor, layout) for layout in layouts]
        return self.processor.get_text_with_replacements([text], expansions)[0][0]


@dataclass(frozen=True)
class Embedder:
    table: Any

    def __call__(self, token_ids: Sequence[int]) -> Array:
        if max(token_ids, default=0) >= self.table.num_embeddings:
            raise UserError(f"The model has no embedding for token {max(token_ids)}. Use the model's own tokenizer.")
        with torch.no_grad():
            return to_numpy(self.table(torch.tensor(token_ids, dtype=torch.long, device=self.table.weight.device)))


class Detokenizer:
    """Decodes all the ids each time, and holds back the text that a later token could still change."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._token_ids: list[int] = []
        self._text = ""
        self._sent = 0

    def push(self, token_id: int) -> str:
        self._token_ids.append(token_id)
        before = self._text
        with quiet_and_exact:
            self._text = self._tokenizer.decode(self._token_ids, skip_special_tokens=True)
        # One stray byte turns the whole run of byte tokens before it into replacement characters.
        if self._text == before or _BYTE_TOKEN.fullmatch(self._tokenizer.convert_ids_to_tokens(token_id) or ""):
            return ""
        settled = self._text.rstrip("\ufffd")
        if self._tokenizer.clean_up_tokenization_spaces:
            settled = _SPACE_NEAR_THE_END.sub("", settled)
        return self._send(settled)

    def flush(self) -> str:
        return self._send(self._text)

    def _send(self, text: str) -> str:
        piece = text[self._sent :]
        self._sent += len(piece)
        return piece
