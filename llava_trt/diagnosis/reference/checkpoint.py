"""The reference: transformers in float32 or, failing that, in 16 bits; or the traces that it left."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from llava_trt import __version__
from llava_trt.checkpoint.files import stored_tensors
from llava_trt.checkpoint.reader import Checkpoint, read_checkpoint
from llava_trt.checkpoint.source import CheckpointSource, companions, locate
from llava_trt.diagnosis.options import DiagnoseOptions
from llava_trt.diagnosis.recording import input_steps, language_steps
from llava_trt.diagnosis.recording.profile import Profile, profile
from llava_trt.diagnosis.recording.routes import Flow
from llava_trt.diagnosis.recording.sides import Holder, Side, Unavailable, torch_model
from llava_trt.diagnosis.recording.traces import Header, Record, Store, read_header, write_header
from llava_trt.engine.load import load
from llava_trt.engine.manifest import Source, is_engine
from llava_trt.engine.model import Model, is_custom
from llava_trt.engine.plan import fingerprint
from llava_trt.engine.reference import described_checkpoint
from llava_trt.errors import UserError, validated
from llava_trt.memory import NotEnoughMemoryError
from llava_trt.options import CheckpointOptions, DType, LoadOptions
from llava_trt.progress import progress
from llava_trt.requests.cases import Case
from llava_trt.storage import cache_dir, expanded

logger = logging.getLogger(__name__)

# The load options that both sides get.
SHARED_OPTIONS: set[str] = {"tiling", "threads", "device", "max_image_mib", "max_image_megapixels", "trust_remote_code"}
# A new release of one of these may change pixels or token ids, which must agree exactly.
_LIBRARIES = ("transformers", "tokenizers", "torch", "pillow")
_NARROW: tuple[DType, ...] = ("float16", "bfloat16")


@dataclass(frozen=True)
class Reference:
    source: Source
    side: Side
    profile: Profile
    checkpoint: Callable[[], Checkpoint]
    """Only for a model with a description. Raises `Unavailable` if it is not on this machine."""
    why_narrow: str = ""

    @property
    def dtype(self) -> DType:
        return self.profile.settings.dtype

    @property
    def kind(self) -> str:
        return f"transformers in {self.dtype}"

    @property
    def sentences(self) -> str:
        """For the report."""
        if self.dtype == "float32":
            return f"The reference is {self.kind}."
        return (
            f"The reference is {self.kind}, {self.why_narrow}. Its own rounding is allowed for too, so it misses "
            f"faults about as small as {self.dtype}'s rounding, even in a float32 engine."
        )

    def layouts(self, case: Case) -> list[Record]:
        files = case.conversation().images
        layouts = [self.side.run(input_steps.layout, file, len(files) > 1) for file in files]
        return layouts if all(layout.ok for layout in layouts) else Flow(case, self.side)["pixel_values"]

    def prompt_of(self, case: Case) -> Record:
        """Its token ids, at the least cost."""
        prompt = self.side.run(input_steps.tokenize, case, self.layouts(case))
        return Flow(case, self.side).prompt if prompt.unavailable else prompt

    def text_of(self, token_ids: Sequence[int]) -> str | None:
        text = self.side.run(language_steps.detokenize, list(token_ids), self.profile.sampling.stop)
        return text["text"] if text.ok else None


def take_reference_options(model: Any, foreign: bool, reference: Any, options: dict[str, Any]) -> CheckpointOptions:
    """How to read a reference that is not the model's own source. What only it can use is removed from `options`."""
    given, named = set(CheckpointOptions.model_fields) & set(options), (str, os.PathLike)
    if not given or isinstance(reference, Model):
        return CheckpointOptions()
    if foreign or (options.get("record_only") and isinstance(model, named) and not is_engine(expanded(model))):
        theirs, shared = given, set()
    else:
        theirs = given & companions(reference) if reference else set()
        shared = theirs & companions(model) if isinstance(model, named) else set()
    values = {key: options[key] if key in shared else options.pop(key) for key in theirs}
    return validated(CheckpointOptions, values, "option")


def find_source(reference: Model | str | os.PathLike[str], traces: Path | None, options: CheckpointOptions) -> Source:
    """Identify a reference that the user named. Its traces will do, if it is not on this machine."""
    if isinstance(reference, Model):
        plain = torch_model(reference) is not None and not is_custom(reference)
        settings = reference.settings
        if not plain or {settings.dtype, settings.vision_dtype, reference.pipeline.embeds_dtype} != {"float32"}:
            raise UserError("A loaded reference must be unchanged, on backend='hf' and in float32. Give its name.")
        if settings.max_seq_len < reference.facts.default_max_seq_len:
            raise UserError("A loaded reference's max_seq_len would cut its replies. Load it without one.")
        found = locate(reference.folder, options=reference.options)
        return Source(name=reference.name, identity=found.identity, options=found.options)
    name = os.fspath(reference)
    if is_engine(expanded(name)):
        raise UserError(f"{name} is an engine. Give --reference a checkpoint, which transformers can run.")
    try:
        found = locate(name, options=options)
    except UserError:
        header = read_header(traces) if traces else None
        if header is None or header.reference != name:
            raise
        return Source(name=name, identity=header.identity)
    return Source.of(found)


@contextmanager
def open_reference(
    source: Source,
    loaded: Model | None,
    options: LoadOptions,
    traces: Path | None,
    scratch: Store,
    rival: Holder | None,
    settings: DiagnoseOptions | None = None,
) -> Iterator[Reference]:
    settings = settings or DiagnoseOptions()
    if settings.reference_dtype in _NARROW and (loaded or settings.ignore):
        obstacle = "A loaded reference is" if loaded else "--ignore needs the reference"
        raise UserError(f"{obstacle} in float32, so --reference-dtype cannot apply. Leave it out.")
    ours = Header(reference=source.name, identity=source.identity, transformers=version("transformers"))
    folder = traces or cache_dir() / "traces" / fingerprint(source.identity, __version__, *map(version, _LIBRARIES))
    header = _claim(folder, ours, chosen=traces is not None)

    @cache
    def checkpoint() -> Checkpoint:
        return read_checkpoint(_locate(source, loaded))

    def start(dtype: DType) -> Model:
        if header.transformers != ours.transformers:
            raise Unavailable(
                f"The traces in {folder} come from transformers {header.transformers}, so {ours.transformers} may "
                "not add to them. Record what is missing where they were made, or use another --traces."
            )
        return loaded or _load(_locate(source, loaded), options, dtype)

    store, holders = Store(folder, lasting=True), list[Holder]()

    def side_in(dtype: DType) -> Side:
        holders.append(holder := Holder(start(dtype) if loaded else partial(start, dtype)))
        if rival:
            holder.rival, rival.rival = rival, holder
        return Side(_side_name(loaded, options, dtype), holder, scratch, store)

    def opened(dtype: DType, why_narrow: str) -> Reference:
        side = side_in(dtype)
        record = side.recall("profile", ()) or side.remember("profile", (), profile(side.holder.get()))
        facts = validated(Profile, record.fields, f"field of the traces in {folder}:")
        return Reference(source, side, facts, checkpoint, why_narrow)

    def in_16_bits(error: Unavailable) -> Reference:
        """A budget or an accepted bug would come to mean something else, so with those only the user may choose it."""
        if settings.reference_dtype or settings.ignore or {settings.allow_kl, settings.allow_flips} != {None}:
            raise error
        if isinstance(error.__cause__, NotEnoughMemoryError):
            reference = opened(_narrow_dtype(_locate(source, loaded)), "as float32 does not fit in memory")
        elif recorded := next((dtype for dtype in _NARROW if side_in(dtype).recall("profile", ())), None):
            reference = opened(recorded, "as its traces were recorded so")
        else:
            raise error
        logger.warning("%s", reference.sentences)
        return reference

    try:
        try:
            reference = opened(settings.reference_dtype or "float32", "as --reference-dtype asks")
        except Unavailable as error:
            reference = in_16_bits(error)
        yield reference
    finally:
        for holder in holders:
            holder.release()
        if store.grew:  # Traces that were only read may be the only copy, made on another machine.
            store.prune()


def _narrow_dtype(source: CheckpointSource) -> DType:
    """float16 is finer, but may overflow in a model that was not saved in it."""
    with suppress(UserError):
        if {tensor.dtype for tensor in stored_tensors(source.folder) if len(tensor.shape) > 1} == {"float16"}:
            return "float16"
    return "bfloat16"


def _side_name(loaded: Model | None, options: LoadOptions, dtype: DType) -> str:
    """Records are kept under this name, so it holds each option that can change one."""
    name = "reference" if (loaded.options if loaded else options).tiling else "reference without tiling"
    if dtype != "float32":
        name += f" in {dtype}"
    if loaded:
        facts, length = loaded.facts, loaded.settings.max_seq_len
        if length != (facts.max_positions if facts.described else facts.default_max_seq_len):
            name += f" within {length} tokens"
    return name


def _claim(folder: Path, ours: Header, chosen: bool) -> Header:
    header = read_header(folder)
    if header is None:
        if chosen and folder.is_file():
            raise UserError(f"{folder} is a file. Give --traces a folder.")
        if chosen and folder.exists() and any(folder.iterdir()):
            raise UserError(f"{folder} holds other files, and no traces. Give --traces an empty or new folder.")
        with suppress(*(() if chosen else (OSError,))):  # A read-only cache only costs time.
            write_header(folder, ours)
    elif header.identity != ours.identity:
        raise UserError(
            f"{folder} holds the traces of another checkpoint ({header.reference}). "
            "Name that one with --reference, or give --traces another folder."
        )
    return header or ours


def _locate(source: Source, loaded: Model | None) -> CheckpointSource:
    fix = "Name a copy with --reference, or bring traces made with --record-only and the same data and flags."
    try:
        found = locate(loaded.folder if loaded else source.name, source.revision, source.options)
    except UserError:
        raise Unavailable(f"The reference, {source.name}, is not on this machine. {fix}") from None
    if found.identity != source.identity:
        raise Unavailable(
            f"{source.name} has changed since the engine was built. To compare with it as it is now, "
            "name it with --reference."
        )
    return found


def _load(source: CheckpointSource, options: LoadOptions, dtype: DType) -> Model:
    chosen = options.model_dump(include=SHARED_OPTIONS) | source.options.model_dump()
    checkpoint = described_checkpoint(source)
    length = checkpoint.description.decoder.max_positions if checkpoint else None
    chosen |= {"backend": "hf", "dtype": dtype, "max_seq_len": length}
    if dtype != "float32" and checkpoint and checkpoint.description.vision:
        chosen["vision_dtype"] = dtype
    with progress("Loading the reference"):
        for device in dict.fromkeys((options.device, options.device or "cpu")):
            try:
                model = load(source.folder, **chosen | {"device": device})
            except NotEnoughMemoryError as error:
                shortage = error
                continue
            if dtype != "float32":
                from llava_trt.backends.hf.precision import spelling_out_products

                spelling_out_products(torch_model(model))
            return model
    fix = "Record its traces on a larger machine with --record-only, and give them with --traces."
    fix += " Or give --reference-dtype bfloat16, which misses small faults." * (dtype == "float32")
    raise Unavailable(f"{shortage.shortage} {fix}") from shortage
