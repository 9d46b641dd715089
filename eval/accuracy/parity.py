"""Does a float32 engine give the greedy tokens of plain transformers, on real pictures?

    python -m eval.accuracy.parity QUESTIONS.tsv

Exits with 1 unless every token is the same and the mean KL is under 1e-6.
"""

import argparse
import io
import sys
from dataclasses import dataclass

import numpy as np
import torch
import transformers
from PIL import Image

import llava_trt
from llava_trt.numerics.metrics import comparable_steps, kl_divergence
from llava_trt.requests.benchmarks.data import load_questions

MAX_MEAN_KL = 1e-6


class Plain:
    """transformers as its own documentation uses it, with no code of ours in the way."""

    def __init__(self, folder, vision=True, **model_options):
        model_class = transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM
        self.model = model_class.from_pretrained(folder, **{"dtype": "float32", **model_options})
        self.processor = transformers.AutoProcessor.from_pretrained(folder)
        self.vision = vision
        if vision:
            self.processor.image_processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")

    def inputs(self, text, *pictures, **image_options):
        images = [{"type": "image", "image": Image.open(io.BytesIO(data)).convert("RGB")} for data in pictures]
        content = [*images, {"type": "text", "text": text}] if self.vision else text
        return self.processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            **({"processor_kwargs": image_options} if image_options else {}),
        )

    def generate(self, inputs, **settings):
        """The new token ids, their raw logits and their processed logits."""
        output = self.model.generate(
            **inputs, return_dict_in_generate=True, output_logits=True, output_scores=True, **settings
        )
        new = output.sequences[0, inputs["input_ids"].shape[1] :].tolist()
        return new, torch.cat(output.logits).numpy(), torch.cat(output.scores).numpy()


@dataclass(frozen=True)
class Parity:
    same_tokens: bool
    kl: np.ndarray
    """For each step at which both sides had seen the same tokens."""


def compare(plain, model, text, pictures, tokens=32):
    """The end token is held back on both sides, so that a short answer still gives `tokens` tokens to compare."""
    untiled = not model.options.tiling and hasattr(plain.processor.image_processor, "do_image_splitting")
    inputs = plain.inputs(text, *pictures, **({"do_image_splitting": False} if untiled else {}))
    length = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    token_ids, logits, _ = plain.generate(inputs, do_sample=False, **length)
    reply = model.generate(text, pictures, temperature=0, logits=True, **length)
    steps = comparable_steps(token_ids, reply.token_ids)
    same = token_ids == reply.token_ids and reply.prompt_tokens == inputs["input_ids"].shape[1]
    return Parity(same, kl_divergence(logits[:steps], reply.raw_logits[:steps]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a question file in MMBench's format")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--backend", default="onnx")
    parser.add_argument("--untiled", type=int, default=20, help="how many images to send as one tile")
    parser.add_argument("--tiled", type=int, default=2, help="how many images to send tiled")
    parser.add_argument("--tokens", type=int, default=32)
    options = parser.parse_args()
    rows = list(
        {row.images: row for question in load_questions(options.data) for row in question.rows if row.images}.values()
    )
    if len(rows) < (wanted := max(options.untiled, options.tiled)):
        parser.error(f"{options.data} has {len(rows)} different images, and {wanted} are needed")
    plain, passed = Plain(options.model), True
    for name, count in (("untiled", options.untiled), ("tiled", options.tiled)):
        if not count:
            continue
        with llava_trt.load(options.model, backend=options.backend, dtype="float32", tiling=name == "tiled") as model:
            results = [
                compare(plain, model, row.question, [image.read() for image in row.images], options.tokens)
                for row in rows[:count]
            ]
        same, kl = sum(result.same_tokens for result in results), np.concatenate([result.kl for result in results])
        print(
            f"{name}: {same} of {count} images give the same {options.tokens} tokens; "
            f"mean KL {kl.mean():.1e}, largest {kl.max():.1e}",
            flush=True,
        )
        passed &= same == count and kl.mean() < MAX_MEAN_KL
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
