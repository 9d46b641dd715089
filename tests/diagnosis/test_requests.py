"""Open prompts and logged requests, as gateways, people and spreadsheets save them."""

import base64
import csv
import json
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
import xlsxwriter

from llava_trt import UserError
from llava_trt.diagnosis.arguments import sort_arguments
from llava_trt.diagnosis.task import read_task
from tests.support import tiny

CAT, DOG = tiny.picture(1), tiny.picture(2)


def url(picture):
    return "data:image/png;base64," + base64.b64encode(picture).decode()


def image(source):
    return {"type": "image_url", "image_url": {"url": source}}


def user(*parts):
    return {"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}


MESSAGES = [
    {"role": "system", "content": "Be brief."},
    user(image(url(CAT)), "Décris 这个"),
    {"role": "assistant", "content": "A cat.", "tool_calls": None, "reasoning_content": "Hm."},
    user("And this?", image("pictures\\dog.png")),
]
TURNS = [
    ("system", ["Be brief."]),
    ("user", [CAT, "Décris 这个"]),
    ("assistant", ["A cat."]),
    ("user", ["And this?", DOG]),
]
BODY = {"model": "m", "messages": MESSAGES, "max_tokens": 7, "temperature": 0.7, "top_p": 1.0, "stream": False}
SETTINGS = {"max_tokens": 7, "temperature": 0.7}
REPLY = {"choices": [{"message": {"role": "assistant", "content": "A dog."}}]}
LOGS = {
    "a bare request": BODY,
    "a batch file": {"custom_id": "r", "method": "POST", "url": "/v1/chat/completions", "body": BODY},
    "a request beside its reply": {"request": BODY, "response": REPLY},
    "a body as text": {"requestBody": json.dumps(BODY), "assets": [{"size": 1}]},
    "a body in a request": {"request": {"path": "/", "body": json.dumps(BODY)}, "status": 200},
    "LiteLLM's payload": {"id": "r", "messages": MESSAGES, "model_parameters": SETTINGS, "response": REPLY},
    "LiteLLM's spend log": {"request_id": "r", "messages": {}, "proxy_server_request": BODY},
    "OpenPipe's export": {"input": BODY, "output": REPLY},
    "flattened JSON": {"custom_id": "r", **{f"body.{key}": value for key, value in BODY.items()}},
}


@pytest.fixture
def read(tmp_path):
    (tmp_path / "data/pictures").mkdir(parents=True)
    (tmp_path / "data/cat.png").write_bytes(CAT)
    (tmp_path / "data/pictures/dog.png").write_bytes(DOG)

    def read(rows, save=jsonl, **options):
        save(path := tmp_path / "data/requests", rows)
        return read_task(path, None, (), None, sort_arguments("model", None, None, None, options)).requests

    return read


def jsonl(path, rows, encoding="utf-8", end="\n"):
    path.write_bytes("".join(json.dumps(row, ensure_ascii=False) + end for row in rows).encode(encoding))


def cells(rows, spell=json.dumps):
    return [list(rows[0]), *([spell(v) if isinstance(v, list | dict) else v for v in row.values()] for row in rows)]


def table(path, rows, spell=json.dumps, encoding="utf-8-sig", **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows(cells(rows, spell))


def workbook(path, rows):
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        for number, row in enumerate(cells(rows)):
            sheet.write_row(number, 0, row)


SAVED = {
    "JSONL": jsonl,
    "by Notepad": partial(jsonl, encoding="utf-8-sig", end="\r\n\r\n"),
    "by PowerShell": partial(jsonl, encoding="utf-16", end="\r\n"),
    "as an array": lambda path, rows: path.write_text(json.dumps(rows, indent=1)),
    "CSV with semicolons": partial(table, delimiter=";"),
    "CSV by pandas": partial(table, spell=repr, encoding="utf-8"),
    "xlsx": workbook,
}


def turns(case):
    messages = case.conversation().messages
    return [(turn.role, [getattr(part, "data", part) for part in turn.parts]) for turn in messages]


@pytest.mark.parametrize("layout", LOGS)
def test_a_logged_request_is_the_same_in_every_layout_however_it_is_saved(read, layout):
    for saved, save in SAVED.items():
        requests = read([LOGS[layout]] * 2, save)

        assert [(turns(case), case.max_new_tokens) for case in requests.cases] == [(TURNS, 7)] * 2, saved
        assert len({case.index for case in requests.cases}) == 2
        (note,) = requests.notes
        assert note.endswith("temperature (in 2) and reasoning_content (in 2).")


@pytest.mark.parametrize("saved", SAVED)
def test_open_prompts_are_asked_as_they_are_written(read, saved):
    rows = [
        {"ID": "a", "Image": "cat.png", "Prompt": "Which, really?\nA. a cat\nB. a dog"},
        {"ID": "b", "Image": ["pictures/dog.png", url(CAT)], "Prompt": 'First <image> then <image>; "why"?'},
        {"ID": "c", "Image": "", "Prompt": "[1, 2] is a list"},
    ]
    assert {case.index: turns(case) for case in read(rows, SAVED[saved]).cases} == {
        "a": [("user", [CAT, "Which, really?\nA. a cat\nB. a dog"])],
        "b": [("user", ["First ", DOG, " then ", CAT, '; "why"?'])],
        "c": [("user", ["[1, 2] is a list"])],
    }


def test_other_tools_layouts(read):
    asked = [("user", [CAT, "Hi"])]
    parts = [{"type": "input_image", "image_url": url(CAT)}, {"type": "input_text", "text": "Hi"}]
    rows = [
        {"messages": [user({"type": "image"}, "Hi")], "images": ["cat.png"]},
        {
            "image": "cat.png",
            "conversations": [{"from": "human", "value": "<image>Hi"}, {"from": "gpt", "value": "Oh"}],
        },
        {"body": {"instructions": "Be brief.", "input": [{"role": "user", "content": parts}]}},
        {"messages": [user("Hi"), {"role": "assistant", "content": "Oh"}], "continue_final_message": True},
    ]
    cases = read(rows).cases
    assert list(map(turns, cases)) == [asked, asked, [TURNS[0], *asked], [("user", ["Hi"]), ("assistant", ["Oh"])]]
    assert [case.conversation().continue_final for case in cases] == [False, False, False, True]


def test_what_is_left_out_or_cut_is_said(read):
    rows = [
        {"body": {"model": "text-embedding-3-small", "input": "to embed"}},
        {"messages": [user("Hi"), {"role": "tool", "content": "4"}]},
        {"messages": [user({"type": "input_audio"})]},
        {"messages": [user("Hi"), {"role": "assistant", "content": "Hello"}], "max_completion_tokens": 900},
        {"messages": [user("Past the limit", image("missing.png"))]},
    ]
    requests = read(rows, limit=1)

    assert [(case.index, case.max_new_tokens, turns(case)) for case in requests.cases] == [(4, 128, [("user", ["Hi"])])]
    assert requests.left_out == 2
    said = " ".join(requests.notes)
    for words in ("cut to 128", "logged reply", "no reply: row 1", "tool call: row 2", "'input_audio': row 3"):
        assert words in said


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"messages": json.dumps(MESSAGES)[:99]}], {}, "row 1: messages is not a whole request"),
        ([{"messages": [user(image(url(CAT)[:99] + "... (truncated)"))]}], {}, "row 1, image 1.*not valid base64"),
        ([{"messages": [user(image(url(CAT)[:98]))]}], {}, "row 1, image 1"),
        ([{"messages": [user(image("../outside.png"))]}], {}, "lies outside"),
        ([{"messages": [user("Hi")], "image": "../outside.png"}], {}, "lies outside"),
        ([{"messages": [user({"type": "image"}, "Hi")]}], {}, "1 image part with no source, and the row has 0"),
        ([{"messages": [{"role": "robot", "content": "Hi"}]}], {}, "row 1: Message 1 has the role 'robot'"),
        ([{**BODY, "max_tokens": "many"}], {}, "row 1 holds a value of max_tokens that is not a whole number"),
        ([{"prompt": " "}], {}, "row 1 holds an empty prompt"),
        ([{"prompt": "Hi", "image": "cta.png"}], {}, "'cta.png' is not base64"),
        ([{"custom_id": "r", "response": {"body": REPLY}}], {}, "no request that can be asked"),
        ([BODY], {"rotate": True}, "--rotate needs questions with options"),
        ([{"question": "Hi", "A": "x", "B": "y"}], {"allow_image_host": ["*"]}, "not to a benchmark"),
    ],
)
def test_mistakes_name_the_row_and_the_fix(read, tmp_path, rows, options, message):
    (tmp_path / "outside.png").write_bytes(CAT)
    with pytest.raises(UserError, match=message):
        read(rows, **options)


def test_a_url_is_fetched_once_and_only_from_an_allowed_host(read, tmp_path):
    asked = []

    class Files(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Files, directory=tmp_path / "data")) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/cat.png"
        rows = [{"messages": [user(image(address), "Hi")]}, {"image": address, "prompt": "Hi"}]
        refusals = {(): "Give --allow-image-host 127.0.0.1", ("pictures.example",): "not fetch", ("*",): "no public"}
        for hosts, message in refusals.items():
            with pytest.raises(UserError, match=message):
                read(rows, allow_image_host=hosts)
        assert asked == []
        cases = read(rows, allow_image_host=["127.0.0.1"]).cases
        server.shutdown()

    assert (list(map(turns, cases)), asked) == ([[("user", [CAT, "Hi"])]] * 2, ["/cat.png"])
