"""Files in other people's layouts, which must give the right value or name what is unclear."""

import json
import random

import pytest

from llava_trt import UserError
from llava_trt.requests.benchmarks.data import load_questions
from llava_trt.requests.options import FileOptions
from llava_trt.requests.questions import all_rows
from tests.multiple_choice.files import delimited, inline, load_rows, prediction_rows, question_rows, save, without
from tests.support.tiny import picture

ASKED = {"question": "Q", "A": "x", "B": "y"}


@pytest.mark.parametrize(
    ("columns", "seeds"),
    [
        ({"image": 1, "image_2": 2}, [1, 2]),
        ({"image_10": 3, "image_2": 2, "Image 1": 1}, [1, 2, 3]),
        ({"img2": 2, "img1": 1}, [1, 2]),
        ({"image_2_path": 2, "image_1_path": 1}, [1, 2]),
        ({"image": 1, "image.1": 2}, [1, 2]),
        ({"image": 1, "image_2": 1}, [1, 1]),
        ({"image": 1, "image_1": 1, "image_2": 2}, [1, 2]),
        ({"image_path": 2, "image": 1}, [1]),
    ],
)
def test_image_columns_go_by_their_numbers(tmp_path, columns, seeds):
    [row] = load_rows(tmp_path / "q.csv", [ASKED | {name: inline(seed) for name, seed in columns.items()}])
    assert [image.read() for image in row.images] == list(map(picture, seeds))


def test_a_missing_second_image_is_named(tmp_path):
    with pytest.raises(UserError, match="row 2, column image_2: there is no file '0'"):
        load_rows(tmp_path / "q.csv", [ASKED | {"image": inline(1), "image_2": "0"}])


def test_a_row_without_an_image_is_asked_as_text(tmp_path, caplog):
    rows = load_rows(tmp_path / "q.jsonl", [ASKED | {"image": inline(1)}, ASKED])
    assert ([len(row.images) for row in rows], "1 of 2 rows have no image" in caplog.text) == ([1, 0], True)


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        ("[green tea; black coffee]", ["green tea", "black coffee"]),
        ("[green tea | milk]", ["green tea", "milk"]),
        ("[茶，咖啡]", ["茶", "咖啡"]),
        ("[green tea, milk (cold)]", ["green tea", "milk (cold)"]),
        ("[100,200,300]", ["100", "200", "300"]),
        ("[1.5 20. 3e-05]", ["1.5", "20.", "3e-05"]),
        ("['4,000', 'a; b', '(1, 2)']", ["4,000", "a; b", "(1, 2)"]),
        ("[['tea', 'milk']]", ["tea", "milk"]),
        ([["tea", "milk"]], ["tea", "milk"]),
        (["['tea', 'milk']"], ["tea", "milk"]),
        *((cell, None) for cell in ("[4,000, 5,000]", "[1,500, 2,500]", "[4,000,5,000]", "[$1,500,$2,500]")),
        *((cell, None) for cell in ("[1,5; 2,5]", "['none', 4,000]", "[(1, 2), (3, 4)]", "[green tea milk]")),
    ],
)
def test_a_list_is_split_rightly_or_called_ambiguous(tmp_path, cell, options):
    path = save(tmp_path / "q.jsonl", [{"question": "Q", "options": cell}])
    if options:
        assert list(load_questions(path)[0].rows[0].options.values()) == options
    else:
        with pytest.raises(UserError, match=r"column options: .* is ambiguous"):
            load_questions(path)


@pytest.mark.parametrize(
    ("lists", "first_options"),
    [
        ([["A. S. Byatt", "B. B. King"]], ["A. S. Byatt"]),
        ([["A. Lincoln", "B. Obama"], ["tea", "milk"]], ["A. Lincoln", "tea"]),
        ([["A. A. S. Byatt", "B. B. B. King"], ["A. tea", "B. milk"]], ["A. S. Byatt", "tea"]),
        ([["(A) A. S. Byatt", "(B) B. B. King"], ["tea", "milk"]], ["A. S. Byatt", "tea"]),
    ],
)
def test_initials_are_not_labels(tmp_path, lists, first_options):
    rows = load_rows(tmp_path / "q.jsonl", [{"question": "Q", "options": options} for options in lists])
    assert [row.options["A"] for row in rows] == first_options


def test_numbered_answers_without_a_0_are_pointed_out_and_can_count_from_1(tmp_path, cli):
    rows = [{"question": "Q", "choices": ["x", "y", "z"], "answer": number, "response": "A"} for number in (1, 1, 2)]
    path = save(tmp_path / "p.jsonl", rows)
    outcomes = [cli("score", path, "--json", *flag) for flag in ((), ("--answers-from", 0), ("--answers-from", 1))]
    assert [(outcome.json["correct"], "No answer" in outcome.err) for outcome in outcomes] == [
        (0, True),
        (0, False),
        (2, False),
    ]
    path = save(tmp_path / "q.csv", [ASKED | {"answer": 2}])
    with pytest.raises(UserError, match="--answers-from 1"):
        load_questions(path)
    assert load_questions(path, file=FileOptions(answers_from=1))[0].rows[0].answer == "B"


def test_context_is_the_hint_and_other_columns_are_named_once(tmp_path, caplog):
    row = ASKED | {"hint": "", "context": "Ann is tall.", "passage": "More.", "empty": "", "image": inline(0)}
    assert [row.hint for row in load_rows(tmp_path / "q.csv", [row, row])] == ["Ann is tall."] * 2
    assert [message.partition("not shown: ")[2] for message in caplog.messages] == ["passage."]


def test_a_column_with_no_name_is_only_an_index(tmp_path):
    (path := tmp_path / "q.csv").write_text(",question,A,B\n1,Q,x,y\n0,R,x,y\n")  # As pandas saves its index.
    found = [(row.index, row.hint, row.answer, row.category) for row in all_rows(load_questions(path))]
    assert found == [(1, "", None, ""), (0, "", None, "")]


def test_an_option_is_a_picture_only_if_several_are(tmp_path):
    with pytest.raises(UserError, match="row 2, column B: the model would read <image>"):
        load_rows(tmp_path / "q.csv", [ASKED | {"B": "the <image> tag", "image": inline(0)}])
    pictures = {"A": "<image>", "B": "<image>", "image_1": inline(1), "image_2": inline(2)}
    assert len(load_rows(tmp_path / "q.csv", [ASKED | pictures])[0].images) == 2


def conversation(*texts):
    return [{"from": ("human", "gpt")[at % 2], "value": text} for at, text in enumerate(texts)]


@pytest.mark.parametrize(
    "layout",
    [
        {"id": "7", "conversations": conversation("<image>\nWhich?\nA. tea\nB. milk", "B")},
        {"id": "7", "conversations": conversation("Which?\nA. tea\nB. milk\n<image>", "The answer is B.")},
        {"question_id": 7, "text": "Which?\nA. tea\nB. milk\nAnswer with the option's letter.", "label": "B"},
    ],
)
def test_llavas_own_question_files(tmp_path, cli, layout):
    [row] = load_rows(path := tmp_path / "q.jsonl", [layout])
    assert (row.index, row.question, row.options, row.answer) == (7, "Which?", {"A": "tea", "B": "milk"}, "B")
    replies = save(tmp_path / "p.jsonl", [{"question_id": "7", "prompt": "Which?", "text": "milk"}])
    assert cli("score", replies, "--data", path, "--json").json["correct"] == 1


def test_a_conversation_with_two_questions_is_refused(tmp_path):
    with pytest.raises(UserError, match="one human turn"):
        load_rows(tmp_path / "q.jsonl", [{"conversations": conversation(*["Which?\nA. tea\nB. milk", "B"] * 2)}])


def test_mmmus_option_texts_are_read_and_its_open_questions_counted_apart(tmp_path, cli):
    rows = [
        {"id": "a", "question_type": "open", "answer": ["2", "two"], "response": "2"},
        {"id": "b", "index2ans": {"A": "tea", "B": "milk"}, "answer": "B", "response": "It is milk."},
    ]
    (path := tmp_path / "p.json").write_text(json.dumps(rows))
    data = save(tmp_path / "q.jsonl", [{"question": "Q", **row} for row in rows])
    bare = save(tmp_path / "bare.csv", [{"id": row["id"], "response": row["response"]} for row in rows])
    for arguments in ([path], [path, "--data", data], [bare, "--data", data]):
        result = cli("score", *arguments, "--json").json
        assert (result["correct"], result["questions"], result["open_questions"]) == (1, 1, 1)
    assert "are not scored: 1" in cli("score", path).out


@pytest.mark.parametrize("ids", [range(10**6, 10**7), range(10**6, 4 * 10**6), range(2 * 10**6)])
def test_ids_a_million_apart_by_chance_are_not_rotations(tmp_path, cli, ids):
    chosen = {*random.Random(0).sample(ids, 300), ids[5], ids[5] + 10**6}
    rows = [{"id": index, "prediction": "B", "answer": "B"} for index in chosen]
    result = cli("score", save(tmp_path / "p.csv", rows), "--json").json
    assert (result["correct"], result["circular"]) == (len(rows), False)


def test_part_of_a_circular_file_is_still_circular(tmp_path, cli):
    started = without(prediction_rows(9), "question", *"ABCD")[:10]
    for rows in (started, prediction_rows(9)[9:]):
        result = cli("score", save(tmp_path / "p.csv", rows), "--json").json
        assert (result["circular"], result["questions"], result["correct"]) == (True, 9, 0)


@pytest.mark.parametrize(
    ("text", "encoding"), [("Что это?", "cp1251"), ("これは何ですか?", "shift_jis"), ("50°C?", "cp1252")]
)
def test_an_encoding_that_cannot_be_told_can_be_given(tmp_path, cli, server, text, encoding):
    (path := tmp_path / "q.csv").write_bytes(delimited([ASKED | {"question": text}], ",").encode(encoding))
    assert "--encoding" in cli("eval", server.url, "--data", path, "-o", tmp_path / "guessed").err
    assert cli("eval", server.url, "--data", path, "-o", tmp_path / "run", "--encoding", encoding).status == 0
    assert text in json.dumps(server.posts[-1], ensure_ascii=False)
    for wrong, message in (("utf-8", "is in another encoding"), ("base64", "'base64' is unknown")):
        outcome = cli("score", path, "--encoding", wrong)
        assert (outcome.status, message in outcome.err) == (2, True)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("£5, €6", "utf-8"), ("图中是什么动物？", "gb18030"), ("Größe?", "cp1252"), ("猫", "utf-16-le")],
)
def test_one_foreign_line_among_inline_images_is_found(tmp_path, text, encoding):
    rows = question_rows(9)[:9]
    rows[7]["question"] = text
    (path := tmp_path / "q.tsv").write_bytes(delimited(rows).encode(encoding))
    assert all_rows(load_questions(path))[7].question == text


@pytest.mark.parametrize("text", ["Café?,été", "图中是什么动物？,猫"])
def test_utf8_with_a_row_in_another_encoding_is_refused(tmp_path, text):
    sound = "question,A,B\n" + f"{text},b\n" * 20
    (path := tmp_path / "q.csv").write_bytes(sound.encode() + "Thé?,a,b\n".encode("cp1252"))
    with pytest.raises(UserError, match="--encoding"):
        load_questions(path)
