"""Runs the samples forwards, then backwards, and rounds each layer in every way that a plan may choose.

The gradient is that of a random change in the logits, drawn so that its square is the curvature of the KL. So it says
what an error costs at each token and each output. Every layer's results are saved as they come.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from pydantic import TypeAdapter

from llava_trt.calibration.choosing import Offer, Offers, choices_for
from llava_trt.calibration.decoder import Layer
from llava_trt.calibration.rounding import Evidence, Product
from llava_trt.calibration.samples import Sample
from llava_trt.checkpoint.reader import Checkpoint
from llava_trt.errors import UserError
from llava_trt.graphs.quantize import Scheme
from llava_trt.graphs.weight_plan import HEAD_PRODUCT, save_rounded
from llava_trt.progress import progress
from llava_trt.storage import atomic_file

_OFFERS = TypeAdapter(Offers)
_TOKENS_AT_ONCE = 768  # Fewer leave the products waiting for their weights, and more overflow the CPU's cache.
# By product and pack of samples: its input, and the squared gradient of its output, summed by token and by output.
_Seen = dict[str, list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]]


def _packs(sequences: list[torch.Tensor]) -> Iterator[tuple[torch.Tensor, list[int]]]:
    """A few sequences at a time, end to end, and their lengths."""
    pack: list[torch.Tensor] = []
    for number, sequence in enumerate(sequences, 1):
        pack.append(sequence)
        if sum(lengths := list(map(len, pack))) >= _TOKENS_AT_ONCE or number == len(sequences):
            yield torch.cat(pack), lengths
            pack = []


class Passes:
    def __init__(self, checkpoint: Checkpoint, folder: Path, taught: list[Sample], held_back: list[Sample]) -> None:
        self._checkpoint, self._folder, self._taught, self._held_back = checkpoint, folder, taught, held_back
        self._head = checkpoint.description.decoder.layers

    def offers(self) -> Offers:
        if not self._offers_file(self._head).exists():
            self._forwards()
        with progress("Rounding the layers", self._head + 1) as advance:
            for index in range(self._head, -1, -1):
                if not self._offers_file(index).exists():
                    self._round(index)
                self._file("gradient", index + 1).unlink(missing_ok=True)
                if index < self._head:  # The head's input gives the expected logits.
                    self._file("input", index).unlink(missing_ok=True)
                advance(1)
        files = map(self._offers_file, range(self._head + 1))
        return {name: offers for file in files for name, offers in _OFFERS.validate_json(file.read_bytes()).items()}

    def expected_logits(self) -> Iterator[np.ndarray]:
        """The original weights' along each reply that was held back."""
        head = self._layer(self._head)
        for sample, x in zip(self._held_back, self._inputs(self._head)[len(self._taught) :], strict=True):
            yield (head.norm(x[sample.asked]) @ head.matrices[HEAD_PRODUCT].T).numpy()

    def _forwards(self) -> None:
        with progress("Running the original weights", self._head) as advance:
            for index in range(self._head):
                if not self._file("input", index + 1).exists():
                    layer = self._layer(index)
                    self._save("input", index + 1, [layer(*pack) for pack in _packs(self._inputs(index))])
                advance(1)

    def _round(self, index: int) -> None:
        layer, offers = self._layer(index), Offers()
        for name, seen in (self._through_head(layer) if index == self._head else self._through(layer, index)).items():
            inputs, tokens, outputs = zip(*seen, strict=True)
            by_output = torch.stack(outputs).sum(0) + 1e-30
            by_token = torch.cat(tokens) / len(self._taught) + 1e-30
            evidence = Evidence(torch.cat(inputs), by_token, by_output / by_output.sum())
            if not all(values.sum().isfinite() for values in vars(evidence).values()):
                raise UserError(f"{name} meets NaN or infinity in float32. Check the checkpoint's weights.")
            product, offers[name] = Product(layer.matrices[name], evidence), []
            for choice in choices_for(evidence.inputs.shape[1]):
                scheme = Scheme(choice.bits, choice.block, choice.rotated, product.gains() if choice.balanced else None)
                quantized, cost = product.round(scheme)
                nbytes = save_rounded(self._folder, name, choice, scheme, quantized)
                offers[name].append(Offer(choice=choice, nbytes=nbytes, cost=cost))
        with atomic_file(self._offers_file(index)) as scratch:
            scratch.write_bytes(_OFFERS.dump_json(offers))

    def _through_head(self, head: Layer) -> _Seen:
        seen, gradients, draws = [], [], torch.Generator().manual_seed(0)
        for sample, x in zip(self._taught, self._inputs(self._head), strict=False):
            normed = head.norm(x.requires_grad_())
            logits = normed[sample.asked] @ head.matrices[HEAD_PRODUCT].T
            odds = logits.detach().softmax(-1)
            change = odds.sqrt() * (2 * torch.randint(2, odds.shape, generator=draws) - 1)
            # A reply's first token is often the whole answer, so it counts as much as all of them together.
            shares = torch.full((len(odds), 1), 0.5 / len(odds))
            shares[0] += 0.5
            gradients += torch.autograd.grad(logits, x, shares.sqrt() * (change - odds * change.sum(-1, keepdim=True)))
            curvature, by_token = shares * odds * (1 - odds), torch.zeros(len(x))
            by_token[sample.asked] = curvature.sum(1)
            seen.append((normed.detach(), by_token, curvature.sum(0)))
        self._save("gradient", self._head, gradients)
        return {HEAD_PRODUCT: seen}

    def _through(self, layer: Layer, index: int) -> _Seen:
        seen: _Seen = {name: [] for name in layer.matrices}
        gradients = []
        inputs, from_later = self._inputs(index)[: len(self._taught)], self._load("gradient", index + 1, self._taught)
        for (x, lengths), (later, _) in zip(_packs(inputs), _packs(from_later), strict=True):
            result = layer(x.requires_grad_(), lengths)
            gradient, *of_outputs = torch.autograd.grad(result, [x, *(y for _, y in layer.seen.values())], later)
            gradients.append(gradient)
            for (name, (given, _)), squares in zip(layer.seen.items(), map(torch.square, of_outputs), strict=True):
                seen[name].append((given.detach(), squares.sum(1), squares.sum(0)))
        if index:
            self._save("gradient", index, gradients)
        return seen

    def _layer(self, index: int) -> Layer:
        return Layer(self._checkpoint.weights, self._checkpoint.description.decoder, index)

    def _inputs(self, index: int) -> list[torch.Tensor]:
        samples = [*self._taught, *self._held_back]
        return self._load("input", index, samples) if index else [torch.tensor(sample.embeds) for sample in samples]

    def _load(self, kind: str, index: int, samples: Sequence[Sample]) -> list[torch.Tensor]:
        joined = torch.from_numpy(np.load(self._file(kind, index)))
        return list(joined.split_with_sizes([len(sample.embeds) for sample in samples]))

    def _save(self, kind: str, index: int, tensors: list[torch.Tensor]) -> None:
        with atomic_file(self._file(kind, index)) as scratch, scratch.open("wb") as file:
            np.save(file, torch.cat(tensors).numpy())

    def _file(self, kind: str, index: int) -> Path:
        return self._folder / f"{kind}.{index}.npy"

    def _offers_file(self, index: int) -> Path:
        return self._folder / f"offers.{index}.json"
