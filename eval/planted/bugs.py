"""Ways in which an engine goes wrong, each planted in an `Engine`. They are written apart from the catalogue."""

import io
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from PIL import Image, ImageFilter, ImageOps
from transformers.activations import ACT2FN

from eval.planted.engine import Engine, Messages, Tensor, load_model

Plant = Callable[..., None]
IMAGENET = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
TEMPLATES = {
    # The opening, a user's turn, and what starts the reply.
    "chatml": ("", "<|im_start|>{role}\n{text}<|im_end|>\n", "<|im_start|>assistant\n"),
    "llama-2": ("", "[INST] {text} [/INST]", ""),
    "vicuna": (
        "A chat between a curious user and an artificial intelligence assistant. "
        "The assistant gives helpful, detailed, and polite answers to the user's questions. ",
        "USER: {text} ",
        "ASSISTANT:",
    ),
}


@dataclass(frozen=True)
class Bug:
    title: str
    stages: tuple[str, ...]
    """Where it lies; then any stage where the same mistake could lie, for all that a client can see."""
    names: tuple[str, ...]
    """What a right diagnosis calls it; then any name for the very same outputs. Empty if it must get no name."""
    model: str
    choices: dict[str, Sequence[Any]]
    """Each parameter is drawn from its own."""
    plant: Plant
    pictures: str
    """The kind of picture that the questions need for it to show."""


BUGS: dict[str, Bug] = {}


def bug(
    title: str, stages: str, names: str, model: str = "quiz", pictures: str = "plain", **choices: Sequence[Any]
) -> Callable[[Plant], Plant]:
    def register(plant: Plant) -> Plant:
        BUGS[title] = Bug(title, tuple(stages.split()), tuple(names.split()), model, choices, plant, pictures)
        return plant

    return register


def steps(low: float, high: float, step: float = 0.05) -> list[float]:
    return [round(low + step * count, 4) for count in range(round((high - low) / step) + 1)]


def after(engine: Engine, method: str, change: Callable[[Any], Any]) -> None:
    """Pass what a method returns through `change`."""
    right = getattr(engine, method)
    setattr(engine, method, lambda *arguments: change(right(*arguments)))


def each_image(engine: Engine, change: Callable[[Image.Image], Image.Image]) -> None:
    after(engine, "read_images", lambda images: [change(image) for image in images])


def each_turn(engine: Engine, change: Callable[[list[Any]], list[Any]]) -> None:
    after(engine, "arrange", lambda turns: [{**turn, "content": change(turn["content"])} for turn in turns])


def in_template(engine: Engine, old: str, new: str) -> None:
    if old not in engine.processor.chat_template:
        raise ValueError(f"This model's template has no {old!r}")
    engine.processor.chat_template = engine.processor.chat_template.replace(old, new)


def token_id(engine: Engine, piece: str) -> int:
    return engine.tokenizer.get_vocab()[piece]


# Images.


@bug("EXIF ignored", "image", "exif-ignored", pictures="turned")
def _exif(engine: Engine) -> None:
    engine.upright = lambda image: image


@bug("a dark ground under alpha", "image", "alpha-background", "llava", "transparent", colour=["black", "gray"])
def _alpha_ground(engine: Engine, colour: str) -> None:
    engine.to_rgb = partial(engine.to_rgb, background=colour)


@bug("BGR from OpenCV", "image preprocess", "channel-order")
def _bgr(engine: Engine) -> None:
    each_image(engine, lambda image: Image.merge("RGB", image.split()[::-1]))


@bug("a gateway saves as JPEG", "image", "recompression", quality=[60, 70, 75, 80, 85, 90])
def _jpeg(engine: Engine, quality: int) -> None:
    def again(image: Image.Image) -> Image.Image:
        image.save(file := io.BytesIO(), "JPEG", quality=quality)
        return Image.open(file).convert("RGB")

    each_image(engine, again)


@bug("large images shrunk", "image preprocess", "size-cap", "idefics3", side=[64, 96, 128])
def _size_cap(engine: Engine, side: int) -> None:
    def thumbnail(image: Image.Image) -> Image.Image:
        image.thumbnail((side, side))
        return image

    each_image(engine, thumbnail)


@bug("images popped from a stack", "image", "images-reordered", pictures="two")
def _reversed(engine: Engine) -> None:
    after(engine, "read_images", lambda images: images[::-1])


@bug("one image a turn", "image prompt", "image-dropped", pictures="two", kept=["first", "last"])
def _one_image(engine: Engine, kept: str) -> None:
    def thin(parts: list[Any]) -> list[Any]:
        images = [part for part in parts if part["type"] == "image"]
        return [part for part in parts if part["type"] == "text" or part is images[0 if kept == "first" else -1]]

    each_turn(engine, thin)


@bug("started without its tower", "image prompt", "image-dropped", "llava")
def _no_images(engine: Engine) -> None:
    each_turn(engine, lambda parts: [part for part in parts if part["type"] == "text"])


@bug("an image cache keyed by size", "image batching", "stale-image")
def _stale(engine: Engine) -> None:
    seen: dict[tuple[int, int], Image.Image] = {}
    each_image(engine, lambda image: seen.setdefault(image.size, image))


# Preprocessing.


@bug("a bilinear resize", "preprocess", "resize-filter")
def _bilinear(engine: Engine) -> None:
    engine.image_processor.resample = Image.Resampling.BILINEAR


@bug("another filter for tiles", "preprocess", "resize-filter", "idefics3", resample=["BICUBIC", "BILINEAR", "NEAREST"])
def _filter(engine: Engine, resample: str) -> None:
    engine.image_processor.resample = Image.Resampling[resample]


@bug("no antialiasing", "preprocess", "resize-filter", "llava", mode=["bilinear", "bicubic"])
def _aliased(engine: Engine, mode: str) -> None:
    def resize(image: Any, size: Any, **_: Any) -> Any:
        shape = [int(size.shortest_edge * side / min(image.shape[1:])) for side in image.shape[1:]]
        resized = torch.nn.functional.interpolate(torch.tensor(image)[None].float(), shape, mode=mode)
        return resized[0].round().clamp(0, 255).byte().numpy()

    engine.image_processor.resize = resize


@bug("cropped, not padded", "preprocess", "resize-geometry")
def _crop(engine: Engine) -> None:
    engine.image_processor.do_pad = False


@bug("stretched, not cropped", "preprocess", "resize-geometry", "llava")
def _stretch(engine: Engine) -> None:
    side = engine.config.vision_config.image_size
    after(engine, "fit", lambda image: image.resize((side, side), engine.image_processor.resample))


@bug("the wrong pad colour", "preprocess", "resize-geometry", colour=[(0, 0, 0), (255, 255, 255), (127, 127, 127)])
def _pad_colour(engine: Engine, colour: tuple[int, ...]) -> None:
    pad = engine.image_processor.pad_to_square
    engine.image_processor.pad_to_square = lambda image, **_: pad(image, colour)


@bug("another mean and deviation", "preprocess", "normalisation", values=[IMAGENET, ([0.5] * 3, [0.5] * 3)])
def _statistics(engine: Engine, values: Any) -> None:
    normalize = engine.image_processor.normalize
    engine.image_processor.normalize = lambda image, *_: normalize(image, *values)


@bug("pixels not normalised", "preprocess", "normalisation", "idefics3", skipped=["do_normalize", "do_rescale"])
def _unscaled(engine: Engine, skipped: str) -> None:
    setattr(engine.image_processor, skipped, False)


@bug("tiling off", "preprocess", "tiling", "idefics3")
def _untiled(engine: Engine) -> None:
    engine.image_processor.do_image_splitting = False


@bug("another limit on tiles", "preprocess", "tiling", "idefics3", tiles_a_side=[2, 4])
def _tile_limit(engine: Engine, tiles_a_side: int) -> None:
    engine.image_processor.size.longest_edge = tiles_a_side * engine.config.vision_config.image_size


# The prompt.


@bug("two BOS tokens", "prompt", "prompt-tokens")
def _double_bos(engine: Engine) -> None:
    after(engine, "edit_tokens", lambda tokens: [engine.tokenizer.bos_token_id, *tokens])


@bug("no BOS", "prompt", "prompt-tokens", "idefics3")
def _no_bos(engine: Engine) -> None:
    engine.adds_bos = lambda _: False


@bug("a second BOS after the image", "prompt", "prompt-tokens", "llava")
def _bos_after_image(engine: Engine) -> None:
    after(engine, "render", lambda text: text.replace("<image>", "<image>" + engine.tokenizer.bos_token))


@bug("the newline after the image lost", "prompt", "prompt-tokens", instead=["", " "])
def _newline(engine: Engine, instead: str) -> None:
    in_template(engine, "<image>\n", "<image>" + instead)


@bug("whitespace ends the prompt", "prompt", "prompt-tokens", "llava", space=[" ", "\n"])
def _trailing_space(engine: Engine, space: str) -> None:
    in_template(engine, "ASSISTANT:", "ASSISTANT:" + space)


@bug("an end token closes the user's turn", "prompt", "prompt-tokens")
def _closed_turn(engine: Engine) -> None:
    in_template(engine, "ASSISTANT:", engine.tokenizer.eos_token + "ASSISTANT:")


@bug("a default system turn", "prompt", "system-turn", "llava", text=["You are a helpful assistant."])
def _system_added(engine: Engine, text: str) -> None:
    def with_system(turns: Messages) -> Messages:
        default = {"role": "system", "content": [{"type": "text", "text": text}]}
        return turns if turns[0]["role"] == "system" else [default, *turns]

    after(engine, "arrange", with_system)


@bug("the template's system turn lost", "prompt", "system-turn")
def _system_lost(engine: Engine) -> None:
    in_template(engine, engine.processor.chat_template.partition("{%")[0], "")


@bug("images after the text", "prompt", "image-position")
def _images_last(engine: Engine) -> None:
    each_turn(engine, lambda parts: sorted(parts, key=lambda part: part["type"] == "image"))


@bug("a fallback template", "prompt", "other-template", "llava", template=list(TEMPLATES))
def _other_template(engine: Engine, template: str) -> None:
    opening, turn, reply = TEMPLATES[template]

    def render(messages: Messages, continuing: bool) -> str:
        texts = ["".join(part.get("text", "<image>\n") for part in message["content"]) for message in messages]
        start = texts.pop() if continuing else ""
        turns = (turn.format(role=message["role"], text=text) for message, text in zip(messages, texts, strict=False))
        return opening + "".join(turns) + reply + start

    engine.render = render


# The tower and the projector.


@bug("the wrong feature layer", "vision", "feature-layer", layer=[-1, -3])
def _feature_layer(engine: Engine, layer: int) -> None:
    engine.config.vision_feature_layer = layer


@bug("the class token kept", "vision", "class-token")
def _class_token(engine: Engine) -> None:
    engine.config.vision_feature_select_strategy = engine.processor.vision_feature_select_strategy = "full"


@bug("the last patch dropped for the class token", "vision", "class-token", "llava")
def _wrong_end(engine: Engine) -> None:
    engine.patches = lambda states: states[:, :-1]


@bug("the final norm applied at the tap", "vision", "vision-norm")
def _norm_at_tap(engine: Engine) -> None:
    after(engine, "features", engine.tower.post_layernorm)


@bug("the tower's final norm left out", "vision", "vision-norm", "idefics3")
def _no_final_norm(engine: Engine) -> None:
    engine.tower.post_layernorm = torch.nn.Identity()


@bug("another GELU in the tower", "vision", "vision-activation", activation=["gelu", "gelu_pytorch_tanh"])
def _tower_activation(engine: Engine, activation: str) -> None:
    for layer in engine.tower.encoder.layers:
        layer.mlp.activation_fn = ACT2FN[activation]


@bug("another activation in the projector", "projector", "projector-activation", activation=["relu", "silu"])
def _projector_activation(engine: Engine, activation: str) -> None:
    engine.projector.act = ACT2FN[activation]


@bug("pixel shuffle in another order", "projector", "pixel-shuffle", "idefics3", slip=["no last permute", "unshuffle"])
def _shuffle(engine: Engine, slip: str) -> None:
    def shuffle(features: Tensor, factor: int) -> Tensor:
        tiles, patches, width = features.shape
        side = round(patches**0.5) // factor
        blocks = features.reshape(tiles, side, factor, side, factor, width)
        # torch's pixel_unshuffle puts the channel first within a block.
        order = (0, 1, 3, 5, 2, 4) if slip == "unshuffle" else (0, 3, 1, 2, 4, 5)
        return blocks.permute(order).reshape(tiles, side * side, -1)

    engine.projector.pixel_shuffle = shuffle


# The language model. With RoPE, moving every position alike changes nothing, so an offset starts part of the way in.


@bug("new tokens' positions are off", "language", "positions", "llava", by=[-1, 1, 2])
def _decode_offset(engine: Engine, by: int) -> None:
    engine.positions = lambda is_image, prompt: (index := torch.arange(len(is_image))) + by * (index >= prompt)


@bug("positions clamped", "language", "positions", limit=[48, 64, 96])
def _clamped(engine: Engine, limit: int) -> None:
    after(engine, "positions", lambda positions: positions.clamp(max=limit - 1))


@bug("an image takes one position", "language", "positions")
def _flattened(engine: Engine) -> None:
    engine.positions = lambda is_image, _: (~(is_image & is_image.roll(1))).cumsum(0) - 1


@bug("another RoPE base", "language", "rope", base=[1e3, 5e4, 1e5, 5e5, 1e6])
def _rope_base(engine: Engine, base: float) -> None:
    pairs = len(engine.decoder.rotary_emb.inv_freq)
    engine.decoder.rotary_emb.inv_freq = base ** -(torch.arange(pairs) / pairs)


@bug("linear RoPE scaling", "language", "rope", "idefics3", factor=[2, 4, 8])
def _rope_scaling(engine: Engine, factor: int) -> None:
    engine.decoder.rotary_emb.inv_freq /= factor


def _ages(is_image: Tensor) -> Tensor:
    return torch.arange(len(is_image))[:, None] - torch.arange(len(is_image))


@bug("a sliding window", "language", "attention-mask", window=[32, 48, 64, 96])
def _window(engine: Engine, window: int) -> None:
    engine.mask = lambda is_image: (_ages(is_image) >= 0) & (_ages(is_image) < window)


@bug("image rows see each other both ways", "language", "attention-mask", "llava")
def _bidirectional(engine: Engine) -> None:
    def mask(is_image: Tensor) -> Tensor:
        run = (~is_image).cumsum(0)
        return (_ages(is_image) >= 0) | (is_image[:, None] & is_image & (run[:, None] == run))

    engine.mask = mask


# The tiny models' activations are near 1, where the usual slip of 1e-5 for 1e-6 is lost in float32's rounding.
@bug("another norm epsilon", "language", "norm-epsilon", "llava", epsilon=[1e-3, 1e-2])
def _epsilon(engine: Engine, epsilon: float) -> None:
    for module in engine.decoder.modules():
        if hasattr(module, "variance_epsilon"):
            module.variance_epsilon = epsilon


@bug("logits scaled", "language sampling", "logit-scale logprob-temperature", scale=[0.25, 0.5, 2])
def _logit_scale(engine: Engine, scale: float) -> None:
    after(engine, "logits", lambda logits: logits * scale)


@bug("attention scaled by the wrong size", "language", "attention-scale", "llava", by=[0.5, 0.7071, 1.4142])
def _attention_scale(engine: Engine, by: float) -> None:
    for layer in engine.decoder.layers:
        layer.self_attn.q_proj.weight.data *= by


@bug("a narrow KV cache", "language", "kv-cache-dtype", dtype=["float8_e4m3fn", "float8_e5m2"])
def _kv_dtype(engine: Engine, dtype: str) -> None:
    class Narrow(transformers.DynamicCache):
        def update(self, keys: Tensor, values: Tensor, *arguments: Any, **keywords: Any) -> Any:
            stored = (tensor.to(getattr(torch, dtype)).to(tensor.dtype) for tensor in (keys, values))
            return super().update(*stored, *arguments, **keywords)

    engine.new_cache = lambda: Narrow(config=engine.decoder.config)


@bug("the decoder in 16 bits", "language", "compute-dtype", dtype=["bfloat16", "float16"])
def _compute_dtype(engine: Engine, dtype: str) -> None:
    narrow = load_model(engine.checkpoint, dtype)
    engine.decoder, engine.head = narrow.get_decoder(), narrow.lm_head


# Sampling.


def _with_processor(engine: Engine, processor: Any) -> None:
    engine.scores = lambda logits, prompt, reply: processor(torch.tensor([prompt + reply]), logits[None])[0]


@bug("a hidden repetition penalty", "sampling", "penalty", "llava", penalty=steps(1.1, 1.5))
def _repetition(engine: Engine, penalty: float) -> None:
    _with_processor(engine, transformers.RepetitionPenaltyLogitsProcessor(penalty))


@bug("a penalty that the log-probabilities show", "sampling", "penalty", penalty=steps(1.05, 1.3))
def _shown_repetition(engine: Engine, penalty: float) -> None:
    _repetition(engine, penalty)
    engine.logprobs = lambda _, scores: scores.log_softmax(-1)


@bug("a frequency penalty", "sampling", "penalty", "idefics3", penalty=steps(0.5, 2, 0.25))
def _frequency(engine: Engine, penalty: float, once: bool = False) -> None:
    def scores(logits: Tensor, _: list[int], reply: list[int]) -> Tensor:
        for token, count in Counter(reply).items():
            logits[token] -= penalty * (1 if once else count)
        return logits

    engine.scores = scores


@bug("a presence penalty", "sampling", "penalty", "llava", penalty=steps(1, 2, 0.25))
def _presence(engine: Engine, penalty: float) -> None:
    _frequency(engine, penalty, once=True)


@bug("no n-gram twice", "sampling", "penalty", "idefics3", size=[2, 3])
def _ngram(engine: Engine, size: int) -> None:
    _with_processor(engine, transformers.NoRepeatNGramLogitsProcessor(size))


@bug("the end token is not known", "sampling", "end-tokens")
def _endless(engine: Engine) -> None:
    engine.end_tokens = {engine.tokenizer.pad_token_id}


@bug("another model's end token", "sampling", "end-tokens", "accented", token=["Ã"])
def _extra_end(engine: Engine, token: str) -> None:
    engine.end_tokens.add(token_id(engine, token))


@bug("a minimum length", "sampling", "minimum-length", tokens=[2, 3, 4, 5])
def _minimum(engine: Engine, tokens: int) -> None:
    def scores(logits: Tensor, _: list[int], reply: list[int]) -> Tensor:
        if len(reply) < tokens:
            logits[list(engine.end_tokens)] = -torch.inf
        return logits

    engine.scores = scores


@bug("a forced first token", "sampling", "forced-tokens", "llava", token=["<s>", "A", "x"])
def _forced(engine: Engine, token: str) -> None:
    def scores(logits: Tensor, _: list[int], reply: list[int]) -> Tensor:
        return logits if reply else logits.where(torch.arange(len(logits)) == token_id(engine, token), -torch.inf)

    engine.scores = scores


@bug(
    "a temperature in the log-probabilities", "sampling language", "logprob-temperature logit-scale", by=[0.6, 0.7, 0.8]
)
def _temperature(engine: Engine, by: float) -> None:
    engine.logprobs = lambda logits, _: (logits / by).log_softmax(-1)


# Detokenising.


@bug("space markers in the text", "detokenize", "space-markers", marker=["Ġ", "▁"])
def _markers(engine: Engine, marker: str) -> None:
    after(engine, "text", lambda text: text.replace(" ", marker))


@bug("tokens decoded one by one", "detokenize", "split-characters", "accented")
def _one_by_one(engine: Engine) -> None:
    decode = engine.text
    engine.text = lambda reply: "".join(decode([token]) for token in reply)


@bug("special tokens in the text", "detokenize", "special-tokens-shown")
def _specials(engine: Engine) -> None:
    engine.text = engine.tokenizer.decode


@bug("the reply is stripped", "detokenize", "stripped-space")
def _stripped(engine: Engine) -> None:
    after(engine, "text", str.strip)


# Weights, modules and sequences.


@bug("a damaged decoder layer", "language", "module", layer=[0, 1, 2], scale=steps(1.3, 1.8, 0.1))
def _damaged_decoder(engine: Engine, layer: int, scale: float) -> None:
    engine.decoder.layers[layer].mlp.down_proj.weight.data *= scale


@bug("a decoder layer skipped", "language", "module", "llava", layer=[0, 1, 2])
def _skipped_layer(engine: Engine, layer: int) -> None:
    engine.decoder.layers[layer].register_forward_hook(lambda _module, inputs, _output: inputs[0])


@bug("gate and up swapped", "language", "weights", "idefics3", layer=[0, 1, 2])
def _gate_and_up(engine: Engine, layer: int) -> None:
    mlp = engine.decoder.layers[layer].mlp
    mlp.gate_proj, mlp.up_proj = mlp.up_proj, mlp.gate_proj


@bug("a tower layer's biases lost", "vision", "weights", layer=[0, 1])
def _lost_biases(engine: Engine, layer: int) -> None:
    for name, weight in engine.tower.encoder.layers[layer].named_parameters():
        if name.endswith("bias"):
            weight.data.zero_()


@bug("each chunk starts at the first image row", "splice prefill", "image-rows", "llava", chunk=[16])
def _chunks(engine: Engine, chunk: int) -> None:
    right = engine.splice

    def splice(embeds: Tensor, places: Tensor, rows: Tensor) -> Tensor:
        pairs = zip(embeds.split(chunk), places.split(chunk), strict=True)
        return torch.cat([right(part, own, rows) for part, own in pairs])

    engine.splice = splice


@bug("red's statistics for every channel", "preprocess", "normalisation", "llava")
def _red(engine: Engine) -> None:
    processor = engine.image_processor
    processor.image_mean, processor.image_std = [processor.image_mean[0]] * 3, [processor.image_std[0]] * 3


@bug("the class token after the patches", "vision", "class-token", "llava")
def _class_token_last(engine: Engine) -> None:
    embeddings = engine.tower.embeddings

    def forward(pixels: Tensor, **_: Any) -> Tensor:
        patches = embeddings.patch_embedding(pixels).flatten(2).transpose(1, 2)
        return (
            torch.cat([patches, embeddings.class_embedding.expand(1, 1, -1)], 1) + embeddings.position_embedding.weight
        )

    embeddings.forward = forward


@bug("a penalty on the last 64 tokens", "sampling", "penalty", "llava")
def _windowed_penalty(engine: Engine) -> None:
    def scores(logits: Tensor, prompt: list[int], reply: list[int]) -> Tensor:
        seen = (prompt + reply)[-64:]
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / 1.1, logits[seen] * 1.1)
        return logits

    engine.scores = scores


# No change to transformers expresses these.


@bug("coarsely rounded weights", "language", "", bits=[5, 6, 7])
def _rounded(engine: Engine, bits: int) -> None:
    for weight in engine.decoder.layers.parameters():
        step = weight.data.abs().amax(-1, keepdim=True) / (2 ** (bits - 1) - 1)
        weight.data = (weight.data / step).round() * step


@bug("a projector from another run", "projector", "", "idefics3", change=steps(0.05, 0.3))
def _other_projector(engine: Engine, change: float) -> None:
    for weight in engine.projector.parameters():
        weight.data += (
            change * weight.data.std() * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
        )


@bug("images sharpened", "image preprocess", "", radius=[2, 3, 4])
def _sharpened(engine: Engine, radius: int) -> None:
    each_image(engine, lambda image: image.filter(ImageFilter.UnsharpMask(radius)))


@bug("images with their contrast stretched", "image preprocess", "", "llava", cutoff=[2, 5, 10])
def _contrast(engine: Engine, cutoff: int) -> None:
    each_image(engine, lambda image: ImageOps.autocontrast(image, cutoff))


@bug("the second-best token at one step", "sampling", "", "llava", step=[1, 2, 3])
def _second_best(engine: Engine, step: int) -> None:
    def scores(logits: Tensor, _: list[int], reply: list[int]) -> Tensor:
        return logits.where(logits < logits.max(), -torch.inf) if len(reply) == step else logits

    engine.scores = scores


@bug("the reply in lower case", "detokenize", "")
def _lower_case(engine: Engine) -> None:
    after(engine, "text", str.lower)
