"""A plain inference engine for LLaVA and Idefics3 checkpoints, with a small method for each thing that can go wrong.

It is written on transformers alone, so that it shares no mistake with the diagnosis that is examined on it.
"""

import base64
import hashlib
import io
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image, ImageOps

from eval.planted.sampling import Sampling, cut, first_stop, penalised, without_started_character, without_started_stop

Messages = list[dict[str, Any]]
Tensor = torch.Tensor


@dataclass(frozen=True)
class Prepared:
    input_ids: Tensor
    inputs_embeds: Tensor
    pixel_values: Tensor | None = None
    image_embeds: Tensor | None = None


@dataclass(frozen=True)
class Step:
    token: int
    logits: Tensor
    logprobs: Tensor


@dataclass(eq=False)
class Job:
    """One reply: what was asked for, and how far it has come."""

    messages: Messages
    continuing: bool = False
    sampling: Sampling = field(default_factory=Sampling)
    stops: tuple[str, ...] = ()
    max_tokens: int | None = None
    streamed: bool = False
    index: int = 0
    """Among the request's `n` replies."""
    prepared: Prepared = field(init=False)
    reply: list[int] = field(default_factory=list)
    text: str = ""
    """Cut before any stop string. Until the end, it is kept up only for a stream or for stop strings."""
    stopped_by_string: bool = False
    finish_reason: str | None = None
    """stop, length or cancelled."""


def load_model(checkpoint: Path | str, dtype: str, attention: str = "sdpa") -> Any:
    options = {"dtype": getattr(torch, dtype), "attn_implementation": attention}
    return transformers.AutoModelForImageTextToText.from_pretrained(checkpoint, **options).eval()


class Engine:
    """A bug is planted by replacing a method or by changing the model. It may read `job` and `running`."""

    job: Job
    """The one that is being worked on."""
    # A tiny model is done before a second request or a hang-up can arrive. Bugs that need either set these pauses.
    gather_seconds = 0.0
    """How long an idle engine waits for more requests to start with the first."""
    prefill_seconds = 0.0
    step_seconds = 0.0

    def __init__(
        self, checkpoint: Path | str, dtype: str = "float32", tiling: bool = True, attention: str = "sdpa"
    ) -> None:
        self.checkpoint, self.model = checkpoint, load_model(checkpoint, dtype, attention)
        self.processor = transformers.AutoProcessor.from_pretrained(checkpoint)
        self.processor.image_processor = transformers.AutoImageProcessor.from_pretrained(checkpoint, backend="pil")
        self.tokenizer, self.image_processor = self.processor.tokenizer, self.processor.image_processor
        self.config, parts = self.model.config, self.model.model
        self.is_llava = self.config.model_type == "llava"
        self.tower = parts.vision_tower if self.is_llava else parts.vision_model
        self.projector = parts.multi_modal_projector if self.is_llava else parts.connector
        self.decoder, self.head = self.model.get_decoder(), self.model.lm_head
        if not tiling:
            self.image_processor.do_image_splitting = False
        ends = self.model.generation_config.eos_token_id
        self.end_tokens = set(ends if isinstance(ends, list) else [ends])
        self.context: int = self.decoder.config.max_position_embeddings
        self.running: list[Job] = []  # In flight, oldest first.
        self._features: dict[bytes, Tensor] = {}

    def move_to_gpu(self) -> None:
        """Each module takes its input from any device and answers on the same, so planted bugs need not know."""
        from accelerate.hooks import AlignDevicesHook, add_hook_to_module

        for module in self.model.cuda().modules():
            add_hook_to_module(module, AlignDevicesHook("cuda", io_same_device=True))

    # From the request to the embeddings.

    @torch.no_grad()
    def prepare(self, messages: Messages, continuing: bool = False) -> Prepared:
        messages = self.arrange([{**message, "content": _parts(message["content"])} for message in messages])
        files = [part["file"] for message in messages for part in message["content"] if part["type"] == "image"]
        images = [self.fit(image) for image in self.read_images(files)]
        text = self.render(messages, continuing)
        inputs = self.processor(
            text=[text],
            images=[images] if images else None,
            add_special_tokens=self.adds_bos(text),
            return_tensors="pt",
        )
        input_ids = torch.tensor(self.edit_tokens(inputs["input_ids"][0].tolist()))
        embeds = self.decoder.embed_tokens(input_ids)
        if not images:
            return Prepared(input_ids, embeds)
        pixels = self.edit_pixels(inputs["pixel_values"].flatten(end_dim=-4))
        rows = self.project(torch.cat([self._cached_features(tile) for tile in pixels])).flatten(end_dim=1)
        return Prepared(input_ids, self.splice(embeds, self.is_image(input_ids), rows), pixels, rows)

    def arrange(self, messages: Messages) -> Messages:
        return messages

    def read_images(self, files: list[bytes]) -> list[Image.Image]:
        return [self.to_rgb(self.upright(Image.open(io.BytesIO(file)))) for file in files]

    def upright(self, image: Image.Image) -> Image.Image:
        return ImageOps.exif_transpose(image)

    def to_rgb(self, image: Image.Image, background: Any = "white") -> Image.Image:
        return Image.alpha_composite(Image.new("RGBA", image.size, background), image.convert("RGBA")).convert("RGB")

    def fit(self, image: Image.Image) -> Image.Image:
        """What is done to a picture before the image processor gets it."""
        return image

    def edit_pixels(self, pixels: Tensor) -> Tensor:
        return pixels

    def render(self, messages: Messages, continuing: bool) -> str:
        return self.processor.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=not continuing, continue_final_message=continuing
        )

    def adds_bos(self, text: str) -> bool:
        return not text.startswith(self.tokenizer.bos_token)

    def edit_tokens(self, token_ids: list[int]) -> list[int]:
        return token_ids

    def features(self, pixels: Tensor) -> Tensor:
        if not self.is_llava:
            return self.tower(pixel_values=pixels).last_hidden_state
        return self.patches(
            self.tower(pixels, output_hidden_states=True).hidden_states[self.config.vision_feature_layer]
        )

    def patches(self, states: Tensor) -> Tensor:
        return states[:, 1:] if self.config.vision_feature_select_strategy == "default" else states

    def project(self, features: Tensor) -> Tensor:
        return self.projector(features)

    def is_image(self, input_ids: Tensor) -> Tensor:
        return input_ids == self.config.image_token_id

    def splice(self, embeds: Tensor, places: Tensor, rows: Tensor) -> Tensor:
        return embeds.masked_scatter(places[:, None], rows.to(embeds.dtype))

    def _cached_features(self, tile: Tensor) -> Tensor:
        key = hashlib.sha256(tile.numpy().tobytes()).digest()
        if key not in self._features:
            self._features[key] = self.features(tile[None].to(self.model.dtype))
        return self._features[key]

    # What one request leaves to the next. A healthy engine keeps nothing.

    def recall(self, prepared: Prepared) -> Prepared:
        """The prompt as the KV cache will hold it. Called just before `job` joins `running`."""
        return prepared

    def retire(self, job: Job) -> None:
        """Called when a job has finished or was cancelled."""

    # From the embeddings to the reply.

    @torch.no_grad()
    def generate(self, prepared: Prepared, job: Job) -> Iterator[Step]:
        """Each step brings `job` up to date."""
        prompt, reply = prepared.input_ids.tolist(), job.reply
        draws = torch.Generator().manual_seed((self.seed(job) + job.index) % 2**64)
        cache, embeds = self.new_cache(), prepared.inputs_embeds
        while not job.finish_reason:
            is_image = torch.cat([self.is_image(prepared.input_ids), torch.zeros(len(reply), dtype=torch.bool)])
            mask, new = self.mask(is_image), len(embeds)
            states = self.decoder(
                inputs_embeds=embeds[None],
                position_ids=self.positions(is_image, len(prompt))[None, -new:],
                attention_mask=None if mask is None else mask[None, None, -new:],
                cache=cache,
                use_cache=True,
            ).last_hidden_state
            logits = self.logits(states[0, -1])
            sampling = self.sampling(job)
            scores = self.scores(self.penalise(logits, prompt, reply, sampling), prompt, reply)
            reply.append(self.choose(scores, sampling, draws))
            self._follow(job)
            yield Step(reply[-1], logits, self.logprobs(logits, scores))
            embeds = self.decoder.embed_tokens(torch.tensor(reply[-1:]))

    def new_cache(self) -> Any:
        return transformers.DynamicCache(config=self.decoder.config)

    def positions(self, is_image: Tensor, prompt_length: int) -> Tensor:
        """For every token so far. `is_image` has an entry for each."""
        return torch.arange(len(is_image))

    def mask(self, is_image: Tensor) -> Tensor | None:
        """[queries, keys], true where one may see the other. None is the usual causal mask."""
        return None

    def logits(self, state: Tensor) -> Tensor:
        return self.head(state).float()

    def sampling(self, job: Job) -> Sampling:
        return job.sampling

    def seed(self, job: Job) -> int:
        return random.getrandbits(63) if job.sampling.seed is None else job.sampling.seed

    def penalise(self, logits: Tensor, prompt: list[int], reply: list[int], sampling: Sampling) -> Tensor:
        return penalised(logits, prompt + reply, reply, sampling)

    def scores(self, logits: Tensor, prompt: list[int], reply: list[int]) -> Tensor:
        """What the token is chosen by."""
        return logits

    def narrow(self, scores: Tensor, sampling: Sampling) -> Tensor:
        """The logits of the distribution that is drawn from."""
        return cut(scores / sampling.temperature, sampling)

    def choose(self, scores: Tensor, sampling: Sampling, draws: torch.Generator) -> int:
        if sampling.greedy:
            return int(scores.argmax())
        return int(self.narrow(scores, sampling).softmax(-1).multinomial(1, generator=draws))

    def logprobs(self, logits: Tensor, scores: Tensor) -> Tensor:
        return logits.log_softmax(-1)

    def ended(self, reply: list[int]) -> bool:
        return bool(reply) and reply[-1] in self.end_tokens

    def text(self, reply: list[int]) -> str:
        return self.tokenizer.decode(reply, skip_special_tokens=True)

    def outgoing(self, job: Job) -> str:
        """All the text that the client may have by now."""
        return job.text if job.finish_reason else without_started_stop(job.text, job.stops)

    def _follow(self, job: Job) -> None:
        if self.ended(job.reply):
            job.finish_reason = "stop"
        elif len(job.reply) == job.max_tokens:
            job.finish_reason = "length"
        if job.finish_reason:
            job.text = self.text(job.reply)
        elif job.streamed or job.stops:
            job.text = without_started_character(self.text(job.reply))
        if (end := first_stop(job.text, job.stops)) is not None:
            job.text, job.stopped_by_string, job.finish_reason = job.text[:end], True, "stop"


def _parts(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    """OpenAI's content, as chat templates take it. An image keeps its file's bytes."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [
        {"type": "image", "file": base64.b64decode(part["image_url"]["url"].partition(";base64,")[2])}
        if part["type"] == "image_url"
        else part
        for part in content
    ]
