"""Bugs that need certain turns, or certain letters."""

import unicodedata
from functools import partial

from eval.planted.bugs import after, each_turn
from eval.planted.engine import Engine, Job, Messages
from eval.planted.triggered.client import QUESTION, ask, turn, user
from eval.planted.triggered.family import Family
from tests.support import tiny

FAMILY = Family("conversation")
_EXCHANGE = [turn("user", "describe a cat"), turn("assistant", "a cat")]


@FAMILY.bug(
    "earlier pictures move to the last user turn",
    "Blaizzy/mlx-vlm/issues/2211",
    "prompt",
    partial(ask, messages=[*user(tiny.picture(), QUESTION), turn("assistant", "a cat"), *user("describe the cat")]),
)
def _pictures_in_last_turn(engine: Engine) -> None:
    def move(turns: Messages) -> Messages:
        last = max((index for index, each in enumerate(turns) if each["role"] == "user"), default=0)
        moved = [part for each in turns[:last] for part in each["content"] if part["type"] == "image"]
        for each in turns[:last]:
            each["content"] = [part for part in each["content"] if part["type"] != "image"]
        turns[last]["content"] = moved + turns[last]["content"]
        return turns

    after(engine, "arrange", move)


@FAMILY.bug(
    "pictures move to the front of their turn",
    "openvinotoolkit/model_server/pull/4274",
    "prompt",
    partial(ask, messages=user(QUESTION, tiny.picture())),
)
def _pictures_first(engine: Engine) -> None:
    each_turn(engine, lambda parts: sorted(parts, key=lambda part: part["type"] != "image"))


@FAMILY.bug(
    "later system turns dropped",
    "raullenchai/Rapid-MLX/issues/1765",
    "prompt",
    partial(ask, messages=[*_EXCHANGE, turn("system", "answer A"), *user("what is a dog")]),
)
def _later_system_turns(engine: Engine) -> None:
    after(engine, "arrange", lambda turns: [turns[0], *(each for each in turns[1:] if each["role"] != "system")])


@FAMILY.bug(
    "turns of one role merged",
    "ollama/ollama/issues/10273",
    "prompt",
    partial(ask, messages=user("describe a cat") + user("what is a dog")),
)
def _merged_turns(engine: Engine) -> None:
    def merge(turns: Messages) -> Messages:
        merged = turns[:1]
        for each in turns[1:]:
            before, parts = merged[-1]["content"], each["content"]
            if each["role"] != merged[-1]["role"]:
                merged.append(each)
            elif before and parts and before[-1]["type"] == parts[0]["type"] == "text":
                before[-1:] = [{"type": "text", "text": f"{before[-1]['text']}\n\n{parts[0]['text']}"}, *parts[1:]]
            else:
                before.extend(parts)
        return merged

    after(engine, "arrange", merge)


@FAMILY.bug(
    "a started reply is echoed",
    "vllm-project/vllm/issues/10111",
    "detokenize",
    partial(ask, messages=_EXCHANGE, continue_final_message=True, add_generation_prompt=False),
)
def _echo(engine: Engine) -> None:
    def start(job: Job) -> str:
        content = job.messages[-1]["content"] if job.continuing else ""
        return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)

    right = engine.outgoing
    engine.outgoing = lambda job: start(job) + right(job)


@FAMILY.bug(
    "rarer accented letters dropped",
    "ggml-org/llama.cpp/issues/5496",
    "prompt",
    partial(ask, messages=user("what is Tōkyō, and what is lǜ")),
)
def _accents(engine: Engine) -> None:
    def is_rare(letter: str) -> bool:
        base, *accents = unicodedata.normalize("NFD", letter)
        return letter > "ÿ" and base.isascii() and bool(accents)

    after(engine, "render", lambda text: "".join(letter for letter in text if not is_rare(letter)))
