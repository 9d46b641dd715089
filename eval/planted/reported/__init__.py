"""Bugs from public reports that show on ordinary requests. They are written apart from the diagnosis.

A seeded shuffle made `practice` and `held_out`. `fresh` gives the manual's blind figure, which holds only until the
search is tuned on it. A later blind test needs a new set.
"""

from eval.planted.reported import fresh, held_out, practice
from eval.planted.reported.base import STAGES, Reported, checkpoint, make_engine

__all__ = ["STAGES", "Reported", "checkpoint", "fresh", "held_out", "make_engine", "practice"]
