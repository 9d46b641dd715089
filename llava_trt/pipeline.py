"""The stages wired together. Generating, serving, evaluating and diagnosing all run through here."""

from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass, field, replace
from typing import Any, cast

from llava_trt import stages
from llava_trt.dtypes import Array, cast_checked
from llava_trt.language.reply import ReplyStream, TextDecoder
from llava_trt.language.request import LanguageRequest
from llava_trt.language.sampling import Sampling
from llava_trt.prompt.conversation import Conversation, Prompt
from llava_trt.vision.cache import FeatureCache
from llava_trt.vision.pixels import ImageFeatures, ImageFile, Pixels


@dataclass(frozen=True)
class Pipeline:
    """`dataclasses.replace` swaps a stage, and the copy starts with an empty feature cache."""

    image: stages.ImageDecoder
    preprocess: stages.Preprocessor
    prompt: stages.Prompter
    vision: stages.VisionTower
    projector: stages.Projector
    embed: stages.Embedder
    splice: stages.Splicer
    language: stages.LanguageModel
    detokenize: stages.Detokenizer
    sampling: Sampling
    embeds_dtype: str
    max_tiles: int  # No prompt with more can fit, so it is refused before the rest of its images are decoded.
    feature_cache_bytes: int = 0
    preprocess_grouped: stages.Preprocessor | None = None  # Takes over for a prompt with several images.
    special_ids: Mapping[str, int] = field(default_factory=dict)  # The tokens that a reply's text leaves out.
    vision_takes_layout: bool = False  # The tower is then called with an image's layout too. `see` knows.
    # Stages that run inside `language`, from `Prompt.pixels`. Their outputs cannot be read or replaced.
    hidden: frozenset[str] = frozenset()
    features: FeatureCache = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "features", FeatureCache(self.feature_cache_bytes))

    def stream(self, conversation: Conversation, sampling: Sampling | None = None, **wants: Any) -> ReplyStream:
        """Start a reply. `wants` are further fields of `LanguageRequest`."""
        prompt, embeds = self.prepare(conversation, bypass_cache=wants.get("bypass_cache", False))
        return self.submit(LanguageRequest(prompt, embeds, sampling or self.sampling, **wants))

    def prepare(self, conversation: Conversation, bypass_cache: bool = False) -> tuple[Prompt, Array]:
        """Everything before the language model: token ids, and embeddings [tokens, hidden] ready to hand over."""
        cache = FeatureCache(0) if bypass_cache else self.features
        files = conversation.images
        grouped = self.groups(files)
        opened = self._open(files, cache, grouped)
        prompt = self.prompt(conversation, [opened[file].layout for file in files])
        self.language.limits.check_prompt_length(len(prompt.token_ids))
        if self.hidden:
            pixels = tuple(cast(Pixels, opened[file]) for file in files)
            return replace(prompt, pixels=pixels), self.embed(prompt.token_ids)
        encoded = {file: self._encode(file, image, cache, grouped) for file, image in opened.items()}
        embeds = self.splice(prompt, self.embed(prompt.token_ids), [encoded[file].rows for file in files])
        return prompt, self.hand_over(embeds)

    def see(self, pixels: Pixels) -> Array:
        """One image's features, from the tower."""
        tower: Callable[..., Array] = self.vision
        return tower(pixels.values, pixels.layout) if self.vision_takes_layout else tower(pixels.values)

    def groups(self, files: Sized) -> bool:
        """Whether a prompt with these images gets `preprocess_grouped`."""
        return self.preprocess_grouped is not None and len(files) > 1

    def preprocessor(self, grouped: bool) -> stages.Preprocessor:
        return self.preprocess_grouped if grouped and self.preprocess_grouped else self.preprocess

    def hand_over(self, embeds: Array) -> Array:
        """Cast embeddings to the dtype in which the language stage gets them."""
        fix = "Use float32 or bfloat16 for --dtype and --embeds-dtype."
        return cast_checked(embeds, self.embeds_dtype, "the prompt embeddings", fix)

    def submit(self, request: LanguageRequest, decoder: TextDecoder | None = None) -> ReplyStream:
        stop, decoder = request.sampling.stop, decoder or self.detokenize()
        stop_ids = {self.special_ids[text] for text in stop if text in self.special_ids}
        return ReplyStream(self.language.submit(request), decoder, stop, len(request.prompt.token_ids), stop_ids)

    def _open(
        self, files: tuple[ImageFile, ...], cache: FeatureCache, grouped: bool
    ) -> dict[ImageFile, Pixels | ImageFeatures]:
        opened: dict[ImageFile, Pixels | ImageFeatures] = {}
        tiles = 0
        for file in dict.fromkeys(files):
            image = opened[file] = cache.get(file, grouped) or self.preprocessor(grouped)(self.image(file))
            tiles += len(image.values) if isinstance(image, Pixels) else 1
            if tiles > self.max_tiles:
                raise self.language.limits.too_long(f"at least {tiles} image tiles")
        return opened

    def _encode(
        self, file: ImageFile, image: Pixels | ImageFeatures, cache: FeatureCache, grouped: bool
    ) -> ImageFeatures:
        if isinstance(image, Pixels):
            image = ImageFeatures(self.projector(self.see(image), image.layout), image.layout)
            cache.put(file, image, grouped)
        return image
