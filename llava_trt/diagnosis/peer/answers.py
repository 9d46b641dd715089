"""Both engines' answers to the rows: which can be compared, which differ, and the budget's KL."""

import math
import os
from collections.abc import Mapping, Sequence

from llava_trt.diagnosis.checks.flips import is_degenerate
from llava_trt.diagnosis.explore.rules import Step, piece
from llava_trt.diagnosis.measurements import Divergence, Flip, Fork, Measurements, Parting, Said
from llava_trt.diagnosis.peer.party import NOT_RECORDED, Party
from llava_trt.diagnosis.peer.replies import Pair, lists
from llava_trt.errors import UserError
from llava_trt.requests.cases import Case, by_kind
from llava_trt.wording import count

Pairs = Mapping[Case, Pair]


def ask_both(reference: Party, engine: Party, cases: Sequence[Case], found: Measurements) -> dict[Case, Pair]:
    """A request that failed is no changed answer, and rules out a pass."""
    wanted, got = reference.together(cases, "Asking the reference"), engine.together(cases, "Asking the engine")
    sides = {"reference": wanted, "engine": got}
    pairs = {case: Pair(one, two) for case in cases if (one := wanted[case].reply) and (two := got[case].reply)}
    if not pairs:
        name, error = next((name, said[cases[0]].error) for name, said in sides.items() if not said[cases[0]].reply)
        fix = "Give the same data and flags as when it was recorded." if error == NOT_RECORDED else "See its log."
        raise UserError(f"No request could be compared. The {name} gave no reply to the first ({error}). {fix}")
    by_both = {
        case for case in cases if not (wanted[case].reply or got[case].reply or wanted[case].error == NOT_RECORDED)
    }
    for name, said in sides.items():
        if failed := [case for case in cases if not said[case].reply and case not in by_both]:
            example = f"such as {failed[0].index}: {said[failed[0]].error}"
            found.skip(f"{count(len(failed), 'prompt')} that the {name} did not answer ({example})", essential=True)
    found.rows, found.uncompared = len(pairs), len(cases) - len(pairs) - len(by_both)
    found.left_out += 0 if found.own_data else len(by_both)
    if found.left_out:
        found.skip(f"{count(found.left_out, 'request')} that had to be left out", essential=found.left_out > len(pairs))
    has_pictures = found.needs_pictures or (not found.own_data and any(case.has_images for case in cases))
    found.needs_pictures = has_pictures and not any(case.has_images for case in pairs)
    if found.needs_pictures:
        found.skip("the image stages, as no prompt with a picture was compared", essential=True)
    return pairs


def differs(case: Case, pair: Pair) -> bool:
    return case.outcome(pair.wanted.text) != case.outcome(pair.got.text)


def record_flips(pairs: Pairs, found: Measurements) -> None:
    for case, pair in pairs.items():
        if is_degenerate(pair.got.text) and not is_degenerate(pair.wanted.text):
            found.degenerate.append(case.index)
        if differs(case, pair):
            row, (margin, lead) = case.row, pair.leads or (None, None)
            reference, engine = (Said(text=reply.text, choice=case.choice(reply.text)) for reply in pair)
            about = {"index": row.index, "question": row.question, "options": row.options, "answer": row.answer}
            sides = {"reference": reference, "engine": engine, "parting": _parting(pair)}
            unlisted = pair.fork is not None and not lists(*pair.fork)
            found.flips.append(
                Flip.model_validate({**about, **sides, "margin": margin, "lead": lead, "unlisted": unlisted})
            )


def least_divergence(pairs: Pairs) -> Divergence | None:
    """None without log-probabilities."""
    if not (values := {case: steps for case, pair in pairs.items() if (steps := pair.least_kl())}):
        return None
    kinds = [[step for case in kind for step in values[case]] for kind in by_kind(list(values))]
    steps = [step for kind in kinds for step in kind]
    return Divergence(
        mean=max(sum(kl for kl, _ in kind) / len(kind) for kind in kinds),
        rows=len(values),
        tokens=len(steps),
        with_images=sum(case.has_images for case in values),
        missing=len(pairs) - len(values),
        listed=sum(share for _, share in steps) / len(steps),
    )


def _parting(pair: Pair) -> Parting | None:
    if not (fork := pair.fork):
        return None

    def odds(chosen: Step) -> Fork:
        listed = (dict(reversed(step.top)).get(chosen.key) if chosen.key else None for step in fork)
        reference, engine = (None if one is None else math.exp(min(one, 0)) for one in listed)
        return Fork(token=piece(chosen) or None, reference=reference, engine=engine)

    same = len(os.path.commonprefix([reply.text for reply in pair]))  # noqa: RUF071
    return Parting(step=len(pair.steps) - 1, same_text=same, reference=odds(fork[0]), engine=odds(fork[1]))
