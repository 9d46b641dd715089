"""A request's way through transformers, in steps that can each be changed.

A copy of this file goes into each report that names a bug, so it imports nothing of llava-trt.
"""

import copy
import io
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import reduce
from typing import Any, NamedTuple

import torch
from PIL import Image, ImageOps
from torch import Tensor
from transformers.initialization import no_init_weights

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
        self.grid: tuple[int, int] | None = None
        """Of the image's rows, where the processor gives it."""

    def set(self, owner: Any, name: str, value: Any) -> None:
        was = getattr(owner, name)
        if name not in getattr(owner, "__dict__", [name]) and not hasattr(type(owner), name):
            own = True  # A module's child, or an attribute that its owner keeps elsewhere.
        else:
            own = name in getattr(owner, "__dict__", [name]) or hasattr(getattr(type(owner), name), "__set__")
        setattr(owner, name, value)
        self.callback(setattr, owner, name, was) if own else self.callback(delattr, owner, name)

    def set_weight(self, module: Any, name: str, values: Tensor) -> None:
        """A weight that is tied to this one stays as it is."""
        owner, _, own = name.rpartition(".")
        self.set(module.get_submodule(owner), own, torch.nn.Parameter(values, requires_grad=False))

    def configure(self, key: str, value: Any) -> None:
        """As if the model had been made with this in its config. Raises if it would then have other weights."""
        known = vars(self.model).setdefault("_configured", {})
        for setting in (None, (key, repr(value))):
            if setting not in known:
                config = copy.deepcopy(self.model.config)
                if setting:
                    setattr(*_setting(config, key, value))
                made = _attributes(type(self.model), config)
                known[setting] = made if not setting else _differences(known[None], made)
        if isinstance(differences := known[key, repr(value)], Exception):
            raise differences
        owner, name, whole = _setting(self.model.config, key, value)
        configs = {
            id(one): one for part in self.model.modules() if type(one := vars(part).get("config")) is type(owner)
        }
        for config in (configs | {id(owner): owner}).values():
            self.set(config, name, whole)
        for (path, attribute), new in differences.items():
            self.set(
                self.model.get_submodule(path), attribute, new.to(self.model.device) if torch.is_tensor(new) else new
            )

    def rearranged(self, rows: Tensor, how: str) -> Tensor:
        """The rows stand for a grid, after a class token if there is one too many."""
        side = math.isqrt(len(rows))
        extra, shape = (len(rows) - side**2, (side, side)) if self.grid is None else (0, self.grid)
        grid = rows[extra:].unflatten(0, shape) if extra < 2 and math.prod(shape) + extra == len(rows) else rows[None]
        moved = {"in column order": grid.transpose(0, 1), "mirrored": grid.flip(1), "upside down": grid.flip(0)}
        if how in moved:
            return torch.cat([rows[: len(rows) - math.prod(grid.shape[:2])], moved[how].flatten(end_dim=1)])
        return rows.flip(0) if how == "in reverse" else rows.roll({"one place on": 1, "one place back": -1}[how], 0)

    def after(self, step: str, change: Callable[[Any], Any], owner: Any = None) -> None:
        """Pass what a step gives through `change`."""
        right = getattr(owner := owner or self, step)
        self.set(owner, step, lambda *arguments, **keywords: change(right(*arguments, **keywords)))

    def each_image(self, change: Callable[[Image.Image], Image.Image]) -> None:
        self.after("images", lambda images: [change(image) for image in images])

    def each_turn(self, change: Callable[[Sequence[str | bytes]], Sequence[str | bytes]]) -> None:
        self.after("arrange", lambda turns: [(role, change(parts)) for role, parts in turns])

    def give_decoder(self, name: str, make: Callable[[Any, Tensor], Any]) -> None:
        """Replace one of the decoder's arguments. `make` gets its value, and is told which tokens are an image's."""

        def hook(_: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
            is_image = torch.zeros(keywords["inputs_embeds"].shape[1], dtype=torch.bool)
            is_image[: len(self.prompt)] = torch.tensor(self.prompt) == self.image_id
            return arguments, keywords | {name: make(keywords.get(name), is_image).to(self.model.device)}

        self.caches = False
        self.enter_context(self.decoder.register_forward_pre_hook(hook, with_kwargs=True))

    def change_positions(self, change: Callable[[Tensor, Tensor], Tensor]) -> None:
        """`change` gets and gives [axes, tokens]."""

        def make(own: Tensor | None, is_image: Tensor) -> Tensor:
            own = torch.arange(len(is_image))[None] if own is None else own.cpu()
            if not hasattr(self.model.base_model, "get_rope_index"):
                return change(own, is_image)
            return change(own.reshape(-1, len(is_image))[-3:].expand(3, -1), is_image).expand(3, -1)[:, None]

        self.give_decoder("position_ids", make)

    def change_embeddings(self, change: Callable[[Tensor, Tensor], Tensor]) -> None:
        """Of a prompt with an image. `change` may write to the [tokens, hidden] that it gets."""
        self.give_decoder("inputs_embeds", lambda own, at: change(own[0].clone(), at)[None] if at.any() else own)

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
        if (grids := prepared.tensors.get("image_grid_thw")) is not None:
            self.grid = tuple((grids[0, 1:] // self.image_processor.merge_size).tolist())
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


def _setting(config: Any, key: str, value: Any) -> tuple[Any, str, Any]:
    """The config that holds a dotted key, the attribute, and what that becomes."""
    name, _, rest = key.partition(".")
    if not rest:
        return config, name, value
    if not isinstance(inner := getattr(config, name), dict):
        return _setting(inner, rest, value)
    *path, last = rest.split(".")
    reduce(dict.__getitem__, path, whole := copy.deepcopy(inner))[last] = value
    return config, name, whole


def _attributes(kind: Any, config: Any) -> dict[tuple[str, str], Any] | Exception:
    """All that a model of this config holds, with only the shapes of its weights."""

    def weightless(_module: Any, _name: str, weight: Any) -> Any:
        return torch.nn.Parameter(weight.to("meta"), requires_grad=False)

    try:
        with torch.nn.modules.module.register_module_parameter_registration_hook(weightless), no_init_weights():
            model = kind(config)
    except Exception as error:
        return error
    found: dict[tuple[str, str], Any] = {("", "weights"): [(name, one.shape) for name, one in model.named_parameters()]}
    for path, module in model.named_modules():
        plain = {name: one for name, one in vars(module).items() if isinstance(one, int | float | str | list | None)}
        leaves = {name: one for name, one in module.named_children() if not [*one.parameters(), *one.buffers()]}
        made = dict(module.named_buffers(recurse=False))
        found |= {(path, name): one for name, one in (plain | leaves | made).items() if name[0] != "_"}
    return found


def _differences(own: Any, other: Any) -> Any:
    def same(one: Any, two: Any) -> bool:
        return one.equal(two) if torch.is_tensor(one) and torch.is_tensor(two) else repr(one) == repr(two)

    if isinstance(own, Exception) or isinstance(other, Exception) or own["", "weights"] != other["", "weights"]:
        return ValueError("The model cannot be made so from these weights.")
    return {place: value for place, value in other.items() if place in own and not same(own[place], value)}
