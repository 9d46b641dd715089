"""Two ways to run a model: stage by stage, or in one piece. The first that equals plain `generate` is used."""

import logging
import math
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import numpy as np

from llava_trt.backends.hf import text
from llava_trt.backends.hf.anatomy import Anatomy, dtype_name
from llava_trt.backends.hf.generic import features, inputs
from llava_trt.backends.hf.generic.control import Control, NotExactError
from llava_trt.backends.hf.generic.encoder import DecoderFeed, Encoder
from llava_trt.backends.hf.generic.feeds import IdsFeed, StagedFeed, WholeFeed
from llava_trt.backends.hf.generic.prompt_inputs import PromptInputs
from llava_trt.backends.hf.internals import takes_encoded_images
from llava_trt.backends.hf.language import TransformersLanguage
from llava_trt.backends.hf.load import max_seq_len, shared_stages
from llava_trt.checkpoint.facts import ModelFacts
from llava_trt.errors import UserError, first_line
from llava_trt.language.request import Capability, LanguageLimits
from llava_trt.options import LoadOptions
from llava_trt.pipeline import Pipeline
from llava_trt.prompt.splice import splice
from llava_trt.stages import Embedder, no_vision

logger = logging.getLogger(__name__)

HIDDEN_WHEN_WHOLE = frozenset({"preprocess", "vision", "projector", "embed", "splice"})
_EVERYTHING = frozenset(Capability)
_IN_ONE_PASS = frozenset({Capability.PROMPT_LOGITS, Capability.TAPS})
# How many times more tiles for each token one image may have than the control's has.
_TILES_SLACK = 8

Checked = tuple[Pipeline, ModelFacts]


def checked_pipeline(name: str, model: Any, processor: Any, facts: ModelFacts, options: LoadOptions) -> Checked:
    """The finest pipeline that gives the logits of plain `generate`, and the facts with what running it showed."""
    length = max_seq_len(facts, options)
    try:
        routes = _Routes(model, processor, facts, length, options)
        if not facts.reads_images:
            return routes.encoder_decoder() if facts.has_encoder else routes.text_only()
        try:
            return routes.staged()
        except Exception as error:  # An unknown model may raise anything.
            reason = _reason(error)
        whole = routes.whole()
    except Exception as error:
        raise UserError(
            f"{name} ({model.config.model_type}) cannot be run as transformers runs it: {_reason(error)}. "
            "Use another model."
        ) from error
    logger.warning("%s runs in one piece, so its stages cannot be read or replaced: %s.", name, reason)
    return whole


class _Routes:
    def __init__(self, model: Any, processor: Any, facts: ModelFacts, length: int, options: LoadOptions) -> None:
        self.anatomy = Anatomy(model)
        self.processor = processor
        self.facts = facts
        self.placeholder_id = facts.placeholder_id
        self.options = options
        self.max_seq_len = length
        self.control = Control(self.anatomy, processor, options.threads)
        sizes = {"vocab_size": self.control.plain.logits.shape[1], "decoder_start": facts.decoder_start}
        self.limits = partial(LanguageLimits, facts.max_positions, 1, **sizes)

    def text_only(self) -> Checked:
        table = self.anatomy.table
        feed = StagedFeed(self.anatomy, None, _EVERYTHING, True, None, False)
        return self._without_images(feed, table.embedding_dim, embed=text.Embedder(table))

    def encoder_decoder(self) -> Checked:
        """Tokens added to the prompt would go to the encoder, so the decoder is read step by step only."""
        model, positions = self.anatomy.model, self.facts.max_positions // 2
        encoder = Encoder(model, positions, self.options.threads)
        feed = DecoderFeed(self.anatomy, None, _EVERYTHING - _IN_ONE_PASS, False, positions)
        pipeline, facts = self._without_images(feed, encoder(self.control.plain.prompt_ids).shape[1], embed=encoder)
        own = pipeline.sampling  # Here `max_length` counts the start token, and not the prompt.
        longest = own.max_new_tokens or max((own.max_length or positions) - 1, 1)
        return replace(pipeline, sampling=own.override(max_new_tokens=min(longest, positions))), facts

    def _without_images(self, feed: IdsFeed, width: int, embed: Embedder) -> Checked:
        stages = dict.fromkeys(("preprocess", "vision", "projector"), no_vision)
        rest = {"embed": embed, "splice": lambda _prompt, rows, _images: rows, "max_tiles": 0}
        return self._checked(feed, text.Prompter(self.processor, None, False, None), width, {**stages, **rest})

    def staged(self) -> Checked:
        anatomy, processor, placeholder_id = self.anatomy, self.processor, self.placeholder_id
        if placeholder_id is None or not takes_encoded_images(anatomy.model):
            raise NotExactError("its decoder does not take an image as rows among the text")
        preprocess = inputs.Preprocessor(processor, processor.image_processor, self.options.max_image_pixels)
        prompter = inputs.Prompter(processor, placeholder_id)
        prompt = self.control.require_same_inputs(preprocess, prompter)
        sample = preprocess(self.control.images[0])
        path = features.ImagePath(anatomy, sample, self.options.threads)
        tower: features.Tower = features.Tower(path)
        with suppress(Exception):  # A tower whose layers differ in shape has no taps.
            if len(features.TappedTower(path).taps(sample.values, sample.layout)) <= 1 + len(anatomy.tower_blocks):
                tower = features.TappedTower(path)
        made = PromptInputs.read(prompt)
        feed = StagedFeed(anatomy, placeholder_id, _EVERYTHING, True, path, bool(made and (made.inputs or made.marks)))
        stages = {
            "preprocess": preprocess,
            "vision": tower,
            "vision_takes_layout": path.takes_layout,
            "projector": path.project,
            "embed": features.Embedder(anatomy.table, placeholder_id, path.width),
            "splice": splice,
            "max_tiles": math.ceil(_TILES_SLACK * self.max_seq_len * len(sample.values) / path.tokens),
        }
        return self._checked(feed, prompter, path.width, stages)

    def whole(self) -> Checked:
        processor = self.processor
        keeper = inputs.ImageKeeper(processor, processor.image_processor, self.options.max_image_pixels)
        prompter = inputs.WholePrompter(processor, self.placeholder_id)
        capabilities = _EVERYTHING - {Capability.INJECT_TEXT_ROWS}
        feed = WholeFeed(self.anatomy, self.placeholder_id, capabilities, True, prompter)
        stages = dict.fromkeys(("vision", "projector", "splice"), _hidden) | {
            "preprocess": keeper,
            "embed": lambda token_ids: np.zeros((len(token_ids), 0), np.float32),
            "max_tiles": self.max_seq_len,
            "hidden": HIDDEN_WHEN_WHOLE,
        }
        return self._checked(feed, prompter, 0, stages)

    def _checked(self, feed: IdsFeed, prompter: text.Prompter, width: int, stages: dict[str, Any]) -> Checked:
        """The control runs with none of the user's limits, which may leave no room for it."""
        options, limits = self.options, self.limits(hidden_size=width)
        shared = shared_stages(self.anatomy.model, prompter, options)
        pipeline = Pipeline(**shared, **stages, language=TransformersLanguage(feed, limits, options.threads))
        dtype = dtype_name(self.anatomy.dtype)
        trial = replace(pipeline, embeds_dtype=dtype, feature_cache_bytes=0, max_tiles=2**31)
        request = self.control.require_same_reply(trial)
        lacking = self.control.lacking(trial, request) if feed.extends else _IN_ONE_PASS
        feed = replace(feed, capabilities=feed.capabilities - lacking, extends=Capability.PROMPT_LOGITS not in lacking)
        language = TransformersLanguage(feed, replace(limits, max_seq_len=self.max_seq_len), options.threads)
        plain_rows = not pipeline.hidden and self.control.hands_over_as_they_are(trial, request)
        learnt = {"vocab_size": limits.vocab_size, "rows_are_embeds": plain_rows}
        return replace(pipeline, language=language), self.facts.model_copy(update=learnt)


def _hidden(*_: object) -> NoReturn:
    raise UserError("This model runs in one piece, so that stage cannot run alone. Use `generate`.")


def _reason(error: Exception) -> str:
    return first_line(error) if isinstance(error, NotExactError) else f"{type(error).__name__}: {first_line(error)}"
