"""From requests and a size or a budget, to a plan and its rounded weights. The work is kept in the cache."""

import logging
import math
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

from pydantic import ValidationError
from safetensors import SafetensorError

from llava_trt.calibration import checking, samples
from llava_trt.calibration.choosing import Offers, Rung, ladder, smallest_that_fits
from llava_trt.calibration.options import CalibrationOptions
from llava_trt.calibration.passes import Passes
from llava_trt.calibration.requests import Requests
from llava_trt.checkpoint.reader import Checkpoint, read_checkpoint
from llava_trt.engine.assemble import assemble
from llava_trt.engine.build import write_engine
from llava_trt.engine.cache import mark_used, scratch_folder
from llava_trt.engine.checksums import CHECKSUMS_FILE, is_intact, write_checksums
from llava_trt.engine.manifest import Calibration, HeldBack
from llava_trt.engine.plan import BuildPlan, fingerprint
from llava_trt.engine.publish import locked
from llava_trt.errors import UserError, first_line
from llava_trt.graphs.quantize import scheme_for
from llava_trt.graphs.weight_plan import PlannedWeights, modules_of
from llava_trt.memory import require_memory
from llava_trt.options import LoadOptions
from llava_trt.pipeline import Pipeline
from llava_trt.progress import progress
from llava_trt.requests.groups import FEWEST_GROUPS
from llava_trt.storage import cache_dir, write_text

logger = logging.getLogger(__name__)

# Of the folder in the cache, and of the method that fills it.
FORMAT_VERSION = 3


@contextmanager
def calibrated(build: BuildPlan, options: CalibrationOptions, requests: Requests) -> Iterator[BuildPlan]:
    """Yield `build` with a plan for its weights. Their files are locked until the block ends."""
    checkpoint = read_checkpoint(build.source)
    settings = build.settings(checkpoint.description)
    requests = requests.worded(checkpoint.description.chat.benchmark_prompt)
    sides = requests.taught, requests.held_back
    asked = [[(group, case.digest, case.max_new_tokens) for group, case in side] for side in sides]
    key = fingerprint(
        FORMAT_VERSION, build.source.identity, build.environment, asked, options.tiling, settings.max_seq_len
    )
    with _workspace(key) as folder:
        _require_room(checkpoint, folder, sum(tokens for tokens, _ in samples.ENOUGH.values()))
        held_back, taught = _record(build, checkpoint, requests, options, folder)
        _require_room(checkpoint, folder, sum(len(sample.embeds) for sample in (*taught, *held_back)))
        passes = Passes(checkpoint, folder, taught, held_back)

        def measure(rung: Rung) -> HeldBack:
            if not (path := folder / f"check.{fingerprint(rung.plan, settings.dtype)}.json").exists():
                weights, expected = PlannedWeights(folder, rung.plan), passes.expected_logits()
                write_text(path, checking.check(checkpoint, settings, weights, held_back, expected).model_dump_json())
            return HeldBack.model_validate_json(path.read_bytes())

        def fits(rung: Rung) -> bool:
            with progress(f"Trying a decoder of {rung.nbytes / 1e6:,.0f} MB"):
                return measure(rung).is_within(options.max_kl)

        rungs = _rungs(checkpoint, passes.offers(), settings.weights)
        if not (folder / CHECKSUMS_FILE).exists():
            write_checksums(folder, [file.name for file in folder.glob("[!.]*")])
        rung = smallest_that_fits(rungs, fits) if options.max_kl else rungs[-1]
        record = Calibration(
            plan=rung.plan,
            costs={name: offer.cost for name, offer in rung.offers.items()},
            source=key,
            own_text=requests.data is None,
            max_kl=options.max_kl,
            held_back=measure(rung),
        )
        if not record.within_budget:
            logger.warning(
                "No plan is shown to be within --max-kl %g. The nearest may have up to %.3g.",
                *(options.max_kl, record.held_back.kl_bound),
            )
        yield replace(build, calibration=record, rounded=PlannedWeights(folder, rung.plan))


@contextmanager
def _workspace(key: str) -> Iterator[Path]:
    """The self-check takes the rounded weights on trust, so damage has to be caught here."""
    with locked(folder := cache_dir() / "calibrations" / key):
        if (folder / CHECKSUMS_FILE).exists() and not is_intact(folder):
            logger.warning("The calibration in %s is damaged, and is done again.", folder)
            shutil.rmtree(folder)
        folder.mkdir(exist_ok=True)
        mark_used(folder)
        try:
            yield folder
        except (SafetensorError, ValidationError, EOFError) as error:  # As a power cut can leave an unfinished one.
            shutil.rmtree(folder)
            raise UserError(f"{folder} was damaged ({first_line(error)}), and is deleted. Build again.") from None


def _record(
    build: BuildPlan, checkpoint: Checkpoint, requests: Requests, options: CalibrationOptions, folder: Path
) -> tuple[list[samples.Sample], list[samples.Sample]]:
    """A plain int8 engine writes the replies. They need only be likely ones."""
    with ExitStack() as stack:

        @cache
        def draft() -> Pipeline:
            tower = "int16" if checkpoint.description.vision else None
            plain = {"weights": "int8", "dtype": None, "vision_dtype": None, "vision_weights": tower}
            plan = replace(build, options=build.options.model_copy(update=plain))
            scratch = stack.enter_context(scratch_folder())
            manifest = write_engine(plan, checkpoint, plan.settings(checkpoint.description), scratch)
            pipeline, _ = assemble(scratch, manifest, LoadOptions(tiling=options.tiling))
            stack.callback(pipeline.language.close)
            return pipeline

        at_random, fewest_groups = requests.data is None, FEWEST_GROUPS if options.max_kl else 0
        return (  # The held-back ones come first, as too few of them end the build.
            samples.record(folder, "held-back", requests.held_back, at_random, draft, fewest_groups),
            samples.record(folder, "taught", requests.taught, at_random, draft),
        )


def _rungs(checkpoint: Checkpoint, offers: Offers, kind: str | None) -> list[Rung]:
    """With --weights, none is larger than the engine that this flag gives alone."""
    if kind == "int8":
        offers = {name: [offer for offer in own if offer.choice.bits == 8] for name, own in offers.items()}
    rungs = ladder(offers)
    if kind != "int4":
        return rungs
    limit = 0.0
    for module in (module for product in offers for module in modules_of(product)):
        outputs, inputs = checkpoint.weights.shapes[f"{module}.weight"]
        scheme = scheme_for(module, inputs, kind)
        limit += outputs * inputs * (scheme.bits + (32 + 4 * (scheme.bits == 4)) / scheme.block) / 8
    return [rung for rung in rungs if rung.nbytes <= limit] or rungs[:1]


def _require_room(checkpoint: Checkpoint, folder: Path, tokens: int) -> None:
    decoder = checkpoint.description.decoder
    weights = sum(math.prod(shape) for name, shape in checkpoint.weights.shapes.items() if name.startswith("decoder."))
    widest = max(decoder.mlp_size, decoder.hidden_size)
    per_layer = 4 * (6 * widest**2 + 8 * tokens * decoder.hidden_size + 3 * tokens * widest)
    require_memory(max(per_layer, weights * 5 // 4), "Calibrating", "Free some, or use a larger machine.")
    # Two 4-bit roundings, an 8-bit one and a trial engine; or each layer's input, which those replace in turn.
    needed = max(weights * 7 // 2, weights // 4 + 4 * tokens * decoder.hidden_size * (decoder.layers + 3))
    needed -= sum(file.stat().st_size for file in folder.iterdir())
    if needed > (free := shutil.disk_usage(folder).free):
        raise UserError(
            f"Calibrating needs about {needed / 1e6:,.0f} MB in {folder.parent}, and {free / 1e6:,.0f} MB is free. "
            "Free some space, or set LLAVA_TRT_CACHE to another folder."
        )
