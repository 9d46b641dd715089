import json

import pytest

from llava_trt.multiple_choice.comparison import detectable_drop, paired_p_value
from tests.multiple_choice.files import prediction_rows, save, without
from tests.support.shared_data import shared


def pick(result, *names):
    return tuple(result[name] for name in names)


@pytest.mark.parametrize(
    ("name", "correct", "questions"),
    [
        ("llava-v1.5-13b_mmbench_dev_en", 796, 1176),
        ("llava-v1.5-7b_mmbench_dev_cn", 676, 1164),
        ("vila_13b_CCBench", 120, 510),
        # VLMEvalKit's 625 includes four replies that never answer, but start with the article "A".
        ("vila_8b_MMStar", 623, 1500),
    ],
)
def test_published_predictions(cli, name, correct, questions):
    result = cli("score", shared(f"predictions/{name}.xlsx"), "--json").json
    assert pick(result, "correct", "questions", "incomplete") == (correct, questions, 0)


def test_llavas_own_answer_file_scores_against_the_questions(cli):
    files = [shared(f"predictions/llava-v1.5-13b_mmbench_dev_en.{suffix}") for suffix in ("jsonl", "xlsx")]
    assert cli("score", files[0], "--data", files[1], "--json").json["correct"] == 796


def test_circular_first_pass_and_categories(cli, tmp_path):
    rows = prediction_rows(4, wrong={1, 2000002})
    rows[-1]["prediction"], rows[-5]["prediction"] = "No idea", "Failed to obtain answer via API."
    path = save(tmp_path / "p.xlsx", rows)
    result = cli("score", path, "--json").json
    assert pick(result, "questions", "rows", "correct", "accuracy", "unparsed", "failed") == (4, 16, 1, 25, 1, 1)
    assert result["interval"] == pytest.approx([4.56, 69.94], abs=0.01)
    assert result["first_pass"]["correct"] == 3
    assert {name: part["correct"] for name, part in result["categories"].items()} == {"even": 0, "odd": 1}
    assert result["l2_categories"]["animals"]["questions"] == 4
    assert "1 / 4 = 25.00%" in cli("score", path).out


@pytest.mark.parametrize("columns", [(), ("question", "A", "B", "C", "D")])
def test_dropping_a_wrong_row_never_raises_the_score(cli, tmp_path, columns):
    for dropped in (1, 1000001, 2000001) if columns else (1, 1000001, 2000001, 3000001):
        rows = [row for row in without(prediction_rows(), *columns) if row["index"] != dropped]
        outcome = cli("score", save(tmp_path / "p.csv", rows), "--json")
        assert pick(outcome.json, "correct", "questions", "incomplete_questions") == (2, 3, [1])
        assert "incomplete" in outcome.err


def test_lmms_evals_samples(cli, tmp_path):
    lines = [
        {"doc_id": at, "target": row["answer"], "filtered_resps": [row.pop("prediction")], "submission": row}
        for at, row in enumerate(prediction_rows(wrong={3}))
    ]
    assert pick(cli("score", save(tmp_path / "s.jsonl", lines), "--json").json, "correct", "questions") == (2, 3)


def test_answers_come_from_data_only_if_it_is_the_same_version(cli, tmp_path, data):
    rows = without(prediction_rows()[:-1], "answer")
    path = save(tmp_path / "p.jsonl", rows)
    assert "--data" in cli("score", path).err
    assert pick(cli("score", path, "--data", data, "--json").json, "correct", "missing") == (2, 1)
    rows[0]["B"] = "horse"
    status, _, err = cli("score", save(path, rows), "--data", data)
    assert (status, "option B of index 1" in err) == (2, True)


def test_a_question_file_is_not_a_prediction_file(cli, data):
    status, _, err = cli("score", data)
    assert (status, "column prediction" in err) == (2, True)


def test_the_paired_test():
    assert [paired_p_value(*counts) for counts in ((0, 0), (3, 3), (6, 0), (1, 9))] == pytest.approx(
        [1, 1, 2 / 64, 22 / 1024]
    )
    assert [detectable_drop(5, 0), detectable_drop(100, 0), detectable_drop(100, 1)] == [None, 6, 7]


@pytest.fixture
def pair(tmp_path):
    return (
        save(tmp_path / "a.xlsx", prediction_rows(10, wrong={1})),
        save(tmp_path / "b.csv", prediction_rows(10, wrong={2, 1000002, 3, 4})[::-1]),
    )


def test_compare_counts_rows_for_agreement_and_questions_for_the_test(cli, pair):
    result = cli("compare", *pair, "--json").json
    assert pick(result, "agreement", "right_to_wrong", "wrong_to_right", "drop") == (87.5, 3, 1, 20)
    assert result["p_value"] == pytest.approx(10 / 16)
    assert [flip["index"] for flip in result["flips"]] == [1, 2, 1000002, 3, 4]
    assert "35 / 40 prompts" in cli("compare", *pair).out


@pytest.mark.parametrize(
    ("flag", "value", "status"),
    [
        ("--max-drop", 20, 0),
        ("--max-drop", 19.9, 1),
        ("--min-agreement", 87.5, 0),
        ("--min-agreement", 88, 1),
        ("--min-agreement", 0.9, 1),
        ("--min-agreement", 101, 2),
        ("--max-drop", "nan", 2),
    ],
)
def test_the_gate(cli, pair, flag, value, status):
    assert cli("compare", *pair, flag, value).status == status


def test_a_candidate_with_fewer_questions_cannot_pass_the_gate(cli, tmp_path, pair):
    outcome = cli("compare", pair[0], save(tmp_path / "few.csv", prediction_rows(2)), "--max-drop", 0, "--json")
    assert (outcome.status, *pick(outcome.json, "questions", "only_in_a", "gate")) == (3, 2, 8, "inconclusive")


def test_compare_refuses_other_questions(cli, tmp_path, pair):
    rows = prediction_rows(10)
    rows[3]["answer"] = "B"
    status, _, err = cli("compare", pair[0], save(tmp_path / "other.csv", rows))
    assert (status, "answer of row 4" in err) == (2, True)


@pytest.mark.parametrize(("value", "status", "read_as"), [(0.85, 0, "85%"), (1, 1, "100%")])
def test_a_fraction_says_how_it_was_read(cli, pair, value, status, read_as):
    outcome = cli("compare", *pair, "--min-agreement", value, "--max-drop", 20)
    assert (outcome.status, f"is read as {read_as}. --max-drop 20 is in percentage" in outcome.err) == (status, True)


def test_rows_without_a_reply_are_pointed_out(cli, tmp_path, pair):
    outcome = cli("compare", pair[0], save(tmp_path / "cut.csv", prediction_rows(10)[:-1]))
    assert "1 prompts lack a reply" in outcome.err


def test_lmms_evals_older_log_with_nan_for_absent_options(cli, tmp_path):
    logs = [
        {"filtered_resps": ["E" if row["index"] == 1 else row["answer"]], "doc": {**row, "hint": "nan", "E": "nan"}}
        for row in without(prediction_rows(), "prediction")
    ]
    (path := tmp_path / "log.json").write_text(json.dumps({"args": {}, "logs": logs}, indent=1))
    assert pick(cli("score", path, "--json").json, "correct", "unparsed") == (2, 1)


def test_a_question_that_vlmevalkit_leaves_unrotated_is_complete(cli, tmp_path):
    rows = [{**row, "g_index": row["index"] % 1_000_000} for row in prediction_rows(1)]
    rows.append({**rows[0], "index": 2, "g_index": 2, "A": "A is left of B"})
    assert pick(cli("score", save(tmp_path / "p.csv", rows), "--json").json, "correct", "incomplete") == (2, 0)


def test_two_unparsed_replies_agree_only_if_they_are_the_same_text(cli, tmp_path):
    def predictions(name, *texts):
        rows = [{**row, "prediction": text} for row, text in zip(prediction_rows(1), texts, strict=True)]
        return save(tmp_path / name, rows)

    first = predictions("a.xlsx", "No idea", "Hard to say", "Who knows", "Pass")
    outcome = cli("compare", first, predictions("b.xlsx", *["!!!"] * 4), "--min-agreement", 98)
    assert (outcome.status, "0 / 4 prompts" in outcome.out, "'!!!'" in outcome.out) == (1, True, True)
    result = cli("compare", first, predictions("c.xlsx", " No idea", "Hard to say", "Who knows", "x"), "--json").json
    assert (result["agreement"], result["unparsed_in_both"], len(result["flips"])) == (75, 4, 1)
