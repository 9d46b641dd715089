"""A model's weights under names that do not depend on its family, read one at a time."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from llava_trt.checkpoint.description import Decoder, ModelDescription, Vision
from llava_trt.checkpoint.files import StoredTensor
from llava_trt.dtypes import Array
from llava_trt.errors import UserError

EMBEDDINGS = "decoder.embed_tokens.weight"
HEAD = "decoder.lm_head.weight"
NEWLINE = "projector.newline"

Shapes = dict[str, tuple[int, ...]]
# (a pattern for the start of a name on disk, what replaces it). The first that matches applies.
Renames = Sequence[tuple[str, str]]


class Weights(Mapping[str, Array]):
    """Exactly the tensors that the description needs, each in the dtype that it was stored in."""

    def __init__(self, description: ModelDescription, stored: Mapping[str, StoredTensor]) -> None:
        self.shapes = needed_shapes(description)
        self._stored = dict(stored)
        if description.decoder.tied_head and (shared := stored.get(EMBEDDINGS) or stored.get(HEAD)):
            self._stored = {EMBEDDINGS: shared, HEAD: shared, **stored}
        self._check()

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes.values())

    def __getitem__(self, name: str) -> Array:
        if name not in self.shapes:
            raise KeyError(name)
        return self._stored[name].read()

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)

    def _check(self) -> None:
        if missing := [name for name in self.shapes if name not in self._stored]:
            others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            raise UserError(
                f"The checkpoint lacks the weight {missing[0]}{others}. Download or save it again, "
                "and check that config.json belongs to these weights."
            )
        for name, shape in self.shapes.items():
            if (tensor := self._stored[name]).shape != shape:
                raise UserError(
                    f"The weight {tensor.name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}. "
                    "Use the config that belongs to these weights."
                )


def needed_shapes(description: ModelDescription) -> Shapes:
    shapes = _decoder_shapes(description.decoder)
    if description.vision:
        shapes |= _tower_shapes(description.vision) | _projector_shapes(description.vision, description.decoder)
    return shapes


def renamed(tensors: Iterable[StoredTensor], renames: Renames) -> dict[str, StoredTensor]:
    return {name: tensor for tensor in tensors if (name := rename(tensor.name, renames))}


def rename(name: str, renames: Renames) -> str | None:
    for pattern, replacement in renames:
        if match := re.match(pattern, name):
            return match.expand(replacement) + name[match.end() :]
    return None


def tower_renames(prefix: str) -> Renames:
    """For a CLIP or SigLIP tower whose names start with the pattern `prefix`."""
    return [
        (prefix + r"encoder\.layers\.", "tower.layers."),
        (prefix + r"embeddings\.", "tower."),
        (prefix + r"pre_layrnorm\.", "tower.pre_norm."),
        (prefix + r"post_layernorm\.", "tower.post_norm."),
        (prefix + r"head\.", "tower.head."),
    ]


def _linear(name: str, outputs: int, inputs: int, bias: bool) -> Shapes:
    return {f"{name}.weight": (outputs, inputs)} | ({f"{name}.bias": (outputs,)} if bias else {})


def _decoder_shapes(decoder: Decoder) -> Shapes:
    hidden = decoder.hidden_size
    shapes: Shapes = {EMBEDDINGS: (decoder.vocab_size, hidden)}
    for index in range(decoder.layers):
        layer = f"decoder.layers.{index}"
        shapes[f"{layer}.input_layernorm.weight"] = shapes[f"{layer}.post_attention_layernorm.weight"] = (hidden,)
        for name, heads in (("q", decoder.heads), ("k", decoder.kv_heads), ("v", decoder.kv_heads)):
            shapes |= _linear(f"{layer}.self_attn.{name}_proj", heads * decoder.head_dim, hidden, decoder.qkv_bias)
        shapes |= _linear(f"{layer}.self_attn.o_proj", hidden, decoder.heads * decoder.head_dim, decoder.output_bias)
        for name in ("gate", "up"):
            shapes |= _linear(f"{layer}.mlp.{name}_proj", decoder.mlp_size, hidden, decoder.mlp_bias)
        shapes |= _linear(f"{layer}.mlp.down_proj", hidden, decoder.mlp_size, decoder.mlp_bias)
    return shapes | {"decoder.norm.weight": (hidden,), HEAD: (decoder.vocab_size, hidden)}


def _tower_shapes(vision: Vision) -> Shapes:
    tower = vision.tower
    width = tower.hidden_size
    shapes: Shapes = {
        "tower.patch_embedding.weight": (width, 3, tower.patch_size, tower.patch_size),
        "tower.position_embedding.weight": (tower.tokens, width),
    }
    vectors = ["tower.patch_embedding.bias"] * tower.patch_bias + ["tower.class_embedding"] * tower.class_token
    norms = ["tower.pre_norm"] * tower.pre_norm + ["tower.post_norm"] * tower.post_norm
    for index in range(tower.layers):
        layer = f"tower.layers.{index}"
        norms += [f"{layer}.layer_norm1", f"{layer}.layer_norm2"]
        for name in ("q", "k", "v", "out"):
            shapes |= _linear(f"{layer}.self_attn.{name}_proj", width, width, True)
        shapes |= _linear(f"{layer}.mlp.fc1", tower.mlp_size, width, True)
        shapes |= _linear(f"{layer}.mlp.fc2", width, tower.mlp_size, True)
    vectors += [f"{norm}.{part}" for norm in norms for part in ("weight", "bias")]
    return shapes | dict.fromkeys(vectors, (width,))


def _projector_shapes(vision: Vision, decoder: Decoder) -> Shapes:
    shapes: Shapes = {}
    inputs = vision.tower.feature_shape[1] * vision.projector.shuffle**2
    for index in range(vision.projector.layers):
        shapes |= _linear(f"projector.{index}", decoder.hidden_size, inputs, vision.projector.bias)
        inputs = decoder.hidden_size
    return shapes | ({NEWLINE: (decoder.hidden_size,)} if vision.any_resolution else {})
