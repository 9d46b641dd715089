import base64
import json
import logging
import pickle
import shutil

import numpy as np
import pytest
import safetensors.numpy

import llava_trt
from llava_trt.server.grammar import MAX_SUBSCHEMAS
from tests.server.support import CHAT, data_url, error_of, image, question, serving, text_of, user
from tests.support import tiny

JSON = {"Content-Type": "application/json"}
PICTURE = data_url(tiny.picture())


def schema(content):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": content}}}


def chain(length):
    """A schema in which each definition refers to the next."""
    links = {str(number): {"$ref": f"#/$defs/{number + 1}"} for number in range(length - 1)}
    return schema({"$ref": "#/$defs/0", "$defs": {**links, str(length - 1): {"type": "null"}}})


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"temprature": 1}, "temprature", "not supported"),
        ({"tools": [{"type": "function"}]}, "tools", "tool calling, which this server does not support"),
        ({"tool_choice": "required"}, "tool_choice", "tool calling"),
        ({"temperature": -1}, "temperature", "greater than"),
        ({"skip_special_tokens": False}, "skip_special_tokens", "not supported, except at its default"),
        ({"stop_token_ids": [5]}, "stop_token_ids", "not supported"),
        ({"max_tokens": 0}, "max_tokens", "greater than"),
        ({"stop": ["a", ""]}, "stop[1]", "at least 1"),
        ({"n": 100}, "n", "--max-queue"),
        ({"logit_bias": {"99999": 1}}, None, "outside the vocabulary"),
        ({"top_logprobs": 2}, None, "needs logprobs"),
        ({"min_tokens": 9}, None, "exceeds max_tokens"),
        ({"continue_final_message": True}, None, "the assistant's"),
        ({"add_generation_prompt": False}, None, "exactly one"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [{"role": "robot", "content": "x"}]}, "messages[0].role", "'user'"),
        ({"messages": [{"role": "tool", "content": "x", "tool_call_id": "1"}]}, "messages[0]", "tool calling"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls", "tool calling"),
        ({"messages": [{"role": "user"}]}, "messages[0].content", "required"),
        ({"messages": [user({"type": "input_audio"})]}, "messages[0].content[0]", "text or image_url"),
        ({"messages": [user("x", image(7, detail="x"))]}, "messages[0].content[1].image_url.detail", "'auto'"),
        ({"messages": [user({"type": "text"})]}, "messages[0].content[0].text", "required"),
        ({"messages": [user(image(b"not a picture"))]}, None, "Cannot read image 1"),
        ({"messages": [user(image(), image("data:image/png;base64,!"))]}, None, "Cannot read image 2"),
        ({"messages": [user(*[image()] * 9)]}, "messages", "--max-images"),
        ({"messages": [user("cat " * 600)]}, None, "tokens"),
        ({"messages": [user("x" * 20_000_000)]}, None, "20000000 characters"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "go together"),
        (schema({"type": "nonsense"}), None, "Cannot enforce"),
        (schema({"type": "array", "uniqueItems": True}), None, "uniqueItems"),
        (schema({"type": "string", "pattern": "(?=a)"}), None, "look-ahead"),
        (schema({"const": "a</s>"}), "response_format", "special tokens"),
        ({"guided_choice": ["a", "</s>"]}, "guided_choice", "special tokens"),
        (chain(1500), None, "1502 subschemas"),
        ({"guided_choice": ["a" * 10**6]}, None, "1000000 characters"),
        ({"guided_choice": ["a"], **schema({})}, None, "only one of"),
        ({"guided_choice": ["a"], "ignore_eos": True}, None, "ignore_eos"),
    ],
)
def test_a_mistake_is_a_400_that_names_it(server, fields, param, words):
    error = error_of(server.chat(**fields, stream=True))  # A stream is the harder case, as its status goes first.
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert words in error["message"]


def test_the_longest_chain_of_references_allowed_fits_the_stack(server):
    assert text_of(server.chat(**chain(MAX_SUBSCHEMAS - 2), max_tokens=8)) == "null"


def test_fields_that_cannot_change_the_reply_are_accepted(server):
    neutral = {"user": "u", "tools": [], "tool_choice": "auto", "store": False, "audio": None, "stop": None, "n": None}
    assert text_of(server.chat(**neutral)) == text_of(server.chat())
    named = [user("what is this") | {"name": "agent"}]
    assert text_of(server.chat(messages=named, model="", chat_template_kwargs={})) == text_of(server.chat())


def test_an_empty_reply_may_come_back_as_null(server):
    def after(reply):
        return text_of(server.chat(messages=[user("a"), {"role": "assistant", "content": reply}, user("b")]))

    assert after(None) == after("")


def test_vllms_defaults_are_accepted_when_spelled_out(server):
    off = dict.fromkeys(("echo", "use_beam_search", "include_stop_str_in_output", "ignore_eos"), False)
    on = dict.fromkeys(("skip_special_tokens", "spaces_between_special_tokens"), True)
    defaults = {**off, **on, "best_of": 1, "length_penalty": 1.0, "stop_token_ids": [], "stop": [], "priority": 0}
    assert text_of(server.chat(**defaults)) == text_of(server.chat())
    assert server.post("/v1/completions", json={"prompt": "a", "suffix": "", **defaults}).status_code == 200


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"null",
        b"\xff\xfe",
        b"[" * 100_000,
        b'{"messages": [{"role": "user", "content": "\\ud800"}]}',
        b'{"messages": [{"role": "user", "content": "a"}], "temperature": NaN}',
        b'{"messages": [{"role": "user", "content": "a"}], "temperature": 1e999}',
    ],
    ids=lambda body: repr(body[-12:]),
)
def test_a_body_that_is_no_json_object_is_a_400(server, body):
    assert error_of(server.post(CHAT, content=body, headers=JSON))["message"]


def test_a_form_post_from_another_site_is_refused(server):
    response = server.post(CHAT, content=json.dumps(question()), headers={"Content-Type": "text/plain"})
    assert "Content-Type: application/json" in error_of(response)["message"]


@pytest.mark.parametrize(
    "fields",
    [{}, {"prompt": []}, {"prompt": [10**6]}, {"prompt": [5, 4]}, {"prompt": "a</s>"}, {"prompt": "a", "echo": True}],
)
def test_a_bad_completion_prompt_is_a_400(server, fields):
    assert error_of(server.post("/v1/completions", json=fields))["message"]


def test_unknown_routes_and_methods_have_the_same_shape(server):
    assert error_of(server.post("/v1/embeddings", json={}), 404)["type"] == "not_found_error"
    assert "/docs" in error_of(server.get(CHAT), 405)["message"]


@pytest.mark.parametrize(
    "fields",
    [
        {"model": PICTURE},
        {PICTURE: 1},
        {"temperature": PICTURE},
        {"logit_bias": {PICTURE: 1}},
        {"messages": [{"role": PICTURE, "content": "x"}]},
        {"messages": [user({"type": PICTURE})]},
        {"messages": [user({"type": "image_url", "image_url": PICTURE})]},
        {"messages": [user(image(PICTURE[:-400]))]},
        {"messages": [user(image(PICTURE.partition(",")[2]))]},
        schema({"type": PICTURE}),
    ],
    ids=range(10),
)
def test_an_error_never_echoes_an_image(server, fields):
    response = server.chat(**fields)
    assert response.status_code in (400, 404)
    assert PICTURE[30:50] not in response.text
    assert len(response.text) < 800


@pytest.mark.parametrize("parts", [["a </s> b"], ["<image>", image()], ["<ima", "ge>"], ["<ima ", " ge>"], ["<s>"]])
def test_a_typed_special_token_is_refused(server, parts):
    error = error_of(server.chat(*parts))
    assert (error["code"], error["param"]) == ("special_token", "messages[0].content")


def test_other_markup_stays_text(server):
    assert server.chat("<b> < image> {{ messages }}").status_code == 200


def test_a_system_message_that_the_template_drops_is_refused(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints("text"), tmp_path / "model")
    template = tiny.STRING_TEMPLATE.replace("in messages", "in messages if message.role != 'system'")
    (folder / "chat_template.jinja").write_text(template)
    with llava_trt.load(folder, backend="onnx", threads=1) as model, serving(model) as server:
        response = server.chat(messages=[{"role": "system", "content": "Be brief."}, user("hi")])
        assert "system message" in error_of(response)["message"]
        assert "text only" in error_of(server.chat(image(), "hi"))["message"]
        assert server.chat("hi").status_code == 200


def test_low_detail_is_refused_only_where_it_would_matter(models, server):
    assert text_of(server.chat(image(detail="low"))) == text_of(server.chat(image()))
    with serving(models("idefics3")) as tiled:
        assert "--no-tiling" in error_of(tiled.chat(image(detail="low")))["message"]
        assert tiled.chat(image(detail="high")).status_code == 200


def test_size_limits_apply_before_the_body_is_read(model):
    with serving(model, max_body_mib=1) as server:
        with server.send_raw(question(), missing_bytes=2**40) as connection:
            assert connection.recv(100).startswith(b"HTTP/1.1 413")
        chunked = server.post(CHAT, content=(b" " * 2**16 for _ in range(20)), headers=JSON)
        assert "--max-body-mib" in error_of(chunked, 413)["message"]
        assert "commas" in error_of(server.post(CHAT, content=b"[" + b"[]," * 300_000, headers=JSON), 413)["message"]
        huge = b"P6 20000 20000 255 "
        assert "--max-image-megapixels" in error_of(server.chat(image(huge)))["message"]
        assert server.slots_in_use() == 0


def encoded(array):
    return base64.b64encode(safetensors.numpy.save({"inputs_embeds": array})).decode()


@pytest.mark.parametrize(
    ("embeds", "words"),
    [
        ("!", "not base64"),
        (base64.b64encode(pickle.dumps(np.zeros((3, 64)))).decode(), "from prompt_embeds: "),
        (encoded(np.zeros((3, 63), np.float32)), "shape"),
        (encoded(np.zeros((0, 64), np.float32)), "shape [0, 64]"),
        (encoded(np.zeros((600, 64), np.float32)), "600 tokens"),
        (encoded(np.zeros((3, 64), np.int32)), "int32"),
        (encoded(np.full((3, 64), np.nan, np.float32)), "NaN"),
        (encoded(np.full((3, 64), 1e300)), "Overflow"),
    ],
    ids=range(8),
)
def test_prompt_embeds_are_checked(server, embeds, words):
    assert words in error_of(server.post("/v1/completions", json={"prompt_embeds": embeds}))["message"]


def test_prompt_embeds_are_off_by_default(model):
    with serving(model) as server:
        response = server.post("/v1/completions", json={"prompt_embeds": encoded(np.zeros((3, 64), np.float32))})
    assert "--allow-prompt-embeds" in error_of(response)["message"]


def test_what_the_back_end_cannot_do_is_a_400(server, model, monkeypatch):
    monkeypatch.setattr(model.pipeline.language, "capabilities", frozenset())
    for field, value in {"logprobs": True, "guided_choice": ["a"], "prompt_embeds": ""}.items():
        assert error_of(server.chat(**{field: value}, stream=True))["message"].startswith(f"{field} needs")


def test_logs_hold_no_prompt_even_when_a_stage_fails(model, caplog):
    def prompter(conversation, layouts):
        raise RuntimeError(repr(conversation))

    secret = "my " + "diary"
    with caplog.at_level(logging.INFO), serving(model.replace(prompt=prompter)) as server:
        response = server.post(CHAT, json=question(image(), secret), params={"note": "diary"})
    log = "\n".join(record.getMessage() for record in caplog.records if not record.name.startswith("httpx"))
    assert error_of(response, 500)["type"] == "server_error"
    assert "RuntimeError" in log
    assert f"POST {CHAT} 500" in log
    assert "diary" not in log + response.text
