"""The prompts with which scores are published, by name."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from llava_trt.errors import UserError
from llava_trt.prompt.conversation import Conversation, Message
from llava_trt.requests.benchmarks.rows import CHINESE
from llava_trt.requests.files import catalogue
from llava_trt.requests.questions import Row
from llava_trt.vision.pixels import ImageFile

_VICUNA = (
    "A chat between a curious {0} and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the {0}'s questions. USER: "
)
_ANSWER_DIRECTLY = "Answer with the option's letter from the given choices directly."


def _options(row: Row) -> str:
    return "\n".join(f"{letter}. {text}" for letter, text in row.options.items())


def _hint(row: Row, form: str) -> str:
    return form.format(row.hint) if row.hint else ""


def _llava(row: Row, chinese: bool | None = None) -> str:
    instruction = "请直接回答选项字母。" if (row.chinese if chinese is None else chinese) else _ANSWER_DIRECTLY
    return _hint(row, "{}\n") + f"{row.question}\n{_options(row)}\n{instruction}"


def _vlmevalkit_llava(row: Row) -> str:
    return _llava(row, chinese=bool(CHINESE.search(row.hint + row.question + _options(row))))


def _vlmevalkit(row: Row) -> str:
    instruction = "Please select the correct answer from the options above. \n"
    return _hint(row, "Hint: {}\n") + f"Question: {row.question}\nOptions:\n{_options(row)}\n{instruction}"


def _smolvlm(row: Row) -> str:
    return (
        f"Question: {row.question}\n" + _hint(row, "Hint: {}\n") + f"Choices:\n{_options(row)}\nAnswer with a letter."
    )


def _smolvlm_general(row: Row) -> str:
    return _hint(row, "Hint: {}\n") + f"Question: {row.question}\nChoices:\n{_options(row)}\nAnswer with the letter."


def _lmms_eval(row: Row) -> str:
    instruction = "请直接使用所提供的选项字母作为答案回答。" if row.chinese else _ANSWER_DIRECTLY
    return _hint(row, "{} ") + f"{row.question} There are several options:\n{_options(row)}\n\n{instruction}"


@dataclass(frozen=True)
class Frame:
    """The text of a prompt that bypasses the chat template."""

    opening: str
    before_image: str
    after_image: str
    closing: str


@dataclass(frozen=True)
class PromptStyle:
    body: Callable[[Row], str]
    frame: Frame | None = None
    reply_start: str = ""


PROMPT_STYLES = {
    "llava": PromptStyle(_llava, Frame(_VICUNA.format("user"), "", "\n", " ASSISTANT:")),
    "llava-chat": PromptStyle(_llava),
    "smolvlm": PromptStyle(_smolvlm, reply_start="Answer:"),
    "smolvlm-general": PromptStyle(_smolvlm_general, reply_start="Answer:"),
    "vlmevalkit": PromptStyle(_vlmevalkit),
    "vlmevalkit-llava": PromptStyle(_vlmevalkit_llava, Frame(_VICUNA.format("human"), " ", " ", " ASSISTANT: ")),
    "lmms-eval": PromptStyle(_lmms_eval),
}


def get_style(name: str) -> PromptStyle:
    if name not in PROMPT_STYLES:
        raise UserError(f"Unknown prompt style {name!r}. Choose from: {', '.join(PROMPT_STYLES)}.")
    return PROMPT_STYLES[name]


def to_conversation(row: Row, style_name: str) -> Conversation:
    """The row as a prompt. This reads its images."""
    style = get_style(style_name)
    images = [image.load() for image in row.images]
    if frame := style.frame:
        parts: list[str | ImageFile] = [frame.opening]
        for image in images:
            parts += [frame.before_image, image, frame.after_image]
        parts += [style.body(row), frame.closing]
        return Conversation((Message("user", tuple(part for part in parts if part)),), raw=True)
    question = Message("user", (*images, style.body(row)))
    if style.reply_start:
        return Conversation((question, Message("assistant", (style.reply_start,))), continue_final=True)
    return Conversation((question,))


def default_style(own: str, data: str) -> str:
    """SmolVLM's scores outside MMBench are published with another wording."""
    benchmark = None if Path(data).is_file() else catalogue.find(data)
    general = own == "smolvlm" and benchmark and not benchmark.circular
    return "smolvlm-general" if general else own
