"""Which option a reply chose. A reply that does not say, or says two things, chose none."""

import re
import unicodedata
from collections.abc import Iterator, Mapping

from llava_trt.requests.benchmarks.echo import without_prompt

Options = Mapping[str, str]

_NOT_THE_REPLY = re.compile(r"\A.*</think>|<think>.*\Z|</s>|<\|\w+\|>|<end_of_\w+>|</?answer>", re.DOTALL)
_LATEX_TEXT = re.compile(r"\\(?:text(?:bf|it|rm|sf)?|math(?:bf|it|rm|sf)|boldsymbol|mbox)\s?\{([^{}]{0,200})\}")
# A formula's start is dropped only before a label, so that the C of "\( C = 5 \)" stays a variable.
_LATEX_EDGE = re.compile(r"\\[(\[]\s{0,8}(?=\(?[A-Z](?:[.):]|\s{0,8}\\[)\]]))|\s{0,8}\\[)\]]")
_QUOTES = "\"'“”‘’「」『』《》"
_OPEN = rf"[\s*_`$#>(\[{{<【{_QUOTES}-]{{0,12}}"
_CLOSE = rf"[*_`$)\]}}>】{_QUOTES}]{{0,6}}"
_LETTER = r"(?<![A-Za-z0-9])(?P<letter>[A-Za-z])(?![A-Za-z0-9]|['’][a-z]|[-.][A-Z]\.|[-+/][A-Za-z0-9])"

_BARE = re.compile(rf"{_OPEN}([A-Za-z]){_CLOSE}[\s.。:,!、]*{_CLOSE}")
_LEADING = re.compile(_OPEN + _LETTER)
_ANYWHERE = re.compile(_LETTER)
_STATED = re.compile(
    r"(?i:\banswer(?: to (?:this|the|your) question)?[*_]{0,2}"
    r"(?: (?:is|would be|should be|must be|will be)\b|\s?[:=\"])"
    r"|\b(?:correct|right|best|my|final) (?:option|choice|one|letter)(?: is\b| would be\b|:)"
    r"|\bI(?: would|'d| will|'ll)? (?:choose|pick|select|go with)\b|\\boxed\{"
    r"|答案(?:应该|应当|应)?[是为為选:]|正确的?选项[是为:]|(?:故|应该?|所以|因此|我|^)选择?)"
    rf"[\s:]{{0,4}}{_OPEN}(?i:(?:the )?(?:option|choice|letter) |选项)?{_OPEN}{_LETTER}"
)
_CALLED_OPTION = re.compile(r"(?:(?i:option|choice) |选项|选择?)[:\s*(\[\"]{0,3}$")
_CALLED_RIGHT = re.compile(rf"{_CLOSE}\s?(?:is (?:the )?(?:correct|right|best|answer)\b|选项|项?是?正确)")
_CALLED_WRONG = re.compile(
    rf"{_CLOSE}\s?(?:(?:is|was|seems)(?: not|n't|(?: \w+ly)? (?:wrong|incorrect|false|unlikely|impossible))\b"
    r"|(?:选项|项)?是?(?:不|错))"
)
_LINE_LABEL = re.compile(r"^[ *(-]{0,6}([A-Z])\*{0,2}[.:)、]", re.MULTILINE)
_ANOTHER_LETTER = re.compile(
    rf"{_CLOSE}\s?(?:,? ?(?:or|and)(?: maybe| possibly)?(?: option)? |[,/&、和与或]者?|还是){_OPEN}(?P<letter>[A-Z])"
    r"(?![A-Za-z0-9]| (?!or\b|and\b|are\b)[a-z])"
)
_LABEL_END = re.compile(rf"{_CLOSE}(?:[ \t]*(?:[.。:,;!、)\]】\n]|[-–—] |\(|$))")
_REASON = re.compile(r" (?:because|since|as|is|was|seems|which)\b")
_LINK = re.compile(
    r"(?:\b(?:is|be|are|[Ii]t['’]s|think|say|probably|likely|[Ss]o|[Tt]herefore),?|[是为]):?\s?[*(\[\"“]{0,3}$"
)
_CLAUSE_BREAK = re.compile(r"[,;!?。\n]|\.\s|\bbut\b|而是|但")
_DENIAL = re.compile(
    r"\b(?:not|no|never|neither|nor|cannot|unable|unclear|unsure|whether|if|wrong|incorrect|except|rather than"
    r"|instead of|unlike)\b|n['’]t\b|不是|不选|不像|不属于|不能|不确定|并非|没有|无法|是否|排除|错误",
    re.IGNORECASE,
)
_ARTICLE = re.compile(r"^(?:an?|the) (?=\S)")
_SENTENCE_BREAK = re.compile(r"(?<=[.!?])\s+|[。\n]+")


def extract_choice(reply: str, options: Options) -> str | None:
    """The chosen option's letter, or None. It depends on nothing but its arguments."""
    options = {letter: _plain(option).strip() for letter, option in options.items()}
    text = _NOT_THE_REPLY.sub(" ", without_prompt(_plain(reply), options)).strip()
    bare = _BARE.fullmatch(text)
    if bare and bare[1] in options:
        return bare[1]
    if same := _equal_options(text, options):
        return _only(same)
    if bare:
        return _only({bare[1].upper()} & options.keys())

    labelled = {match["letter"] for match in _letters(_ANYWHERE, text, options) if _has_own_text(match, options)}
    stated = _letters(_STATED, text, options)
    # A reply that copies out the options, or goes through them a line each, has not chosen the first.
    lists = len(labelled) > 1 or len(options.keys() & _LINE_LABEL.findall(text)) > 1
    leading = [] if lists else [m for m in _letters(_LEADING, text, options, True) if _leads(m, options)]
    if chosen := [match for match in stated if _is_label(match, options) and _is_affirmed(match)] + leading:
        return _one_letter(chosen, options)
    if named := [match for match in _letters(_ANYWHERE, text, options) if _names_option(match, options)]:
        return _one_letter([match for match in named if _is_affirmed(match)], options)
    return _only(_mentioned_options(text, options))


def _plain(text: str) -> str:
    """Without full-width forms or LaTeX's fonts, and with one way to mark a formula."""
    text = unicodedata.normalize("NFKC", text)
    return _LATEX_EDGE.sub("$", _LATEX_TEXT.sub(r"\1", _LATEX_TEXT.sub(r"\1", text))) if "\\" in text else text


def _only(letters: set[str]) -> str | None:
    return next(iter(letters)) if len(letters) == 1 else None


def _letters(pattern: re.Pattern[str], text: str, options: Options, at_start: bool = False) -> list[re.Match[str]]:
    matches = [pattern.match(text)] if at_start else pattern.finditer(text)
    return [match for match in matches if match and match["letter"].upper() in options]


def _after(match: re.Match[str], length: int = 80) -> str:
    return match.string[match.end() : match.end() + length]


def _before(match: re.Match[str]) -> str:
    return match.string[max(match.start() - 80, 0) : match.start()]


def _one_letter(matches: list[re.Match[str]], options: Options) -> str | None:
    letters = {match["letter"].upper() for match in matches}
    for match in matches:
        if (other := _ANOTHER_LETTER.match(_after(match))) and other["letter"] in options:
            letters.add(other["letter"])
    return _only(letters)


def _core(text: str) -> str:
    return " ".join(text.split()).strip(f" .。!*`{_QUOTES}")


def _loose(text: str) -> str:
    return _ARTICLE.sub("", _core(text).casefold())


def _equal_options(text: str, options: Options) -> set[str]:
    """Letter case and articles decide only between options that differ in nothing else."""
    for form in (str.strip, _core, _loose):
        wanted = form(text)
        if wanted and (same := {letter for letter, option in options.items() if form(option) == wanted}):
            return same
    return set()


def _has_own_text(match: re.Match[str], options: Options) -> bool:
    """Whether a capital is followed by a mark and its option's text, as in the prompt."""
    option = _core(options.get(match["letter"], "")).casefold()
    rest = _after(match, len(option) + 20)
    mark = _LABEL_END.match(rest)
    return bool(option and mark and _core(rest[mark.end() :]).casefold().startswith(option))


def _is_label(match: re.Match[str], options: Options) -> bool:
    """Whether a letter stands for an option, rather than being the article in "A dog" or the pronoun "I"."""
    letter, rest = match["letter"], _after(match)
    if letter.islower():
        return bool(_LABEL_END.match(rest)) and letter not in options.values() and not re.match(r"\.[a-z]", rest)
    if letter not in "AI" or not re.match(r" +[\w\"“'‘*$£€#]", rest, re.ASCII) or _REASON.match(rest):
        return True
    return bool(_ANOTHER_LETTER.match(rest))


def _leads(match: re.Match[str], options: Options) -> bool:
    rest = _after(match)
    if not _is_label(match, options) or _CALLED_WRONG.match(rest) or re.match(r"\.[A-Z]\b\.", rest):
        return False
    if _LABEL_END.match(rest) or _REASON.match(rest) or _CALLED_RIGHT.match(rest) or _ANOTHER_LETTER.match(rest):
        return True
    # "B dog" and "B The dog is ..." choose; "B cells make ..." and "B队赢了" do not.
    whole_rest = match.string[match.end() :]
    return match["letter"] in _equal_options(whole_rest, options) or bool(re.match(rf"{_CLOSE} +[^a-z\s=+*]", rest))


def _names_option(match: re.Match[str], options: Options) -> bool:
    """Whether a letter in running text is offered as an option, unlike those in "vitamin C" and "at point B"."""
    before, rest, letter = _before(match), _after(match), match["letter"]
    if _CALLED_OPTION.search(before):
        return _is_label(match, options) or letter.isupper()
    if letter.islower():
        return False
    if _has_own_text(match, options) or _CALLED_RIGHT.match(rest):
        return True
    # Where the options are a diagram's labels, "it is B" may mean either.
    if letter in options.values():
        return False
    ends_reply = bool(re.fullmatch(rf"{_CLOSE}[.。!]?", rest))
    in_brackets = bool(re.search(r"(?<![A-Za-z0-9])[(\[【]$", before) and re.match(r"[)\]】]", rest))
    return in_brackets or (ends_reply and bool(_LINK.search(before) or re.search(r"[\n:]\W{0,4}$", before)))


def _is_affirmed(match: re.Match[str]) -> bool:
    clause = _CLAUSE_BREAK.split(_before(match))[-1]
    return not _DENIAL.search(clause) and not _CALLED_WRONG.match(_after(match))


def _mentioned_options(text: str, options: Options) -> set[str]:
    """The options whose texts the reply affirms. In a long reply, a lone mention must open or close it."""
    sentences = [sentence for sentence in _SENTENCE_BREAK.split(text) if sentence.strip()]
    mentioned = set(_mentions(text, options))
    if len(sentences) <= 2 or len(mentioned) != 1:
        return mentioned
    return mentioned & {*_mentions(sentences[0], options), *_mentions(sentences[-1], options)}


def _mentions(text: str, options: Options) -> Iterator[str]:
    by_text: dict[str, list[str]] = {}
    for letter, option in options.items():
        if (loose := _loose(option)) and not re.fullmatch("[a-z]", loose):
            by_text.setdefault(loose, []).append(letter)
    if not by_text:
        return
    # Longest first, so that "red fox" is not also "fox". A number must not be part of a longer one.
    texts = "|".join(re.escape(option) for option in sorted(by_text, key=len, reverse=True))
    start = r"(?:(?<![a-z0-9])(?<!\d[.,/])(?:(?<!-)|(?!\d))|(?=[^\x00-\x7f]))"
    end = r"(?:(?![a-z0-9]|[.,/]\d)|(?<=[^\x00-\x7f]))"
    for match in re.finditer(f"{start}(?:{texts}){end}", re.sub(r"[^\S\n]+", " ", text).casefold()):
        # "No" answers a question only when it stands alone, and not in "there is no way to tell".
        if _is_affirmed(match) and (match[0] not in ("no", "none") or _LABEL_END.match(_after(match))):
            yield from by_text[match[0]]
