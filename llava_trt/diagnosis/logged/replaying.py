"""One logged reply through the reference. Its records are thrown away with it, so the traces do not grow."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
from tokenizers import Tokenizer

from llava_trt.diagnosis.recording.choosing import replayed_scores
from llava_trt.diagnosis.recording.failures import Failed
from llava_trt.diagnosis.recording.language_steps import alone, prefill_path
from llava_trt.diagnosis.recording.profile import Precision
from llava_trt.diagnosis.recording.routes import Flow
from llava_trt.diagnosis.recording.sides import Side
from llava_trt.diagnosis.recording.spelling import spelling_of
from llava_trt.diagnosis.recording.traces import Record, Store
from llava_trt.dtypes import Array
from llava_trt.engine.cache import scratch_folder
from llava_trt.language.sampling import Sampling
from llava_trt.prompt.messages import to_conversation
from llava_trt.requests.cases import prompt_case
from llava_trt.requests.logs.exchanges import Exchange
from llava_trt.requests.logs.unaskable import Unaskable

_MOST_PASSES, _MOST_RIVALS = 5, 32
_CLEARLY_LIKELIER = 3.0  # In nats.


@dataclass(frozen=True)
class Pass:
    tokens: list[int]
    logits: Array
    scores: Array
    """After the request's penalties and masks."""

    def until(self, place: int) -> "Pass":
        return Pass(self.tokens[:place], self.logits[:place], self.scores[:place])


def log_softmax(scores: Array) -> Array:
    shifted = scores - scores.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def chosen(values: Array, tokens: Sequence[int]) -> Array:
    return np.asarray(values[np.arange(len(tokens)), tokens])


@lru_cache(1)
def blank_tokens(tokenizer: Tokenizer) -> Array:
    """Those that spell whitespace or nothing. Text does not tell which of them were chosen."""
    texts = tokenizer.decode_batch([[token] for token in range(tokenizer.get_vocab_size())])
    return np.flatnonzero([not text.strip() for text in texts])


@contextmanager
def replaying(exchange: Exchange, side: Side, sampling: Sampling, most_tokens: int) -> Iterator["Replay"]:
    with scratch_folder() as folder:
        yield Replay(exchange, replace(side, traces=None, scratch=Store(folder)), sampling, most_tokens)


class Replay:
    """Raises `Unaskable`."""

    def __init__(self, exchange: Exchange, side: Side, sampling: Sampling, most_tokens: int) -> None:
        self.exchange, self.sampling, self.model = exchange, sampling, side.holder.get()
        self._reply, self._spelling = exchange.reply, spelling_of(self.model.tokenizer)
        limits = self.model.pipeline.language.limits
        if max([*self._reply.token_ids, *self._reply.prompt_ids], default=0) >= limits.vocab_size:
            raise Unaskable("token ids that the reference does not have")
        self.own_prompt: list[int] | None = None
        """The reference's tokens for the request, if it is text that the chat template has yet to frame."""
        self._flow = self._open(side)
        self.prompt: list[int] = self._flow.prompt["token_ids"]
        self._most = min(most_tokens, limits.max_seq_len - len(self.prompt))
        if self._most < 1:
            raise Unaskable("a prompt that is longer than the reference takes")
        self._text, self._ended = self._reply.text or "", self._reply.ended and not sampling.stop
        for end in filter(None, map(self.model.tokenizer.id_to_token, sampling.eos_token_ids)):
            if self._text.endswith(end):
                self._text, self._ended = self._text.removesuffix(end), True
        self._reply = replace(self._reply, token_ids=self._logged_ids())
        if sampling.forced_bos_token_id is not None and not self._reply.token_ids:
            raise Unaskable("a reply with no token ids, which a model that forces its first token needs")
        self._plain = self._tokens()
        self.first = self._scored(self._plain)
        """The tokenizer's own reading."""

    @property
    def knows_tokens(self) -> bool:
        return bool(self._reply.token_ids or self._pieces)

    @property
    def shows_end(self) -> bool:
        """An end token would be in `read`, had the engine chosen one."""
        return self._reply.ended is not None and not (self.sampling.stop or self.sampling.forced_eos_token_ids)

    @property
    def is_cut(self) -> bool:
        return len(self._plain) > self._most

    def read(self, tie: float, temperature: float) -> Pass:
        """One text can be several sequences of tokens, and the wrong one looks faulty. A greedy reply has no
        `temperature`, and rounding can choose any token within `tie` of the best."""
        best, settled = self.first, 0
        for passes_left in reversed(range(0 if self.knows_tokens else _MOST_PASSES)):
            if not (doubt := self._first_doubt(best, settled, tie, temperature)):
                break
            at, rival, is_open = doubt
            if is_open or not passes_left:
                return best.until(at)
            tokens = self._tokens([*best.tokens[:at], rival])
            other, settled = self._scored(tokens), at + 1
            if not temperature:
                best = other
            elif not self._spelling.spells(self._text, tokens):
                return best.until(at)
            elif self._likelihood(other, best, temperature) > self._likelihood(best, other, temperature):
                best = other
        return best

    def rounded(self, tokens: list[int], precision: Precision) -> Array:
        """The logits as the reference computes them at the engine's precision."""
        side = self._flow.side.under(precision.name, precision.applied)
        return self._logits(Flow(self._flow.case, side, self._flow.at(["input_ids"])), tokens)

    def _open(self, side: Side) -> Flow:
        case, logged = self.exchange.case, self._reply.prompt_ids
        if case and (self._reply.untemplated or (not self.exchange.is_chat and self._is_framed(case.row.question))):
            if case.has_images or not logged:
                raise Unaskable("a prompt that has been through a chat template already")
            case = None
        flow = Flow(case or prompt_case(to_conversation("Hello", (), max_image_bytes=0)), side)
        if case and flow.error:
            raise Unaskable("a request that the reference fails on", f"Row {self.exchange.index}: {flow.error}")
        if case and case.has_images:
            return flow
        self.own_prompt = own = flow.prompt["token_ids"] if case else None
        if own and logged[-len(own) :] == tuple(own) and len(logged) > len(own) + 1 and logged[0] == logged[1]:
            logged = ()  # Only padding sets them apart.
        if not logged:
            return flow
        return Flow(flow.case, side, {"input_ids": [Record({"token_ids": list(logged), "spans": []})]})

    def _is_framed(self, text: str) -> bool:
        added = self.model.tokenizer.get_added_tokens_decoder().values()
        return "[INST]" in text or any(token.special and token.content in text for token in added)

    def _logged_ids(self) -> tuple[int, ...]:
        ids, start = self._reply.token_ids, self._text.strip()[:40].partition("\ufffd")[0]
        if list(ids[: len(self.prompt)]) == self.prompt:  # transformers' `generate` gives the prompt back too.
            ids = ids[len(self.prompt) :]
        if ids[1:] and ids[0] == self.model.facts.decoder_start:  # And the token that a decoder starts from.
            ids = ids[1:]
        texts = (self.model.tokenizer.decode(ids, skip_special_tokens=skip) for skip in (True, False))
        if ids and not any(text.strip().startswith(start) for text in texts):
            raise Unaskable("token ids that do not spell the reply")
        return ids

    @cached_property
    def _pieces(self) -> tuple[str, ...]:
        """Unless they are another text's, as when some are missing."""
        pieces = self._reply.pieces
        read = self._spelling.tokens(self._text, pieces) if pieces else []
        start = self.model.tokenizer.decode(read).strip().rstrip("\ufffd")
        return pieces if start and self._text.strip().startswith(start) else ()

    def _tokens(self, start: Sequence[int] = ()) -> list[int]:
        reply, ends = self._reply, self.sampling.eos_token_ids
        tokens = list(reply.token_ids) or self._spelling.tokens(self._text, self._pieces, start)
        if not tokens:
            raise Unaskable("a reply that the reference's tokenizer cannot spell")
        # What follows an end token is padding.
        if (end := next((at for at, token in enumerate(tokens) if token in ends), None)) is not None:
            return tokens[: end + (not end or self._is_free_to_end(end))]
        is_whole = bool(reply.token_ids) or self._spelling.spells(self._text, tokens)
        if is_whole and not start and (reply.reply_tokens or 0) > 1.25 * len(tokens) + 8:
            raise Unaskable("a reply that is far shorter than its usage says")
        # Some gateways say "stop" of a reply that met its limit.
        limit = self.exchange.case and self.exchange.case.max_new_tokens
        has_room = (not limit or len(tokens) + 1 < 0.9 * limit) and self._is_free_to_end(len(tokens))
        return [*tokens, *ends[: bool(self._ended and is_whole and has_room)]]

    def _is_free_to_end(self, length: int) -> bool:
        """Some checkpoints force an end token at the limit, which the log may not give."""
        limit = self.exchange.case and self.exchange.case.max_new_tokens
        return not self.sampling.forced_eos_token_ids or length + 2 < (limit or 0)

    def _scored(self, tokens: list[int]) -> Pass:
        tokens, ends = tokens[: self._most], self.sampling.eos_token_ids
        logits = self._logits(self._flow, tokens)
        if tokens[-1] in ends and tokens[-1] not in self._reply.token_ids:
            tokens[-1] = max(ends, key=logits[-1].__getitem__)
        request = alone(self.model, self._flow.prompt, self._flow.embeds, self.sampling)
        return Pass(tokens, logits, replayed_scores(request, self.model.pipeline.language.limits, tokens, logits))

    def _logits(self, flow: Flow, tokens: list[int]) -> Array:
        try:
            if flow.error:
                raise Failed(flow.error)
            with flow.side.condition(self.model) as model:
                logits = prefill_path(model, flow.prompt, flow.embeds, tokens)["logits"][-len(tokens) :]
            if not np.isfinite(logits.max(axis=1)).all():
                raise Failed("its logits are not finite")
        except Failed as error:
            raise Unaskable("a request that the reference fails on", f"Row {self.exchange.index}: {error}") from None
        return np.asarray(logits)

    def _first_doubt(self, read: Pass, start: int, tie: float, temperature: float) -> tuple[int, int, bool] | None:
        """Where another token fits the text and may be the real one, and whether nothing can tell which is."""
        special = self.model.tokenizer.get_added_tokens_decoder()
        for at in range(start, len(read.tokens)):
            token, row = read.tokens[at], read.scores[at]
            # A server may have stripped the first token's space.
            bar = row[token] + _CLEARLY_LIKELIER * temperature * bool(at) if temperature else row.max() - tie
            likely = np.flatnonzero(row >= bar)
            rivals = [int(one) for one in likely[np.argsort(-row[likely])[:_MOST_RIVALS]] if one != token]
            rivals = [one for one in rivals if not (one in special and special[one].special)]
            if fitting := self._spelling.fitting(self._text, (), read.tokens[:at], rivals):
                is_end = token in self.sampling.eos_token_ids
                return at, fitting[0], is_end or (not temperature and bool(fitting[1:] or row[token] >= bar))
        return None

    def _likelihood(self, read: Pass, other: Pass, temperature: float) -> float:
        """Of the text that both readings reach."""
        decode, tokens = self.model.tokenizer.decode, list(read.tokens)
        while len(decode(tokens).strip()) > len(decode(other.tokens).strip()):
            tokens.pop()
        return float(chosen(log_softmax(read.scores[: len(tokens)] / temperature), tokens).sum())
