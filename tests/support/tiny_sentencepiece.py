"""A tiny LLaVA with a vocabulary like LLaVA-1.5's."""

import string

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers.convert_slow_tokenizer import bytes_to_unicode

from eval.planted import quiz
from tests.support import tiny


def tokenizer():
    """It has bytes to fall back on, and also the letters with which a byte-level vocabulary spells them."""
    letters = [*bytes_to_unicode().values(), "\n", "▁", *(f"▁{letter}" for letter in string.ascii_letters)]
    pieces = [*tiny.SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *letters]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0, byte_fallback=True))
    backend.add_special_tokens(tiny.SPECIAL)
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    backend.decoder = decoders.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>", pad_token="<pad>"
    )


def llava(folder):
    size, tokens = tiny.TOWER["image_size"], tokenizer()
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size={"shortest_edge": size}, crop_size={"height": size, "width": size}),
        tokens,
        patch_size=tiny.TOWER["patch_size"],
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=tiny.PARTS_TEMPLATE,
    )
    tiny.llava(folder, processor=processor)
    # A trained model writes an ASCII character as itself, never as its byte.
    ascii_bytes = tokens.convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in range(128)])

    def silence(tensors):
        quiz.tensor(tensors, "lm_head")[ascii_bytes] = 0

    quiz.edit_weights(folder, silence)
    return folder
