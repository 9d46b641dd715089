"""What a model computes, in terms that do not depend on its family or its file format.

A description is stored in every engine's manifest, so a new field needs a default that keeps old engines' meaning.
"""

import math
from typing import Annotated, Any, Literal

from pydantic import Field

from llava_trt.options import Aspect, Frozen

Activation = Literal["gelu", "gelu_tanh", "quick_gelu", "relu", "silu"]
QUICK_GELU_SLOPE = 1.702
# OneVision leaves a grid alone unless its sides are more than this many times too long.
SHRINK_ABOVE = 1.1
_USUAL_MAX_SEQ_LEN = 4096
_ROOM_FOR_TEXT = 1024


class Rope(Frozen):
    kind: Literal["default", "linear", "llama3", "yarn"] = "default"
    theta: float
    factor: float = 1.0
    original_max_positions: int | None = None
    # llama3 and yarn leave alone the dimensions that turn more than `fast_turns` times over the original context,
    # and slow down in full those that turn fewer than `slow_turns` times.
    slow_turns: float = 1.0
    fast_turns: float = 32.0
    round_ramp: bool = True
    amplitude: float = 1.0


class Decoder(Frozen):
    architecture: str
    """transformers' model type, for exporting the decoder. Graphs never read it."""
    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    activation: Activation
    norm_eps: float
    rope: Rope
    max_positions: int
    windows: tuple[int | None, ...]
    """Per layer, how many positions a token sees, itself included. None: all earlier ones."""
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    tied_head: bool


class Tower(Frozen):
    image_size: int
    patch_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    activation: Activation
    norm_eps: float
    patch_bias: bool
    class_token: bool
    pre_norm: bool
    feature_layers: tuple[int, ...]
    """The hidden states that are joined into features: 0 is the first block's input, n the nth block's output."""
    post_norm: bool
    drop_first_token: bool

    @property
    def layers(self) -> int:
        """How many blocks run. Those past the last feature layer do not."""
        return max(self.feature_layers)

    @property
    def grid(self) -> int:
        return self.image_size // self.patch_size

    @property
    def tokens(self) -> int:
        return self.grid**2 + self.class_token

    @property
    def feature_shape(self) -> tuple[int, int]:
        return self.tokens - self.drop_first_token, self.hidden_size * len(self.feature_layers)


class Projector(Frozen):
    shuffle: int = 1
    """Each square of this many patches a side is joined into one token first."""
    layers: int
    activation: Activation | None = "gelu"
    """Between the layers."""
    bias: bool


class SingleTile(Frozen):
    """One tile per image: pad, resize, then crop the centre, each if asked."""

    kind: Literal["single"] = "single"
    pad_to_square: tuple[int, int, int] | None = None
    """The fill colour."""
    shortest_edge: int | None = None
    exact_size: int | None = None
    crop: int | None = None


class GridTiles(Frozen):
    """Idefics3: scale to `longest_edge`, cut into tiles, and add the whole image as the last tile."""

    kind: Literal["grid"] = "grid"
    longest_edge: int | None
    tile: int
    split: bool


class AnyResolution(Frozen):
    """LLaVA-NeXT: the whole image as the first tile, then the image fitted into the grid that suits it best."""

    kind: Literal["any_resolution"] = "any_resolution"
    tile: int
    grids: tuple[tuple[int, int], ...]
    """Each choice's rows and columns of tiles."""
    shrink_to_tiles: int | None = None
    """OneVision shrinks a grid's features to about the area of this many tiles."""
    untiled_fill: tuple[int, int, int] | None = None
    """OneVision does not cut images that come several to a prompt: it pads each to a square of this colour."""


class Preprocessing(Frozen):
    geometry: Annotated[SingleTile | GridTiles | AnyResolution, Field(discriminator="kind")]
    square: Aspect | None = None
    """Make the image square before it is cut into tiles."""
    resample: int
    """A Pillow resampling filter."""
    rescale: float
    mean: tuple[float, float, float]
    std: tuple[float, float, float]

    @property
    def cuts_tiles(self) -> bool:
        geometry = self.geometry
        return geometry.split if isinstance(geometry, GridTiles) else isinstance(geometry, AnyResolution)


class Vision(Frozen):
    preprocessing: Preprocessing
    tower: Tower
    projector: Projector
    placeholder: str
    placeholder_id: int
    """Stands for an image's rows among token ids. Where the placeholder has no embedding, it is an unused id."""
    markup: Literal["plain", "grid"]
    """How a placeholder expands: into a plain run of itself, or with Idefics3's tags around each tile."""

    @property
    def rows_per_tile(self) -> int:
        return self.tower.feature_shape[0] // self.projector.shuffle**2

    @property
    def any_resolution(self) -> AnyResolution | None:
        geometry = self.preprocessing.geometry
        return geometry if isinstance(geometry, AnyResolution) else None

    @property
    def groups_images(self) -> bool:
        """Whether images are left untiled when a prompt has several."""
        return self.any_resolution is not None and self.any_resolution.untiled_fill is not None

    @property
    def most_tiles_unpadded(self) -> int:
        """The most tiles that can leave only one tile's worth of rows, once their padding is removed."""
        return 1 + max(rows * columns for rows, columns in self.any_resolution.grids) if self.any_resolution else 1

    def max_tiles(self, max_seq_len: int) -> int:
        """No prompt with more tiles can fit."""
        return max_seq_len // self.rows_per_tile * self.most_tiles_unpadded


class Chat(Frozen):
    template: str | None
    special_tokens: dict[str, str]
    """The template's variables, such as bos_token."""
    content_parts: bool
    """Whether the template takes a message's content as a list of parts. Otherwise it takes a string."""
    clean_up_spaces: bool
    benchmark_prompt: str
    """The name of the multiple-choice prompt with which this family's scores are published."""


class ModelDescription(Frozen):
    decoder: Decoder
    vision: Vision | None
    chat: Chat
    generation: dict[str, Any]
    """The keys that the checkpoint's generation config sets."""

    @property
    def default_max_seq_len(self) -> int:
        """The usual length, or more if one image could leave no room for a question and its answer."""
        image_rows = 0.0
        if self.vision and (geometry := self.vision.any_resolution):
            tiles = min(self.vision.most_tiles_unpadded - 1, (geometry.shrink_to_tiles or math.inf) * SHRINK_ABOVE**2)
            image_rows = (1 + tiles) * self.vision.rows_per_tile
        needed = (math.ceil(image_rows / _ROOM_FOR_TEXT) + 1) * _ROOM_FOR_TEXT
        return min(self.decoder.max_positions, max(_USUAL_MAX_SEQ_LEN, needed))
