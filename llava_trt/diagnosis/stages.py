"""The one table of stages. Checks, swaps, the verdict and the page all read it.

    images -> rgb -> pixel_values -> tower_output -> image_embeds --+
                                                                    +-> inputs_embeds -> logits -> output_ids -> text
    messages -> input_ids -> text_embeds ---------------------------+

In an encoder-decoder model `encoder_output` takes the place of `text_embeds`, and `language` is the decoder.
Each arrow is a link, and each name a point. The stages between two points that a subject shows or takes are a span.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Literal

Stage = Literal[
    "image",
    "preprocess",
    "prompt",
    "vision",
    "projector",
    "encoder",
    "splice",
    "language",
    "prefill",
    "decode",
    "batching",
    "sampling",
    "detokenize",
    "scoring",
]
Span = tuple[Stage, ...]


@dataclass(frozen=True)
class Link:
    inputs: tuple[str, ...]
    output: str
    noun: str
    comparison: Literal["exact", "tensor", "logits", "replay"]
    """Value for value; up to rounding; as logits; or by running the reference's stage on the subject's input."""


@dataclass(frozen=True)
class StageFacts:
    name: str
    """For a reader who does not know the stages."""
    fault: str
    """What is wrong, if the stage is at fault."""
    links: tuple[Link, ...]
    agrees: str
    """What was found to agree, if the stage does."""
    swap: str
    """What it means to take the stage from the reference."""
    advice: str
    """It holds for any engine, so it names no flag."""


_LANGUAGE_SWAP = "With transformers' language model in its place"
TABLE: dict[Stage, StageFacts] = {
    "image": StageFacts(
        "image decoding",
        "The engine does not decode image files to the pixels that transformers gets.",
        (Link(("images",), "rgb", "decoded images", "exact"),),
        "",
        "With transformers' decoded images",
        "Decode as a viewer does: apply the EXIF rotation, lay transparency on white, and convert to RGB.",
    ),
    "preprocess": StageFacts(
        "image preprocessing",
        "The engine does not resize, crop or normalise images as transformers does.",
        (Link(("rgb",), "pixel_values", "pixel tensors", "exact"),),
        "pixels",
        "With transformers' pixels",
        "Compare the resize filter, padding, crop, tiling and normalisation with preprocessor_config.json.",
    ),
    "prompt": StageFacts(
        "the prompt's tokens",
        "The engine does not turn the messages into the tokens that transformers gets.",
        (Link(("messages", "pixel_values"), "input_ids", "token sequences", "exact"),),
        "tokens",
        "With transformers' tokens",
        "Render the checkpoint's own chat template, and add special tokens once.",
    ),
    "vision": StageFacts(
        "the vision encoder",
        "The engine's vision encoder does not give transformers' image features.",
        (Link(("pixel_values",), "tower_output", "image features", "tensor"),),
        "image features",
        "With transformers' vision encoder in its place",
        "Check the encoder's weights, which of its layers gives the features, and whether the class token is dropped.",
    ),
    "projector": StageFacts(
        "the projector",
        "The engine does not project image features to embeddings as transformers does.",
        (Link(("tower_output",), "image_embeds", "image embeddings", "tensor"),),
        "image embeddings",
        "With transformers' projector in its place",
        "Check the projector's weights and activation, and the order in which patches are joined.",
    ),
    "encoder": StageFacts(
        "the text encoder",
        "The engine's encoder does not give transformers' states for the prompt.",
        (Link(("input_ids",), "encoder_output", "encoder states", "tensor"),),
        "encoder states",
        "With transformers' encoder in its place",
        "Check the encoder's weights, the embedding table that it shares, its scale, and its positions' offset.",
    ),
    "splice": StageFacts(
        "the joining of embeddings",
        "The engine does not join or cast the prompt's embeddings as transformers does.",
        (
            Link(
                ("input_ids", "text_embeds", "image_embeds", "encoder_output"), "spliced", "joined embeddings", "tensor"
            ),
            Link(("spliced",), "inputs_embeds", "prompt embeddings", "tensor"),
        ),
        "prompt embeddings",
        "With the embeddings joined as transformers joins them",
        "Check that the image's embeddings replace exactly the placeholders, and that their dtype can hold them.",
    ),
    "language": StageFacts(
        "the language model",
        "The engine's language model does not give transformers' odds for the next token.",
        (
            Link(("input_ids",), "text_embeds", "token embeddings", "tensor"),
            Link(("inputs_embeds",), "logits", "logits", "logits"),
        ),
        "the odds for each token",
        _LANGUAGE_SWAP,
        "Compare the language model's config and weights with the checkpoint's, and look at its first layer to drift.",
    ),
    # The next three are ways through the link from embeddings to logits.
    "prefill": StageFacts(
        "the pass over the prompt",
        "The engine's pass over the prompt does not give transformers' odds.",
        (),
        "",
        _LANGUAGE_SWAP,
        "Look at the context phase: its attention kernel, its chunks, and which row gives the last logits.",
    ),
    "decode": StageFacts(
        "the steps after the first token",
        "After the first token, the engine does not give transformers' odds.",
        (),
        "",
        _LANGUAGE_SWAP,
        "Look at the KV cache: its dtype, the position of each new token, and the generation kernel.",
    ),
    "batching": StageFacts(
        "batches and caches",
        "In a batch or from its caches, the engine does not answer as it does alone.",
        (),
        "the effect of one request on another",
        "With each prompt run alone",
        "Run one request at a time with the prefix and image caches off, then add each back.",
    ),
    "sampling": StageFacts(
        "the choice of tokens",
        "The engine does not choose tokens or end replies by transformers' rules.",
        (Link(("logits",), "output_ids", "chosen tokens", "replay"),),
        "the choice of tokens",
        "With tokens chosen as transformers chooses them",
        "Pass every generation setting to the runtime, which may have defaults of its own.",
    ),
    "detokenize": StageFacts(
        "the decoding of tokens to text",
        "The engine does not turn tokens into the text that transformers gets.",
        (Link(("output_ids",), "text", "texts", "replay"),),
        "text",
        "With transformers' detokeniser in its place",
        "Decode the reply as a whole, and hold back a character until its last token has come.",
    ),
    "scoring": StageFacts(
        "the scorer",
        "Your scorer does not read the letters that the standard one reads.",
        (Link(("text",), "letter", "letters", "replay"),),
        "",
        "With the standard scorer in its place",
        "Score both sides' replies with `llava-trt score`.",
    ),
}

STAGES: Span = tuple(TABLE)
# A cache cannot pass from one side to the other, so these three are swapped as one.
LANGUAGE_STAGES: Span = ("language", "prefill", "decode")
IMAGE_STAGES: Span = ("image", "preprocess", "vision", "projector")
LINKS = {link.output: link for facts in TABLE.values() for link in facts.links}
STAGE_OF: dict[str, Stage] = {link.output: stage for stage, facts in TABLE.items() for link in facts.links}


def in_order(stages: Iterable[Stage]) -> Span:
    return tuple(sorted(set(stages), key=STAGES.index))


def upstream(point: str, stops: Collection[str] = ()) -> tuple[list[str], list[str]]:
    """Walk back from `point` as far as `stops`. Gives the points passed, ending in itself, and the stops met."""
    passed: list[str] = []
    met: list[str] = []

    def visit(at: str) -> None:
        for source in LINKS[at].inputs:
            if source in LINKS and source not in (*passed, *met):
                (met.append if source in stops else visit)(source)
        passed.append(at)

    visit(point)
    return passed, met


def span_of(point: str, visible: Collection[str]) -> Span:
    """The stages that lie between `point` and the nearest visible points before it.

    Few models have an encoder, so it is left to `Runner.span_of` to add one that lies on the way.
    """
    return in_order(STAGE_OF[at] for at in upstream(point, visible)[0] if at != "encoder_output" or at == point)


def within_rounding(span: Span) -> Span:
    """Those of a span that agree if its end does. A small difference in an exact stage can hide below the floor."""
    return tuple(stage for stage in span if all(link.comparison != "exact" for link in TABLE[stage].links))


# The points up to the language model, each after those that it is made from.
INPUT_POINTS = tuple(upstream("inputs_embeds")[0])
