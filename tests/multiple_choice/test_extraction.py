import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llava_trt.requests.benchmarks.extraction import extract_choice

ANIMALS = {"A": "cat", "B": "dog", "C": "red fox", "D": "fox"}
LONG = "The picture shows an animal on a lawn. " * 20
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=300)
CHOSEN = {
    "B": [
        *(
            "B",
            " b",
            "(b)",
            "b)",
            '"B"',
            "**B**",
            "Ｂ",
            "（Ｂ）",
            "【B】",
            "B</s>",
            "答案是B。",
            "答案：Ｂ",
            "故选:B．",
            "选B",
        ),
        *("A dog.", "dog", "DOG!", "The answer is a dog", "The answer is A dog", "It is a dog, not a cat."),
        *(f"B. {LONG}", f"B\n{LONG}", f"B because {LONG}", f"{LONG}The answer is B.", f"{LONG}It is a dog."),
        *("B dog", "Answer: b", "**Answer:** B", "\\boxed{B}", "I choose B.", "Option B is correct", "It must be (B)."),
        *("B, a dog", "B. A dog", "B, I think", "I think it is B.", "A is wrong. B is correct.", "b. dog", "It's B"),
        *("A. cat\nB. dog\nC. red fox\nThe answer is B", "<think>The answer is A.</think>B", '{"answer": "B"}'),
        *("Not A. The answer is B.", "I think B.", "我认为是B", "<answer>B</answer>", "B is the answer, not C."),
    ],
    "A": ["A", "A. Solution B", "A: a small pet", "A is correct", "The answer is A because of the whiskers", "A cat"],
    "C": ["red fox", "A red fox is sitting there.", "C - it is red"],
    "D": ["选项D", "fox", "这是一只fox。"],
    None: [
        *("", "E", "E. bird", "A bird.", "A beautiful picture", f"A lawn. {LONG}", "The answer is definitely unclear"),
        *("It is not a cat", "A or B", "A, B", "The answer is A or B.", "答案是A或B", "cat or dog", "catalogue"),
        *("A. cat\nB. dog\nC. red fox\nD. fox", "The answer is not B.", "I don't think the answer is B.", "不是B"),
        *("Vitamin C is healthy", "B cells fight disease", "D.C. is a city", "I cannot tell whether it is a dog."),
        *("The answer is A. No, the answer is B.", "Option A is wrong", "<think>The answer is A", "A/B", "B and C"),
        *("Sorry, I can't help with that.", "(A) or (B)", "C-shaped tail"),
        *("A $5 bill is shown", "A 'bird' is shown", "A seems wrong", "A is clearly unlikely", "A. No\nB. Yes\nC. No"),
    ],
}


@pytest.mark.parametrize("choice", CHOSEN)
def test_replies(choice):
    assert {reply: extract_choice(reply, ANIMALS) for reply in CHOSEN[choice]} == dict.fromkeys(CHOSEN[choice], choice)


@pytest.mark.parametrize(
    ("reply", "options", "choice"),
    [
        ("A", ["B", "A"], "A"),
        ("A. B", ["B", "A"], "A"),
        ("H", ["G", "H"], "B"),
        ("a", ["c", "a"], "B"),
        ("The stage shown is A.", ["D", "A"], None),
        ("B队和C队。", ["B队和C队。", "A队和D队。"], "A"),
        ("A man on a horse", ["A dog", "A man on a horse."], "B"),
        ("same", ["same", "same"], None),
        ("aa", ["Aa", "aa"], "B"),
        ("None", ["One", "None"], "B"),
        ("There are 15 or 1.5 or -5.", ["1", "5"], None),
        ("There are 5.", ["1", "5"], "B"),
        ("There is no way to tell", ["Yes", "No"], None),
        ("No, it is closed.", ["Yes", "No"], "B"),
        ("I see a map", list("123456789"), None),
        ("The answer is I.", list("123456789"), "I"),
    ],
)
def test_awkward_options(reply, options, choice):
    assert extract_choice(reply, dict(zip("ABCDEFGHI", options, strict=False))) == choice


ASKED = "What is it?\nA. cat\nB. dog\nC. red fox\nD. fox\nAnswer with the letter."


@pytest.mark.parametrize(
    ("reply", "choice"),
    [
        (f"USER: \n{ASKED} ASSISTANT: B", "B"),
        (f"<s>[INST] <image>\n{ASKED} [/INST] a dog</s>", "B"),
        (f"system\nBe brief.\nuser\n{ASKED}\nassistant\nB", "B"),
        (f"<|im_start|>user\n{ASKED}<|im_end|>\n<|im_start|>assistant\nB<|im_end|>", "B"),
        (f"user\n\n{ASKED}\nmodel\nB", "B"),
        (f"User:{ASKED}\nAssistant: Answer: B", "B"),
        (f"{ASKED}\nB", "B"),
        (f"USER: Is it?\nA. yes\nB. no ASSISTANT: A USER: {ASKED} ASSISTANT: B USER: Sure? ASSISTANT: C", "B"),
        ("B\nUSER: Sure? ASSISTANT: C", "B"),
        ("USER: A dog? ASSISTANT:", None),
        ("USER: One? ASSISTANT: A USER: Two? ASSISTANT: B", None),
        (r"Answer: \( B \)", "B"),
        (r"The answer is \(\mathbf{(B)}\).", "B"),
        (r"So \[ \boxed{\text{Answer: } B} \]", "B"),
        (r"\[ \boxed{\textbf{B. } \text{dog}} \]", "B"),
        (r"The answer is \( C = 5 \)", None),
    ],
)
def test_replies_saved_with_their_prompt_or_set_in_latex(reply, choice):
    assert extract_choice(reply, ANIMALS) == choice


WORDS = st.lists(st.text("nopqrstu", min_size=5, max_size=8).map("x{}x".format), min_size=2, max_size=10, unique=True)
FORMS = ["{0}", "({1})", "{0}. {2}", "{2}", "A {2}.", "答案是{0}。", "选项{0}", "The answer is {0}.", "{0}: " + LONG]


@SEEDED
@given(WORDS, st.integers(0, 9), st.sampled_from(FORMS), st.booleans(), st.sampled_from(["", " ", "\n"]))
def test_a_clear_reply_gives_its_option_wherever_that_stands(words, position, form, full_width, space):
    options = dict(zip("ABCDEFGHIJ", words, strict=False))
    letter = list(options)[position % len(options)]
    written = chr(ord(letter) + 0xFEE0) if full_width else letter
    assert extract_choice(space + form.format(written, letter.lower(), options[letter]) + space, options) == letter


@SEEDED
@given(st.lists(st.sampled_from(["the", "bird", "answer is", "a tree", "A house", "I see", "BCD", ",", ".", "图"])))
def test_a_reply_that_names_no_option_chooses_none(words):
    assert extract_choice(" ".join(words), ANIMALS) is None


@SEEDED
@given(st.text() | st.text("ABab .:()\n\\*答案是"), st.lists(st.text(max_size=4), min_size=1, max_size=4))
def test_any_reply_gives_an_offered_letter_or_none(reply, texts):
    options = dict(zip("ABCD", texts, strict=False))
    assert extract_choice(reply, options) in (*options, None)


@pytest.mark.parametrize("unit", ["A ", "(", "answer is ", "<think>", " ", "not dog ", "\n", "\\text{", "ASSISTANT: "])
def test_a_degenerate_reply_does_not_hang(unit):
    started = time.process_time()
    assert extract_choice("x " + unit * 10_000 + "x", ANIMALS) is None
    assert time.process_time() - started < 10
