"""From a server's reply back to token ids. It gives each token's bytes in hexadecimal, or only the whole text."""

from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache

from tokenizers import Tokenizer

_BROKEN = "\ufffd"


class Spelling:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def tokens(self, text: str, pieces: Sequence[str], start: Sequence[int] = ()) -> list[int]:
        """A reading of the reply that begins with `start`, up to the first token that is unknown."""
        reply = list(start)
        if not pieces:
            known = text.partition(_BROKEN)[0]
            whole, rest = self.encode(known), known.lstrip()[len(self._decode(reply)) :]
            endings = [*(whole[at:] for at in range(len(reply) + 2)), self.encode(rest)]
            return reply + next((ending for ending in endings if self._decode(reply + ending) == known.lstrip()), [])
        for piece in pieces[len(reply) :]:
            if not (readings := self._readings(piece)):
                break
            fitting = (token for token in readings if self._starts(text, [*reply, token]))
            reply.append(next(fitting, readings[0]) if readings[1:] else readings[0])
        return reply

    def spells(self, text: str, reply: list[int]) -> bool:
        return self._decode(reply).rstrip() == text.strip()

    def fitting(self, text: str, pieces: Sequence[str], before: Sequence[int], tokens: Iterable[int]) -> list[int]:
        """Those of the tokens that may have come after `before`."""
        possible = set(self._readings(pieces[len(before)])).intersection(tokens) if pieces else tokens
        return [token for token in possible if self._starts(text, [*before, token])]

    def _readings(self, hexadecimal: str) -> list[int]:
        """As its bytes, as the vocabulary's own piece, and as decoded alone, which drops SentencePiece's space."""
        piece = bytes.fromhex(hexadecimal)
        if not piece or _BROKEN.encode() in piece:  # Any special token, or any part of a character.
            return []
        name = piece.decode(errors="replace")
        found = [self._by_bytes.get(piece), self._tokenizer.token_to_id(name) if name.encode() == piece else None]
        found.append(None if self._byte_level else self._by_bytes.get(b" " + piece))
        return [token for token in dict.fromkeys(found) if token is not None]

    def _starts(self, text: str, reply: list[int]) -> bool:
        """A server may strip a reply, and a token may end inside a character."""
        text, start = text.lstrip(), self._decode(reply)
        if (whole := start.rstrip(_BROKEN)) != start:
            return text.startswith(whole) and not text[len(whole) :][:1].isascii()
        return text.startswith(start) or text.rstrip() == start.rstrip()

    def _decode(self, reply: list[int]) -> str:
        return str(self._tokenizer.decode(reply, skip_special_tokens=True)).lstrip()

    @cached_property
    def _byte_level(self) -> bool:
        """By how it decodes, since SentencePiece vocabularies have the letter Ġ too."""
        decoder = self._tokenizer.decoder
        return bool(decoder and decoder.decode(["a", "Ġ", "a"]) == "a a")

    @cached_property
    def _by_bytes(self) -> dict[bytes, int]:
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        vocabulary, added = self._tokenizer.get_vocab(), self._tokenizer.get_added_tokens_decoder()
        letters = {letter: byte for byte, letter in bytes_to_unicode().items()} if self._byte_level else {}
        ids = {bytes([byte]): vocabulary[piece] for byte in range(256) if (piece := f"<0x{byte:02X}>") in vocabulary}
        for piece, token in vocabulary.items():
            if token not in added and all(letter in letters for letter in piece):
                ids[bytes(letters[letter] for letter in piece)] = token
            else:
                ids[piece.replace("▁", " ").encode()] = token
        return ids


spelling_of = lru_cache(1)(Spelling)
