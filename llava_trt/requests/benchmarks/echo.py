"""A reply that was saved with its prompt, as decoding all of `generate`'s output leaves it."""

import re
from collections.abc import Mapping

_TOKEN = r"(?:</?s>|<bos>|<\|\w+\|>|<start_of_turn>)"
_USER_TURN = re.compile(
    r"\b(?:USER|User|Human):|\[INST\]|<\|user\|>|(?:^|<\|im_start\|>|<start_of_turn>)(?:user|system)(?: ?\n|  )"
    r"|<\|start_header_id\|>(?:user|system)|^A chat between a curious",
    re.MULTILINE,
)
_REPLY_TURN = re.compile(
    r"\b(?:ASSISTANT|Assistant):|\[/INST\]|<\|assistant\|>|assistant<\|end_header_id\|>|assistant\n"
    r"|(?:^|<start_of_turn>)model\n",
    re.MULTILINE,
)
_OPENING = re.compile(rf"(?:\s|{_TOKEN})*+")
# With no chat template, the reply follows the prompt's last line.
_INSTRUCTION = re.compile(
    r"Answer with the option's letter from the given choices directly\.|Answer with (?:a|the) letter\."
    r"|Please select the correct answer from the options above\.|请直接回答选项字母。"
)


def without_prompt(text: str, options: Mapping[str, str]) -> str:
    """The model's own words. They are empty if the text holds several turns and none is known to be this question's."""
    opening, user = _OPENING.match(text), _USER_TURN.search(text)
    if user and opening and user.start() > opening.end():
        return text  # The model answered, and went on to make up the next turn.
    parts = _REPLY_TURN.split(text)
    if len(parts) == 1:
        parts = _INSTRUCTION.split(text)
    asking = [at for at, part in enumerate(parts[:-1]) if _lists(part, options)]
    if len(asking) != 1 and not (user and len(parts) == 2):
        return "" if user and len(parts) > 2 else text
    return _USER_TURN.split(parts[asking[0] + 1 if asking else 1], maxsplit=1)[0]


def _lists(text: str, options: Mapping[str, str]) -> bool:
    labelled = (rf"\b{letter}[.:)] ?{re.escape(option)}" for letter, option in options.items() if option)
    found = [re.search(pattern, text) for pattern in labelled]
    return len(found) > 1 and all(found)
