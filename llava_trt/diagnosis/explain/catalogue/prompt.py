"""Between the messages and the token ids."""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import groupby, pairwise

from llava_trt.diagnosis.explain.catalogue.image import has_images
from llava_trt.diagnosis.explain.changes import Parameters, Scene, entry, grid
from llava_trt.diagnosis.explain.plain import EDGE, END, START, TEXT, Run, Turns
from llava_trt.wording import quoted

_FIX = "Render prompts with the checkpoint's own chat template, and add special tokens once."
_VICUNA = (
    "A chat between a curious {} and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the {}'s questions."
)
_SYSTEM = [
    "You are a helpful assistant.",
    "You are a helpful assistant",
    "You are a helpful AI assistant.",
    _VICUNA.format("user", "user"),
    _VICUNA.format("human", "human"),
    "",
]
_TEMPLATES = {
    # The opening, a turn, and what starts the reply.
    "ChatML": ("", "<|im_start|>{role}\n{text}<|im_end|>\n", "<|im_start|>assistant\n"),
    "Llama 2": ("", "[INST] {text} [/INST]", ""),
    "Llama 3": (
        "",
        "<|start_header_id|>{role}<|end_header_id|>\n\n{text}<|eot_id|>",
        "<|start_header_id|>assistant<|end_header_id|>\n\n",
    ),
    "Gemma": ("", "<start_of_turn>{role}\n{text}<end_of_turn>\n", "<start_of_turn>model\n"),
    "Zephyr": ("", "<|{role}|>\n{text}</s>\n", "<|assistant|>\n"),
    "Vicuna": (_VICUNA.format("user", "user") + " ", "{ROLE}: {text} ", "ASSISTANT:"),
    "LLaVA 1.5": ("", "{ROLE}: {text} ", "ASSISTANT:"),
    "bare text": ("", "{text}", ""),
}
MOST_SPECIALS = 8


def _specials(run: Run, outline: str) -> list[str]:
    """Those that an engine is likely to add or confuse."""
    tokenizer = run.tokenizer
    known = [tokenizer.bos_token, tokenizer.eos_token, *tokenizer.convert_ids_to_tokens(sorted(run.ends))]
    known += [token for token in tokenizer.get_added_vocab() if token in outline]
    known += [tokenizer.pad_token, tokenizer.unk_token]
    return [token for token in dict.fromkeys(known) if token and token != run.placeholder][:MOST_SPECIALS]


def _anchored(left: object, old: object, right: object, new: object, none: object) -> Iterator[Parameters]:
    """One prompt cannot show which neighbour an edit goes with."""
    for before, after in ((left, none), (none, right), (left, right)):
        yield {"left": before, "old": old, "right": after, "new": new}


def _joints(scene: Scene) -> Iterator[Parameters]:
    run, request = scene.run, scene.seen.request
    outline = run.outline(run.arrange(request.turns), request.continuing)[0]
    specials = _specials(run, outline)
    marks = [*specials, *filter(None, [run.placeholder]), TEXT, START, END]
    mark = "|".join(map(re.escape, marks))
    atoms = list(re.finditer(rf"{mark}|(?:(?!{mark})\S)+", outline))
    for first, second in pairwise(atoms):
        left, gap, right = first[0], outline[first.end() : second.start()], second[0]
        if left in marks or right in marks or "\n" in gap or ":" in (left[-1], right[-1]):
            spaces = ["", " ", "\n", "\n\n", gap + " ", " " + gap, gap + "\n", "\n" + gap]
            tokens = [text for token in specials for text in (token + gap, gap + token)]
            for new in dict.fromkeys([*spaces, *tokens]):
                if new != gap:
                    yield from _anchored(left, gap, right, new, "")
    for before, atom, after in zip(atoms, atoms[1:], atoms[2:], strict=False):
        word, left, right = atom[0], outline[before.start() : atom.start()], outline[atom.end() : after.end()]
        if word in specials or word.endswith(":"):
            others = specials if word in specials else [word.upper(), word.lower(), word.capitalize(), word[:-1]]
            for new in dict.fromkeys(["", *others]):
                if new != word:
                    yield from ({"left": a, "old": word, "right": b, "new": new} for a, b in (("", ""), (left, right)))
            if space := right[: len(right) - len(after[0])]:
                yield {"left": "", "old": word + space, "right": "", "new": ""}


def _edit_in_words(left: str, old: str, right: str, new: str) -> str:
    def place(word: str, anchor: str) -> str:
        named = {TEXT: f"{word} the user's text", START: "at the start", END: "at the end"}
        return named.get(anchor.strip(), f"{word} {quoted(anchor.strip())}") if anchor else ""

    def spelt(text: str) -> str:
        """Spaces between quotes are hard to see, and harder to count."""
        return quoted(text) if text.strip(" ") else "a space" if text == " " else f"{len(text)} spaces"

    if old and new.startswith(old):
        old, new = "", new.removeprefix(old)
    elif old and new.endswith(old):
        old, new = "", new.removesuffix(old)
    action = f"replaces {spelt(old)} with {spelt(new)}" if old and new else f"drops {spelt(old)}"
    where = ", ".join(filter(None, [place("after", left), place("before", right)])) or "in the template"
    return f"{action if old else f'adds {spelt(new)}'} {where}"


@entry("prompt-tokens", "prompt", "words", _edit_in_words, _FIX, _joints, stacks=True)
def edit_template(run: Run, left: str, old: str, right: str, new: str) -> None:
    run.after("edit", lambda outline: outline.replace(left + old + right, left + new + right))


def _endings(scene: Scene) -> Iterator[Parameters]:
    """Whatever follows the user's text, cut at each likely place."""
    ending = scene.run.outline([("user", ["x"])], False)[0].rpartition(TEXT)[2]
    for start in {0, *(found.end() for found in re.finditer(r"[>\n]|(?<=\S)(?=\s)", ending[:-2]))}:
        yield {"left": ending[:start], "old": ending[start:-1], "right": END, "new": ""}


entry("prompt-tokens", "prompt", "words", _edit_in_words, _FIX, _endings, stacks=True)(edit_template)


@entry(
    "prompt-tokens",
    "prompt",
    "words",
    lambda pieces: f"spells out {' and '.join(map(quoted, pieces))} as ordinary text",
    "Register the tokenizer's added tokens, and let the tokenizer match them in the prompt.",
    lambda scene: [
        {"pieces": pieces}
        for specials in [_specials(scene.run, scene.run.outline(scene.seen.request.turns, False)[0])]
        for pieces in [tuple(specials), *zip(specials)]
    ],
)
def spell_out(run: Run, pieces: tuple[str, ...]) -> None:
    spelt = {
        run.tokenizer.convert_tokens_to_ids(piece): run.tokenizer.encode(
            piece, add_special_tokens=False, split_special_tokens=True
        )
        for piece in pieces
    }
    run.after("tokens", lambda token_ids: [one for token in token_ids for one in spelt.get(token, [token])])


def _token_joints(scene: Scene) -> Iterator[Parameters]:
    """What the template's text does not hold: the tokenizer's additions, and the marks around an image."""
    run = scene.run
    added = {*run.tokenizer.get_added_vocab().values(), EDGE}

    def pieces(token_ids: list[int]) -> tuple[str, ...]:
        return tuple("" if token == EDGE else run.tokenizer.convert_ids_to_tokens(token) for token in token_ids)

    def squeezed(token_ids: list[int]) -> list[int]:
        runs = groupby([EDGE, *token_ids, EDGE])
        return [one for token, same in runs for one in ([token] if token == run.image_id else same)]

    ours = squeezed(run.prepare(scene.seen.request).token_ids)
    if (shown := scene.seen.shown.get("input_ids")) is not None:
        theirs = squeezed([run.image_id if token < 0 else token for token in shown.tolist()])
        for kind, start, stop, other_start, other_stop in SequenceMatcher(None, ours, theirs, False).get_opcodes():
            old, new = ours[start:stop], theirs[other_start:other_stop]
            if kind != "equal" and max(len(old), len(new)) <= 3 and not {run.image_id, EDGE} & {*old, *new}:
                yield from _anchored(pieces([ours[start - 1]]), pieces(old), pieces([ours[stop]]), pieces(new), ())
        return
    for token in dict.fromkeys(token for token in ours if token in added - {EDGE, run.image_id}):
        yield {"left": (), "old": pieces([token]), "right": (), "new": ()}
    spaces = [run.tokenizer.tokenize(space)[-1:] for space in (" ", "\n", "\n\n")]
    insertions = [tuple(new) for new in ([run.tokenizer.bos_token], [run.tokenizer.eos_token], *spaces) if any(new)]
    if ours[1] in added:
        yield {"left": ("",), "old": pieces(ours[1:2]), "right": (), "new": ()}
    if scene.files and (start := run.tokenizer.bos_token):  # A prompt with a picture often takes another route.
        yield {"left": ("",), "old": (), "right": (), "new": (start,), "pictured": True}
        yield {"left": ("",), "old": (start,), "right": (), "new": (), "pictured": True}
    joints: list[tuple[tuple[str, ...], tuple[str, ...]]] = []
    for at, (left, right) in enumerate(pairwise(ours)):
        if left == EDGE:
            joints.append((("",), ()))
        elif right in added - {EDGE} or left == run.image_id:
            joints.append((pieces([left]), pieces([right])))
        elif right != EDGE and ours[at + 2] in added - {EDGE} and run.tokenizer.decode([right]).isspace():
            joints.append((pieces([left]), pieces(ours[at + 1 : at + 3])))
    for before, after in list(dict.fromkeys(joints))[:MOST_SPECIALS]:
        yield from ({"left": before, "old": (), "right": after, "new": one} for one in insertions)


def _tokens_in_words(
    left: tuple[str, ...], old: tuple[str, ...], right: tuple[str, ...], new: tuple[str, ...], pictured: bool = False
) -> str:
    def text(pieces: tuple[str, ...]) -> str:
        return "".join(pieces).translate(str.maketrans("ĠĊ▁", " \n "))

    edit = _edit_in_words(text(left) or START * len(left), text(old), text(right) or END * len(right), text(new))
    return edit + " of a prompt with a picture" * pictured


@entry("prompt-tokens", "prompt", "words", _tokens_in_words, _FIX, _token_joints, stacks=True, quotes=True)
def edit_tokens(
    run: Run,
    left: tuple[str, ...],
    old: tuple[str, ...],
    right: tuple[str, ...],
    new: tuple[str, ...],
    pictured: bool = False,
) -> None:
    def letters(pieces: tuple[str, ...], edge: str = "") -> str:
        """A character for each token, so that str.replace can do the work."""
        return "".join(chr(run.tokenizer.convert_tokens_to_ids(piece) + 2) if piece else edge for piece in pieces)

    def edited(token_ids: list[int]) -> list[int]:
        text = "\0" + "".join(chr(token + 2) for token in token_ids) + "\1"
        before, after = letters(left, "\0"), letters(right, "\1")
        text = text.replace(before + letters(old) + after, before + letters(new) + after)
        return [ord(letter) - 2 for letter in text[1:-1]]

    run.after(
        "tokens", lambda token_ids: token_ids if pictured and run.image_id not in token_ids else edited(token_ids)
    )


@entry(
    "system-turn",
    "prompt",
    "words",
    lambda text: f"adds the system message {quoted(text, 200)}",
    "Turn off the engine's default system message, or send the same one to both sides.",
    grid(text=_SYSTEM),
)
def add_system_turn(run: Run, text: str) -> None:
    run.after("arrange", lambda turns: turns if turns[0][0] == "system" else [("system", [text]), *turns])


def _openings(scene: Scene) -> Iterator[Parameters]:
    """Whatever comes before the first turn's own heading, cut at each likely place."""
    run = scene.run
    opening = run.outline([("user", ["x"])], False)[0].partition(TEXT)[0].removeprefix(START)
    opening = opening.removeprefix(run.tokenizer.bos_token or "")
    for end in re.finditer(r"[.>]\s+", opening):
        if len(opening[: end.end()].split()) > 3:
            yield {"opening": opening[: end.end()]}


@entry(
    "system-turn",
    "prompt",
    "words",
    lambda opening: f"leaves out the template's system message, {quoted(opening, 200)}",
    _FIX,
    _openings,
)
def drop_system_turn(run: Run, opening: str) -> None:
    run.after("edit", lambda outline: outline.replace(opening, "", 1))


@entry(
    "image-position",
    "prompt",
    "flat",
    "puts a turn's images {place} its text",
    "Keep each image where the message has it. A server that joins a message's parts into one string loses that.",
    grid(has_images, place=["after", "before"], joint=["", "\n", " "]),
)
def move_images(run: Run, place: str, joint: str) -> None:
    def moved(parts: list[str | bytes]) -> list[str | bytes]:
        images, texts = [x for x in parts if isinstance(x, bytes)], [x for x in parts if isinstance(x, str)]
        between = [joint] if joint and images and texts else []
        return [*texts, *between, *images] if place == "after" else [*images, *between, *texts]

    run.each_turn(lambda parts: moved(list(parts)))
    if place == "after" and run.outline([("user", ["x", b""])], False) == run.outline([("user", [b"", "x"])], False):
        # This template puts images first by itself.
        pattern = rf"((?:{re.escape(run.placeholder)}\s*)+){TEXT}"
        run.after("edit", lambda text: re.sub(pattern, lambda found: TEXT + joint + found[1], text))


@entry(
    "other-template",
    "prompt",
    "words",
    lambda name, **_: f"uses the chat template of {name}, and not the checkpoint's",
    "Give the engine the checkpoint's chat template.",
    lambda _: [{"name": name, "form": form, "gap": gap} for name, form in _TEMPLATES.items() for gap in ("\n", "")],
)
def change_template(run: Run, name: str, form: tuple[str, str, str], gap: str) -> None:
    opening, turn, reply = form

    def outline(turns: Turns, continuing: bool) -> tuple[str, list[str]]:
        bodies = ["".join(TEXT if isinstance(x, str) else run.placeholder + gap for x in parts) for _, parts in turns]
        start = bodies.pop() if continuing else ""
        roles = [role for role, _ in turns]
        text = "".join(turn.format(role=a, ROLE=a.upper(), text=b) for a, b in zip(roles, bodies, strict=False))
        texts = [part for _, parts in turns for part in parts if isinstance(part, str)]
        return run.edit(START + opening + text + reply + start + END), texts

    run.set(run, "outline", outline)
