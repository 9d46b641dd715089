"""What is explored. Each condition changes one thing in a request that agrees."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from llava_trt.diagnosis.explore import pictures, rules, sampling_rules
from llava_trt.diagnosis.explore.pictures import Form
from llava_trt.diagnosis.explore.requests import Filler, Picture, Request, asking, talking
from llava_trt.diagnosis.explore.rules import Reply, Rule
from llava_trt.diagnosis.measurements import Family
from llava_trt.diagnosis.stages import IMAGE_STAGES, LANGUAGE_STAGES, Span

TEXT: str = "a short text"
PICTURE: str = "one picture"
"""The bases. Where one of them parts from the reference, the reference cannot judge what is built on it."""
REPEATED, REPEATED_PICTURE, GREEDY = "a repeated request", "a repeated picture", "temperature 0"
_TURNS, _TALL, _TWO, _STARTED = "several turns", "a tall picture", "two pictures", "a started reply"
_BATCH, _STREAM, _STOP, _HEAT = "a mixed batch", "a stream", "a stop string", "temperature 0.5"

CHUNK, LONG = 512, 2200
"""Prefill chunks and cache blocks end at multiples of the first, and windows and default contexts below the second."""
_ASK, _TELL = "What do you see?", "Write a long story about the town and the people in the town."
_SCRIPTS = "Tōkyō, lǜ chá, Ελλάδα, мир, 这是一只鹦鹉, مرحبا, 🦜"


@dataclass(frozen=True)
class Condition:
    name: str
    """It follows "with"."""
    family: Family
    stages: Span
    """Where a fault may lie, the likeliest first."""
    request: Request
    parents: tuple[str, ...] = ()
    """If one of these differs, this one would show the same fault again."""
    replayed: bool = False
    """The reference judges the reply."""
    rule: Rule | None = None
    twin: Callable[[Request], Request] | None = None
    spare: bool = False
    """The rule and its twin are needed only where the reference cannot judge."""
    then: Callable[[Request, Reply], Request | None] | None = None
    """Completes the request from its twin's reply."""
    tolerated: Callable[[Request], Request] | None = None
    """A request that differs from the twin by as much as this one may."""
    cancelled: Literal["at once", "in its reply"] | None = None
    """When the same request is given up, just before."""
    beside: tuple[Request, ...] = ()
    """The first is sent just before it, and any other just after."""
    aim: tuple[Literal["end", "picture"], int] | None = None
    """The filler is sized to bring the prompt's end, or the middle of its picture, to this token."""
    fills: bool = False
    """A reply that ends early shows nothing."""
    fix: str = ""
    """Where the stage's usual advice would not fit."""


def conditions(limit: int | None, sweep: bool) -> list[Condition]:
    """`limit` is the most tokens that the engine holds."""
    text = Condition(TEXT, "conversation", (*LANGUAGE_STAGES, "prompt", "splice", "sampling"), asking(_ASK), (), True)
    return [text, *_lengths(limit, sweep), *_pictures(sweep), *_conversations(), *_states(), *_replies(), *_samplers()]


def _itself(request: Request) -> Request:
    return request


def _other_last_picture(request: Request) -> Request:
    places = [at for at, part in enumerate(request.parts) if isinstance(part, Picture)]
    return request.changing(
        lambda at, part: part._replace(seed=7) if isinstance(part, Picture) and at == places[-1] else part
    )


def _pictures(sweep: bool) -> Iterator[Condition]:
    def in_form(form: Form) -> Callable[[Request], Request]:
        return partial(Request.with_pictures, form=form)

    def file(name: str, form: Form, twin: Form = "plain", picture: Picture = Picture(), **more: Any) -> Condition:  # noqa: B008
        request, parents = asking(picture._replace(form=form), _ASK), (REPEATED_PICTURE,)
        return Condition(name, "picture", ("image",), request, parents, rule=rules.same, twin=in_form(twin), **more)

    def seen(name: str, stages: Span, *shown: Picture, parents: tuple[str, ...] = ()) -> Condition:
        spare: dict[str, Any] = {"rule": rules.differs, "twin": _other_last_picture, "spare": True}
        return Condition(name, "picture", stages, asking(*shown, _ASK), parents, True, **spare)

    def after(name: str, form: Form, earlier: Form, *parents: str) -> Condition:
        request, stages = asking(Picture(form), _ASK), ("batching", "image")
        return Condition(name, "picture", stages, request, parents, rule=rules.differs, twin=in_form(earlier))  # type: ignore[arg-type]

    shape: Span = ("preprocess", "image", "prompt", "vision", "projector", "splice")
    several: Span = ("splice", "prompt", *IMAGE_STAGES, "batching")
    other = "another picture under the same text"
    yield Condition(
        PICTURE, "picture", (*shape, *LANGUAGE_STAGES, "batching"), asking(Picture(), _ASK), (TEXT,), replayed=True
    )
    yield replace(seen(other, ("batching", *shape), Picture()), family="state", replayed=False, spare=False)
    yield file(
        "a JPEG file",
        "JPEG",
        "decoded JPEG",
        Picture(size=(80, 20)),
        tolerated=in_form("dithered JPEG"),
        fix=pictures.JPEG_FIX,
    )
    yield file("an EXIF rotation", "EXIF", fix="Apply a picture's EXIF rotation when it is read, or before it is sent.")
    yield file("transparency", "alpha", "on white")
    yield file(
        "a PNG file's transparent colour",
        "key colour",
        "key colour as alpha",
        fix="Convert a picture with a tRNS chunk to RGBA before it is flattened.",
    )
    yield file("a grey picture", "grey", "grey as RGB")
    yield file("a palette", "palette")
    yield seen("a square picture", shape, Picture(size=(96, 96)), parents=(other,))
    yield seen(_TALL, shape, Picture(size=(64, 256)), parents=(other,))
    yield seen("a large picture", shape, Picture(size=(2100, 520)), parents=(other,))
    yield seen(_TWO, several, Picture(), Picture(seed=1), parents=(other,))
    yield after("a file that starts like an earlier one", "stored and touched", "stored", other)
    yield after("an earlier picture's pixels in another shape", "reshaped", "plain", other)
    yield seen("the same picture twice", several, Picture(), Picture(), parents=(_TWO,))
    if sweep:
        yield file("a WebP file", "WebP")
        yield seen("three pictures", several, Picture(), Picture(size=(90, 200)), Picture(seed=1), parents=(_TWO,))
        for size in (9, 7), (225, 224), (337, 336), (385, 384), (513, 512), (1025, 768), (3000, 40):
            yield seen(f"a picture of {size[0]} by {size[1]}", shape, Picture(size=size), parents=(other,))


def _conversations() -> Iterator[Condition]:
    def said(name: str, request: Request, *parents: str, **more: Any) -> Condition:
        stages: Span = ("prompt", "splice") if request.has_pictures else ("prompt",)
        return Condition(name, "conversation", stages, request, parents, True, **more)

    def plain_letters(request: Request) -> Request:
        return request.changing(lambda _, part: re.sub("[ōǜ]", "", part) if isinstance(part, str) else part)

    system, hello, answer, ask = ("system", "Be brief."), ("user", "Hello."), ("assistant", "Yes?"), ("user", _ASK)
    apart: dict[str, Any] = {"rule": rules.differs, "spare": True}
    yield said("a system turn", talking(system, ask))
    yield said(_TURNS, talking(hello, answer, ask))
    yield said("a picture after its text", asking(_ASK, Picture()))
    yield said("other scripts", asking(f"Translate: {_SCRIPTS}"), twin=plain_letters, **apart)
    yield said("whitespace", asking(f"Look  here:\n\n\t- one\r\n{_ASK}"))
    started = said(_STARTED, talking(ask, ("assistant", "Let me think. I see")), rule=rules.goes_on)
    yield replace(started, stages=("prompt", "detokenize"))
    earlier = talking(("user", Picture(), "Hello."), answer, ask)
    yield said("a picture in an earlier turn", earlier, _TURNS, twin=Request.fronted, **apart)
    yield said("a later system turn", talking(hello, answer, system, ask), _TURNS, "a system turn")
    yield said("two user turns in a row", talking(hello, ask), _TURNS)


def _with_own_words(request: Request, reply: Reply) -> Request | None:
    """Only whole words are sure to be read as the tokens that they were written as."""
    pieces = [rules.piece(step) for step in reply.steps[:-1]]
    whole = next((at for at, piece in enumerate(pieces) if not re.fullmatch(r" [A-Za-z]+|[.,]", piece)), len(pieces))
    if not (whole and request.started and rules.is_complete(reply)):
        return None
    start = f"{request.parts[-1]}{''.join(pieces[:whole])}"
    return replace(request.with_part(len(request.parts) - 1, start), max_tokens=len(reply.steps) - whole)


def _lengths(limit: int | None, sweep: bool) -> Iterator[Condition]:
    def shorter(request: Request) -> Request:
        return request.changing(lambda _, part: Filler(part.characters * 3 // 4) if isinstance(part, Filler) else part)

    edges = [2**power for power in range(6, (limit or LONG).bit_length())] if sweep else [CHUNK]
    longest = (limit or LONG) - 24 if sweep else min(LONG, (limit or 2 * LONG) - 24)
    parents: tuple[str, ...] = (TEXT,)
    for length in sorted({min(edge + edge // 6, longest) for edge in edges} | {longest}):
        name, stages = f"a prompt of {length:,} tokens", ("prefill", "language", "decode", "prompt")
        spare: dict[str, Any] = {"rule": rules.grows, "twin": shorter, "spare": True, "aim": ("end", length)}
        spare["fix"] = "Compare the engine's context length, window and position table with config.json."
        yield Condition(name, "length", stages, asking(Filler(0), _ASK), parents, True, **spare)  # type: ignore[arg-type]
        parents = (name,)
    decoding: Span = ("decode", "language", "sampling")
    yield Condition("a long reply", "length", decoding, asking(_TELL, tokens=48), (TEXT,), True)
    story = talking(("user", _TELL), ("assistant", "Once upon a time there was"), tokens=10)
    yield Condition(
        "a reply and its continuation",
        "length",
        ("decode", "prefill", "language"),
        story,
        (_STARTED, REPEATED),
        rule=rules.continues,
        twin=_itself,
        then=_with_own_words,
    )
    for edge in (edge for edge in edges if edge + 24 < (limit or LONG)):
        request = talking(("user", Filler(0), "Hello."), ("assistant", "Yes?"), ("user", Picture(), _ASK))
        name, splicing = f"a picture across token {edge:,}", ("splice", "prefill", "language", "prompt")
        yield Condition(name, "length", splicing, request, (_TURNS,), True, aim=("picture", edge))  # type: ignore[arg-type]
        name, request = f"a reply across token {edge:,}", asking(Filler(0), _TELL, tokens=12)
        yield Condition(name, "length", decoding, request, ("a long reply",), True, aim=("end", edge - 4), fills=True)


def _states() -> Iterator[Condition]:
    def again(name: str, request: Request, *parents: str, **more: Any) -> Condition:
        return Condition(name, "state", ("batching",), request, parents, rule=rules.same, twin=_itself, **more)

    # Long enough to fill some blocks of a cache.
    text, longer = asking(Filler(160), _TELL, tokens=6), asking(Filler(480), _TELL, tokens=24)
    yield again(REPEATED, text)
    yield again(REPEATED_PICTURE, asking(Picture(), _ASK), REPEATED)
    yield again(_BATCH, text, REPEATED, beside=(longer, asking(_TELL, tokens=8)), replayed=True)
    for moment in ("at once", "in its reply"):
        yield again(f"a request that was cancelled {moment}", text, REPEATED, cancelled=moment, replayed=True)
    hot = asking(_TELL, tokens=24, temperature=2)
    yield Condition(
        "other settings in the same batch",
        "state",
        ("batching", "sampling"),
        asking(_TELL, tokens=12, temperature=0),
        (_BATCH, GREEDY),
        rule=sampling_rules.chooses,
        twin=_unsampled,
        beside=(hot, hot),
    )


def _with_stop(request: Request, reply: Reply, inside: bool = False) -> Request | None:
    """A stop string over several tokens, or one that starts `inside` a token. A decoy starts to match, and does not."""
    text, ends, done = reply.text, set[int](), 0
    for piece in map(rules.piece, reply.steps):
        if piece and (at := text.find(piece, done)) >= 0:
            ends |= {at, done := at + len(piece)}
    ends = ends or {word.start() for word in re.finditer(r"\W", text)}

    def stop_at(at: int) -> str:
        return re.split("[\ufffd\0]", text[at : at + 8])[0]

    def will_do(at: int) -> bool:
        if not (stop := stop_at(at)).strip() or text.index(stop) != at:
            return False
        if inside:
            return at not in ends and not text[at - 1].isspace()
        return any(text[at:end].strip() for end in ends if at < end < at + len(stop))

    start = next(filter(will_do, range(3, len(text))), None)
    return None if start is None else request.setting(stop=[stop_at(start), f"{stop_at(start - 2)[:2]}§§"])


def _replies() -> Iterator[Condition]:
    def whole(request: Request) -> Request:
        return request.setting(stream=None)

    def longer(request: Request) -> Request:
        return replace(request, max_tokens=request.max_tokens + 4)

    def reply(name: str, stages: Span, request: Request, rule: Rule, *parents: str, **more: Any) -> Condition:
        more = {"twin": whole} | more
        return Condition(name, "reply", stages, request, (REPEATED, *parents), rule=rule, **more)

    ending: Span = ("detokenize", "sampling")
    story, copy = asking(_TELL, tokens=24), asking(f"Repeat this: {_SCRIPTS}", tokens=32, stream=True)
    yield reply("a token limit", ending[::-1], asking(_TELL, tokens=2), rules.keeps_limit, twin=longer)
    yield reply(_STREAM, ("detokenize",), copy, rules.same_text)
    yield reply(_STOP, ending, story, rules.stops, then=_with_stop)
    streamed = story.setting(stream=True)
    yield reply(f"{_STOP} in a stream", ("detokenize",), streamed, rules.stops, _STOP, _STREAM, then=_with_stop)
    name, inside = "a stream's stop string that starts inside a token", partial(_with_stop, inside=True)
    yield reply(name, ("detokenize",), streamed, rules.stops, f"{_STOP} in a stream", then=inside)


def _unsampled(request: Request) -> Request:
    """It shows the raw odds. A penalty changes them only later in a reply."""
    penalised = any("penalty" in name for name in request.settings)
    return replace(request, settings={"temperature": 0}, max_tokens=request.max_tokens if penalised else 1)


def _samplers() -> Iterator[Condition]:
    def sampled(
        name: str, rule: Rule, *parents: str, tokens: int = 32, twin: Any = _unsampled, **more: Any
    ) -> Condition:
        request = asking(Filler(120), _TELL, tokens=tokens, **{"temperature": 0} | more)
        fix = "Have the engine apply this setting as transformers does, or refuse it. Until then, do not rely on it."
        return Condition(name, "reply", ("sampling",), request, (REPEATED, *parents), rule=rule, twin=twin, fix=fix)

    def next_seed(request: Request) -> Request:
        return request.setting(seed=request.settings["seed"] + 1) if "seed" in request.settings else request

    chooses, samples = sampling_rules.chooses, sampling_rules.samples
    yield sampled(GREEDY, chooses, tokens=12)
    hot = "a temperature above 0"
    yield sampled(
        hot, sampling_rules.heats, tokens=14, twin=partial(Request.setting, temperature=0), temperature=1.2, seed=1
    )
    yield sampled(_HEAT, samples, GREEDY, hot, tokens=48, temperature=0.5, seed=1)
    yield sampled("top_k", samples, _HEAT, tokens=16, temperature=1, top_k=2, seed=1)
    yield sampled("top_p", samples, _HEAT, tokens=24, temperature=1, top_p=0.2, seed=1)
    yield sampled("min_p", samples, _HEAT, tokens=16, temperature=1, min_p=0.5, seed=1)
    yield sampled("both top_p and a temperature", samples, "top_p", temperature=0.5, top_p=0.5, seed=1)
    yield sampled("presence_penalty", chooses, GREEDY, tokens=24, presence_penalty=1.5)
    yield sampled("frequency_penalty", chooses, GREEDY, tokens=24, frequency_penalty=1)
    yield sampled("repetition_penalty", sampling_rules.penalises, GREEDY, tokens=24, repetition_penalty=2)
    yield sampled("the same seed", rules.same_text, _HEAT, tokens=6, twin=_itself, temperature=1, seed=1)
    yield sampled("another seed", rules.varies, _HEAT, tokens=14, twin=next_seed, temperature=1, seed=1)
    yield sampled("no seed", rules.varies, "another seed", tokens=14, twin=_itself, temperature=1)
