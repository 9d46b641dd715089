"""Each request as the decoder sees it: the prompt's embeddings, and a reply."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from llava_trt.calibration.requests import Numbered
from llava_trt.dtypes import Array
from llava_trt.errors import EngineError, UserError
from llava_trt.language.request import LanguageRequest
from llava_trt.language.sampling import Sampling
from llava_trt.pipeline import Pipeline
from llava_trt.progress import progress
from llava_trt.requests.cases import Case
from llava_trt.storage import atomic_file

logger = logging.getLogger(__name__)

# Requests are taken until they have both this many tokens and this many requests.
ENOUGH = {"taught": (16_000, 12), "held-back": (8_000, 8)}


@dataclass(frozen=True)
class Sample:
    embeds: Array  # [tokens, hidden]: the prompt, and the reply but for its last token
    reply: Array
    group: int

    @property
    def asked(self) -> slice:
        """The positions whose logits give the reply."""
        return slice(len(self.embeds) - len(self.reply), len(self.embeds))


def record(
    folder: Path, kind: str, cases: Numbered, at_random: bool, draft: Callable[[], Pipeline], fewest_groups: int = 0
) -> list[Sample]:
    """Those already in `folder` are kept."""
    (tokens, requests), samples, total = ENOUGH[kind], list[Sample](), 0
    with progress(f"Answering the {kind} requests", tokens) as advance:
        for number, (group, case) in enumerate(cases):
            if total >= tokens and number >= requests and count_groups(samples) >= fewest_groups:
                break
            if not (path := folder / f"{kind}.{number}.safetensors").exists():
                if (arrays := _answer(draft(), case, number if at_random else None)) is None:
                    continue
                with atomic_file(path) as scratch:
                    save_file(arrays, scratch)
            samples.append(Sample(**load_file(path), group=group))
            total += len(samples[-1].embeds)
            advance(len(samples[-1].embeds))
    if not samples:
        raise UserError(f"None of the {kind} requests can be run. Mend what the warnings name.")
    if (groups := count_groups(samples)) < fewest_groups:
        raise UserError(
            f"--max-kl needs {fewest_groups} held-back pictures or questions, and only {groups} can be run. "
            "Mend what the warnings name, or give --calibrate more."
        )
    return samples


def count_groups(samples: list[Sample]) -> int:
    return len({sample.group for sample in samples})


def _answer(pipeline: Pipeline, case: Case, seed: int | None) -> dict[str, Array] | None:
    """Alone and uncached, so that the same request always gets the same reply."""
    try:
        prompt, embeds = pipeline.prepare(case.conversation())
    except EngineError:
        raise
    except UserError as error:
        logger.warning("Request %s is left out. %s", case.index, error)
        return None
    sampling = Sampling(
        max_new_tokens=case.max_new_tokens,
        eos_token_ids=pipeline.sampling.eos_token_ids,
        temperature=float(seed is not None),
        seed=seed,
    )
    reply = pipeline.submit(LanguageRequest(prompt, embeds, sampling, bypass_cache=True)).result().token_ids
    return {"embeds": np.concatenate([embeds, pipeline.embed(reply[:-1])]), "reply": np.array(reply)}
