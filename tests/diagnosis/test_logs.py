"""A log's rows are asked as they were written, or left out and counted. Nothing in them is dropped in silence."""

# ruff: noqa: F811  (the fixture `read` is imported)
import base64
import json

import pytest

from llava_trt.requests.prompt_size import MAX_PROMPT_CHARACTERS
from tests.diagnosis.test_requests import CAT, DOG, image, jsonl, read, table, turns, url, user  # noqa: F401

ENCODED = base64.b64encode(CAT).decode()
PLAIN = {"messages": [user("what is this")]}
OLLAMA = {"model": "m", "messages": [{"role": "user", "content": "Hi", "images": [ENCODED]}]}
PICTURED, WORDS = [("user", [CAT, "Hi"])], [("user", ["Hi"])]
BRIEF = ("system", ["Be brief."])
SEEN = [user(image(url(CAT)), "Hi")]
SOURCE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ENCODED}}

READ = {
    "Ollama's chat": ({**OLLAMA, "options": {"num_predict": 7}}, PICTURED),
    "Ollama's generate": ({"prompt": "Hi", "images": [ENCODED], "options": {"num_predict": 7}}, PICTURED),
    "the same in a body": ({"body": {"prompt": "Hi", "images": [ENCODED], "options": {"num_predict": 7}}}, PICTURED),
    "pictures beside the messages": (
        {"body": {"messages": [user("Hi")], "images": [ENCODED], "n_predict": 7}},
        PICTURED,
    ),
    "a copy of the picture": ({"messages": SEEN, "image": "cat.png", "max_tokens": 7}, PICTURED),
    "Langfuse": ({"type": "GENERATION", "input": SEEN, "modelParameters": {"max_tokens": 7}}, PICTURED),
    "Langfuse's wrapped input": ({"input": {"messages": SEEN}, "modelParameters": {"maxTokens": 7}}, PICTURED),
    "a logger's own fields": ({"filename": "app.py", "file": "app.py", "body": {**OLLAMA, "max_tokens": 7}}, PICTURED),
    "Responses": ({"instructions": "Be brief.", "input": "Hi", "max_output_tokens": 7}, [BRIEF, *WORDS]),
    "a batch of Responses": ({"url": "/v1/responses", "body": {"input": "Hi", "max_output_tokens": 7}}, WORDS),
    "a reasoning item": ({"input": [{"type": "reasoning", "summary": []}, user("Hi")], "max_output_tokens": 7}, WORDS),
    "Anthropic's batch": (
        {"custom_id": "a", "params": {"system": "Be brief.", "max_tokens": 7, "messages": [user(SOURCE, "Hi")]}},
        [BRIEF, *PICTURED],
    ),
    "a question about HTML": ({"prompt": "Is <video> a tag?", "max_tokens": 7}, [("user", ["Is <video> a tag?"])]),
}


def said(text, **fields):
    return {"messages": [{"role": "user", "content": text, **fields}]}


LEFT_OUT = [
    ({"url": "/v1/chat/completions", "body": None}, "no chat request"),
    ({"video": "a.mp4", "conversations": [{"from": "human", "value": "<video>\nWhat?"}]}, "under 'video'"),
    ({"prompt": "Hi", "photo": "cat"}, "under 'photo'"),
    ({"prompt": "Hi", "shown": "cat.png"}, "under 'shown'"),
    ({"prompt": "Hi [img-1]", "image_data": [{"id": 1, "data": ENCODED}]}, "under 'image_data'"),
    ({"body": {**PLAIN, "extra_body": {"also": [url(DOG)]}}}, "under 'extra_body'"),
    ({"body": PLAIN, "audios": ["a"]}, "under 'audios'"),
    (said("Hi", experimental_attachments=[{"url": url(CAT)}]), "under 'experimental_attachments'"),
    (said("Hi", files=[{"id": "f"}]), "under 'files'"),
    ({"messages": [user({"type": "text", "text": "Hi", "image": "cat.png"})]}, "under 'image'"),
    (said("<image>\nWhat?"), "marked in the text"),
    (said(f"What is ![this]({url(CAT)})?"), "marked in the text"),
    ({"messages": SEEN, "images": ["pictures/dog.png"]}, "do not match"),
    ({"messages": [user({"image": {"format": "png", "source": {"bytes": ENCODED}}})]}, "a part with no type"),
    ({"request": {"contents": [{"role": "user", "parts": [{"text": "Hi"}]}]}, "response": {"a": 1}}, "layout"),
    ({"messages": ["Hi"]}, "layout"),
    ({"messages": [user(image("data:image/png;base64,AAAA"))]}, "a picture that cannot be read"),
    ({"messages": [user(image(url(CAT)[:60] + "... (litellm_truncated) ..."))]}, "a picture that cannot be read"),
    ({"messages": [user(image("private-name.png"))]}, "a picture that cannot be read"),
    ({"messages": [user(image("@@@langfuseMedia:type=image/png|id=a@@@"))]}, "the provider's side"),
    ({"messages": [user(image("http://127.0.0.1/cat.png"))]}, "only with --allow-image-host"),
    ({"conversations": [{"from": "human", "value": "a"}, {"from": "function_call", "value": "{}"}]}, "a tool call"),
    ({"model": "m", "input": [{"type": "function_call_output", "call_id": "c", "output": "4"}]}, "a tool call"),
    ({"url": "/v1/completions", "body": {"model": "m", "prompt": "Hi"}}, "the completions route"),
    ({"input": json.dumps(SEEN)[:99], "model": "m"}, "cut short"),
    (said(""), "empty or malformed"),
    ({"question": "Which?", "A": "x", "B": "y"}, "options to choose from"),
    ({"prompt": ""}, "an empty prompt"),
    ({**PLAIN, "max_tokens": "many"}, "not a whole number"),
    (None, "cannot be read as a row"),
]
NO_REQUESTS = [
    {"call_type": "aembedding", "messages": ["some text"]},
    {"call_type": "embedding", **PLAIN},
    {"url": "/v1/embeddings", "body": {"model": "m", "input": "some text"}},
    {"model": "m", "input": "some text", "encoding_format": "float"},
]


@pytest.fixture
def diagnose(cli, checkpoints, tmp_path):
    def diagnose(rows, *flags):
        if rows is not None:
            jsonl(tmp_path / "log.jsonl", rows)
            flags = ("--data", tmp_path / "log.jsonl", *flags)
        engine = (checkpoints("llava"), "--backend", "hf", "--max-new-tokens", 3)
        return cli("diagnose", *engine, "-o", tmp_path / "report", *flags)

    return diagnose


@pytest.mark.parametrize("layout", READ)
def test_a_layout_gives_its_words_pictures_and_limit(read, layout):
    row, expected = READ[layout]
    for save in (jsonl, table):
        requests = read([row], save)
        assert [(turns(case), case.max_new_tokens) for case in requests.cases] == [(expected, 7)]


@pytest.mark.parametrize(("row", "reason"), LEFT_OUT)
def test_a_row_that_cannot_be_asked_is_counted_with_its_reason(read, row, reason):
    requests = read([PLAIN, row, PLAIN])
    (note,) = requests.notes
    assert ([case.index for case in requests.cases], requests.left_out) == ([1, 3], 1)
    assert reason in note
    assert note.endswith(": row 2.")


def test_rows_that_ask_for_no_reply_or_lie_past_the_limit_are_not_missed(read):
    requests = read([*NO_REQUESTS, said(""), [user("Hi")], said("")], limit=1)
    assert (list(map(turns, requests.cases)), requests.left_out) == ([WORDS], 1)
    assert "Left out 4 rows for holding a call that asks for no reply" in requests.notes[0]


WHOLE = json.dumps(said("这是什么东西呢"), ensure_ascii=False).encode()


@pytest.mark.parametrize(
    "lines",
    [
        [WHOLE, WHOLE[:30], WHOLE],
        [WHOLE[30:], WHOLE, WHOLE],
        [WHOLE, b"[INFO] rotated", WHOLE],
        [WHOLE, WHOLE, WHOLE[:-6]],
        [WHOLE, WHOLE[:-6] + WHOLE[-4:], WHOLE],
        [b"prompt,id", "这是什么东西呢,1".encode(), b"a,b,2", "这是什么东西呢,3".encode()],
        [b"prompt,id", "这是什么东西呢,1".encode(), "这是什么东西呢,2".encode(), b'"cut'],
    ],
)
def test_a_damaged_line_costs_only_its_row(read, lines):
    requests = read(lines, lambda path, lines: path.write_bytes(b"\n".join(lines)))
    assert (list(map(turns, requests.cases)), requests.left_out) == ([[("user", ["这是什么东西呢"])]] * 2, 1)


def test_the_sound_rows_are_asked_and_the_report_counts_the_rest_without_quoting_them(diagnose, tmp_path):
    outcome = diagnose([PLAIN, *(row for row, _ in LEFT_OUT)])

    counts = [int(line.split()[2]) for line in outcome.out.splitlines() if line.startswith("Left out")]
    assert (sum(counts), json.loads((tmp_path / "report/diagnosis.json").read_text())["rows"]) == (len(LEFT_OUT), 1)
    assert "Give --allow-image-host 127.0.0.1" in outcome.err
    assert "127.0.0.1" not in outcome.out + (tmp_path / "report/summary.md").read_text()


def test_each_setting_is_honoured_or_named(diagnose):
    idle = {"top_p": 1, "stream": False, "user": "u", "text": {"format": {"type": "text"}}, "stop": None}
    rows = [
        {**PLAIN, **idle},
        {**PLAIN, "stream": True, "truncate_prompt_tokens": 5, "add_generation_prompt": False, "brand_new": 0},
        {"model": "m", "input": "Hi", "text": {"format": {"type": "json_object"}}},
        {**OLLAMA, "options": {"num_predict": 2, "num_ctx": 9}},
        {"messages": [{**user({**image(url(CAT)), "max_pixels": 9}), "name": "Ann"}]},
    ]
    names = "truncate_prompt_tokens add_generation_prompt brand_new text.format options.num_ctx name"
    expected = ", ".join(f"{name} (in 1)" for name in names.split()) + " and max_pixels (in 1)."
    assert f"set aside: {expected}" in " ".join(diagnose(rows).out.split())


def test_a_faulty_vision_engine_is_found_with_ollamas_log(diagnose, exports):
    outcome = diagnose([OLLAMA], "--vision-engine", exports("llava", projector=False, bad_layer=1), "--json")
    assert (outcome.status, [cause["stages"] for cause in outcome.json["causes"]]) == (1, [["vision"]])


def test_a_huge_prompt_is_refused_by_its_size(diagnose):
    huge = "a " * (MAX_PROMPT_CHARACTERS // 2) + "b"
    in_parts = {"messages": [user(huge[:99]), user(huge[99:])]}
    assert "Left out 2 rows for holding over 8,000,000 characters" in diagnose([PLAIN, {"prompt": huge}, in_parts]).out

    for outcome in (diagnose(None, "--prompt", huge), diagnose([{"question": huge, "A": "x", "B": "y"}])):
        assert outcome.status == 2
        assert "characters of text, and the limit is 8,000,000" in outcome.err
