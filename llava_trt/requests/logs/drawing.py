"""How a logged request asked for its tokens to be drawn."""

import re
from typing import Any, NamedTuple

from llava_trt.errors import UserError
from llava_trt.language.sampling import Sampling
from llava_trt.requests.logs.fields import Fields, plain
from llava_trt.requests.logs.settings import read_settings, set_aside, ungrouped
from llava_trt.requests.logs.unaskable import Unaskable

_SAME_NAME = (
    *("temperature", "top_k", "top_p", "min_p", "seed", "logit_bias", "min_new_tokens", "no_repeat_ngram_size"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
# By their names with no underscores, which is what becomes of camel case.
_OURS = {name.replace("_", ""): name for name in _SAME_NAME} | {"temp": "temperature", "mintokens": "min_new_tokens"}
# These change the prompt or the odds in a way that differs from one engine to the next.
_NOT_REPLAYED = re.compile(
    r"tools|functions|(response_?)?format|grammar|json_schema|regex|guided_\w+|structured_outputs|chat_template\w*"
    r"|documents|previous_response_id|best_of|use_beam_search|num_beams|mirostat|typical_p|tfs_z|top_a|top_n_sigma"
    r"|dry_multiplier|xtc_probability|dynatemp_range|repeat_penalty|bad_words|allowed_token_ids|stop_token_ids"
    r"|ignore_eos|echo|raw|template|add_generation_prompt|add_special_tokens|truncate_prompt_tokens"
    r"|mm_processor_kwargs|(enable_)?think(ing)?|reasoning(_effort)?|lora\w*"
)
_OFF_AT_ONE = ("typical_p", "tfs_z", "num_beams")
_ON_BY_DEFAULT = ("add_generation_prompt", "think", "enable_thinking")


class Drawing(NamedTuple):
    settings: dict[str, Any]
    """The fields of `Sampling` that the request gives."""
    unknown: list[str]
    """Its other fields, which are taken to change nothing."""


def read_drawing(fields: Fields) -> Drawing:
    """Raises `Unaskable`."""
    given, settings, unknown = dict(ungrouped(fields)), dict[str, Any](), []
    named = read_settings(fields)
    # A request's own field wins over a gateway's copy.
    for name in sorted(given, key=lambda name: "." not in name):
        key, value = name.rpartition(".")[2], plain(given[name])
        if ours := _OURS.get(key.replace("_", "")):
            settings[ours] = given[name] if ours == "seed" else value
        elif _NOT_REPLAYED.fullmatch(key):
            if set_aside({key: value}) and _is_on(key, value):
                raise Unaskable(f"the setting {key}, which cannot be replayed")
        elif name in named.set_aside and key != "do_sample" and not key.endswith(("_ids", "probs", "_reason")):
            unknown.append(name)
    if any(name.endswith("do_sample") and plain(value) is False for name, value in given.items()):
        settings["temperature"] = 0
    if settings.get("top_k") == -1:
        settings["top_k"] = 0
    if plain(settings.get("seed")) == -1:
        del settings["seed"]
    try:
        checked = Sampling().override(**settings, stop=named.stop)
    except UserError as error:
        raise Unaskable("a sampling setting that is out of range", str(error)) from None
    return Drawing({name: getattr(checked, name) for name in (*settings, "stop")}, unknown)


def _is_on(key: str, value: Any) -> bool:
    return key in _ON_BY_DEFAULT or (value != 1 if key in _OFF_AT_ONE else bool(value))
