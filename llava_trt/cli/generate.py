"""`llava-trt generate`: answer one prompt."""

import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from llava_trt.cli.flags import JsonFlag, LoadFlags
from llava_trt.cli.output import Status, note, say, say_json, say_reply
from llava_trt.cli.streams import stdout_reader_left
from llava_trt.errors import UserError, first_line
from llava_trt.options import Frozen, LoadOptions, flag_for

if TYPE_CHECKING:
    from llava_trt.language.reply import Reply, ReplyStream
    from llava_trt.language.sampling import Sampling

logger = logging.getLogger(__name__)

DEFAULT_MAX_NEW_TOKENS = 512

_FREE_TEXT = Parameter(allow_leading_hyphen=True)
_SAMPLING = Parameter(group="Sampling")
_BY_HAND = Parameter(group="Injection")


class SamplingOptions(Frozen):
    """Each one that is left out comes from the checkpoint's generation config."""

    max_new_tokens: int | None = None
    """The most tokens in the reply. Default: the generation config's, or else 512."""
    min_new_tokens: int | None = None
    """No end token before the reply has this many tokens."""
    temperature: float | None = None
    """0 is greedy; above 0, tokens are sampled."""
    top_k: int | None = None
    """Sample from this many likeliest tokens. 0 is off."""
    top_p: float | None = None
    """Sample from the likeliest tokens that add up to this probability."""
    min_p: float | None = None
    """Sample from tokens at least this fraction as likely as the likeliest."""
    seed: int | None = None
    """Make sampling repeatable."""
    repetition_penalty: float | None = None
    """Above 1, discourage the tokens of the prompt and the reply."""
    presence_penalty: float | None = None
    """Subtract this from the logit of each token already in the reply."""
    frequency_penalty: float | None = None
    """Subtract this from a token's logit for each time that it is in the reply."""
    no_repeat_ngram_size: int | None = None
    """Never repeat a run of this many tokens. 0 is off."""


def run(
    model: str,
    /,
    *,
    prompt: Annotated[str | None, _FREE_TEXT] = None,
    image: Annotated[list[str] | None, Parameter(json_list=False)] = None,
    system: Annotated[str | None, _FREE_TEXT] = None,
    prefill: Annotated[str | None, _FREE_TEXT] = None,
    messages: Path | None = None,
    save_embeds: Annotated[Path | None, _BY_HAND] = None,
    inputs_embeds: Annotated[Path | None, _BY_HAND] = None,
    save_logits: Annotated[Path | None, _BY_HAND] = None,
    as_json: JsonFlag = False,
    sampling: Annotated[SamplingOptions | None, Parameter(name="*"), _SAMPLING] = None,
    # Inside a pydantic model, cyclopts would parse a stop string that looks like JSON.
    stop: Annotated[list[str] | None, _FREE_TEXT, _SAMPLING, Parameter(json_list=False)] = None,
    options: LoadFlags = LoadOptions(),  # noqa: B008  (frozen)
) -> Status:
    """Answer one prompt.

    Parameters
    ----------
    model
        A hub id, a checkpoint folder or an engine folder.
    prompt
        The question. Images come before it, unless it marks their places with the model's image placeholder.
    image
        An image file. Repeat the flag for several.
    system
        A system message.
    prefill
        The start of the reply, which the model continues.
    messages
        A JSON file with a list of chat messages. --prompt adds one more.
    save_embeds
        Write the prompt's embeddings and token ids to this safetensors file.
    inputs_embeds
        Take the prompt's embeddings from this safetensors file. No prompt is needed.
    save_logits
        Write each new token's raw and processed logits to this safetensors file.
    stop
        End the reply before this text. Repeat the flag for several.
    """
    from llava_trt.engine.load import load
    from llava_trt.language.injection import load_embeds, save_tensors
    from llava_trt.language.sampling import Sampling

    # A first load builds an engine, so every mistake that can be found without the model is found before it.
    changes = {**(sampling.model_dump(exclude_none=True) if sampling else {}), "stop": stop}
    given = Sampling().override(**changes)
    if given.max_new_tokens and given.min_new_tokens > given.max_new_tokens:
        raise UserError("--min-new-tokens is more than --max-new-tokens. Lower the one, or raise the other.")
    if save_embeds and inputs_embeds:
        raise UserError("--save-embeds would only copy --inputs-embeds. Leave out one of them.")
    _check_outputs([save_embeds, save_logits], [inputs_embeds, messages, *map(Path, image or ())], model)
    embeds = load_embeds(inputs_embeds) if inputs_embeds else None
    chat = None
    if embeds is None or any(flag is not None for flag in (prompt, image, system, prefill, messages)):
        chat = _read_chat(_turns(messages, system, prompt), image or [], prefill, options)

    with load(model, **options.model_dump(exclude_unset=True)) as loaded:
        changes = _with_defaults(changes, loaded.pipeline.sampling)
        if save_embeds and chat:
            save_tensors(save_embeds, loaded.embed(chat))
        stream = loaded.start(chat, (), None, embeds, save_logits is not None, changes)
        reply = stream.result() if as_json else _print_as_it_comes(stream, to_the_end=save_logits is not None)
    if reply is None:
        return Status.DONE
    if save_logits:
        _save_logits(save_logits, reply)
    if as_json:
        fields = ("text", "token_ids", "prompt_tokens", "finish_reason")
        say_json({**{name: getattr(reply, name) for name in fields}, "backend": loaded.backend})
    else:
        ending = ", cut short by --max-new-tokens or --max-seq-len" if reply.finish_reason == "length" else ""
        note(f"{loaded.backend}: {reply.prompt_tokens} prompt tokens, {len(reply.token_ids)} new{ending}.")
    return Status.DONE


def _check_outputs(outputs: Sequence[Path | None], inputs: Sequence[Path | None], model: str) -> None:
    from llava_trt.language.injection import holds_saved_tensors
    from llava_trt.storage import expanded

    model_folder = os.path.realpath(expanded(model))
    taken = {os.path.realpath(path) for path in inputs if path and os.path.lexists(path)}
    for path in filter(None, outputs):
        if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            raise UserError(f"Cannot write {path}. Name a file in a folder that exists and is writable.")
        if path.exists() and not path.is_file():
            raise UserError(f"Cannot write {path}, which is not a regular file. Name another.")
        if path.exists() and os.path.realpath(path.parent) == model_folder and not holds_saved_tensors(path):
            raise UserError(f"{path} is one of the model's files, and would be overwritten. Name another.")
        if os.path.realpath(path) in taken:
            raise UserError(f"{path} is named twice, and would be overwritten. Give each flag its own file.")
        taken.add(os.path.realpath(path))


def _turns(file: Path | None, system: str | None, prompt: str | None) -> list[Any]:
    if file is None and prompt is None:
        raise UserError("There is no prompt. Give --prompt TEXT, --messages FILE, or --inputs-embeds FILE alone.")
    turns = _read_messages(file) if file else []
    if system is not None:
        if any(isinstance(turn, dict) and turn.get("role") == "system" for turn in turns):
            raise UserError(f"{file} already has a system message. Leave out --system.")
        turns.insert(0, {"role": "system", "content": system})
    return turns if prompt is None else [*turns, {"role": "user", "content": prompt}]


def _read_messages(file: Path) -> list[Any]:
    fix = 'Give a JSON list such as [{"role": "user", "content": "Hello"}].'
    try:
        content = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file} is not valid JSON: {first_line(error)}. {fix}") from None
    if isinstance(content, dict) and list(content) == ["messages"]:
        content = content["messages"]
    if not isinstance(content, list):
        raise UserError(f"{file} does not hold just a list of messages. {fix}")
    return content


def _read_chat(turns: list[Any], images: list[str], prefill: str | None, options: LoadOptions) -> list[dict[str, Any]]:
    """The messages with every image read and checked. An image may be a pipe, which can be read only once."""
    from llava_trt.prompt.messages import to_conversation
    from llava_trt.vision.decode import decode_image

    max_bytes = options.max_image_bytes
    conversation = to_conversation(turns, images, prefill=prefill, max_image_bytes=max_bytes)
    for file in dict.fromkeys(conversation.images):
        decode_image(file, max_bytes, options.max_image_pixels)
    return [
        {
            "role": message.role,
            "content": [part if isinstance(part, str) else {"type": "image", "image": part} for part in message.parts],
        }
        for message in conversation.messages
    ]


def _with_defaults(changes: dict[str, Any], configured: "Sampling") -> dict[str, Any]:
    settings = configured.override(**changes)
    if settings.temperature == 0 and (idle := [name for name in ("top_k", "top_p", "min_p") if name in changes]):
        flag = flag_for(idle[0])
        logger.warning("%s changes nothing in greedy decoding. Give a --temperature above 0 to sample.", flag)
    if settings.max_new_tokens is None and settings.max_length is None:
        return {**changes, "max_new_tokens": max(DEFAULT_MAX_NEW_TOKENS, settings.min_new_tokens)}
    return changes


def _print_as_it_comes(stream: "ReplyStream", to_the_end: bool) -> "Reply | None":
    """None if the reader has seen enough, as `head` does."""
    pieces = []
    try:
        for piece in stream:
            pieces.append(piece)
            say_reply(piece.text)
            if stdout_reader_left() and not to_the_end:
                return None
    finally:
        if pieces:
            say()
    return stream.join(pieces)


def _save_logits(path: Path, reply: "Reply") -> None:
    from llava_trt.language.injection import save_tensors

    logits = {"raw_logits": reply.raw_logits, "processed_logits": reply.processed_logits}
    if reply.processed_logits is None:
        logger.warning("This back end does not give processed logits, so %s holds the raw ones only.", path)
    save_tensors(path, {name: values for name, values in logits.items() if values is not None})
