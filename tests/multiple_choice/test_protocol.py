import json

import numpy as np
import pytest

from llava_trt import UserError
from llava_trt.multiple_choice.letters import letter_logprobs, likeliest, margin
from llava_trt.requests.benchmarks.data import load_questions
from llava_trt.requests.benchmarks.prompts import PROMPT_STYLES, to_conversation
from llava_trt.requests.questions import Row, StoredImage, all_rows
from tests.multiple_choice.files import load_rows, question_rows, save, without
from tests.support.shared_data import shared

ROW = Row(1, "Q?", {"A": "x", "B": "y"}, hint="H", images=(StoredImage("", "", bytes),))
DIRECTLY = "Answer with the option's letter from the given choices directly."
SYSTEM = (
    "A chat between a curious {0} and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the {0}'s questions."
)
PROMPTS = {
    "llava": f"{SYSTEM.format('user')} USER: <image>\nH\nQ?\nA. x\nB. y\n{DIRECTLY} ASSISTANT:",
    "llava-chat": f"<image>H\nQ?\nA. x\nB. y\n{DIRECTLY}",
    "vlmevalkit-llava": f"{SYSTEM.format('human')} USER:  <image> H\nQ?\nA. x\nB. y\n{DIRECTLY} ASSISTANT: ",
    "vlmevalkit": "<image>Hint: H\nQuestion: Q?\nOptions:\nA. x\nB. y\n"
    "Please select the correct answer from the options above. \n",
    "smolvlm": "<image>Question: Q?\nHint: H\nChoices:\nA. x\nB. y\nAnswer with a letter.|Answer:",
    "smolvlm-general": "<image>Hint: H\nQuestion: Q?\nChoices:\nA. x\nB. y\nAnswer with the letter.|Answer:",
    "lmms-eval": f"<image>H Q? There are several options:\nA. x\nB. y\n\n{DIRECTLY}",
}


def spelt(row, style):
    messages = to_conversation(row, style).messages
    return "|".join("".join(p if isinstance(p, str) else "<image>" for p in message.parts) for message in messages)


@pytest.mark.parametrize("style", PROMPT_STYLES)
def test_prompts_are_the_toolkits(style):
    conversation = to_conversation(ROW, style)
    assert spelt(ROW, style) == PROMPTS[style]
    assert conversation.raw == ("ASSISTANT" in PROMPTS[style])
    assert conversation.continue_final == ("|" in PROMPTS[style])


def test_a_chinese_file_is_asked_in_chinese_even_where_a_row_has_none(tmp_path):
    rows = [{"question": text, "A": "1", "B": "2"} for text in ["这是几?"] * 10 + ["1 + 1 = ?"]]
    last = load_rows(tmp_path / "cn.csv", rows)[-1]
    assert spelt(last, "llava").endswith("\n请直接回答选项字母。 ASSISTANT:")
    assert spelt(last, "lmms-eval").endswith("\n\n请直接使用所提供的选项字母作为答案回答。")
    assert DIRECTLY in spelt(last, "vlmevalkit-llava")


def test_the_llava_prompt_is_the_one_that_its_own_script_sent():
    with shared("predictions/llava-v1.5-13b_mmbench_dev_en.jsonl").open(encoding="utf-8") as file:
        sent = {line["question_id"]: line["prompt"] for line in map(json.loads, file)}
    rows = all_rows(load_questions(shared("questions/mmbench_dev_en_circular.tsv")))
    assert len(rows) == 151
    for row in rows:
        assert spelt(row, "llava") == f"{SYSTEM.format('user')} USER: <image>\n{sent[row.index]}\n{DIRECTLY} ASSISTANT:"


def test_limit_counts_whole_questions(data):
    indices = [[row.index for row in question.rows] for question in load_questions(data, limit=2)]
    assert indices == [[1, 1000001, 2000001, 3000001], [2, 1000002, 2000002, 3000002]]


@pytest.mark.parametrize("kept", [{0}, {0, 1}, {0, 1, 2}, {1, 2, 3}, {0, 1, 3}])
def test_a_group_that_lacks_a_pass_is_incomplete(tmp_path, kept):
    rows = [row for row in question_rows() if row["index"] % 10 != 2 or row["index"] // 10**6 in kept]
    questions = load_questions(save(tmp_path / "q.tsv", without(rows, "image")))
    assert {question.index: question.complete for question in questions} == {1: True, 2: False, 3: True}


def test_large_ids_a_million_apart_are_not_rotations(tmp_path):
    rows = [{"id": 5, "question": "Q", "options": ["a", "b"]}, {"id": 1000005, "question": "R", "options": ["c", "d"]}]
    assert [question.passes for question in load_questions(save(tmp_path / "q.jsonl", rows))] == [1, 1]


def test_generated_rotations_are_mmbenchs(tmp_path, data):
    assert load_questions(save(tmp_path / "first.tsv", question_rows()[:3]), rotate=True) == load_questions(data)
    with pytest.raises(UserError, match="its own rotations"):
        load_questions(data, rotate=True)


def test_options_that_refer_to_others_stay_put(tmp_path):
    rows = [
        {"id": "last", "question": "Q", "options": ["x", "y", "None of the above"], "answer": "C"},
        {"id": "letters", "question": "Q", "options": ["x", "y", "both A and B"], "answer": "A"},
    ]
    last, letters = load_questions(save(tmp_path / "q.jsonl", rows), rotate=True)
    assert [(row.index, row.options["A"], row.answer) for row in last.rows] == [
        ("last", "x", "C"),
        ("last#1", "y", "C"),
    ]
    assert (len(letters.rows), letters.complete) == (1, True)


def test_a_letters_spellings_add_up():
    logprobs = letter_logprobs(np.log([0.1, 0.25, 0.3, 0.35]) + 9, {"A": [0, 1], "B": [2], "C": []}, "ABC")
    assert logprobs == pytest.approx({"A": np.log(0.35), "B": np.log(0.3)})
    assert (likeliest(logprobs), margin(logprobs)) == ("A", pytest.approx(np.log(0.35 / 0.3)))
    assert likeliest({"A": -1.0, "B": -1.0}) is None
