"""The changes that cannot be read off a model, as `derived` reads the rest. Importing a module adds its entries."""

from llava_trt.diagnosis.explain.catalogue import (
    image,
    language,
    positions,
    preprocess,
    prompt,
    replies,
    sequences,
    vision,
)

__all__ = ["image", "language", "positions", "preprocess", "prompt", "replies", "sequences", "vision"]
