"""From a log's tallies to findings. Replies show a fault well, and its stage only dimly."""

import math

from llava_trt.diagnosis.logged.draws import ONLY_HEAT, best_heat
from llava_trt.diagnosis.logged.ledger import BEAMS, NO_TEMPERATURE, PICTURES, Ledger
from llava_trt.diagnosis.logged.tally import BAR, Tally
from llava_trt.diagnosis.measurements import Evidence, Logged, Measurements
from llava_trt.diagnosis.stages import IMAGE_STAGES, LANGUAGE_STAGES, TABLE, Stage, in_order
from llava_trt.wording import count, number

_ASK_THE_ENGINE = "To narrow it down, diagnose the engine itself, with this log as --data."
_MODEL_FIX = (
    f"Check the engine's weights and their quantisation, its chat template and its penalties. {_ASK_THE_ENGINE}"
)
_CLEAR_ODDS, _COARSEST_TEMPERATURE = 2.0, 0.2


def conclude(ledger: Ledger, found: Measurements) -> None:
    whole, groups = ledger.sure, ledger.groups
    bar = BAR + math.log(max(len(groups), 1))
    deviating = sorted((name for name in groups if groups[name].deviation > bar), key=lambda n: -groups[n].deviation)
    apart = [name for name in deviating if _is_apart(groups[name], whole - groups[name])]
    _judge_prompts(ledger, found)
    if faulty := groups[apart[0]] if apart else whole if whole.deviation > BAR else None:
        _blame(faulty, ledger, found)
    elif deviating:
        _blame(groups[deviating[0]], ledger, found)
    else:
        _doubt(ledger, found)
    fitting = sum((_fitting(name, tally, ledger, found) for name, tally in ledger.assumed.items()), whole)
    found.evidence = Evidence(
        requests=fitting.requests, tokens=fitting.tokens, sensitivity=fitting.sensitivity, has_odds=bool(fitting.listed)
    )
    if not (found.faults or found.unmeasured):
        _vouch(fitting, ledger, found)
    found.logged = Logged(
        replies=ledger.totals["replies"],
        sampled=ledger.totals["sampled"],
        worst=[deviant for odds, deviant in ledger.worst if odds > 0.1 and (found.faults or found.unmeasured)],
        in_common=[
            f"The {count(groups[name].requests, 'request')} with {name} deviate, and the other "
            f"{whole.requests - groups[name].requests:,} were not seen to."
            for name in apart
        ]
        or ["Nothing that was looked at sets the deviating requests apart."] * bool(faulty),
    )


def _is_apart(group: Tally, rest: Tally) -> bool:
    """The rest fit, and are enough to have shown as much."""
    return rest.deviation < _CLEAR_ODDS and group.deviation * rest.tokens > 3 * BAR * group.tokens


def _judge_prompts(ledger: Ledger, found: Measurements) -> None:
    compared, other = ledger.totals["prompts"], ledger.totals["other prompts"]
    if other or compared == ledger.totals["replies"]:
        evidence = f"{other:,} of {count(compared, 'logged prompt')} have other tokens than transformers gives them."
        found.add("prompt", "logged prompt tokens", f"{evidence} {ledger.other_prompt}".strip(), error=other)
    elif lengths := ledger.totals["other lengths"]:
        found.skip(
            f"whether the engine had the prompts that the log holds, since the usage of {count(lengths, 'row')} counts "
            f"other tokens than transformers does ({ledger.other_prompt.rstrip('.')})",
            essential=True,
        )
    else:
        found.skip("the prompts' tokens one by one, which needs both the messages and prompt_token_ids")


def _blame(tally: Tally, ledger: Ledger, found: Measurements) -> None:
    failed = tally.failed
    before: list[Stage] = [] if ledger.totals["known prompts"] == ledger.totals["replies"] else ["prompt"]
    if PICTURES in ledger.groups and (ledger.sure - ledger.groups[PICTURES]).deviation < BAR:
        before += [*IMAGE_STAGES, "splice"]
    before += [] if "encoder" in found.absent else ["encoder"]
    evidence, stage, fix = " ".join(_account(tally, failed)), "language", _MODEL_FIX
    span: list[Stage] = [*before, "language", "sampling"]
    fits_heat = tally.odds_against_heat < (-_CLEAR_ODDS if "logprobs" in failed else 0)
    if "logprobs" in failed and not tally.drawn:  # Those of a sampled token may have been through the sampler.
        span.remove("sampling")
    elif "logprobs" not in failed and tally.listed and tally.listed >= 0.9 * tally.tokens:
        stage, span, fix = "sampling", ["sampling"], TABLE["sampling"].advice
        evidence += " The logged log-probabilities agree with transformers', so the fault comes after the model."
    elif "behind" not in failed and (fits_heat or failed == ["outside"]):
        stage, fix = "sampling", f"Check that each request's settings reach the sampler. {_ASK_THE_ENGINE}"
        if tally.odds_against_heat < -_CLEAR_ODDS and "logprobs" not in failed:
            found.reasons["sampling"] = "The choice of tokens is likeliest, as a setting explains the replies."
            span = ["language", "sampling"]  # Logits that are scaled look like another temperature.
    elif "prompt" in before and ledger.totals["other lengths"]:
        stage, fix = "prompt", f"{TABLE['prompt'].advice} {_ASK_THE_ENGINE}"
        found.reasons["prompt"] = "The prompt is likeliest, as the logged usage counts other tokens."
    elif tally.odds_against_heat > BAR:
        found.reasons["language"] = "No temperature explains the replies, so the odds themselves seem to differ."
    stages = in_order(span) if span[1:] else ()
    found.add(stage, "logged replies", evidence, span=stages, error=1, fix=fix, figures=tally.odds)  # type: ignore[arg-type]


def _account(tally: Tally, failed: list[str]) -> list[str]:
    sentences = []
    if "logprobs" in failed:
        error, rounding = (
            number(math.sqrt(sum_ / tally.listed)) for sum_ in (tally.squared_error, tally.squared_rounding)
        )
        tokens = count(tally.listed, "token")
        sentences.append(f"The log-probabilities of {tokens} are off by {error}, where rounding gives {rounding}.")
    if "whole" in failed or "head" in failed:
        sentences.append(f"{count(tally.drawn, 'sampled token')} do not follow transformers' odds. {_fit(tally)}.")
    if "behind" in failed:
        tokens = count(tally.greedy, "greedy token")
        sentences.append(f"{tally.behind:,} of {tokens} lie further behind transformers' best than rounding explains.")
    if "outside" in failed:
        tokens = count(tally.drawn, "sampled token")
        sentences.append(f"{tally.outside:,} of {tokens} are ones that top_p, top_k or min_p should have cut.")
    return sentences


def _fit(tally: Tally) -> str:
    asked = tally.temperatures / max(tally.drawn, 1)
    fitted = f"{asked * best_heat(tally.telling, ONLY_HEAT):.2f}"
    if tally.odds_against_heat > BAR:
        return f"No temperature fits them, and the nearest is {fitted} in place of {asked:.2f}"
    return f"They fit a temperature of about {fitted} in place of {asked:.2f}"


def _doubt(ledger: Ledger, found: Measurements) -> None:
    """What rules out a pass, and is too little to blame a stage on."""
    if ledger.sure.unsettled:
        colder = best_heat(ledger.sure.whole, ONLY_HEAT) < 1
        found.skip(
            "why the replies avoid unlikely tokens. The server may have a default top_p, top_k or min_p, so add those "
            "to the log's requests"
            if colder
            else "why the replies have more unlikely tokens than they should. Log their token ids",
            essential=True,
        )
    odds, worst = ledger.furthest or (0, None)
    is_far = odds > BAR + math.log(ledger.totals["replies"])
    if odd := ledger.gross or (worst if is_far else None):
        found.skip(
            f"why row {odd.index} deviates when the log as a whole does not. {odd.evidence[:-1]}", essential=True
        )


def _fitting(name: str, tally: Tally, ledger: Ledger, found: Measurements) -> Tally:
    """Replies that rest on an assumption are evidence if they fit it, and blame nothing if they do not."""
    replies = f"{count(tally.requests, 'reply', 'replies')} to requests with {name}"
    assumed = {
        NO_TEMPERATURE: f"a temperature of {tally.temperatures / max(tally.drawn, 1):.2g}",
        BEAMS: "that the engine searched no beams",
        "a repeated seed": "chance that is fresh for each",
        "stop strings": "that these did not select the tokens",
    }.get(name, "the checkpoint's own value")
    greedy = ledger.as_greedy
    if name == NO_TEMPERATURE and greedy.deviation < _CLEAR_ODDS and greedy.behind <= greedy.requests // 100:
        tally, assumed = greedy, "greedy decoding"
    if tally.deviation > BAR or tally.unsettled:
        fix = f". Add the real {name.removeprefix('no ')} to each request" * name.startswith("no ")
        fit = ". " + (" ".join(_account(tally, tally.failed)).removesuffix(".") or _fit(tally))
        found.skip(f"{replies}. They do not fit what was assumed, which is {assumed}{fit}{fix}", essential=True)
        return Tally()
    found.note(f"For {replies}, we assumed {assumed}, and nothing speaks against it.")
    return tally


def _vouch(fitting: Tally, ledger: Ledger, found: Measurements) -> None:
    basis = f"{count(fitting.tokens, 'token')} from {count(fitting.requests, 'reply', 'replies')}"
    if fitting.sensitivity is None:
        found.skip(
            f"any but a gross fault, since {basis} are too few. Give more replies, or log their log-probabilities",
            essential=True,
        )
        return
    # A few replies about pictures would be lost among those that give no temperature.
    pictured, greedy = ledger.pictured, ledger.pictured_as_greedy
    if greedy.requests and not greedy.behind:
        pictured = ledger.groups.get(PICTURES, Tally()) + greedy
    if pictured.deviation > BAR:
        found.skip("why the requests with a picture deviate. Add the real settings to each request", essential=True)
    elif pictured.requests and pictured.sensitivity is None:
        found.skip(f"the requests with a picture, since {pictured.requests:,} are too few", essential=True)
    least_change = math.expm1(min(fitting.least_heat, 10)) * fitting.temperatures / max(fitting.drawn, 1)
    sees_sampler = least_change <= _COARSEST_TEMPERATURE or fitting.greedy > fitting.drawn
    if not sees_sampler:
        found.skip(f"the sampler, since {count(fitting.drawn, 'sampled token')} are too few", essential=True)
    elif fitting.drawn > fitting.greedy:
        found.note(f"A temperature that is {number(least_change)} too high would have shown.")
    span = (*LANGUAGE_STAGES, "sampling") if sees_sampler else LANGUAGE_STAGES
    found.add("language", "logged replies", f"{basis} fit transformers' odds.", span=span, error=0)
    found.skip("batches, caches and the decoding of tokens to text by themselves, which a log hides")
