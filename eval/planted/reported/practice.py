"""The half that may be studied."""

from eval.planted.reported import practice_llava, practice_qwen

BUGS = practice_llava.REPORTS.bugs + practice_qwen.REPORTS.bugs
