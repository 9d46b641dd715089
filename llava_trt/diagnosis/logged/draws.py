"""How likely sampled tokens are under a healthy engine, and under each of a grid of faulty ones.

A guess has a heat, which multiplies the temperature; a noise on the best token's lead, as wrong weights give; and a
share of stray tokens that follow no odds. The mean likelihood of some guesses over the best of some others passes k
with a chance of at most 1 in k if one of the others is true (universal inference). So only sums have to be kept.
"""

import math
from dataclasses import dataclass

import numpy as np

from llava_trt.dtypes import Array
from llava_trt.language.sampling import Sampling
from llava_trt.numerics.floor import MARGIN

HEAT_MARGIN = 1.04
_FAULTY_HEATS = np.r_[1.09 * 1.04 ** np.arange(20), 2.5, 3, 4, 6]
HEATS = np.r_[1 / _FAULTY_HEATS[::-1], HEAT_MARGIN ** np.linspace(-1, 1, 5), _FAULTY_HEATS]
NOISES = np.array([0, 0, 1, 1.5, 2.2])
"""Each but the first comes on top of rounding."""
STRAYS = np.array([1e-5, 0.001, 0.005, 0.02, 0.1, 0.5])
HEAT, NOISE, STRAY = np.meshgrid(HEATS, NOISES, STRAYS, indexing="ij")
# Text that is tokenised again strays in a few places.
ONLY_HEAT = (NOISE == 0) & (STRAY <= 0.005)
_USUAL_HEAT = np.abs(np.log(HEAT)) < math.log(HEAT_MARGIN) + 1e-9
HEALTHY = ONLY_HEAT & _USUAL_HEAT
MISSPELT = (NOISE == 0) & (STRAY <= 0.02) & _USUAL_HEAT

_BINS_PER_NAT, _BINS = 8, 320
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(7)


def log_odds(likelihoods: Array, these: Array, against: Array) -> float:
    return float(np.logaddexp.reduce(likelihoods[these]) - math.log(these.sum()) - likelihoods[against].max())


def best_heat(likelihoods: Array, among: Array) -> float:
    return float(HEAT[among][likelihoods[among].argmax()])


@dataclass(frozen=True)
class Spread:
    """For each place, the vocabulary in bins by how far it lies behind the best token, at the temperature."""

    counts: Array
    shown: Array
    """As `counts`, without the tokens that the log cannot show."""
    gaps: Array
    """Each bin's mean."""
    chosen: Array
    """The bin of each place's token."""
    temperature: float
    rounding: float
    """The usual change that rounding makes in the gap between two logits."""

    @classmethod
    def of(
        cls, scores: Array, tokens: Array, temperature: float, rounding: float, hidden: Array | None = None
    ) -> "Spread":
        (counts, shown, gaps), chosen = np.zeros((3, len(tokens), _BINS)), []
        for at, (row, token) in enumerate(zip(scores, tokens, strict=True)):
            behind = np.minimum((row.max() - row) / temperature, 1e4)
            bins = np.minimum(behind * _BINS_PER_NAT, _BINS - 1).astype(np.intp)
            counts[at], gaps[at] = np.bincount(bins, minlength=_BINS), np.bincount(bins, behind, _BINS)
            shown[at] = counts[at] - (0 if hidden is None else np.bincount(bins[hidden], minlength=_BINS))
            chosen.append(bins[token])
        return cls(counts, shown, gaps / np.maximum(counts, 1), np.array(chosen, np.intp), temperature, rounding)

    def last_bin(self, cut: Sampling, surely: bool) -> Array:
        """The last bin that top-k, top-p and min-p surely keep, or else may keep, whatever rounding does.

        Some engines cut before they apply the temperature, and some after.
        """
        if not (cut.top_k or cut.top_p < 1 or cut.min_p):
            return np.full(len(self.chosen), _BINS - 1)
        slack = (1 if surely else -2) * MARGIN * self.rounding / self.temperature
        ends = np.array([self._cut_at(cut, scale, slack) for scale in (1, self.temperature)])
        return np.asarray(ends.min(axis=0) if surely else ends.max(axis=0))

    def _cut_at(self, cut: Sampling, scale: float, slack: float) -> Array:
        """Tokens up to `slack` behind a token count as ahead of it. With a negative one, only those that far ahead."""
        reach = np.arange(_BINS) + 1 + math.floor(slack * _BINS_PER_NAT) - (slack < 0)

        def ahead(amounts: Array, own: Array | int) -> Array:
            sums = np.pad(amounts.cumsum(axis=1), ((0, 0), (1, 0)))
            return np.asarray(sums[:, reach.clip(0, _BINS)] - own * (slack > 0))

        is_cut, counts, odds = np.zeros(self.counts.shape, bool), self.counts, np.exp(-self.gaps * scale)
        if cut.top_k:
            is_cut |= ahead(counts, 1) >= cut.top_k
            if slack > 0:  # Not every engine shares the odds out anew after top-k.
                counts = np.minimum(counts, (cut.top_k - counts.cumsum(axis=1) + counts).clip(0))
        if cut.top_p < 1:
            share = 1 / (1 + (1 / cut.top_p - 1) * math.exp(slack * scale))
            is_cut |= ahead(counts * odds, odds) >= share * (counts * odds).sum(axis=1, keepdims=True)
        if cut.min_p:
            is_cut |= reach / _BINS_PER_NAT * scale > -math.log(cut.min_p)
        is_cut &= self.counts > 0
        return np.asarray(np.where(is_cut.any(axis=1), is_cut.argmax(axis=1) - 1, _BINS - 1).clip(0))

    def odds(self, last_bin: Array) -> Array:
        """Of each bin up to the last, before they are shared out."""
        return np.asarray(self.shown * np.exp(-self.gaps) * (np.arange(_BINS) <= last_bin[:, None]))

    def information(self, last_bin: Array) -> float:
        """Fisher's, about the logarithm of the heat."""
        mass = self.odds(last_bin)[self.chosen <= last_bin]
        mass, gaps = mass / mass.sum(axis=1, keepdims=True), self.gaps[self.chosen <= last_bin]
        return float((mass * gaps**2).sum() - ((mass * gaps).sum(axis=1) ** 2).sum())

    def kl_per_heat(self) -> float:
        """The KL, at temperature 1, of noise in the logits that looks like one unit of the heat's logarithm.

        Noise makes tokens more surprising by its KL, as a heat does by the information.
        """

        def openness(scale: float) -> float:
            odds = np.exp(-self.gaps * scale)
            return float((1 - (self.counts * odds**2).sum(axis=1) / (self.counts * odds).sum(axis=1) ** 2).sum())

        information = self.information(np.full(len(self.chosen), _BINS - 1))
        return information * self.temperature**2 * openness(self.temperature) / max(openness(1), 1e-9)

    def likelihoods(self, last_bin: Array) -> Array:
        """The log-likelihood of each guess, given that a token lies within the last bin. A cut beyond changes none."""
        counts = self.shown * (np.arange(_BINS) <= last_bin[:, None])
        telling = (self.chosen <= last_bin) & counts[:, 1:].any(axis=1)
        used = max(np.flatnonzero(counts.any(axis=0)), default=0) + 1
        counts, gaps, chosen = counts[telling, :used], self.gaps[telling, :used], self.chosen[telling]
        blur = MARGIN * self.rounding / self.temperature
        # On average, noise on the logits acts as a higher temperature.
        heats = HEATS * np.where(HEATS > 1, math.sqrt(1 + math.pi / 8 * blur**2), 1)
        mass = counts * np.exp(-np.minimum(gaps / heats[:, None, None], 600))
        rest = mass[..., 1:].sum(axis=-1)
        noises = np.hypot(NOISES, blur * (np.arange(len(NOISES)) > 0))
        lead = np.log(mass[..., 0] / rest)[:, None, :, None] + noises[:, None, None] * _NODES
        loses = (1 / (1 + np.exp(lead.clip(max=600)))) @ (_WEIGHTS / _WEIGHTS.sum())
        own = mass[:, np.arange(len(chosen)), chosen] / rest
        odds = np.where(chosen == 0, 1 - loses, loses * own[:, None])[:, :, None]
        stray = STRAYS[:, None] / (counts > 0).sum(axis=1)
        return np.asarray(np.log((1 - STRAYS[:, None]) * odds + stray).sum(axis=-1))
