"""The planted faults. Each is a function that makes a broken candidate; the product is told nothing about it."""

import io
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from eval.planted import quiz
from eval.planted.bench import Bench, Intercepted, Subject, before
from llava_trt.language.prefix_cache import prefix_keys
from llava_trt.prompt.conversation import Prompt, Span
from llava_trt.requests.benchmarks.extraction import extract_choice


@dataclass(frozen=True)
class Fault:
    name: str
    stages: frozenset[str]
    plant: Callable[[Bench], Subject]


FAULTS: dict[str, Fault] = {}


def fault(name: str, *stages: str) -> Callable[[Callable[[Bench], Subject]], Callable[[Bench], Subject]]:
    def register(plant: Callable[[Bench], Subject]) -> Callable[[Bench], Subject]:
        FAULTS[name] = Fault(name, frozenset(stages), plant)
        return plant

    return register


def setting(file: str, key: str, value: Any) -> Callable[[Path], None]:
    return lambda folder: quiz.edit_json(folder / file, key, value)


def weights(change: Callable[[quiz.Tensors], Any]) -> Callable[[Path], None]:
    return lambda folder: quiz.edit_weights(folder, change)


def scaled(*parts: str, by: float) -> Callable[[Path], None]:
    return weights(lambda tensors: quiz.tensor(tensors, *parts).mul_(by))


def with_penalty(language: Any) -> Intercepted:
    return Intercepted(language, lambda old: replace(old, sampling=old.sampling.override(repetition_penalty=1.3)))


def moved(prompt: Prompt, by: int) -> tuple[Span, ...]:
    return tuple(Span(start + by, stop + by) for start, stop in prompt.image_spans)


def second_bos(prompter: Any) -> Callable[..., Prompt]:
    def prompt(*inputs: Any) -> Prompt:
        right = prompter(*inputs)
        return Prompt(right.token_ids[:1] + right.token_ids, moved(right, 1))

    return prompt


BILINEAR = setting("processor_config.json", "image_processor.resample", Image.Resampling.BILINEAR)
BAD_TOWER_LAYER = scaled("vision_tower", "layers.1.mlp.fc2", by=-1)
BAD_DECODER_LAYER = scaled("language_model", "layers.1.mlp.down_proj", by=1.5)
CHECKPOINT_FAULTS: dict[str, tuple[str, Callable[[Path], None]]] = {
    "bilinear resize": ("preprocess", BILINEAR),
    "crop for pad": ("preprocess", setting("processor_config.json", "image_processor.do_pad", False)),
    "wrong tap layer": ("vision", setting("config.json", "vision_feature_layer", -1)),
    "one bad tower layer": ("vision", BAD_TOWER_LAYER),
    "RoPE base": ("language", setting("config.json", "text_config.rope_parameters.rope_theta", 1e6)),
    "one bad decoder layer": ("language", BAD_DECODER_LAYER),
    "tied head": ("language", weights(lambda all: quiz.tensor(all, "lm_head").copy_(quiz.tensor(all, "embed_tokens")))),
}
for _name, (_stage, _change) in CHECKPOINT_FAULTS.items():
    FAULTS[_name] = Fault(_name, frozenset([_stage]), lambda bench, change=_change: bench.misconverted(change))


@fault("EXIF and alpha ignored", "image")
def _careless_decoding(bench: Bench) -> Subject:
    return bench.replaced(image=lambda _: lambda file: Image.open(io.BytesIO(file.data)).convert("RGB"))


@fault("tiling lost", "preprocess")
def _tiling_lost(bench: Bench) -> Subject:
    untiled = bench.engine(bench.checkpoint("idefics3"), tiling=False).pipeline.preprocess
    return bench.replaced("idefics3", preprocess=lambda _: untiled)


@fault("double BOS", "prompt")
def _double_bos(bench: Bench) -> Subject:
    return bench.replaced(prompt=second_bos)


@fault("lost system prompt", "prompt")
def _lost_system_prompt(bench: Bench) -> Subject:
    def drop(folder: Path) -> None:
        template = folder / "chat_template.jinja"
        template.write_text(template.read_text().replace(quiz.SYSTEM, ""))

    return bench.misconverted(drop)


@fault("GELU for quick GELU in a patched tower", "vision")
def _tower_activation(bench: Bench) -> Subject:
    model = bench.transformers()
    model.model.vision_tower.encoder.layers[1].mlp.activation_fn = torch.nn.GELU()
    return Subject(model, bench.checkpoint())


@fault("projector scale", "projector")
def _projector_scale(bench: Bench) -> Subject:
    return bench.replaced(projector=lambda right: lambda *inputs: right(*inputs) * 1.02)


@fault("pixel-shuffle order", "projector")
def _shuffle_order(bench: Bench) -> Subject:
    def by_columns(features: Any) -> Any:
        tiles, patches, width = features.shape
        side = round(patches**0.5)
        return features.reshape(tiles, side, side, width).transpose(0, 2, 1, 3).reshape(features.shape)

    return bench.replaced("idefics3", projector=lambda right: lambda features, at: right(by_columns(features), at))


@fault("splice off by one", "splice")
def _splice_off_by_one(bench: Bench) -> Subject:
    return bench.replaced(
        splice=lambda right: lambda prompt, *rows: right(Prompt(prompt.token_ids, moved(prompt, 1)), *rows)
    )


@fault("overflow in the cast to float16", "splice")
def _cast_overflow(bench: Bench) -> Subject:
    scaled("multi_modal_projector.linear_2", by=1e5)(source := bench.copy())
    return Subject(bench.engine(source, embeds_dtype="float16"), source)


@fault("overflow in real torch float16", "language")
def _norm_overflow(bench: Bench) -> Subject:
    """Activations above 256 fit float16, and their squares do not. transformers' own norm squares in float32."""
    scaled("language_model", "layers.0.mlp.down_proj", by=400)(source := bench.copy())
    model = bench.transformers(source, dtype=torch.float16)
    norm = model.model.language_model.layers[2].post_attention_layernorm
    norm.forward = model.model.language_model.norm.forward = lambda x: (
        norm.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
    )
    return Subject(model, source)


@fault("an attention kernel that drops old keys", "language")
def _sparse_attention(bench: Bench) -> Subject:
    def recent_only(module: Any, query: Any, key: Any, value: Any, _mask: Any, **keywords: Any) -> Any:
        age = torch.arange(key.shape[2])[-query.shape[2] :, None] - torch.arange(key.shape[2])
        mask = ((age >= 0) & (age < 40))[None, None]
        return transformers.AttentionInterface()["sdpa"](module, query, key, value, mask, **keywords)

    transformers.AttentionInterface.register("recent_only", recent_only)
    transformers.AttentionMaskInterface.register("recent_only", transformers.AttentionMaskInterface()["sdpa"])
    model = bench.transformers(attn_implementation={"text_config": "recent_only"})
    return Subject(model, bench.checkpoint())


@fault("int4 decoder", "language")
def _int4(bench: Bench) -> Subject:
    return Subject(bench.engine(weights="int4"), bench.checkpoint())


@fault("an error only past 300 tokens", "language")
def _past_a_length(bench: Bench) -> Subject:
    def late(positions: Any, embeds: Any) -> Any:
        return embeds * np.where(np.asarray(positions) >= 300, 0.9, 1)[:, None]

    def spoil(runner: Any) -> None:
        before(runner, "decode", lambda positions, embeds: (positions, late(positions, embeds)))
        before(
            runner,
            "prefill",
            lambda slot, start, embeds, *rest: (slot, start, late(range(start, start + len(embeds)), embeds), *rest),
        )

    return bench.with_runner(spoil, sweep=True)


@fault("prefill logits from the row before", "prefill")
def _wrong_row(bench: Bench) -> Subject:
    def earlier(slot: int, start: int, embeds: Any, rows: Any, taps: bool) -> tuple[Any, ...]:
        return slot, start, embeds, [max(row - 1, 0) for row in rows], taps

    return bench.with_runner(lambda runner: before(runner, "prefill", earlier))


@fault("decode position off by one", "decode")
def _decode_position(bench: Bench) -> Subject:
    def behind(positions: Any, embeds: Any) -> tuple[Any, ...]:
        return [position - 1 for position in positions], embeds

    return bench.with_runner(lambda runner: before(runner, "decode", behind))


@fault("an error only in batches", "batching")
def _only_in_batches(bench: Bench) -> Subject:
    def shortest(positions: Any, embeds: Any) -> tuple[Any, ...]:
        return [min(positions)] * len(positions), embeds

    return bench.with_runner(lambda runner: before(runner, "decode", shortest))


@fault("a prefix-cache key without the image", "batching")
def _prefix_key(bench: Bench) -> Subject:
    engine = bench.engine()
    scheduler = engine.pipeline.language
    submit = scheduler.submit

    def keyed_by_ids(request: Any) -> Any:
        stream, job = submit(request), scheduler._waiting[-1]
        job.keys = job.keys and prefix_keys(np.array(request.prompt.token_ids)[:, None])
        return stream

    scheduler.submit = keyed_by_ids
    return Subject(engine, bench.checkpoint())


@fault("a feature-cache key of the image's size", "batching")
def _feature_key(bench: Bench) -> Subject:
    engine, first = bench.engine(), {}
    for method in ("get", "put"):
        before(
            engine.pipeline.features,
            method,
            lambda file, *rest: (first.setdefault(Image.open(io.BytesIO(file.data)).size, file), *rest),
        )
    return Subject(engine, bench.checkpoint())


@fault("a repetition penalty in the config", "sampling")
def _declared_penalty(bench: Bench) -> Subject:
    return bench.misconverted(setting("generation_config.json", "repetition_penalty", 1.3), "llava")


@fault("a hidden repetition penalty", "sampling")
def _hidden_penalty(bench: Bench) -> Subject:
    return bench.replaced("llava", language=with_penalty)


@fault("a forced token dropped from the config", "sampling")
def _dropped_forced_token(bench: Bench) -> Subject:
    setting("generation_config.json", "forced_bos_token_id", 7)(source := bench.copy())
    return Subject(bench.engine(), source)


@fault("forced tokens dropped from requests", "sampling")
def _forcing_ignored(bench: Bench) -> Subject:
    return bench.replaced(language=lambda right: Intercepted(right, lambda old: replace(old, forced_tokens=())))


@fault("a garbled first token when logits are gathered", "sampling")
def _garbled_first_token(bench: Bench) -> Subject:
    def garble(request: Any, number: int, step: Any) -> Any:
        return replace(step, token_id=step.token_id + 9) if request.logit_positions and number == 0 else step

    return bench.replaced(language=lambda right: Intercepted(right, step=garble))


@fault("broken streaming", "detokenize")
def _token_by_token(bench: Bench) -> Subject:
    def forgetful(start: Any) -> Any:
        def push(token_id: int) -> str:
            fresh = start()
            return fresh.push(token_id) + fresh.flush()

        return lambda: type("Decoder", (), {"push": staticmethod(push), "flush": staticmethod(str)})

    return bench.replaced(detokenize=forgetful)


@fault("a scorer that trips on a leading space", "scoring")
def _strict_scorer(bench: Bench) -> Subject:
    def scorer(reply: str, options: dict[str, str]) -> str | None:
        return extract_choice(reply, options) if reply[:1] in options else "A"

    return Subject(bench.engine(), bench.checkpoint(), {"scorer": scorer})


@fault("two at once: bilinear resize and a hidden penalty", "preprocess", "sampling")
def _resize_and_penalty(bench: Bench) -> Subject:
    engine = bench.misconverted(BILINEAR).model
    return Subject(engine.replace(language=with_penalty(engine.pipeline.language)), bench.checkpoint())


@fault("two at once: a tower layer and a decoder layer", "vision", "language")
def _two_layers(bench: Bench) -> Subject:
    return bench.misconverted(lambda folder: (BAD_TOWER_LAYER(folder), BAD_DECODER_LAYER(folder)))


@fault("two at once: double BOS and an error in batches", "prompt", "batching")
def _bos_and_batches(bench: Bench) -> Subject:
    engine = _only_in_batches(bench).model
    return Subject(engine.replace(prompt=second_bos(engine.pipeline.prompt)), bench.checkpoint())
