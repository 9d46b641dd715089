"""`diagnose LOG --reference CHECKPOINT`: each reply is read, replayed, added to the tallies and forgotten."""

import os

from llava_trt.diagnosis.arguments import Arguments
from llava_trt.diagnosis.logged.findings import conclude
from llava_trt.diagnosis.logged.ledger import BEAMS, NO_TEMPERATURE, Ledger
from llava_trt.diagnosis.logged.replaying import Replay, replaying
from llava_trt.diagnosis.logged.rounding import Rounding
from llava_trt.diagnosis.logged.weighing import weigh
from llava_trt.diagnosis.measurements import Measurements
from llava_trt.diagnosis.opening import Opener
from llava_trt.diagnosis.recording.profile import Precision
from llava_trt.diagnosis.stages import IMAGE_STAGES
from llava_trt.diagnosis.subjects.log import LogSubject
from llava_trt.language.sampling import Sampling
from llava_trt.progress import progress
from llava_trt.requests.logs.exchanges import Exchanges
from llava_trt.requests.logs.unaskable import Unaskable
from llava_trt.wording import count

_MOST_LEFT_OUT, _MOST_EMPTY = 0.5, 0.01
_NO_CHANCE = 20.0  # In nats. A reply as surprising as this does not come twice.
# A cut that the request does not name is allowed for, and never assumed.
_UNASKED = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "max_new_tokens": None, "max_length": None, "seed": None}


def diagnose_log(opener: Opener, arguments: Arguments) -> Measurements:
    settings, loading, name = arguments.settings, arguments.loading, os.fspath(arguments.model)
    trial = Exchanges(name, settings, loading, quiet=True)
    if next(iter(trial), None) is None:  # Before the reference loads.
        raise trial.nothing_to_replay()
    reference, log, ledger = opener.reference(None), Exchanges(name, settings, loading), Ledger()
    dtype = loading.dtype or "bfloat16"
    precision = Precision(
        dtype=dtype, vision_dtype=loading.vision_dtype or dtype, embeds_dtype=loading.embeds_dtype or dtype
    ).against(reference.profile)
    roundings, default = {pictured: Rounding(precision) for pictured in (False, True)}, reference.profile.sampling
    base = default.model_copy(update=_UNASKED | {"temperature": default.temperature or 1.0})
    found = Measurements(
        model=name,
        engine=LogSubject.label,
        reference=reference.source.name,
        environment={"reference": reference.profile.environment},
        reference_kind=reference.kind,
        reference_settings=reference.sentences,
        answered=False,
        absent=["scoring"],
    )
    rows, last = 0, None  # A row can hold several replies.
    with progress("Replaying the log", settings.limit) as advance:
        for exchange in log:
            sampling = base.override(**exchange.settings)
            try:
                with replaying(exchange, reference.side, sampling, settings.max_new_tokens) as replay:
                    _enter(replay, roundings[bool(exchange.case and exchange.case.has_images)], default, ledger)
            except Unaskable as why:
                log.leave_out(exchange.index, why, bool(exchange.case and exchange.case.has_images))
                continue
            rows, last = rows + (last is None or exchange.choice <= last.choice), exchange
            advance(1)
            if ledger.totals["replies"] == settings.limit:
                break
    if not ledger.totals["replies"]:
        raise log.nothing_to_replay()
    found.rows, found.left_out, found.floor = ledger.totals["replies"], log.missed, precision.name
    found.absent += () if reference.profile.reads_images else IMAGE_STAGES
    found.absent += () if reference.profile.facts.has_encoder else ("encoder",)
    if log.empty > _MOST_EMPTY * rows:  # Nothing of them can be replayed, and a broken engine gives them too.
        found.skip(f"why the reply is empty in {count(log.empty, 'row')}", essential=True)
    if log.missed > _MOST_LEFT_OUT * (log.missed + rows):
        found.skip(f"most of the log, as {count(log.missed, 'row')} had to be left out", essential=True)
    if log.pictures_left_out and not ledger.totals["pictured"]:
        found.skip("the requests with a picture, which were all left out", essential=True)
    conclude(ledger, found)
    found.notes += [*_notes(ledger, settings.max_new_tokens, bool(loading.dtype)), *log.notes()]
    return found


def _enter(replay: Replay, rounding: Rounding, default: Sampling, ledger: Ledger) -> None:
    exchange, sampling = replay.exchange, replay.sampling
    rounding.sample(replay)
    weighed = weigh(replay, rounding, sampling.temperature, default)
    as_greedy = None if "temperature" in exchange.settings else weigh(replay, rounding, 0, default).tally
    ledger.compare_prompt(replay)
    ledger.totals.update(
        replies=1,
        sampled=int(sampling.temperature > 0 and not (as_greedy and not as_greedy.behind)),
        cut=int(replay.is_cut),
        pictured=int(bool(exchange.case and exchange.case.has_images)),
        unused=int(bool(exchange.reply.logprobs and not weighed.tally.listed)),
    )
    ledger.totals["known prompts"] += list(exchange.reply.prompt_ids) == replay.prompt
    may_recur = weighed.tally.drawn and weighed.surprisal < _NO_CHANCE and sampling.seed is None
    request = exchange.case.digest if exchange.case else replay.prompt
    if not (may_recur or ledger.is_new(request, exchange.settings, exchange.reply.logprobs, replay.first.tokens)):
        ledger.totals["repeats"] += 1
        return
    assumption = ""
    if as_greedy:
        assumption = NO_TEMPERATURE
        ledger.as_greedy += as_greedy
        if exchange.case and exchange.case.has_images:
            ledger.pictured_as_greedy += as_greedy
    elif (replay.model.facts.generation.get("num_beams") or 1) > 1:
        assumption = BEAMS
    elif default.repetition_penalty != 1 and "repetition_penalty" not in exchange.settings:
        assumption = "no repetition_penalty"
    elif weighed.tally.drawn and sampling.seed is not None and not ledger.is_new(sampling.seed, exchange.choice):
        assumption = "a repeated seed"
    elif weighed.tally.drawn and sampling.stop and not replay.knows_tokens:
        assumption = "stop strings"
    ledger.add(replay, weighed, assumption)


def _notes(ledger: Ledger, most_tokens: int, knows_dtype: bool) -> list[str]:
    cut, repeats, unused = (count(ledger.totals[key], "reply", "replies") for key in ("cut", "repeats", "unused"))
    notes = {
        f"Only the first {most_tokens:,} tokens of {cut} were replayed. Raise --max-new-tokens for the rest.": "cut",
        f"{repeats} only repeated an earlier row, and added no evidence.": "repeats",
        f"The log-probabilities of {unused} were not used, as they are all 0 or do not match its tokens.": "unused",
    }
    assumed = "The rounding of bfloat16 was allowed for. If the engine ran in a finer dtype, give --dtype."
    return [note for note, key in notes.items() if ledger.totals[key]] + [assumed] * (not knows_dtype)
