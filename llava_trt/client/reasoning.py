"""A server's reasoning parser cuts a reply in two, and drops the marks and the spaces around the parts."""

import re

MARK = re.compile(r"</?(?:\w+:)?think>|\[/?THINK\]|◁/?think▷|<\|(?:START|END)_THINKING\|>|<\|channel>|<channel\|>")
# The words name channels in Gemma's and gpt-oss's replies. They are left when special tokens are skipped.
_DROPPED = rf"(?:\s|{MARK.pattern}|thought\n|analysis|assistantfinal)*"
_END = "</think>"


def rejoined(reasoning: str, content: str, like: str) -> str:
    """The whole reply, with what was dropped taken from `like`. It equals `like` if the parts are those of `like`."""
    reasoning, content = reasoning.strip(), content.strip()
    text = _dropped_before(reasoning, like) + reasoning
    if not like.startswith(text):
        return text + _END + content if content else text
    text += _dropped_before(content, like.removeprefix(text))
    if content and "think>" in like and _END not in text and not like.startswith(text + content):
        text += _END  # This reply ends its reasoning where `like` goes on.
    text += content
    return like if like.rstrip() == text else text


def _dropped_before(part: str, text: str) -> str:
    found = re.match(f"{_DROPPED}(?={re.escape(part)})", text) or re.match(_DROPPED, text)
    return found[0] if found else ""
