"""One replayed reply, as evidence."""

import math
from typing import NamedTuple

import numpy as np

from llava_trt.diagnosis.logged.draws import Spread
from llava_trt.diagnosis.logged.replaying import Pass, Replay, blank_tokens, chosen, log_softmax
from llava_trt.diagnosis.logged.rounding import Rounding
from llava_trt.diagnosis.logged.tally import NOISE_SIZES, Tally, error_bets, miss_bets
from llava_trt.dtypes import Array
from llava_trt.language.sampling import Sampling
from llava_trt.numerics.floor import FAULT_MULTIPLE, MARGIN
from llava_trt.wording import count, number, quoted

# The tightest that llama.cpp, Ollama and transformers apply unasked.
_DEFAULT_CUT = Sampling(top_k=40, top_p=0.9, min_p=0.05)
_NEVER_DRAWN = 14.0  # In nats behind the best.
_GROSS_GAP = 2.0


class Weighed(NamedTuple):
    tally: Tally
    evidence: str
    gross: bool
    """One reply like it rules out a pass."""
    surprisal: float
    """Zero if the same request would get the same reply again."""


def weigh(replay: Replay, rounding: Rounding, temperature: float, default: Sampling) -> Weighed:
    """`default` is the checkpoint's sampling."""
    # At a low temperature, rounding decides more than chance does.
    is_drawn = temperature > MARGIN * rounding.gap and replay.sampling.top_k != 1
    tie = rounding.tie + _NEVER_DRAWN * temperature * (replay.sampling.top_k != 1)
    read = replay.read(tie, temperature * is_drawn)
    tally = Tally(requests=1, tokens=len(read.tokens))
    if not read.tokens:
        return Weighed(tally, "None of its tokens could be told from its text.", False, 0)
    hidden = _hidden_tokens(replay, read.scores.shape[1] * is_drawn)
    scores, tokens = _as_shown(replay, read, hidden)
    gaps = scores.max(axis=1) - chosen(scores, tokens.tolist())
    gross, account, surprisal = False, [], 0.0
    if is_drawn:
        spread = Spread.of(scores, tokens, temperature, rounding.gap, hidden)
        tally += weigh_draws(spread, replay.sampling, default)
        surprisal = float(np.log(spread.odds(spread.last_bin(replay.sampling, False)).sum(axis=1)).sum())
        surprisal += float(gaps.sum()) / temperature
    else:
        if (gaps > tie).any():
            tie = max(tie, MARGIN * rounding.on(replay, read)[1])
        tally += _weigh_greedy(scores, gaps, tie)
        gross = bool((gaps > tie + _GROSS_GAP).any())
    if (multiple := _weigh_logprobs(replay, read, rounding, temperature, tally)) > MARGIN:
        account.append(f"Its log-probabilities are off by {number(multiple)} times the rounding.")
    if len(gaps) and gaps.max() > 0:
        worst = quoted(replay.model.tokenizer.decode([int(tokens[gaps.argmax()])], skip_special_tokens=False))
        account.append(f"Its token {worst} lies {number(float(gaps.max()))} logits behind the reference's best.")
    if missed := tally.behind + tally.outside:
        account.append(f"Its settings rule out {missed:,} of its {count(len(tokens), 'token')}.")
    return Weighed(tally, " ".join(account), gross or multiple > FAULT_MULTIPLE, surprisal)


def weigh_draws(spread: Spread, sampling: Sampling, default: Sampling) -> Tally:
    kept, drawn = spread.last_bin(sampling, surely=True), len(spread.chosen)
    head = np.minimum.reduce([kept, *(spread.last_bin(cut, surely=True) for cut in (_DEFAULT_CUT, default))])
    outside = int((spread.chosen > spread.last_bin(sampling, surely=False)).sum())
    is_cut = bool(sampling.top_k or sampling.top_p < 1 or sampling.min_p)
    return Tally(
        drawn=drawn,
        whole=spread.likelihoods(kept),
        head=spread.likelihoods(head),
        information=spread.information(kept),
        kl_per_heat=spread.kl_per_heat(),
        temperatures=drawn * spread.temperature,
        outside=outside,
        outside_bets=miss_bets(bool(outside), drawn * is_cut),
    )


def _as_shown(replay: Replay, read: Pass, hidden: Array) -> tuple[Array, Array]:
    """The scores and tokens of the places that do not hold a hidden token, follow one, or favour one."""
    tokens = np.array(read.tokens)
    shown = ~np.isin(tokens, hidden)
    shown[1:] &= shown[:-1].copy()
    shown &= ~np.isin(read.scores.argmax(axis=1), hidden)
    if replay.sampling.stop and not replay.knows_tokens:
        shown[-1] = False  # A stop string may have cut it in two.
    return read.scores[shown], tokens[shown]


def _hidden_tokens(replay: Replay, vocabulary: int) -> Array:
    """Those that the log cannot show. They are left out of the odds as of the reply, so that the rest stay fair."""
    ends = np.array(replay.sampling.eos_token_ids, np.intp)
    blank = ends[:0] if replay.knows_tokens else blank_tokens(replay.model.tokenizer)
    hidden = np.setdiff1d(blank, ends) if replay.shows_end else np.union1d(blank, ends)
    return np.asarray(hidden[hidden < vocabulary])


def _weigh_greedy(scores: Array, gaps: Array, tie: float) -> Tally:
    behind, leads = int((gaps > tie).sum()), np.diff(np.partition(scores, -2, axis=1)[:, -2:], axis=1)
    # The logistic curve stands in for the normal one.
    flips = 1 / (1 + np.exp(np.minimum(1.7 * leads[leads[:, 0] > tie] / NOISE_SIZES, 50)))
    return Tally(
        greedy=len(gaps),
        behind=behind,
        behind_bets=miss_bets(bool(behind), len(gaps)),
        would_miss=1 - (1 - flips).prod(axis=0),
        kl_per_noise=float((1 - np.exp(2 * log_softmax(scores)).sum(axis=1)).sum() / 4),
    )


def _weigh_logprobs(replay: Replay, read: Pass, rounding: Rounding, temperature: float, tally: Tally) -> float:
    """Adds to the tally, and gives the error as a multiple of the rounding.

    Engines log the raw odds, or those that they sampled from. The nearest counts.
    """
    reply = replay.exchange.reply
    logged = np.array(reply.logprobs[: len(read.tokens)])
    if not (replay.knows_tokens and len(reply.logprobs) == len(reply.token_ids or reply.pieces) and logged.any()):
        return 0
    own = read.until(len(logged))
    errors = [logged - chosen(log_softmax(values), own.tokens) for values in (own.logits, own.scores)]
    if temperature:
        excess = logged - chosen(log_softmax(own.scores / temperature), own.tokens)
        spread = Spread.of(own.scores, np.array(own.tokens), temperature, rounding.gap)
        kept, whole = (spread.odds(spread.last_bin(cut, True)).sum(axis=1) for cut in (replay.sampling, Sampling()))
        errors.append((excess - excess.clip(0, np.log(whole / kept))) * min(temperature, 1))
    error = min(math.sqrt(np.square(np.nan_to_num(one, nan=10).clip(-10, 10)).mean()) for one in errors)
    floor = rounding.logprob
    if error > MARGIN * floor:
        floor = max(floor, rounding.on(replay, own)[2])
    tally.listed, tally.error_bets = len(logged), error_bets(error / floor)
    tally.squared_error, tally.squared_rounding = len(logged) * error**2, len(logged) * floor**2
    return error / floor
