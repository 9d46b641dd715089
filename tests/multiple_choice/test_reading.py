import csv
import json
import tracemalloc
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llava_trt import UserError
from llava_trt.requests.benchmarks.data import load_questions
from llava_trt.requests.files.encoding import detect_encoding
from llava_trt.requests.files.tables import read_records
from llava_trt.requests.questions import all_rows
from tests.multiple_choice.files import delimited, inline, load_rows, question_rows, save, without
from tests.support.tiny import picture

SUFFIXES = (".tsv", ".csv", ".xlsx", ".jsonl", ".parquet")
AWKWARD = [
    {"index": 1, "question": '图中是什么; "动物",\n请选择', "A": "None", "B": "NA", "C": "1.50", "answer": "C"},
    {"index": 2, "question": "Café?", "A": "nan", "B": "=1+1", "C": "", "answer": "A"},
]
TSV, CSV = delimited(AWKWARD), delimited(AWKWARD, ",")
HEADER, BODY = TSV.split("\n", 1)
SAVED_AS = {
    "mark": TSV.encode("utf-8-sig"),
    "crlf": TSV.replace("\n", "\r\n").encode(),
    "cr": TSV.replace("\n", "\r").encode(),
    "utf-16": TSV.encode("utf-16"),
    "utf-16 without a mark": TSV.encode("utf-16-be"),
    "gb18030": TSV.encode("gb18030"),
    "separate accents": unicodedata.normalize("NFD", TSV).encode(),
    "semicolons": delimited(AWKWARD, ";").encode(),
    "all quoted": delimited(AWKWARD, ",", quoting=csv.QUOTE_ALL).encode(),
    "separator line": f"sep=,\n{CSV}".encode(),
    "title": f"Question set, spring\t\t\n\n{TSV}".encode(),
    "blank rows": f"{HEADER}\n\n  \n{BODY}\t\t\t\n\n".encode(),
    "header case": f"{HEADER.swapcase()} \n{BODY}".encode(),
    "code fence": f"```tsv\n{TSV}```\n".encode(),
    "json array": json.dumps(AWKWARD, indent=1).encode(),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_a_file_as_users_save_it_reads_as_the_clean_one(tmp_path, name):
    (path := tmp_path / "saved.txt").write_bytes(SAVED_AS[name])
    rows = all_rows(load_questions(path))
    assert [(row.index, row.question, row.answer) for row in rows] == [
        (1, AWKWARD[0]["question"], "C"),
        (2, "Café?", "A"),
    ]
    assert [row.options for row in rows] == [{"A": "None", "B": "NA", "C": "1.50"}, {"A": "nan", "B": "=1+1"}]


def test_a_file_without_quoting_keeps_its_quotations(tmp_path):
    (path := tmp_path / "q.tsv").write_text('question\tA\tB\n"Stop" is on which?\t5" nail\tsign\nNext?\ta\tb\n')
    first, second = all_rows(load_questions(path))
    assert (first.question, first.options["A"], second.question) == ('"Stop" is on which?', '5" nail', "Next?")


@pytest.mark.parametrize(("text", "encoding"), [("Létô – ça?", "cp1252"), ("it’s", "cp1252"), ("Что это?", "cp1251")])
def test_a_guessed_encoding_is_named_with_a_sample(tmp_path, caplog, text, encoding):
    (path := tmp_path / "q.csv").write_bytes(f"question,A,B\n{text},a,b\n".encode(encoding))
    assert load_questions(path)[0].rows[0].question == text
    assert all(words in caplog.text for words in (encoding[2:], text[:3], "--encoding"))


@pytest.mark.parametrize("text", ["£5, €6", "→←↑↓ ★☆", "½ ¼ ¾ ± ÷", "猫é😀", "ÀÉÎÕÜ"])
def test_utf8_is_read_however_odd_its_characters(tmp_path, caplog, text):
    (path := tmp_path / "q.csv").write_bytes(f'question,A,B\n"{text}",a,b\n'.encode())
    assert load_questions(path)[0].rows[0].question == text
    assert "--encoding" not in caplog.text


def test_a_log_that_ends_within_a_character_loses_only_its_last_row(tmp_path):
    (path := tmp_path / "log.jsonl").write_bytes('{"prompt": "Café?"}\n{"prompt": "猫'.encode()[:-1])
    first, last = read_records(path)
    assert (first.cells["prompt"], "line 2" in last.message) == ("Café?", True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "gb18030"])
def test_the_encoding_is_told_without_holding_the_pictures_in_memory(tmp_path, encoding):
    text = "question,image\n" + f"Q,{'QUJD' * 2**18}\n" * 24 + "图中是什么动物？,QUJD\n"
    (path := tmp_path / "large.csv").write_bytes(text.encode(encoding))
    tracemalloc.start()
    found = detect_encoding(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (found.lower(), peak < path.stat().st_size / 3) == (encoding, True)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_format_gives_the_same_questions(tmp_path, data, suffix):
    questions = load_questions(save(tmp_path / f"other{suffix}", question_rows()))
    assert questions == load_questions(data)
    assert [row.images[0].read() for row in questions[1].rows] == [picture(2)] * 4


TEXTS = st.text(st.sampled_from([*"aZ1 ,;|\t\n\"'\\.=<&猫é😀"]), min_size=1, max_size=8).filter(str.strip)
OPTIONS = st.lists(TEXTS | st.sampled_from(["None", "NA", "null", "1.50", "007", "1e3"]), min_size=2, max_size=8)
OPTIONS = OPTIONS.filter(lambda options: options[-2:] != ["NA", "NA"])


@settings(derandomize=True, database=None, deadline=None, max_examples=120)
@given(
    st.lists(st.tuples(TEXTS, OPTIONS), min_size=1, max_size=4),
    st.sampled_from([*SUFFIXES, *"\t,;"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_any_texts_survive_any_format(tmp_path_factory, questions, form, encoding, newline):
    rows = [
        {"question": text, **dict(zip("ABCDEFGH", [*options, *[""] * 6], strict=False)), "answer": "B"}
        for text, options in questions
    ]
    path = tmp_path_factory.getbasetemp() / f"property{form if form in SUFFIXES else '.txt'}"
    if form in SUFFIXES:
        save(path, rows)
    else:
        path.write_text(delimited(rows, form), encoding=encoding, newline=newline)
    assert [(row.question, list(row.options.values())) for row in all_rows(load_questions(path))] == questions


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.sampled_from(sorted(SAVED_AS)), st.integers(0, 200), st.integers(0, 20), st.binary(max_size=3))
def test_a_damaged_file_is_read_or_refused_but_never_crashes(tmp_path_factory, name, at, cut, inserted):
    path = tmp_path_factory.getbasetemp() / "damaged.txt"
    path.write_bytes(SAVED_AS[name][:at] + inserted + SAVED_AS[name][at + cut :])
    try:
        outcome = all(len(row.options) > 1 for row in all_rows(load_questions(path)))
    except UserError as error:
        outcome = "damaged.txt" in str(error) and "\n" not in str(error)
    assert outcome


@pytest.mark.parametrize(
    "layout",
    [
        {"choices": ["cat", "a, b", "1.50"], "answer": 1},
        {"options": '["cat", "a, b", 1.50]', "answer": "1"},
        {"options": "['cat', 'a, b', '1.50']", "answer": "b"},
        {"options": "['cat' 'a, b'\n '1.50']", "answer": "(B)"},
        {"options": ["A. cat", "B. a, b", "C. 1.50"], "answer": "B. a, b"},
        {"options": {"A": "cat", "B": "a, b", "C": "1.50"}, "answer": "a, b"},
        {"choice_a": "cat", "Option B": "a, b", "option3": "1.50", "Answer": " Ｂ "},
        {"question": "Which?\nOptions: A: cat, B: a, b, C: 1.50", "answer": "B"},
        {"question": "Which?\nChoices:\n(A) cat\n(B) a, b\n(C) 1.50", "answer": "B"},
        {"question": "<image>\nWhich?\nA. cat\nB. a, b\nC. 1.50", "answer": "B"},
        {"options": "['cat', 'a, b', 1.50, None, nan]", "answer": "B"},
        {"options": "{'A': 'cat', 'B': 'a, b', 'C': '1.50'}", "answer": "B"},
        {"question": "Which?\nA. cat\nB. a, b\nC. 1.50\nAnswer with the option's letter directly.", "answer": "B"},
        {"question": "Which?\nA. cat\nB. a, b\nC. 1.50\n\n请直接回答选项字母。", "answer": "B"},
        {"question": "Which? (A) cat (B) a, b (C) 1.50", "answer": "B"},
    ],
)
def test_option_and_answer_layouts(tmp_path, layout):
    [row] = load_rows(tmp_path / "q.jsonl", [{"question": "Which?", **layout}])
    assert (row.question, row.options, row.answer) == ("Which?", {"A": "cat", "B": "a, b", "C": "1.50"}, "B")


def test_the_hubs_parquet_spells_absent_cells_nan_and_holds_image_bytes(tmp_path):
    row = {"question": "Q", "hint": "nan", "A": "None", "B": "b", "C": "nan", "L2-category": "x", "data_type": "image"}
    row["image"] = [{"bytes": picture(), "path": None}]
    [found] = load_rows(tmp_path / "q.parquet", [row, {**row, "data_type": "video"}])
    assert (found.hint, found.options, found.l2_category) == ("", {"A": "None", "B": "b"}, "x")
    assert found.images[0].read() == picture()


def test_images_by_path_data_url_and_reference_to_a_later_row(tmp_path):
    (tmp_path / "my pics").mkdir()
    (tmp_path / "my pics" / "a.png").write_bytes(picture())
    cells = ["3.0", "my pics\\a.png", "my pics/a.png", f"data:image/png;base64,{inline(0)}", 0]
    rows = load_rows(tmp_path / "q.csv", [{"question": "Q", "A": "a", "B": "b", "image": cell} for cell in cells])
    assert [row.images[0].read() for row in rows] == [picture()] * 5


def test_spellings_of_a_category_are_one(tmp_path):
    names = ["Food", "Food", " food.", "Ｆｏｏｄ"]
    rows = load_rows(tmp_path / "q.csv", [{"question": "Q", "A": "a", "B": "b", "category": name} for name in names])
    assert {row.category for row in rows} == {"Food"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"answer": "E"}, "column answer: 'E' is not one"),
        ({"answer": ""}, "column answer: the answer is missing"),
        ({"question": " "}, "column question"),
        ({"B": "", "C": "", "D": ""}, "column B"),
        ({"index": 1}, "column index: 1 is also the index of row 2"),
        ({"image": "77"}, "column image: '77' is not"),
        ({"image": "2"}, "column image: '2' is not"),
        ({"image": "absent.png"}, "column image: 'absent.png' is not"),
        ({"image": "http://127.0.0.1/a.png"}, "column image: .* is a URL"),
        ({"image": "QUJD" * 30}, "column image: it is damaged"),
        ({"image": inline(0)[:400]}, "column image: it is damaged"),
    ],
)
def test_a_bad_row_is_named_before_any_model_loads(tmp_path, cli, change, message):
    rows = question_rows()
    rows[1] |= change
    path = save(tmp_path / "bad.tsv", rows)
    with pytest.raises(UserError, match=f"bad.tsv, row 3, {message}"):
        load_questions(path)
    status, _, err = cli("eval", tmp_path / "no-model", "--data", path, "-o", tmp_path / "run")
    assert (status, err.count("\n"), "row 3" in err, (tmp_path / "run").exists()) == (2, 1, True, False)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("question,A,B\n", "has no questions"),
        ("one,two\n1,2\n", "no header row"),
        ("question,A,B\nHello, you,a,b\n", "row 2, column 4"),
        ('question,A,B\n"Open,a,b\nQ,a,b\n', "row 2: a cell's quotes"),
        ("question,A,a,B\nQ,a,a,b\n", "two columns"),
        ("question,A,B,D\nQ,a,b,d\n", "no column C"),
        ("question,A,B,answer\nQ,a,b,1\n", "Give one of the letters"),
        ('question,options,answer\nQ,"[1, 0]",0\n', "positions or the options' texts"),
        ('{"question": "Q", "options": ["a", "b"]}\n{"question":\n', "line 2: invalid JSON"),
        ("PAR1 and no more", "as Parquet"),
        ("PK\x03\x04 and no more", "as a workbook"),
    ],
)
def test_a_bad_or_ambiguous_file_is_refused(tmp_path, content, message):
    (path := tmp_path / "q.csv").write_text(content)
    with pytest.raises(UserError, match=message):
        load_questions(path)


def test_answers_may_be_withheld(tmp_path):
    assert {row.answer for row in load_rows(tmp_path / "q.tsv", without(question_rows(), "answer"))} == {None}


def test_images_are_not_held_in_memory(tmp_path):
    rows = [
        {"question": "Q", "A": "a", "B": "b", "image": inline(seed).rstrip("=") + "A" * 200_003} for seed in range(100)
    ]
    for row in rows:
        row["image"] = row["image"][: len(row["image"]) // 4 * 4]
    path = save(tmp_path / "large.tsv", rows)
    tracemalloc.start()
    questions = load_questions(path, limit=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(questions[0].rows[0].images[0].read()) > 150_000
    assert peak < path.stat().st_size / 3


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_option_columns_numbered_from_0_keep_the_first(tmp_path, suffix):
    [row] = load_rows(tmp_path / f"q{suffix}", [{"question": "Q", "choice_0": "x", "choice_1": "y", "choice_2": "z"}])
    assert row.options == {"A": "x", "B": "y", "C": "z"}


def test_where_answers_are_texts_a_lone_letter_is_a_text(tmp_path):
    rows = [
        {"question": "Which vitamin?", "options": ["C", "D", "K"], "answer": "C"},
        {"question": "Which animal?", "options": ["cat", "dog"], "answer": "dog"},
    ]
    assert [row.answer for row in load_rows(tmp_path / "q.jsonl", rows)] == ["A", "B"]


@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        (".xlsx", {"options": "[1, 0]", "answer": 0}, "positions or the options' texts"),
        (".csv", {"options": "[np.str_('cat'), np.str_('dog')]"}, "not a list of texts"),
        (".csv", {"options": "['a' 'b' ... 'y' 'z']"}, "not a list of texts"),
    ],
)
def test_unclear_options_are_refused(tmp_path, suffix, change, message):
    with pytest.raises(UserError, match=message):
        load_rows(tmp_path / f"q{suffix}", [{"question": "Q", **change}])


def test_a_typed_na_as_a_hint_leaves_the_option_na_alone(tmp_path):
    [row] = load_rows(tmp_path / "q.csv", [{"question": "Q", "hint": "NA", "A": "a", "B": "NA"}])
    assert row.options == {"A": "a", "B": "NA"}


@pytest.mark.parametrize(("filler", "evidence"), [("NA", "CD"), ("NULL", "CD"), ("nan", ("hint", "D"))])
def test_a_word_that_fills_empty_cells_is_no_option(tmp_path, caplog, filler, evidence):
    row = {"question": "Q", "hint": "", "A": "a", "B": "b", "C": "c", "D": "d"}
    rows = load_rows(tmp_path / "q.csv", [row | {"A": filler, "D": filler}, row | dict.fromkeys(evidence, filler)])
    assert rows[0].options == {"A": filler, "B": "b", "C": "c"}
    assert (filler in rows[1].options.values(), rows[1].hint, "row 3 shows" in caplog.text) == (False, "", True)


def test_an_option_that_a_spreadsheet_made_a_number_is_pointed_out(tmp_path, caplog):
    load_rows(tmp_path / "q.xlsx", [{"question": "Q", "A": 1, "B": 0.5}])
    assert "row 2, column B is stored as a number" in caplog.text


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
def test_pandas_json_layouts(tmp_path, data, orient):
    pandas = pytest.importorskip("pandas")
    pandas.DataFrame(question_rows()).to_json(
        tmp_path / "q.json", orient=orient, index=False if orient == "table" else None
    )
    assert load_questions(tmp_path / "q.json") == load_questions(data)


def test_a_title_of_slashes_is_read_at_once(tmp_path):
    (path := tmp_path / "q.csv").write_text("/" * 200 + "\nquestion,A,B\nQ,a,b\n")
    assert len(load_questions(path)) == 1


def test_large_ids_that_are_a_million_apart_are_not_passes(tmp_path):
    rows = [{"id": index, "question": "A dog?", "A": "Yes", "B": "No"} for index in (17, 3000017, 2500000)]
    assert [question.passes for question in load_questions(save(tmp_path / "q.csv", rows))] == [1, 1, 1]


def test_a_tilde_that_names_no_user_is_an_ordinary_name():
    with pytest.raises(UserError, match="neither a file"):
        load_questions("~no-such-user/q.tsv")
