"""What a subject offers that a model with no description cannot meet, so that the spans around it are joined."""

from typing import NamedTuple

from llava_trt.diagnosis.recording.profile import Profile

_ROWS = frozenset({"image_embeds", "text_embeds", "spliced", "inputs_embeds"})
_WITHIN_ONE_PIECE = _ROWS | {"pixel_values", "tower_output", "tower_layers", "decoder_layers"}
_IN_ONE_PASS = frozenset({"prompt_logits", "prompt_odds", "decoder_layers"})
_COARSE = (
    "transformers had to run this model in one piece, as stage by stage it does not equal plain generate. "
    "So everything from preprocessing to the logits is judged together."
)
_MORE_THAN_EMBEDDINGS = (
    "This model's decoder takes more of an image than its embeddings hold, so the engine's embeddings were not used."
)
_MAY_BE_SCALED = "This model may scale its token embeddings at either of two places, so the engine's were not used."
_STEP_BY_STEP = "Of an encoder-decoder model's inner values, only the encoder's output and the reply's logits are used."


class Overlap(NamedTuple):
    unshown: frozenset[str] = frozenset()
    untaken: frozenset[str] = frozenset()
    note: str | None = None
    """For the report, if the subject shows any of `unshown`."""


def overlap(
    reference: Profile, own: Profile | None = None, foreign: bool = False, places_features: bool = False
) -> Overlap:
    """`own` is the profile of a subject in this process. A `foreign` one has only tensors and token ids to go by."""
    if reference.undescribed is None:
        return Overlap()
    if reference.facts.has_encoder:
        unused = _IN_ONE_PASS | (_ROWS if foreign else {"text_embeds"})
        return Overlap(unused, unused, _STEP_BY_STEP if foreign else None)
    if reference.in_one_piece or (own and own.in_one_piece):
        return Overlap(_WITHIN_ONE_PIECE, _WITHIN_ONE_PIECE | ({"input_ids"} if own else set()), _COARSE)
    inner = frozenset({"tower_output"} if reference.undescribed.holds_projector else ())
    inner |= set() if reference.tower_taps else {"tower_layers"}
    if not foreign:
        return Overlap(inner, inner)
    # Embeddings alone would lose the positions and masks that go with them, and the engine would be blamed.
    untaken = inner | _ROWS - ({"image_embeds"} if places_features else set())
    if reference.facts.rows_are_embeds:
        return Overlap(inner, untaken)
    return Overlap(inner | _ROWS, untaken, _MORE_THAN_EMBEDDINGS if reference.reads_images else _MAY_BE_SCALED)
