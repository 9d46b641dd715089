"""What the subject was seen to do with one request."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from llava_trt.diagnosis.bugs.steps import Request
from llava_trt.diagnosis.recording.survey import Answer
from llava_trt.dtypes import Array
from llava_trt.requests.cases import Case


@dataclass(frozen=True, eq=False)
class Sighting:
    case: Case
    budget: int
    answer: Answer | None = None
    reply: list[int] = field(default_factory=list)
    """The reply's tokens, as far as they are known."""
    whole: bool = False
    guessed: bool = False
    """The tokens were made from the text, since the subject shows none."""
    shown: dict[str, Array] = field(default_factory=dict)

    @property
    def request(self) -> Request:
        conversation = self.case.conversation()
        turns = [
            (turn.role, [part if isinstance(part, str) else part.data for part in turn.parts])
            for turn in conversation.messages
        ]
        return Request(turns, conversation.continue_final)

    def says(self, text: str) -> bool:
        """A server that continues a turn may repeat its start, and may drop the space after it."""
        said, conversation = self.answer.text if self.answer else None, self.case.conversation()
        if said is None or not conversation.continue_final:
            return said == text
        start = "".join(part for part in conversation.messages[-1].parts if isinstance(part, str))
        return text.lstrip() in (said.lstrip(), said.removeprefix(start).lstrip())

    @property
    def stopped(self) -> bool:
        return self.whole and not self.guessed and len(self.reply) < self.budget


class Spelling:
    """From a server's tokens back to ids."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def sighting(self, case: Case, budget: int, answer: Answer | None, shown: dict[str, Array]) -> Sighting:
        if answer is None or answer.error:
            return Sighting(case, budget, shown=shown)
        if answer.token_ids:
            return Sighting(case, budget, answer, list(answer.token_ids), True, shown=shown)
        if not answer.pieces:
            reply = self._tokenizer.encode(answer.text, add_special_tokens=False)[:budget]
            return Sighting(case, budget, answer, reply, True, True, shown)
        reply = self._known([bytes.fromhex(piece) for piece in answer.pieces], answer.text)
        return Sighting(case, budget, answer, reply, len(reply) == len(answer.pieces), shown=shown)

    def _known(self, pieces: Sequence[bytes], text: str) -> list[int]:
        """The tokens up to the first that is unknown. Servers spell them in several ways, so the text decides."""
        reply: list[int] = []
        for piece in pieces:
            readings = self._readings(piece)
            if not readings:
                break
            fitting = (token for token in readings if self._starts(text, [*reply, token]))
            reply.append(next(fitting, readings[0]) if readings[1:] else readings[0])
        return reply

    def _readings(self, piece: bytes) -> list[int]:
        """As its bytes, as the vocabulary's own piece, and as decoded alone, which drops SentencePiece's space."""
        if not piece or "\ufffd".encode() in piece:  # Any special token, or any part of a character.
            return []
        name = piece.decode(errors="replace")
        found = [self._by_bytes.get(piece), self._vocabulary.get(name) if name.encode() == piece else None]
        found.append(None if self._byte_level else self._by_bytes.get(b" " + piece))
        return [token for token in dict.fromkeys(found) if token is not None]

    def _starts(self, text: str, reply: list[int]) -> bool:
        start: str = self._tokenizer.decode(reply, skip_special_tokens=True)
        return text.lstrip().startswith(start.lstrip().rstrip("\ufffd"))

    @cached_property
    def _vocabulary(self) -> dict[str, int]:
        return dict(self._tokenizer.get_vocab())

    @cached_property
    def _byte_level(self) -> bool:
        """By how it decodes, since SentencePiece vocabularies have the letter Ġ too."""
        return bool(self._tokenizer.convert_tokens_to_string(["a", "Ġ", "a"]) == "a a")

    @cached_property
    def _by_bytes(self) -> dict[bytes, int]:
        vocabulary, added = self._vocabulary, self._tokenizer.get_added_vocab()
        letters = {letter: byte for byte, letter in bytes_to_unicode().items()} if self._byte_level else {}
        ids = {bytes([byte]): vocabulary[piece] for byte in range(256) if (piece := f"<0x{byte:02X}>") in vocabulary}
        for piece, token in vocabulary.items():
            if piece not in added and all(letter in letters for letter in piece):
                ids[bytes(letters[letter] for letter in piece)] = token
            else:
                ids[piece.replace("▁", " ").encode()] = token
        return ids
