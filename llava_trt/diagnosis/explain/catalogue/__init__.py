"""The kinds of bug that can be named. Importing a module adds its entries."""

from llava_trt.diagnosis.explain.catalogue import image, language, preprocess, prompt, replies, vision

__all__ = ["image", "language", "preprocess", "prompt", "replies", "vision"]
