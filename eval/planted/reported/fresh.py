"""A later set that is only for scoring. Whoever works on the diagnosis must not read its files."""

from eval.planted.reported import fresh_llava, fresh_qwen

BUGS = fresh_llava.REPORTS.bugs + fresh_qwen.REPORTS.bugs
