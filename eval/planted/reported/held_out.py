"""The half that is only for scoring. Whoever works on the diagnosis must not read its files."""

from eval.planted.reported import held_out_llava, held_out_qwen

BUGS = held_out_llava.REPORTS.bugs + held_out_qwen.REPORTS.bugs
