"""A plug-in for BART on CTranslate2, with two faults that can be planted in it."""

from pathlib import Path

import ctranslate2
import numpy as np
import transformers
from ctranslate2.converters import TransformersConverter
from ctranslate2.converters.transformers import BartLoader
from ctranslate2.specs import TransformerEncoderModelSpec

import llava_trt


def convert(checkpoint, folder: Path):
    """A `Translator` hides its encoder's output, so the same converted encoder is also saved as a model of its own."""
    if not (folder / "translator").exists():
        TransformersConverter(str(checkpoint)).convert(str(folder / "translator"))
    if not (folder / "encoder").exists():
        model, loader = transformers.AutoModelForSeq2SeqLM.from_pretrained(checkpoint), BartLoader()
        spec = TransformerEncoderModelSpec(loader.get_model_spec(model).encoder)
        spec.register_vocabulary(loader.get_vocabulary(model, transformers.AutoTokenizer.from_pretrained(checkpoint)))
        spec.validate()
        spec.optimize()
        (folder / "encoder").mkdir()
        spec.save(str(folder / "encoder"))


class Bart(llava_trt.Subject):
    label = "CTranslate2"
    shows = frozenset({"input_ids", "encoder_output", "logits", "output_ids", "text"})
    takes = frozenset({"requests", "input_ids", "forced_ids"})
    dtype = "float32"

    def __init__(self, checkpoint, folder: Path, decoder_sees=0, forces_first_token=True):
        """With `decoder_sees`, the decoder gets only so many source tokens."""
        super().__init__("BART on CTranslate2")
        convert(checkpoint, folder)
        self.translator = ctranslate2.Translator(str(folder / "translator"), compute_type="float32")
        self.encoder = ctranslate2.Encoder(str(folder / "encoder"), compute_type="float32")
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
        self.rules = transformers.GenerationConfig.from_pretrained(checkpoint)
        self.decoder_sees, self.forces_first_token = decoder_sees, forces_first_token

    def show(self, point, query):
        text = "".join(part["text"] for message in query.messages for part in message["content"])
        source = query.given.get("input_ids") or self.tokenizer.encode(text)
        return source if point == "input_ids" else np.array(self.encoder.forward_batch([source]).last_hidden_state)[0]

    def reply(self, query):
        source = self.show("input_ids", query)
        output_ids = list(query.forced_ids) or self.generate(source, query.max_new_tokens)
        # A pass with no rules, since CTranslate2 masks the logits that it returns.
        steps = self._translate(source, output_ids, len(output_ids), min_decoding_length=0, return_logits_vocab=True)
        logits = np.array([np.array(row) for row in steps.logits[0]])
        return {"output_ids": output_ids, "logits": logits, "text": self.tokenizer.decode(output_ids, True)}

    def generate(self, source, budget):
        """CTranslate2 reads no generation config. Its lengths leave out the start token, which transformers counts."""
        rules = self.rules
        prefix = [rules.forced_bos_token_id] * self.forces_first_token
        bans = {
            "min_decoding_length": min(rules.min_length - 1, budget),
            "no_repeat_ngram_size": rules.no_repeat_ngram_size,
        }
        output_ids = self.tokenizer.convert_tokens_to_ids(self._translate(source, prefix, budget, **bans).hypotheses[0])
        return [*output_ids[:-1], rules.forced_eos_token_id]

    def _translate(self, source, prefix, budget, **options):
        source, prefix = map(self.tokenizer.convert_ids_to_tokens, (source, prefix))
        lengths = {"max_input_length": self.decoder_sees, "max_decoding_length": budget}
        return self.translator.translate_batch(
            [source], [prefix], beam_size=1, return_end_token=True, **lengths, **options
        )[0]
