import base64
import io
import re

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.server.support import CHAT, image, serving, user, wait_until
from tests.support import tiny

HAND_OVER = """([how, encoded]) => {
  const data = new DataTransfer();
  data.items.add(new File([Uint8Array.from(atob(encoded), (c) => c.charCodeAt(0))], "a.png", { type: "image/png" }));
  const event = how === "drop"
    ? new DragEvent("drop", { dataTransfer: data, bubbles: true, cancelable: true })
    : new ClipboardEvent("paste", { clipboardData: data, bubbles: true });
  document.getElementById("text").dispatchEvent(event);
}"""
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"

expect.set_options(timeout=30_000)


def ask(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def attach(page, name, content):
    page.set_input_files("#file", {"name": name, "mimeType": "image/png", "buffer": content})


def noise(side, kind):
    """A picture that does not compress."""
    buffer = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(256, size=(side, side, 3), dtype=np.uint8)).save(buffer, kind)
    return buffer.getvalue()


def ask_about(page, name, content):
    attach(page, name, content)
    expect(page.locator("#attached img")).to_have_count(1)
    ask(page, "what is this")


def sent(page, text):
    with page.expect_request("**/chat/completions") as request:
        ask(page, text)
    return request.value.post_data_json["messages"]


def reply_shortly(page):
    """The page's requests get one fixed word, which is quicker than the model."""
    body = 'data: {"choices": [{"delta": {"content": "fine"}}]}\n\ndata: [DONE]\n\n'
    page.route("**/chat/completions", lambda route: route.fulfill(body=body))


def test_images_and_a_question_get_the_models_answer(page, server, model):
    page.goto(server.url)
    expect(page.locator("header")).to_contain_text(re.compile(r"back end: onnx\s*self-check: passed"))
    for seed, how in enumerate(["drop", "paste", "choose"]):
        if how == "choose":
            attach(page, "a.png", tiny.picture(seed))
        else:
            page.evaluate(HAND_OVER, [how, base64.b64encode(tiny.picture(seed)).decode()])
        expect(page.locator("#attached img")).to_have_count(seed + 1)
    ask(page, "what is this")
    expect(page.locator(".assistant small")).to_contain_text("tokens")
    expected = model.generate([user(*map(image, range(3)), "what is this")])
    assert page.text_content(".assistant p") == expected.text.lstrip()
    assert page.locator(".user img").first.evaluate("image => image.naturalWidth") == 48


def test_an_answer_streams_and_can_be_stopped(page, valve):
    with serving(valve.model) as server:
        page.goto(server.url)
        ask(page, "what is this")
        expect(page.locator(".assistant p")).to_have_text(re.compile(r"^\d+ \d+ $"))
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".assistant small")).to_have_text("stopped")
        wait_until(lambda: server.metric("requests_total", status="499") == 1)
        valve.open.set()
        with page.expect_request("**/chat/completions") as second:
            ask(page, "go on")
        assert [message["role"] for message in second.value.post_data_json["messages"]] == ["user", "assistant", "user"]
        page.get_by_role("button", name="New chat").click()
        expect(page.locator("article")).to_have_count(0)


class SaysMarkup:
    def push(self, token_id):
        return ""

    def flush(self):
        return MARKUP


def test_markup_stays_text_and_the_key_is_asked_for(page, model):
    with serving(model.replace(detokenize=SaysMarkup), api_key="sesame", served_model_name=MARKUP) as server:
        page.goto(server.url)
        page.get_by_label("API key").fill("sesame")
        page.keyboard.press("Enter")
        expect(page.locator("h1")).to_have_text(MARKUP)
        ask(page, MARKUP)
        expect(page.locator("article p")).to_have_text([MARKUP, MARKUP])
        page.reload()
        expect(page.locator("article p")).to_have_text([MARKUP, MARKUP])
        assert page.locator("img, b").count() == 0
        expect(page.get_by_label("API key")).to_be_visible()
        expect(page.get_by_label("API key")).to_have_value("")
        assert "sesame" not in page.evaluate("JSON.stringify([sessionStorage, history.state, location.href])")
        assert page.context.storage_state(indexed_db=True) == {"cookies": [], "origins": []}


def test_a_refused_question_comes_back_for_editing(page, server):
    page.goto(server.url)
    ask(page, "what is <image>")
    expect(page.get_by_role("alert")).to_contain_text("special tokens")
    expect(page.get_by_label("Message")).to_have_value("what is <image>")
    expect(page.locator("article")).to_have_count(0)


def test_new_chat_empties_the_box_and_what_a_reload_brings_back(page, server):
    page.goto(server.url)
    reply_shortly(page)
    ask(page, "first")
    expect(page.locator(".assistant small")).to_contain_text("first token")
    attach(page, "old.png", tiny.picture())
    expect(page.locator("#attached img")).to_have_count(1)
    page.get_by_label("Message").fill("an old question")
    for start in (page.get_by_role("button", name="New chat").click, page.reload):
        start()
        expect(page.get_by_label("Message")).to_have_value("")
        expect(page.locator("img, article")).to_have_count(0)
    assert sent(page, "Hi") == [user("Hi")]


def test_a_double_click_sends_once_and_stopped_is_in_sight(page, valve):
    page.set_viewport_size({"width": 360, "height": 480})
    with serving(valve.model) as server:
        page.goto(server.url)
        attach(page, "a.png", noise(300, "PNG"))
        expect(page.locator("#attached img")).to_have_count(1)
        page.get_by_label("Message").fill("what is this\n" * 6)
        page.get_by_role("button", name="Send").dblclick()
        expect(page.locator(".assistant p")).to_have_text(re.compile(r"^\d+ \d+ $"))
        expect(page.locator(".assistant p")).to_be_in_viewport()
        page.locator("#log").evaluate("log => log.scrollTo(0, 0)")
        page.get_by_role("button", name="Stop").click()
        expect(page.get_by_text("stopped")).to_be_in_viewport(ratio=0.9)
        attach(page, "b.png", tiny.picture())  # The box grows, and the conversation gets less room.
        expect(page.locator("#attached img")).to_have_count(1)
        expect(page.get_by_text("stopped")).to_be_in_viewport(ratio=0.9)
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        valve.open.set()


def test_a_reload_keeps_an_unfinished_answer_and_the_box_in_this_tab_only(page, valve):
    with serving(valve.model) as server:
        page.goto(server.url)
        ask_about(page, "a.png", tiny.picture())
        expect(page.locator(".assistant p")).to_have_text(re.compile(r"^\d+ \d+ $"))
        answer = {"role": "assistant", "content": page.text_content(".assistant p")}
        page.get_by_label("Message").fill("go")
        page.reload()
        expect(page.get_by_label("Message")).to_have_value("go")
        expect(page.locator(".assistant small")).to_have_text("stopped")
        valve.open.set()
        assert sent(page, "go on") == [user(image(), "what is this"), answer, user("go on")]
        assert page.context.storage_state(indexed_db=True) == {"cookies": [], "origins": []}


@pytest.mark.parametrize(
    ("kind", "note", "kept"), [("BMP", "smaller copy of big", 1), ("TIFF", "too large to keep", 0)]
)
def test_a_reload_keeps_a_conversation_whose_picture_is_too_large_to_store(page, server, kind, note, kept):
    page.goto(server.url)
    page.evaluate("sessionStorage.filler = 'x'.repeat(4.7e6)")  # A picture of many megabytes would be slow.
    reply_shortly(page)
    ask_about(page, "big", noise(450, kind))
    expect(page.locator(".assistant small")).to_contain_text("first token")
    page.reload()
    expect(page.locator("article p")).to_have_text(["what is this", "fine"])
    expect(page.get_by_text(note)).to_be_visible()
    messages = sent(page, "go on")
    assert len(messages[0]["content"]) == 1 + kept
    assert server.post(CHAT, json={"messages": messages, "max_tokens": 1}).status_code == 200


def test_a_full_conversation_and_a_lost_server_are_explained(page, model):
    with serving(model) as server:
        page.goto(server.url)
        long = "what is this " * model.pipeline.language.limits.max_seq_len
        ask(page, long)
        expect(page.get_by_role("alert")).to_contain_text("Shorten it")
        reply_shortly(page)
        ask(page, long)
        expect(page.locator(".assistant small")).to_contain_text("first token")
        page.unroute("**/chat/completions")
        ask(page, "Hi")
        expect(page.get_by_role("alert")).to_contain_text(re.compile("conversation is full.*New chat"))
    ask(page, "Hi")
    expect(page.get_by_role("alert")).to_contain_text("The server cannot be reached")
    expect(page.get_by_label("Message")).to_have_value("Hi")


def test_a_bad_picture_is_refused_at_once_and_by_name(page, model):
    with serving(model, max_body_mib=1) as server:
        page.goto(server.url)
        expect(page.locator("#backend")).to_be_visible()
        for name, content, reason in [
            (MARKUP, b"not a picture", "It is damaged"),
            ("cut.png", noise(64, "PNG")[:2000], "It is damaged"),
            ("cut.jpg", noise(64, "JPEG")[:2000], "It is damaged"),
            ("large.bmp", noise(520, "BMP"), "It is over this server's limit of 0.75 MiB"),
        ]:
            attach(page, name, content)
            expect(page.get_by_role("alert")).to_contain_text(f"Cannot use {name}. {reason}")
        assert page.locator("img, b").count() == 0
        ask_about(page, "cut.tif", noise(64, "TIFF")[:2000])  # Only the server can judge this one.
        expect(page.get_by_role("alert")).to_contain_text("Cannot read cut.tif")


def test_the_openapi_page_needs_nothing_from_outside(page, server):
    page.goto(f"{server.url}/docs")
    expect(page.locator(".opblock-summary-path").first).to_contain_text("/v1")
