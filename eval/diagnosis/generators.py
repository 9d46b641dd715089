"""Diagnoses a mixture of experts and an encoder-decoder model, each healthy and with faults planted.

python -m eval.diagnosis.generators granite
python -m eval.diagnosis.generators bart FOLDER   # Needs ctranslate2. The converted model is kept in FOLDER.
"""

import argparse
import json
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import llava_trt

GRANITE, BART = "ibm-granite/granite-3.1-1b-a400m-instruct", "facebook/bart-large-cnn"
QUESTIONS = ("Why is the sky blue?", "Write a Python function that reverses a string.", "Name three rivers in Asia.")
_NEWS = (
    "The harbour of Port Ellen reopened on Monday after a storm closed it for nine days. Ferries will run twice a day.",
    "The town council voted to rebuild the old library, whose roof fell in last winter. Work is to start in March.",
    "Farmers in the valley expect their best barley harvest in ten years, after a wet spring and a long dry summer.",
    "A local school won the national chess title on Sunday. Its youngest player, who is eight, lost no game at all.",
    "The railway will close the northern line for six weeks to mend a bridge. Buses will take the place of trains.",
    "Doctors at the island's hospital say that waiting times have halved since a second surgeon joined them in May.",
    "A whale that swam into the bay on Friday has found its way back to the open sea, the coastguard said last night.",
    "The museum has bought a hoard of four hundred silver coins, which a walker found beside a stream two years ago.",
    "Engineers switched on three wind turbines above the village. They should supply about two thousand homes a year.",
    "The bakery on Shore Street is to shut after ninety years, as its owner retires and has found nobody to take over.",
    "Police have asked drivers to avoid the coast road, where a landslide has left rocks and mud across both lanes.",
    "Organisers of the summer music festival sold every ticket within an hour, and now plan to add a fourth evening.",
    "A new ferry, built in Gdansk, will carry twice as many cars as the old one when it enters service next autumn.",
)
ARTICLES = (" ".join(_NEWS[:3]), " ".join(_NEWS))  # On either side of 256 tokens.


def diagnose(name, subject, prompts, before=(), **options):
    start = time.monotonic()
    with TemporaryDirectory() as folder:
        rows = (json.dumps({"messages": [*before, {"role": "user", "content": prompt}]}) for prompt in prompts)
        (data := Path(folder) / "requests.jsonl").write_text("\n".join(rows))
        found = llava_trt.diagnose(subject, data, explore=0, search_seconds=0, **options)
    print(f"{name}: {found['verdict']}, {found['flips']} of {found['rows']} changed, {time.monotonic() - start:.0f} s")
    print("  ", {stage: status for stage, status in found["stages"].items() if status != "absent"})
    print("  ", found["summary"], *(cause["evidence"] for cause in found["causes"]), sep="\n   ", flush=True)


def bart(folder):
    from eval.planted.ctranslate2_subject import Bart

    with llava_trt.load(BART, backend="hf", dtype="float32") as reference:
        for name, faults in (("healthy", {}), ("planted", {"decoder_sees": 256, "forces_first_token": False})):
            diagnose(name, Bart(BART, folder, **faults), ARTICLES, reference=reference, max_new_tokens=12)
    confirm(folder)


def confirm(folder, tokens=20):
    """With transformers and CTranslate2 alone."""
    import ctranslate2
    import transformers

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(BART)
    tokenizer, translator = (
        transformers.AutoTokenizer.from_pretrained(BART),
        ctranslate2.Translator(f"{folder}/translator"),
    )
    rules = {"beam_size": 1, "no_repeat_ngram_size": 3, "min_decoding_length": tokens, "max_decoding_length": tokens}
    for article in ARTICLES:
        inputs = tokenizer(article, return_tensors="pt")
        own = tokenizer.convert_ids_to_tokens(model.generate(**inputs, num_beams=1, max_new_tokens=tokens + 1)[0, 1:-1])
        for name, prefix, seen in (("healthy", ["<s>"], 0), ("256 tokens", ["<s>"], 256), ("no first token", [], 0)):
            [got] = translator.translate_batch([inputs.tokens()], [prefix], max_input_length=seen, **rules)
            same = next((at for at, token in enumerate(got.hypotheses[0]) if token != own[at]), tokens)
            print(f"{len(inputs.tokens())} source tokens, {name}: the first {same} of {tokens} tokens are equal")


def granite():
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.bfloat16)
    system = [{"role": "system", "content": "Be brief."}]  # The template's own is long, and holds today's date.
    diagnose("bfloat16", model, QUESTIONS, system, max_new_tokens=8)
    for router in (module for module in model.modules() if hasattr(module, "top_k")):
        router.top_k -= 1  # The config still says 8, so only the numbers can tell.
    diagnose("one expert too few", model, QUESTIONS, system, max_new_tokens=8)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["granite", "bart"])
    parser.add_argument("folder", nargs="?", type=Path, default=Path("bart-ctranslate2"))
    chosen = parser.parse_args()
    granite() if chosen.model == "granite" else bart(chosen.folder)
