"""Bugs from public reports that show on ordinary requests. They are written apart from the diagnosis.

A seeded shuffle made the two halves. Whoever works on the diagnosis reads `practice*` and never `held_out*`.
"""

from eval.reported_bugs import fresh, held_out, practice
from eval.reported_bugs.base import STAGES, Reported, checkpoint, make_engine

__all__ = ["STAGES", "Reported", "checkpoint", "fresh", "held_out", "make_engine", "practice"]
