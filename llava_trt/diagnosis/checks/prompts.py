"""The prompt: its token ids or, where those are hidden, their number."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from llava_trt.diagnosis.checks.inputs import Pair, output_pairs
from llava_trt.diagnosis.checks.needs import check
from llava_trt.diagnosis.checks.study import Meeting, Study
from llava_trt.diagnosis.checks.token_edits import Edit, edits, spelt_out
from llava_trt.diagnosis.explore import probes
from llava_trt.diagnosis.recording import input_steps
from llava_trt.diagnosis.recording.input_steps import IMAGE, extras_of
from llava_trt.diagnosis.recording.traces import Record
from llava_trt.diagnosis.reference.baseline import probe_answers
from llava_trt.diagnosis.stages import Span, Stage, in_order
from llava_trt.requests.cases import Case
from llava_trt.wording import count, place

SHOWN_PROMPTS = 3
_TILING_FIX = "Make both sides cut images alike: give or leave out --no-tiling, or change the engine's tiling."


class _Difference(NamedTuple):
    where: str
    edits: list[Edit]
    lengths: str


@check("token ids", "shows input_ids")
def tokens(study: Study) -> None:
    if {"pipeline", "pixel_values"} <= study.subject.shows:
        _compare(study, output_pairs(study, "input_ids")[::-1], own_stages=True)
    else:
        compare_shown_tokens(study, study.baseline.cases)


def compare_shown_tokens(study: Meeting, cases: Sequence[Case]) -> None:
    """A subject that hides the ids of a prompt with pictures is asked for those of its words."""
    hidden = [case for case in cases if _hides_ids(study, case)]
    cases = [probes.without_images(case) if case in hidden else case for case in cases]
    _compare(study, list(_every_row(study, cases)), own_stages=False, whole=not hidden)
    if hidden:
        study.found.skip("the token ids of prompts with pictures, which the engine shows only without the pictures")


def _hides_ids(study: Meeting, case: Case) -> bool:
    return "requests" in study.subject.takes and "input_ids" not in study.subject.subject.shows_for(case)


def _compare(study: Meeting, pairs: list[Pair], own_stages: bool, whole: bool = True) -> None:
    if not pairs:
        study.found.skip("token ids, which the engine showed for no prompt")
        return
    differences = [
        _Difference(where, found, f"{len(got['token_ids'])} tokens against {len(expected['token_ids'])}")
        for where, expected, got in pairs
        if got.ok
        and (found := edits(expected["token_ids"], got["token_ids"], not own_stages and _other_rows(expected, got)))
    ]
    failures = [f"For {where}, the engine raised {got.error}." for where, _, got in pairs if got.error]
    wrong, speller = len(differences) + len(failures), study.pipeline.side if own_stages else study.reference.side
    evidence = f"The token sequences are equal ({len(pairs)} compared)."
    if wrong:
        # Rows that differ in the same way are spelt out once.
        kinds = {tuple(edit[1:3] for edit in one.edits): one for one in reversed(differences)}
        examples = [
            f"For {where}, the engine {spelt_out(found, study.reference.side, speller)}: {lengths}."
            for where, found, lengths in [*kinds.values()][::-1][:SHOWN_PROMPTS]
        ]
        evidence = " ".join(
            [f"The token sequences differ in {wrong} of {len(pairs)} compared.", *examples, *failures[:1]]
        )
    study.found.add("prompt", "token sequences", evidence, error=wrong, decisive=whole or bool(wrong))
    alike = [pair for pair in pairs if pair[2].ok and pair[1]["token_ids"] == pair[2]["token_ids"]]
    if other := [where for where, expected, got in alike if extras_of(expected) != extras_of(got)]:
        evidence = f"For {other[0]}, the tokens are equal, but not the grids and token types that go with them."
        fix = "Pass on all that the processor gives beside the token ids: positions and masks are made from it."
        study.found.add("prompt", "positions and masks", evidence, error=len(other), fix=fix)


def _other_rows(expected: Record, got: Record) -> bool:
    return expected["token_ids"].count(IMAGE) != got["token_ids"].count(IMAGE)


def _every_row(study: Meeting, cases: Sequence[Case]) -> Iterator[Pair]:
    """Such a subject tokenises for its own tiles. So the reference does too, and other tiles are judged apart."""
    other_rows = []
    for case in cases:
        (got,), expected = study.subject.show("input_ids", case), study.reference.prompt_of(case)
        if expected.ok and not got.unavailable:
            if got.ok and _other_rows(expected, got):
                retiled = _retiled(study, case, got)
                wanted, rows = (prompt["token_ids"].count(IMAGE) for prompt in (expected, got))
                other_rows.append((case, wanted, rows, retiled))
                expected = retiled or expected
                if not retiled and len(case.conversation().images) > 1 and _in_tiles(study, rows - wanted):
                    study.found.skip("the token ids of prompts whose several images are cut into other tiles")
                    continue  # The marks between tiles would be taken for the template's.
            yield place(case.index), expected, got
    if other_rows:
        case, wanted, rows, retiled = other_rows[0]
        evidence = f"For {place(case.index)}, the engine's prompt has {count(rows, 'image row')} and the reference's "
        evidence += f"{wanted:,}{_in_tiles(study, rows - wanted)} ({count(len(other_rows), 'prompt')} like that)."
        stage, span = ("preprocess", ()) if retiled else _image_span(study, rows - wanted)
        fix = _TILING_FIX if stage == "preprocess" else None
        study.found.add(stage, "image rows", evidence, error=len(other_rows), span=span, fix=fix)


def _retiled(study: Meeting, case: Case, got: Record) -> Record | None:
    """The reference's prompt for the grid of tiles that is nearest to the subject's prompt, if any gives its rows."""
    layouts, per_tile = study.reference.layouts(case), study.reference.profile.rows_per_tile
    if len(layouts) != 1 or not per_tile:
        return None
    (width, height, *_), slices = layouts[0]["layout"], got["token_ids"].count(IMAGE) // per_tile - 1
    grids = [(rows, slices // rows) for rows in range(1, slices + 1) if slices % rows == 0] or [(0, 0)]
    prompts = [
        study.reference.side.run(input_steps.tokenize, case, [Record({"layout": [width, height, *grid]})])
        for grid in grids
    ]
    fitting = [prompt for prompt in prompts if prompt.ok and not _other_rows(prompt, got)]
    return min(fitting, key=lambda prompt: len(edits(prompt["token_ids"], got["token_ids"])), default=None)


def _in_tiles(study: Meeting, extra: int) -> str:
    tiles = round(extra / (study.reference.profile.rows_per_tile or float("inf")))
    return f", which is {count(abs(tiles), 'tile')} {'more' if tiles > 0 else 'fewer'}" if tiles else ""


def _image_span(study: Meeting, extra: int) -> tuple[Stage, Span]:
    """Who can change the number of tokens that an image takes, and who most likely did."""
    if abs(extra) >= (study.reference.profile.rows_per_tile or 1):
        return "preprocess", in_order(["image", "preprocess", "prompt", "projector"])
    return "prompt", in_order(["preprocess", "prompt", "vision", "projector"])


@check("prompt token counts", "shows prompt_tokens", unless="shows input_ids")
def counts(study: Study) -> None:
    _counts(study)


@check("prompt token counts")
def counts_with_pictures(study: Study) -> None:
    if {"input_ids", "prompt_tokens"} <= study.subject.shows and any(_hides_ids(study, case) for case in study.answers):
        _counts(study)


def _counts(study: Study) -> None:
    """Equal counts are not equal tokens, so this can only find a fault."""
    asked = probes.standard(study.reference.profile.reads_images) if "requests" in study.subject.takes else []
    expected = study.baseline.answers | probe_answers(study.reference.side, asked)
    got = study.answers | {case: answer for case in asked if case in expected and (answer := study.alone(case))}
    lengths = {
        case: (answer.prompt_tokens, wanted)
        for case, answer in got.items()
        if answer.prompt_tokens is not None and (wanted := expected[case].prompt_tokens)
    }
    compare_counts(study, lengths, [case for case in asked if case not in study.answers])


def compare_counts(study: Meeting, lengths: Mapping[Case, tuple[int, int]], added: Sequence[Case] = ()) -> None:
    """The subject's count and the reference's, for each case. Those in `added` were sent only to be counted."""
    if not (extra := {case: given - wanted for case, (given, wanted) in lengths.items()}):
        study.found.skip("prompt token counts, which the engine did not give")
        return
    in_text = [case for case in extra if extra[case] and not case.conversation().images]
    # What the text alone adds is not the image's doing.
    usual, per_tile = extra[in_text[0]] if in_text else 0, study.reference.profile.rows_per_tile or 1
    around_images = [case for case in extra if case.conversation().images and extra[case] != usual]
    around_images = [case for case in around_images if not in_text or abs(extra[case] - usual) >= per_tile]

    def account(cases: Sequence[Case], opening: str, ending: str = "") -> str:
        given, wanted = lengths[cases[0]]
        text = f"{opening}, the engine counts {given} prompt tokens where the reference has {wanted}{ending}. "
        alike = [case for case in extra if case.has_images == cases[0].has_images]
        text += f"The counts differ on {len(cases)} of {count(len(alike), 'such prompt')}"
        ours = sum(case in added for case in alike)
        return text + f", of which we added {ours} for this check" * bool(ours) + "."

    if in_text:
        study.found.add("prompt", "token counts", account(in_text, "With no image"), error=len(in_text))
    if around_images:
        around_images.sort(key=lambda case: -abs(extra[case] - usual))
        most = extra[around_images[0]] - usual
        (stage, span), evidence = (
            _image_span(study, most),
            account(around_images, "With an image", _in_tiles(study, most)),
        )
        fix = _TILING_FIX if stage == "preprocess" else None
        study.found.add(stage, "token counts", evidence, error=len(around_images), span=span, fix=fix)
    if not (in_text or around_images):
        evidence = f"Prompt token counts are equal ({len(extra)} compared), which does not make the tokens equal."
        study.found.add("prompt", "token counts", evidence, error=0, decisive=False)
