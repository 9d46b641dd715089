"""Sorts the keywords of `diagnose` by whom they are for, and refuses those that cannot be honoured."""

import os
from typing import Any, NamedTuple

from llava_trt.client.chat import NO_RAW_PROMPTS
from llava_trt.client.options import ServerOptions, is_url
from llava_trt.cluster.options import ClusterOptions
from llava_trt.diagnosis.candidate import is_transformers_model, wrap_transformers
from llava_trt.diagnosis.profile import Precision
from llava_trt.diagnosis.reference import SHARED_OPTIONS, take_reference_options
from llava_trt.diagnosis.settings import DiagnoseOptions
from llava_trt.engine.model import Model
from llava_trt.errors import UserError, validated
from llava_trt.multiple_choice.evaluate import split_cluster, split_options
from llava_trt.multiple_choice.prompts import get_style
from llava_trt.options import CheckpointOptions, LoadOptions
from llava_trt.storage import expanded

# For a URL, these say how the server runs, and how the reference should.
_ABOUT_A_SERVER = SHARED_OPTIONS | set(Precision.model_fields)
_FOR_A_TRANSFORMERS_MODEL = SHARED_OPTIONS | {"embeds_dtype", "max_seq_len"}

Location = str | os.PathLike[str]


class Arguments(NamedTuple):
    model: Any
    """A name, a URL or a loaded model."""
    settings: DiagnoseOptions
    loading: LoadOptions
    serving: ServerOptions
    reading: CheckpointOptions
    """For the reference."""
    cluster: ClusterOptions


def sort_arguments(
    model: Any, processor: Any, reference: Model | Location | None, output: Location | None, options: dict[str, Any]
) -> Arguments:
    model = _wrapped(model, processor, reference, options)
    reading = take_reference_options(model, reference, options)
    cluster, options = split_cluster(model, options)
    about_server = {name: options.pop(name) for name in _ABOUT_A_SERVER & set(options)} if is_url(model) else {}
    settings, rest = split_options(model, options, DiagnoseOptions)
    for_server, for_loading = (rest, about_server) if is_url(model) else ({}, rest)
    loading = model.options if isinstance(model, Model) else validated(LoadOptions, for_loading, "option")
    _refuse_conflicts(model, reference, output, settings, loading)
    return Arguments(model, settings, loading, ServerOptions(**for_server), reading, cluster)


def _wrapped(model: Any, processor: Any, reference: Model | Location | None, options: dict[str, Any]) -> Any:
    """A transformers model becomes one of ours. The options that this takes are removed from `options`."""
    if not is_transformers_model(model):
        if processor is not None:
            raise UserError("`processor` goes with a transformers model. Leave it out, or use Model.replace.")
        if not isinstance(model, Model | str | os.PathLike):
            raise UserError(f"Cannot diagnose a {type(model).__name__}. Give a name, a URL or a loaded model.")
        return model
    chosen = {name: options.pop(name) for name in _FOR_A_TRANSFORMERS_MODEL & set(options)}
    name = reference.folder if isinstance(reference, Model) else reference
    return wrap_transformers(
        model, processor, os.fspath(name) if name else None, validated(LoadOptions, chosen, "option")
    )


def _refuse_conflicts(
    model: Any,
    reference: Model | Location | None,
    output: Location | None,
    settings: DiagnoseOptions,
    options: LoadOptions,
) -> None:
    raw_prompts = settings.prompt_style is not None and get_style(settings.prompt_style).frame
    if is_url(model):
        if reference is None:
            raise UserError("A URL does not say which checkpoint it serves. Name that with --reference.")
        if raw_prompts:
            raise UserError(NO_RAW_PROMPTS)
        if settings.sweep or settings.record_only:
            flag = "--sweep" if settings.sweep else "--record-only"
            raise UserError(f"{flag} needs a checkpoint or an engine, not a URL. Leave it out.")
    if is_url(reference):
        raise UserError("The reference is run by transformers, so it cannot be a URL. Give a checkpoint.")
    if isinstance(reference, Model) and reference.options.tiling != options.tiling:
        raise UserError("The model and the reference differ in `tiling`. Load both the same way.")
    if settings.record_only and (settings.traces is None or output is not None):
        raise UserError("--record-only writes traces and no report. Give --traces DIR, and leave out -o.")
    folders = [os.path.realpath(expanded(folder)) for folder in (settings.traces, output) if folder is not None]
    if len(set(folders)) < len(folders):
        raise UserError("--traces and -o name the same folder. Give the traces their own.")
