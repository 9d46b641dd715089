"""From messages and images to a prompt, for the server and for `default_multimodal_input_loader`."""

import base64
import io
import re

import numpy as np
import torch
from PIL import Image

from tests.stand_ins.trtllm_library import RELEASE
from tests.stand_ins.trtllm_library.inputs import PLACEHOLDERS, MultimodalPlaceholderMetadata
from tests.stand_ins.trtllm_library.inputs import MultimodalPlaceholderPlacement as Placement

IMAGE = object()
_QWEN = "<|vision_start|><|image_pad|><|vision_end|>"
PLACEHOLDERS.setdefault("llava_next", MultimodalPlaceholderMetadata({"image": "<image>"}, Placement.BEFORE_TEXT))
PLACEHOLDERS.setdefault("qwen2_5_vl", MultimodalPlaceholderMetadata({"image": _QWEN}, Placement.BEFORE_TEXT))


def load_image(image, format="pt", device="cpu"):
    """The format "pt" is floats from 0 to 1, which a processor resizes a little differently. Nothing is downloaded."""
    assert format in ("pt", "pil"), "format must be either Pytorch or PIL"
    if not isinstance(image, Image.Image):
        image = Image.open(io.BytesIO(base64.b64decode(image.split(",")[1])) if image.startswith("data:") else image)
    image = image.convert("RGB")
    return image if format == "pil" else torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255


def render(release, model_type, tokenizer, template, messages, **options):
    """`messages` are pairs of a role and parts, each a text or IMAGE."""
    if template is None:
        raise ValueError("No chat template found for the given tokenizer and tools.")
    loops = re.search(r"for \w+ in \(?\w+(\.content|\[.content.\])", template)
    takes_parts = model_type == "llava_next" if release < (1, 3) else loops and model_type != "qwen2_5_vl"
    conversation = []
    for role, parts in messages:
        count, text = parts.count(IMAGE), "\n".join(part for part in parts if part is not IMAGE)
        if count and model_type not in PLACEHOLDERS:
            raise TypeError("Unknown modality: image")
        if takes_parts:  # 1.2 puts the images after the text, wherever they were.
            parts = parts if count and release >= (1, 3) else [text, *[IMAGE] * count]
            text = [{"type": "image"} if part is IMAGE else {"type": "text", "text": part} for part in parts]
        elif count:
            rule = PLACEHOLDERS[model_type]
            marks, first = [rule.placeholder_map["image"]] * count, rule.placeholder_placement is Placement.BEFORE_TEXT
            text = rule.placeholders_separator.join([*marks, text] if first else [text, *marks])
        conversation.append({"role": role, "content": text})
    return tokenizer.apply_chat_template(conversation, tokenize=False, chat_template=template, **options)


def default_multimodal_input_loader(
    *, tokenizer, model_dir, model_type, modality, prompts, media=None, image_data_format="pt", mm_embeddings=None
):
    import transformers

    assert (media is None) != (mm_embeddings is None), "Either media or mm_embeddings must be provided, not both."
    if modality not in ("image", "multiple_image"):
        raise ValueError(f"Unknown modality: {modality}")
    given = mm_embeddings if media is None else media
    given = [given] if len(given) > len(prompts) == 1 else given
    processor, inputs = transformers.AutoProcessor.from_pretrained(model_dir), []
    for prompt, items in zip(prompts, given, strict=True):
        items = [items] if isinstance(items, str | torch.Tensor) else items
        messages = [("user", [prompt, *[IMAGE] * len(items)])]
        source = tokenizer or processor.tokenizer
        text = render(RELEASE, model_type, source, processor.chat_template, messages, add_generation_prompt=True)
        if media is None:
            inputs.append({"prompt": text, "multi_modal_embeddings": {"image": items}})
        else:
            images = [load_image(item, image_data_format) for item in items]
            inputs.append({"prompt": text, "multi_modal_data": {"image": images}})
    return inputs
