"""Text-only and encoder-decoder models, diagnosed in this process and through a plug-in."""

import json

import pytest
import torch
import transformers

import llava_trt
from tests.support import tiny, tiny_others

SHORT, LONG = "what is this", " ".join(tiny.WORDS.split()[:12] * 3)
QUICK = {"explore": 0, "search_seconds": 0, "max_new_tokens": 8}
SEEN = 16


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: tiny_others.TEXT_RECIPES[name](tmp_path_factory.mktemp(name)) for name in ("granite-moe", "bart")}


@pytest.fixture
def diagnose(tmp_path):
    rows = (json.dumps({"messages": [{"role": "user", "content": text}]}) for text in (SHORT, LONG))
    (data := tmp_path / "requests.jsonl").write_text("\n".join(rows))
    return lambda subject, **options: llava_trt.diagnose(subject, data, tmp_path / "report", **QUICK | options)


def blamed(found):
    return sorted(tuple(cause["stages"]) for cause in found["causes"])


def with_bad_encoder(model):
    model.get_encoder().layers[1].fc2.weight.data *= 1.5
    return model


class Plain(llava_trt.Subject):
    """transformers' own calls, with none of our stages."""

    takes = frozenset({"requests", "input_ids"})
    dtype = "float32"

    def __init__(self, folder, hides=(), sees=None, **rules):
        super().__init__()
        self.shows = frozenset({"input_ids", "encoder_output", "logits", "output_ids", "text"}).difference(hides)
        self.model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
        self.model.generation_config.update(num_beams=1, **rules)
        self.tokenizer, self.sees = transformers.AutoTokenizer.from_pretrained(folder), sees

    @torch.no_grad()
    def show(self, point, query):
        source = query.given.get("input_ids") or self.tokenizer.encode(query.messages[0]["content"][0]["text"])
        return source if point == "input_ids" else self.model.get_encoder()(torch.tensor([source]))[0][0].numpy()

    def reply(self, query):
        source = torch.tensor([self.show("input_ids", query)])
        wanted = {"max_new_tokens": query.max_new_tokens, "output_logits": True, "return_dict_in_generate": True}
        seen = torch.arange(source.shape[1])[None] < (self.sees or source.shape[1])
        with torch.no_grad():
            states = self.model.get_encoder()(source)
        output = self.model.generate(encoder_outputs=states, attention_mask=seen.long(), **wanted)
        output_ids = output.sequences[0, 1:].tolist()
        reply = {"output_ids": output_ids, "text": self.tokenizer.decode(output_ids, skip_special_tokens=True)}
        return reply | ({"logits": torch.cat(output.logits).numpy()} if "logits" in self.shows else {})


def test_a_mixture_of_experts_passes_and_one_expert_too_few_does_not(folders, diagnose):
    model = transformers.AutoModelForCausalLM.from_pretrained(folders["granite-moe"], dtype=torch.bfloat16)
    found = diagnose(model)
    assert found["verdict"] in ("match", "noise")
    assert found["stages"]["encoder"] == "absent"
    for layer in model.model.layers:
        layer.block_sparse_moe.router.top_k -= 1
    found = diagnose(model)
    assert blamed(found) == [("language",)]
    assert "the median token's" in found["causes"][0]["evidence"]


def test_an_encoder_decoder_model_passes_in_bfloat16_and_the_diagnosis_says_that_it_is_greedy(folders, diagnose):
    found = diagnose(transformers.AutoModelForSeq2SeqLM.from_pretrained(folders["bart"], dtype=torch.bfloat16))
    assert found["verdict"] in ("match", "noise")
    assert found["stages"]["encoder"] == found["stages"]["language"] == found["stages"]["sampling"] == "agrees"
    assert "4 beams. The diagnosis is greedy" in str(found["summary"])


def test_a_faulty_encoder_is_blamed_alone_and_its_swap_restores_the_answers(folders, diagnose):
    plugged = Plain(folders["bart"])
    for subject in (with_bad_encoder(plugged.model), plugged):
        found = diagnose(subject, reference=folders["bart"])
        assert blamed(found) == [("encoder",)]
        assert found["stages"]["language"] == "agrees"
        assert found["causes"][0]["restores"] == found["flips"] > 0


def test_a_hidden_encoder_is_not_cleared(folders, diagnose):
    subject = Plain(folders["bart"], hides=["encoder_output"])
    with_bad_encoder(subject.model)
    assert blamed(diagnose(subject, reference=folders["bart"])) == [("encoder", "language", "prefill", "decode")]


def test_a_decoder_that_is_wrong_at_length_and_a_dropped_forced_token_are_both_found(folders, diagnose):
    assert llava_trt.check_subject(healthy := Plain(folders["bart"]), folders["bart"]) == []
    assert diagnose(healthy, reference=folders["bart"])["verdict"] == "match"
    found = diagnose(Plain(folders["bart"], sees=SEEN, forced_bos_token_id=None), reference=folders["bart"])
    assert blamed(found) == [("language",), ("sampling",)]
    assert found["stages"]["encoder"] == "agrees"
    assert "forced_bos_token_id=1" in str(found["causes"])


def test_tokens_that_the_checkpoint_s_rules_force_are_no_fault(folders, diagnose):
    assert not diagnose(Plain(folders["bart"], hides=["logits"]), reference=folders["bart"])["causes"]


def test_exploring_finds_nothing_in_a_healthy_model_whose_replies_are_forced_to_end(folders, diagnose):
    assert diagnose(llava_trt.load(folders["bart"], backend="hf"), explore=400)["verdict"] == "match"


@pytest.mark.parametrize("hides", [(), ("encoder_output",)])
def test_what_only_exploring_finds_is_not_put_down_to_the_decoder_alone(folders, searching, hides):
    subject = Plain(folders["bart"], hides)
    subject.model.get_encoder().embed_positions.weight.data[60:] = 0
    found = llava_trt.diagnose(subject, prompt=SHORT, reference=folders["bart"], max_new_tokens=8, explore=40)
    assert "differs" in found["conditions"].values()
    assert all("encoder" in span and (len(span) > 1) == bool(hides) for span in blamed(found))


def test_the_sweep_reaches_the_encoder(folders, diagnose):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folders["bart"])
    model.get_encoder().embed_positions.weight.data[100:] = 0
    assert blamed(diagnose(model, sweep=True)) == [("encoder",)]
