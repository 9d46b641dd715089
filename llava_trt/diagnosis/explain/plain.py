"""A request's way through transformers, in steps that can each be changed.

A copy of this file goes into each report that names a bug, so it imports nothing of llava-trt.
"""

import io
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from PIL import Image, ImageOps
from torch import Tensor

Turns = Sequence[tuple[str, Sequence[str | bytes]]]
"""Each role with its texts and image files."""
# Private-use characters, which stand for a user's text and the two ends in a template's outline.
TEXT, START, END = "\ue000", "\ue001", "\ue002"
EDGE = -1
"""Stands for either end among token ids."""
_PER_TOKEN = ("token_type_ids", "mm_token_type_ids")


class Request(NamedTuple):
    turns: Turns
    continuing: bool = False


class Prepared(NamedTuple):
    token_ids: list[int]
    tensors: dict[str, Any]
    """All else that the processor gave."""


class Run(ExitStack):
    """Changes last until it is closed."""

    def __init__(self, model: Any, processor: Any, settings: dict[str, Any], earlier: Sequence[bytes] = ()) -> None:
        super().__init__()
        self.model, self.processor, self.decoder = model, processor, model.get_decoder()
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self.image_processor: Any = getattr(processor, "image_processor", None)
        self.placeholder = str(processor.image_token) if self.image_processor else ""
        self.image_id = self.tokenizer.convert_tokens_to_ids(self.placeholder) if self.placeholder else EDGE
        self.template, self.options = settings["template"], dict(settings["options"])
        self.sampling, self.ends = dict(settings["sampling"]), set(settings["ends"])
        self.ground = settings.get("ground", "white")
        """What transparency is laid on. With none, alpha is dropped."""
        self.earlier = earlier
        """The images of other requests, in the order in which they were sent."""
        self.stepwise = False
        """Whether the reply's logits come token by token. Otherwise one pass gives them all."""
        self.caches = True
        """False once a change needs the whole sequence in each pass."""
        self.prompt: list[int] = []

    def set(self, owner: Any, name: str, value: Any) -> None:
        was = getattr(owner, name)
        if name not in getattr(owner, "__dict__", [name]) and not hasattr(type(owner), name):
            own = True  # A module's child, or an attribute that its owner keeps elsewhere.
        else:
            own = name in getattr(owner, "__dict__", [name]) or hasattr(getattr(type(owner), name), "__set__")
        setattr(owner, name, value)
        self.callback(setattr, owner, name, was) if own else self.callback(delattr, owner, name)

    def after(self, step: str, change: Callable[[Any], Any], owner: Any = None) -> None:
        """Pass what a step gives through `change`."""
        right = getattr(owner := owner or self, step)
        self.set(owner, step, lambda *arguments, **keywords: change(right(*arguments, **keywords)))

    def each_image(self, change: Callable[[Image.Image], Image.Image]) -> None:
        self.after("images", lambda images: [change(image) for image in images])

    def each_turn(self, change: Callable[[Sequence[str | bytes]], Sequence[str | bytes]]) -> None:
        self.after("arrange", lambda turns: [(role, change(parts)) for role, parts in turns])

    def give_decoder(self, name: str, make: Callable[[Tensor], Any]) -> None:
        """Replace one of the decoder's arguments. `make` is told which tokens are an image's."""

        def hook(_: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
            is_image = torch.zeros(keywords["inputs_embeds"].shape[1], dtype=torch.bool)
            is_image[: len(self.prompt)] = torch.tensor(self.prompt) == self.image_id
            return arguments, keywords | {name: make(is_image).to(self.model.device)}

        self.caches = False
        self.enter_context(self.decoder.register_forward_pre_hook(hook, with_kwargs=True))

    @property
    def tower(self) -> Any:
        return self.model.get_encoder("image")

    @property
    def projector(self) -> Any:
        names = ("multi_modal_projector", "connector", "projector", "mm_projector", "aligner", "merger")
        return next((part for name, part in self.model.named_modules() if name.rpartition(".")[2] in names), None)

    def prepare(self, request: Request) -> Prepared:
        turns = self.arrange(request.turns)
        images = self.images([part for _, parts in turns for part in parts if isinstance(part, bytes)])
        text = self.render(turns, request.continuing)
        given = {"images": [images], **self.options} if images else {}
        if self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token):
            given["add_special_tokens"] = False
        tensors = dict(self.processor(text=[text], return_tensors="pt", **given))
        tensors.pop("attention_mask", None)
        return Prepared(self.tokens(tensors.pop("input_ids")[0].tolist()), self.tensors(tensors))

    def arrange(self, turns: Turns) -> Turns:
        return turns

    def images(self, files: Sequence[bytes]) -> list[Image.Image]:
        return [self.flatten(self.upright(self.open(file))) for file in files]

    def open(self, file: bytes) -> Image.Image:
        return Image.open(io.BytesIO(file))

    def upright(self, image: Image.Image) -> Image.Image:
        return ImageOps.exif_transpose(image)

    def flatten(self, image: Image.Image) -> Image.Image:
        if self.ground:
            image = Image.alpha_composite(Image.new("RGBA", image.size, self.ground), image.convert("RGBA"))
        flat = image.convert("RGB")
        flat.info = {}  # The processor would apply any EXIF rotation that is left.
        return flat

    def render(self, turns: Turns, continuing: bool) -> str:
        outline, texts = self.outline(turns, continuing)
        first, *rest = outline.strip(START + END).split(TEXT)
        return first + "".join(text + after for text, after in zip(texts, rest, strict=True))

    def outline(self, turns: Turns, continuing: bool) -> tuple[str, list[str]]:
        """The prompt with a mark in place of each text of the user's, and those texts."""

        def marked(part: str | bytes) -> dict[str, str]:
            if isinstance(part, bytes):
                return {"type": "image"}
            return {"type": "text", "text": re.sub(r"(?s)\S(.*\S)?", rf"{START}\g<0>{END}", part)}

        contents: list[Any] = [list(map(marked, parts)) for _, parts in turns]
        if not self.placeholder:
            contents = ["\n".join(part["text"] for part in parts) for parts in contents]
        text = self.processor.apply_chat_template(
            [{"role": role, "content": content} for (role, _), content in zip(turns, contents, strict=True)],
            chat_template=self.template,
            tokenize=False,
            add_generation_prompt=not continuing,
            continue_final_message=continuing,
        )
        pieces = re.split(f"(?s){START}(.*?){END}", text)
        return self.edit(START + TEXT.join(pieces[::2]) + END), pieces[1::2]

    def edit(self, outline: str) -> str:
        return outline

    def tokens(self, token_ids: list[int]) -> list[int]:
        return token_ids

    def tensors(self, tensors: dict[str, Any]) -> dict[str, Any]:
        return tensors

    @torch.no_grad()
    def logits(self, prepared: Prepared, reply: Sequence[int]) -> Tensor:
        """A row for each token of the reply, and one for the token after it."""
        # In one pass, a placeholder in the reply would be taken for one more row of the image.
        if self.stepwise or self.image_id in reply:
            return torch.stack(self.steps(prepared, len(reply) + 1, lambda rows: [*reply, 0][len(rows) - 1]))
        rows = len(reply) + 1
        output = self.model(**self.inputs(prepared, reply), logits_to_keep=rows, use_cache=False)
        return output.logits[0, -rows:].float().cpu()

    def inputs(self, prepared: Prepared, reply: Sequence[int]) -> dict[str, Any]:
        self.prompt = prepared.token_ids
        token_ids = torch.tensor([[*self.prompt, *reply]])
        inputs = {"input_ids": token_ids, "attention_mask": torch.ones_like(token_ids), **prepared.tensors}
        inputs |= {name: (token_ids == self.image_id).long() for name in _PER_TOKEN if name in inputs}
        return {name: value.to(self.model.device) for name, value in inputs.items() if torch.is_tensor(value)}

    def steps(
        self, prepared: Prepared, most: int, choose: Callable[[list[Tensor]], int], ends: Sequence[int] = ()
    ) -> list[Tensor]:
        """Logits token by token, through the KV cache. `choose` gets those so far."""
        rows: list[Tensor] = []
        with self.model.register_forward_hook(lambda *call: rows.append(call[-1].logits[0, -1].float().cpu())):
            self.model.generate(
                **self.inputs(prepared, []),
                do_sample=False,
                eos_token_id=list(ends) or None,
                max_new_tokens=most,
                prefix_allowed_tokens_fn=lambda *_: [choose(rows)],
            )
        return rows

    def raw(self, logits: Tensor) -> Tensor:
        return logits

    def scores(self, logits: Tensor, prompt: list[int], reply: list[int]) -> Tensor:
        """What the next token is chosen by."""
        scores, setting, so_far = logits.clone(), self.sampling.get, prompt + reply
        if (penalty := setting("repetition_penalty", 1)) != 1:
            seen = list(set(reply if setting("reply_only") else so_far[-setting("last", 0) :]))
            scores[seen] = torch.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
        for token, times in Counter(reply).items():
            scores[token] -= setting("presence_penalty", 0) + times * setting("frequency_penalty", 0)
        if size := setting("no_repeat_ngram_size"):
            start = so_far[len(so_far) - size + 1 :]
            repeats = [so_far[at] for at in range(size - 1, len(so_far)) if so_far[at - size + 1 : at] == start]
            scores[repeats] = -torch.inf
        if len(reply) < setting("min_new_tokens", 0):
            scores[list(self.ends)] = -torch.inf
        return scores

    def reported(self, logits: Tensor, prompt: list[int], reply: list[int]) -> Tensor:
        """What the log-probabilities are made from."""
        return logits

    def text(self, reply: Sequence[int]) -> str:
        return str(self.tokenizer.decode(reply, skip_special_tokens=True))

    def generate(self, prepared: Prepared, budget: int, start: Sequence[int] = ()) -> list[int]:
        reply = list(start)

        def goes_on() -> bool:
            return len(reply) < budget and not (reply and reply[-1] in self.ends)

        def choose(rows: Sequence[Tensor]) -> int:
            if len(rows) > len(reply):
                reply.append(int(self.scores(self.raw(rows[-1]), prepared.token_ids, reply).argmax()))
            return reply[len(rows) - 1]

        if self.caches and goes_on():
            self.steps(prepared, budget, choose, sorted(self.ends))
        while goes_on():
            choose(list(self.logits(prepared, reply)))
        return reply
