"""A log of replies passes only on evidence, and is blamed only for what it shows."""

import base64
import json
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

import llava_trt
from llava_trt.diagnosis.logged.draws import Spread
from llava_trt.diagnosis.logged.findings import conclude
from llava_trt.diagnosis.logged.ledger import NO_TEMPERATURE, Ledger
from llava_trt.diagnosis.logged.tally import BAR, Tally
from llava_trt.diagnosis.logged.weighing import Weighed, weigh_draws
from llava_trt.diagnosis.measurements import Measurements
from llava_trt.errors import UserError
from llava_trt.language.sampling import Sampling
from llava_trt.options import LoadOptions
from llava_trt.requests.logs.exchanges import Exchanges
from llava_trt.requests.options import DataOptions
from tests.support import tiny, tiny_others

ASKED = {"role": "user", "content": "Hi"}
SAID = {"role": "assistant", "content": "Hello"}
REQUEST = {"messages": [ASKED], "temperature": 0.7}
RESPONSE = {"choices": [{"message": SAID, "finish_reason": "stop"}]}
PARTS = [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Hello"}]}]
READ = {
    "OpenAI's": {"request": REQUEST, "response": RESPONSE},
    "as text": {"request": json.dumps(REQUEST), "response": json.dumps(RESPONSE)},
    "a batch": {"body": REQUEST, "response": {"status_code": 200, "body": RESPONSE}, "error": None},
    "a last turn": {"messages": [ASKED, SAID], "temperature": 0.7},
    "Responses": {"request": {"input": "Hi", "temperature": 0.7}, "response": {"output": PARTS, "text": {"a": 1}}},
    "Anthropic's": {"params": REQUEST, "result": {"message": {"content": [{"type": "text", "text": "Hello"}]}}},
    "Ollama's": {"request": {"messages": [ASKED], "options": {"temperature": 0.7}}, "response": {"message": SAID}},
    "Langfuse's": {"input": [ASKED], "modelParameters": {"temperature": "0,7"}, "output": SAID},
    "a prompt": {"prompt": "Hi", "temperature": 0.7, "completion": "Hello"},
}
LEFT_OUT = [
    ({"question": "Hi", "answer": "Hello"}, "no reply"),
    ({**REQUEST, "response": {"error": {"message": "Busy"}}}, "an error"),
    ({**REQUEST, "status": 500, "response": "Internal Server Error"}, "an error"),
    ({**REQUEST, "response": json.dumps(RESPONSE)[:-9]}, "cut short"),
    ({**REQUEST, "response": 'data: {"choices": []}'}, "not written as JSON"),
    ({**REQUEST, "response": {"message": {**SAID, "reasoning_content": "Hm"}}}, "reasoning"),
    ({**REQUEST, "response_format": {"type": "json_object"}, "response": RESPONSE}, "response_format"),
    ({**REQUEST, "top_p": 7, "response": RESPONSE}, "out of range"),
    ({"messages": [ASKED, SAID], "response": " there"}, "both a last turn"),
    ({"prompt": "Hi", "result": "ok", "output": "Hello"}, "could be the reply (result, output)"),
    ({"prompt": "Hi", "response": ""}, "an empty reply"),
    ({**REQUEST, "response": {"choices": [{"message": {**SAID, "content": "\n" * 30}}]}}, "an empty reply"),
]


def write(folder, rows):
    (path := folder / "log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.mark.parametrize("shape", READ)
def test_each_shape_gives_the_same_exchange(tmp_path, shape):
    [one] = Exchanges(write(tmp_path, [READ[shape]]), DataOptions(), LoadOptions())
    assert (one.case.row.question, one.reply.text, one.settings["temperature"]) == ("Hi", "Hello", 0.7)


@pytest.mark.parametrize(("row", "reason"), LEFT_OUT)
def test_a_row_that_cannot_be_replayed_is_counted(tmp_path, row, reason):
    log = Exchanges(write(tmp_path, [READ["OpenAI's"], row]), DataOptions(), LoadOptions())
    assert [one.index for one in log] == [1]
    assert log.missed == 1
    assert reason in log.notes()[0]


@pytest.mark.parametrize("text", ["[]", "None"])
def test_a_reply_that_looks_like_an_empty_cell_is_read(tmp_path, text):
    row = {**REQUEST, "response": {"choices": [{"message": {**SAID, "content": text}}]}}
    assert [one.reply.text for one in Exchanges(write(tmp_path, [row]), DataOptions(), LoadOptions())] == [text]


@pytest.mark.parametrize("flag", [{"sweep": True}, {"allow_kl": 0.1}, {"ignore": ["rope"]}, {"prompt": "Hi"}])
def test_a_flag_that_needs_an_engine_is_refused(tmp_path, flag):
    with pytest.raises(UserError, match="cannot apply"):
        llava_trt.diagnose(write(tmp_path, [READ["OpenAI's"]]), reference="unused", **flag)


def drawn(temperature=0.7, noise=0.0, top_k=0, logged_top_k=0):
    random = np.random.default_rng(0)
    logits = random.exponential(1.5, (1500, 60))
    scores = (logits + noise * random.normal(size=logits.shape)) / temperature
    scores[scores < np.sort(scores)[:, [-top_k]]] = -np.inf
    tokens = (scores + random.gumbel(size=scores.shape)).argmax(axis=1)
    return Tally() + weigh_draws(Spread.of(logits, tokens, 0.7, 0.02), Sampling(top_k=logged_top_k), Sampling())


def test_a_cut_that_was_not_logged_is_no_fault_and_no_pass():
    unlogged, logged = drawn(top_k=40), drawn(top_k=3, logged_top_k=3)
    assert max(unlogged.deviation, logged.deviation) < 1
    assert not logged.unsettled
    assert drawn(top_k=3).unsettled
    assert drawn(logged_top_k=3).outside > 100


def test_noise_in_the_logits_is_told_from_a_temperature():
    hot, noisy = drawn(temperature=0.9), drawn(noise=1)
    assert min(hot.deviation, noisy.deviation) > BAR
    assert hot.odds_against_heat < 0 < noisy.odds_against_heat


@pytest.mark.parametrize(
    ("assumption", "pictured", "gross", "doubt"),
    [
        (NO_TEMPERATURE, False, False, ""),
        (NO_TEMPERATURE, True, False, "the requests with a picture"),
        ("no repetition_penalty", False, True, "why row 7 deviates"),
    ],
)
def test_an_assumption_hides_no_doubt(assumption, pictured, gross, doubt):
    ledger, found = Ledger(), Measurements(model="log", engine="log", reference="reference", environment={})
    ledger.sure, ledger.totals["replies"] = drawn() + drawn(), 2
    case = SimpleNamespace(has_images=pictured, row=SimpleNamespace(question="Hi"))
    replay = SimpleNamespace(exchange=SimpleNamespace(index=7, case=case))
    ledger.add(replay, Weighed(Tally(requests=1, tokens=3), "It is odd.", gross, 0), assumption)
    conclude(ledger, found)
    assert bool(found.unmeasured) == bool(doubt)
    assert doubt in str(found.unmeasured)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny.text(tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="module")
def replies(checkpoint):
    """Rows that plain transformers answered, with all that a log can hold."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(checkpoint, padding_side="left")
    # A random model would write bytes that are no text.
    unwritable = [token for token in range(len(tokenizer)) if not tokenizer.decode(token).strip().isalpha()]
    unwritable += [token for token in range(len(tokenizer)) if not tokenizer.decode(token).isascii()]
    bias = {str(token): -100 for token in unwritable}

    @cache
    def replies(temperature=0.7, noise=0.0, word="cat", rows=24):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_pretrained(checkpoint).requires_grad_(False)
        model.lm_head.weight += noise * model.lm_head.weight.std() * torch.randn_like(model.lm_head.weight)
        chats = [[{"role": "user", "content": f"{word} {number + 10}"}] for number in range(rows)]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        drawing = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}
        wanted = {"output_logits": True, "return_dict_in_generate": True, "suppress_tokens": unwritable}
        made = model.generate(**inputs, **drawing, **wanted, max_new_tokens=48)
        tokens = made.sequences[:, -48:]
        odds = torch.stack(made.logits, 1).log_softmax(-1).gather(2, tokens[..., None])[..., 0]
        return [
            {"messages": chat, "logit_bias": bias, "response": tokenizer.decode(ids), "token_ids": ids}
            | {"logprobs": logprobs, "prompt_token_ids": prompt}
            for chat, ids, logprobs, prompt in zip(
                chats, tokens.tolist(), odds.tolist(), inputs["input_ids"].tolist(), strict=True
            )
        ]

    return replies


@pytest.fixture
def diagnosed(checkpoint, tmp_path):
    def diagnosed(rows, *kept, temperature=0.7, **options):
        rows = [{key: row[key] for key in ("messages", "logit_bias", "response", *kept)} for row in rows]
        log = write(tmp_path, [row | {"temperature": temperature} for row in rows])
        result = llava_trt.diagnose(log, reference=checkpoint, threads=1, **options)
        return result["verdict"], [(cause["stage"], *cause["stages"]) for cause in result["causes"]], result

    return diagnosed


def test_a_pass_needs_enough_replies_and_leaves_no_traces(diagnosed, replies, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAVA_TRT_CACHE", str(tmp_path / "cache"))
    verdict, _, result = diagnosed(replies(), "token_ids", output=tmp_path / "report")
    assert (verdict, result["evidence"]["requests"], result["evidence"]["tokens"]) == ("match", 24, 24 * 48)
    assert len(list((tmp_path / "cache").rglob("records/*"))) == 1
    assert diagnosed(replies(), "token_ids", limit=2)[0] == "inconclusive"
    assert diagnosed(replies()[:1] * 12, "token_ids")[2]["evidence"]["requests"] == 1


def test_empty_replies_rule_out_a_pass(diagnosed, replies):
    verdict, _, result = diagnosed([*replies(), replies()[0] | {"response": "", "token_ids": []}], "token_ids")
    assert verdict == "inconclusive"
    assert "why the reply is empty in 1 row" in str(result["summary"])


def test_rows_that_are_left_out_are_held_against_rows_and_not_choices(checkpoint, replies, tmp_path):
    first = replies()[0]
    choices = [{"text": first["response"], "token_ids": first["token_ids"]}] * 3
    rows = [{"messages": first["messages"], "response": {"choices": choices}}, *[LEFT_OUT[1][0]] * 2]
    assert "most of the log" in str(llava_trt.diagnose(write(tmp_path, rows), reference=checkpoint)["summary"])


@pytest.mark.parametrize("beams", [1, 4])
def test_a_log_of_an_encoder_decoder_model(tmp_path, beams):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    (folder := tmp_path / "bart").mkdir()
    folder = tiny_others.TEXT_RECIPES["bart"](folder)
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    model.generation_config.update(num_beams=beams, length_penalty=1.0, early_stopping=False)
    model.generation_config.save_pretrained(folder)

    def spans():
        rows = []
        for text in (" ".join(tiny.WORDS.split()[at : at + 5]) for at in range(8)):
            [ids] = model.generate(tokenizer(text, return_tensors="pt").input_ids, max_new_tokens=12).tolist()
            rows.append({"prompt": text, "temperature": 0, "max_tokens": 12, "token_ids": ids})
        found = llava_trt.diagnose(write(tmp_path, rows), reference=folder, threads=1, dtype="float32")
        return [cause["stages"] for cause in found["causes"]]

    assert spans() == []
    model.get_encoder().layers[1].fc2.weight.data *= 3
    assert beams > 1 or spans() == [["prompt", "encoder", "language", "sampling"]]


def test_log_probabilities_narrow_the_blame(diagnosed, replies):
    shown = ("token_ids", "logprobs", "prompt_token_ids")
    assert diagnosed(replies(1.2), *shown)[:2] == ("drift", [("sampling", "sampling")])
    assert diagnosed(replies(0, 0.1), *shown, temperature=0, limit=6)[:2] == ("drift", [("language", "language")])
    doubled = [row | {"prompt_token_ids": [1, *row["prompt_token_ids"]]} for row in replies()[:1]]
    assert diagnosed(doubled, "token_ids", "prompt_token_ids")[:2] == ("drift", [("prompt", "prompt")])


def test_token_ids_are_held_against_the_text(diagnosed, replies):
    first, second, *_ = replies()
    with_prompt = first | {"token_ids": first["prompt_token_ids"] + first["token_ids"]}
    result = diagnosed([with_prompt, second | {"response": first["response"]}], "token_ids")[2]
    assert (result["rows"], result["evidence"]["tokens"]) == (1, 48)


def test_a_temperature_that_was_assumed_blames_nothing(diagnosed, replies):
    verdict, causes, result = diagnosed(replies(0.5), "token_ids", temperature=None, limit=12)
    assert (verdict, causes) == ("inconclusive", [])
    assert "a temperature of 1" in result["summary"][1]


def test_greedy_text_that_the_tokenizer_would_spell_otherwise_is_no_fault(diagnosed, replies):
    assert not diagnosed(replies(0), temperature=0, limit=12)[1]


def test_the_report_says_what_the_deviating_requests_share(diagnosed, replies):
    rows = [*replies(0)[:16], *replies(0, noise=0.5, word="café")[:8]]
    _, causes, result = diagnosed(rows, "token_ids", temperature=0)
    assert causes == [("language", "prompt", "language", "sampling")]
    assert [("8 requests with characters beyond ASCII" in line) for line in result["logged"]["in_common"]] == [True]
    assert all(one["index"] > 16 for one in result["logged"]["worst"])


def test_a_reply_about_another_picture_deviates(checkpoints, models, tmp_path):
    def row(shown, seen):
        url = "data:image/png;base64," + base64.b64encode(tiny.picture(shown)).decode()
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "what is this"}]
        reply = models("llava", "hf").generate("what is this", images=[tiny.picture(seen)], max_new_tokens=8)
        return {"messages": [{"role": "user", "content": content}], "temperature": 0, "token_ids": reply.token_ids}

    def causes(shift):
        log = write(tmp_path, [row(seed, seed + shift) for seed in range(6)])
        return llava_trt.diagnose(log, reference=checkpoints("llava"), threads=1, dtype="float32")["causes"]

    assert not causes(0)
    assert "vision" in causes(1)[0]["stages"]
