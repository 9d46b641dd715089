"""The reference: transformers in float32, or the traces that it left."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from llava_trt import __version__
from llava_trt.checkpoint.reader import Checkpoint, read_checkpoint
from llava_trt.checkpoint.source import CheckpointSource, companions, locate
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
from llava_trt.options import CheckpointOptions, LoadOptions
from llava_trt.progress import progress
from llava_trt.requests.cases import Case
from llava_trt.storage import cache_dir, expanded

# The load options that both sides get.
SHARED_OPTIONS: set[str] = {"tiling", "threads", "device", "max_image_mib", "max_image_megapixels", "trust_remote_code"}
# A new release of one of these may change pixels or token ids, which must agree exactly.
_LIBRARIES = ("transformers", "tokenizers", "torch", "pillow")


@dataclass(frozen=True)
class Reference:
    source: Source
    side: Side
    profile: Profile
    checkpoint: Callable[[], Checkpoint]
    """Only for a model with a description. Raises `Unavailable` if it is not on this machine."""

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
) -> Iterator[Reference]:
    ours = Header(reference=source.name, identity=source.identity, transformers=version("transformers"))
    folder = traces or cache_dir() / "traces" / fingerprint(source.identity, __version__, *map(version, _LIBRARIES))
    header = _claim(folder, ours, chosen=traces is not None)

    @cache
    def checkpoint() -> Checkpoint:
        return read_checkpoint(_locate(source, loaded))

    def start() -> Model:
        if header.transformers != ours.transformers:
            raise Unavailable(
                f"The traces in {folder} come from transformers {header.transformers}, so {ours.transformers} may "
                "not add to them. Record what is missing where they were made, or use another --traces."
            )
        return loaded or _load(_locate(source, loaded), options)

    holder = Holder(start() if loaded else start)
    if rival:
        holder.rival, rival.rival = rival, holder
    store = Store(folder, lasting=True)
    side = Side(_side_name(loaded, options), holder, scratch, store)
    try:
        record = side.recall("profile", ()) or side.remember("profile", (), profile(holder.get()))
        yield Reference(
            source, side, validated(Profile, record.fields, f"field of the traces in {folder}:"), checkpoint
        )
    finally:
        holder.release()
        if store.grew:  # Traces that were only read may be the only copy, made on another machine.
            store.prune()


def _side_name(loaded: Model | None, options: LoadOptions) -> str:
    """Records are kept under this name, so it holds each option that can change one."""
    name = "reference" if (loaded.options if loaded else options).tiling else "reference without tiling"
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


def _load(source: CheckpointSource, options: LoadOptions) -> Model:
    chosen = options.model_dump(include=SHARED_OPTIONS) | source.options.model_dump()
    checkpoint = described_checkpoint(source)
    length = checkpoint.description.decoder.max_positions if checkpoint else None
    chosen |= {"backend": "hf", "dtype": "float32", "max_seq_len": length}
    with progress("Loading the reference"):
        for device in dict.fromkeys((options.device, options.device or "cpu")):
            try:
                return load(source.folder, **chosen | {"device": device})
            except NotEnoughMemoryError as error:
                shortage = error
    fix = "Record its traces on a larger machine with --record-only, and give them with --traces."
    raise Unavailable(f"{shortage.shortage} {fix}") from shortage
