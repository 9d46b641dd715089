"""Sorts the keywords of `diagnose` by whom they are for, and refuses those that cannot be honoured."""

import os
from typing import Any, NamedTuple

from llava_trt.client.chat import NO_RAW_PROMPTS
from llava_trt.client.options import ServerOptions, is_url
from llava_trt.cluster.options import ClusterOptions
from llava_trt.diagnosis.options import BUG_NAMES, DiagnoseOptions
from llava_trt.diagnosis.peer.recordings import is_recording
from llava_trt.diagnosis.recording.profile import Precision
from llava_trt.diagnosis.reference.checkpoint import SHARED_OPTIONS, take_reference_options
from llava_trt.diagnosis.subjects.kinds import kind_of
from llava_trt.diagnosis.subjects.protocol import Subject
from llava_trt.engine.manifest import is_engine
from llava_trt.engine.model import Model
from llava_trt.engine.reference import wrap_transformers
from llava_trt.errors import UserError, validated
from llava_trt.multiple_choice.evaluate import split_cluster, split_options
from llava_trt.options import CheckpointOptions, LoadOptions, flag_for
from llava_trt.requests.benchmarks.prompts import get_style
from llava_trt.requests.options import DataOptions, first_given
from llava_trt.storage import expanded

# For an engine that we do not load, these say how it runs, and how the reference should.
_ABOUT_ANOTHER_ENGINE = SHARED_OPTIONS | set(Precision.model_fields)
_FOR_A_TRANSFORMERS_MODEL = SHARED_OPTIONS | {"embeds_dtype", "max_seq_len"}
_AGAINST_ENGINE = ("explore", "sweep", "traces", "record_only", "allow_flips", "allow_kl")

Location = str | os.PathLike[str]


class Arguments(NamedTuple):
    model: Any
    """A name, a loaded model or a subject."""
    kind: type[Subject] | None
    """None for a model that we load, or have loaded."""
    own_options: dict[str, Any]
    """For the constructor of that kind."""
    reference: Model | Location | None
    settings: DiagnoseOptions
    loading: LoadOptions
    reading: CheckpointOptions
    """For the reference."""
    cluster: ClusterOptions
    reference_server: dict[str, Any]
    """For a reference that is a URL."""

    @property
    def against_engine(self) -> bool:
        """The reference is another engine or a recording, or such a recording is being made."""
        if self.reference is None:
            recorded = self.settings.traces is not None and is_recording(expanded(self.settings.traces))
            return is_url(self.model) if self.settings.record_only else recorded
        return is_url(self.reference) or (not isinstance(self.reference, Model) and is_engine(expanded(self.reference)))

    @property
    def alone(self) -> bool:
        """There is no reference, so a server is held against itself."""
        return self.reference is None and is_url(self.model) and not self.against_engine


def sort_arguments(
    model: Any, processor: Any, reference: Model | Location | None, output: Location | None, options: dict[str, Any]
) -> Arguments:
    loaded_before = isinstance(model, Model)
    model = _wrapped(model, processor, reference, options)
    kind = (
        type(model) if isinstance(model, Subject) else None if isinstance(model, Model) else kind_of(os.fspath(model))
    )
    if kind and reference is None and isinstance(model, str | os.PathLike):
        reference = kind.checkpoint_in(os.fspath(model))
    reference_server = _for_reference_server(model, reference, options)
    reading = take_reference_options(model, kind is not None, reference, options)
    cluster, options = split_cluster(model, options)
    own = {}
    if kind is None:
        if "mmproj" in options:
            raise UserError("--mmproj goes with a GGUF file. Leave it out.")
        settings, rest = split_options(model, options, DiagnoseOptions)
    else:
        taken = frozenset() if isinstance(model, Subject) else kind.options
        own, rest = ({name: options[name] for name in names & set(options)} for names in (taken, _ABOUT_ANOTHER_ENGINE))
        left = {name: value for name, value in options.items() if name not in {**own, **rest}}
        if foreign := sorted(set(left) & {*LoadOptions.model_fields, *ServerOptions.model_fields, "mmproj"}):
            where = "a URL. Set it where the server is started" if is_url(model) else "this engine. Leave it out"
            raise UserError(f"{flag_for(foreign[0])} cannot apply to {where}.")
        settings = validated(DiagnoseOptions, left, "option")
    loading = model.options if isinstance(model, Model) else validated(LoadOptions, rest, "option")
    if loaded_before and isinstance(reference, str | os.PathLike) and os.fspath(reference) != model.name:
        loading = loading.model_copy(update={"trust_remote_code": False})  # The trust was for another checkpoint.
    arguments = Arguments(model, kind, own, reference, settings, loading, reading, cluster, reference_server)
    _refuse_conflicts(arguments, output)
    return arguments


def _for_reference_server(model: Any, reference: Any, options: dict[str, Any]) -> dict[str, Any]:
    """What only the reference can use is removed from `options`. A key goes to the one server that it was given for."""
    names = set(ServerOptions.model_fields) & set(options) if is_url(reference) else set()
    if not is_url(model):
        return {name: options.pop(name) for name in names}
    same_server = is_url(reference) and model.split("/")[:3] == reference.split("/")[:3]
    return {name: options[name] for name in names if name != "api_key" or same_server}


def _wrapped(model: Any, processor: Any, reference: Model | Location | None, options: dict[str, Any]) -> Any:
    """A transformers model becomes one of ours. The options that this takes are removed from `options`."""
    if not (hasattr(model, "config") and hasattr(model, "get_input_embeddings")):
        if processor is not None:
            raise UserError("`processor` goes with a transformers model. Leave it out, or use Model.replace.")
        if not isinstance(model, Model | Subject | str | os.PathLike):
            raise UserError(f"Cannot diagnose a {type(model).__name__}. Give a name, a URL or a loaded model.")
        return model
    chosen = {name: options.pop(name) for name in _FOR_A_TRANSFORMERS_MODEL & set(options)}
    name = reference.folder if isinstance(reference, Model) else reference
    return wrap_transformers(
        model, processor, os.fspath(name) if name else None, validated(LoadOptions, chosen, "option")
    )


def _refuse_conflicts(arguments: Arguments, output: Location | None) -> None:
    reference, settings, options = arguments.reference, arguments.settings, arguments.loading
    raw_prompts = settings.prompt_style is not None and get_style(settings.prompt_style).frame
    if arguments.against_engine:
        _check_against_engine(arguments, bool(raw_prompts))
    elif arguments.kind:
        if reference is None and not arguments.alone:
            raise UserError("This engine does not say which checkpoint it runs. Name that with --reference.")
        if settings.explore and "requests" not in arguments.kind.takes:
            raise UserError("--explore needs an engine that can be asked something new. Leave it out.")
        if raw_prompts and not arguments.kind.raw_prompts:
            raise UserError(NO_RAW_PROMPTS)
        if settings.record_only:
            raise UserError(
                "--record-only needs a URL with no --reference, a checkpoint or an engine folder. Leave it out."
            )
    if arguments.alone:
        given = {*settings.model_dump(exclude_defaults=True), *options.model_dump(exclude_defaults=True)}
        given |= set(arguments.reading.model_dump(exclude_defaults=True))
        if idle := sorted(given - {"explore", "sweep", "dtype", *["search_seconds"] * (not settings.search_seconds)}):
            raise UserError(f"{flag_for(idle[0])} needs a reference. Name the checkpoint with --reference.")
        if settings.explore == 0:
            raise UserError("With no reference, --explore 0 leaves nothing to do. Leave it out, or give --reference.")
    if settings.ignore:
        _check_ignored(settings)
    if settings.record_only and settings.explore and not arguments.against_engine:
        raise UserError("--record-only runs no engine, so --explore cannot apply. Leave it out.")
    if isinstance(reference, Model) and reference.options.tiling != options.tiling:
        raise UserError("The model and the reference differ in `tiling`. Load both the same way.")
    if settings.record_only and (settings.traces is None or output is not None):
        raise UserError("--record-only writes traces and no report. Give --traces DIR, and leave out -o.")
    if settings.record_only and (settings.allow_flips is not None or settings.allow_kl is not None):
        raise UserError("--record-only runs no engine, so a budget cannot apply. Leave it out.")
    folders = [os.path.realpath(expanded(folder)) for folder in (settings.traces, output) if folder is not None]
    if len(set(folders)) < len(folders):
        raise UserError("--traces and -o name the same folder. Give the traces their own.")


def _check_against_engine(arguments: Arguments, raw_prompts: bool) -> None:
    settings, reference = arguments.settings, arguments.reference
    if arguments.kind and not is_url(arguments.model):
        raise UserError(
            "Only a URL or an engine of ours can be held against another engine. Give a checkpoint as --reference."
        )
    if raw_prompts:
        raise UserError(NO_RAW_PROMPTS)
    if reference is not None and (
        flag := first_given({"--traces": settings.traces, "--record-only": settings.record_only})
    ):
        raise UserError(f"{flag} cannot go with another engine as the reference. Leave one of them out.")
    given = set(settings.model_dump(exclude_defaults=True)) - {*DataOptions.model_fields, *_AGAINST_ENGINE}
    given -= set() if settings.search_seconds else {"search_seconds"}
    given |= set(arguments.reading.model_dump(exclude_defaults=True)) | set(
        arguments.cluster.model_dump(exclude_defaults=True)
    )
    if arguments.kind:
        loading = set(arguments.loading.model_dump(exclude_defaults=True)) - {
            "dtype",
            "max_image_mib",
            "max_image_megapixels",
        }
        given |= loading if reference is None or is_url(reference) else loading - SHARED_OPTIONS
    if given:
        flag = flag_for("no_tiling" if min(given) == "tiling" else min(given))
        raise UserError(
            f"{flag} needs transformers as the reference. Leave it out, or give a checkpoint as --reference."
        )


def _check_ignored(settings: DiagnoseOptions) -> None:
    if flag := first_given({"--record-only": settings.record_only, "--allow-kl": settings.allow_kl is not None}):
        raise UserError(f"--ignore cannot apply with {flag}. Leave one of them out.")
    if not settings.search_seconds:
        raise UserError("--ignore needs the search that names a bug. Give --search-seconds more than 0.")
    if unknown := sorted(set(settings.ignore) - set(BUG_NAMES)):
        raise UserError(f"--ignore {unknown[0]!r} is no bug's name. Choose from: {', '.join(BUG_NAMES)}.")
