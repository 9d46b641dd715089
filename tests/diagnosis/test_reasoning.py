"""Servers whose parser gives a reply's reasoning apart from its content."""

import json
from itertools import pairwise

import pytest

import llava_trt
from eval.planted import quiz
from llava_trt.client.reasoning import rejoined
from tests.stand_ins.servers import stand_in_server
from tests.support import tiny

THINKS = ["<think>", "Ċ", "Ġdog", "</think>", "ĠB", "</s>"]
DOES_NOT_THINK = ["<think>", "Ċ", "</think>", "ĠB", "</s>"]


def thinker(folder, script):
    """A text model that follows the prompt's last token with the script, and little else."""
    import transformers

    tokens = tiny.tokenizer()
    tokens.add_tokens(["<think>", "</think>"])
    tokens.chat_template = tiny.STRING_TEMPLATE
    tiny.save(folder, transformers.AutoModelForCausalLM.from_config(tiny.decoder_config(len(tokens))), tokens, 0)
    ids = tokens.convert_tokens_to_ids([":", *script])

    def follow_the_script(tensors):
        table, head = quiz.tensor(tensors, "embed_tokens"), quiz.tensor(tensors, "lm_head")
        head[:, : len(script)] = 0
        for axis, (token, following) in enumerate(pairwise(ids)):
            table[token, axis], head[following, axis] = 20, 2

    quiz.edit_weights(folder, follow_the_script)
    return llava_trt.load(folder, backend="onnx", threads=1), folder


@pytest.fixture(scope="module")
def thinkers(tmp_path_factory):
    return {len(script): thinker(tmp_path_factory.mktemp("thinker"), script) for script in (THINKS, DOES_NOT_THINK)}


def parser(field="reasoning_content", spoil=str):
    def message(text):
        reasoning, _, content = spoil(text).removeprefix("<think>").partition("</think>")
        return {field: reasoning.strip() or None, "content": content.strip() or None}

    return message


@pytest.fixture
def diagnose(cli, thinkers, tmp_path):
    def run(kind, message, tokens, script=THINKS):
        model, reference = thinkers[len(script)]
        flags = ("--prompt", "what is a cat", "--max-new-tokens", tokens, "--dtype", "float32", "-o", tmp_path)
        with stand_in_server(kind, model, message=message) as url:
            return cli("diagnose", url, "--reference", reference, *flags, "--json").json

    return run


@pytest.mark.parametrize(
    ("kind", "field", "tokens", "script"),
    [
        ("openai", "reasoning_content", 3, THINKS),
        ("openai", "reasoning", 8, THINKS),
        ("lmdeploy", "reasoning_content", 8, DOES_NOT_THINK),
        ("vllm", "reasoning", 3, THINKS),
        ("sglang", "reasoning_content", 8, THINKS),
    ],
)
def test_a_healthy_server_with_a_parser_matches(diagnose, kind, field, tokens, script):
    found = diagnose(kind, parser(field), tokens, script)
    assert (found["verdict"], found["flips"]) == ("match", 0), found["summary"]


@pytest.mark.parametrize("kind", ["openai", "vllm"])
@pytest.mark.parametrize(("right", "wrong"), [(" dog", "Ġdog"), (" B", "")])
def test_a_faulty_detokeniser_is_found_in_either_part(diagnose, kind, right, wrong):
    found = diagnose(kind, parser(spoil=lambda text: text.replace(right, wrong)), 8)
    assert [cause["stages"] for cause in found["causes"]] == [["detokenize"]], found["summary"]


def test_a_parser_that_swallows_finished_replies_is_pointed_out(diagnose):
    found = diagnose("openai", lambda text: {"reasoning_content": text, "content": None}, 8)
    assert found["causes"] == []
    assert "a client that reads the content gets nothing" in " ".join(found["summary"])


@pytest.mark.parametrize(("tokens", "unparsed"), [(3, 2), (8, 0)])
def test_eval_reads_the_answer_from_the_content_alone(cli, thinkers, tmp_path, tokens, unparsed):
    data = quiz.write_questions(tmp_path / "questions.tsv", 2, images=False)
    with stand_in_server("openai", thinkers[len(THINKS)][0], message=parser()) as url:
        outcome = cli("eval", url, "--data", data, "-o", tmp_path / "run", "--max-new-tokens", tokens, "--json")
    assert (outcome.json["unparsed"], "is all reasoning" in " ".join(outcome.err.split())) == (unparsed, unparsed > 0)
    rows = (tmp_path / "run" / "predictions.jsonl").read_text().splitlines()
    assert [json.loads(row).get("logprobs") for row in rows] == [None, None]


@pytest.mark.parametrize(
    ("reasoning", "content", "like", "expected"),
    [
        ("so", "A", "so\n</think>\n\nA ", "so\n</think>\n\nA "),
        ("so", "A", "so\nA", "so\nA"),
        ("analysis", "A", "analysisanalysisassistantfinalA", "analysisanalysisassistantfinalA"),
        ("so", "B", "<think>\nso\n</think>\nA", "<think>\nso\n</think>\nB"),
        ("but", "B", "<think>\nso\n</think>\nA", "<think>\nbut</think>B"),
        ("", "B", "<think>\nso", "<think>\n</think>B"),
        ("so", "", "", "so"),
    ],
)
def test_only_marks_and_spaces_are_borrowed(reasoning, content, like, expected):
    assert rejoined(reasoning, content, like) == expected
