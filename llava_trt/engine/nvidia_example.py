"""What NVIDIA's multimodal example does between its two engines: it assembles the prompt in a way of its own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tokenizers import Tokenizer

from llava_trt import stages
from llava_trt.backends.vision_engine.engine import VisionEngine
from llava_trt.checkpoint.description import Vision
from llava_trt.engine.model import Model
from llava_trt.errors import UserError
from llava_trt.prompt.conversation import Conversation, Prompt, Span
from llava_trt.vision.any_resolution import row_count
from llava_trt.vision.pixels import TileLayout


@dataclass(frozen=True)
class _Frame:
    """The text before the image, and around the question that follows it."""

    before: str
    after: str
    second_bos: bool


_VICUNA = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions. "
)
_EARLY_LLAVA = _Frame("USER:\n", "{} ASSISTANT:", second_bos=True)
_LATER_LLAVA = _Frame(f"{_VICUNA}USER: ", "{} ASSISTANT:", second_bos=True)
# The only two LLaVA-NeXT models that the runner takes.
_NEXT_MISTRAL = _Frame("[INST] ", "\n{} [/INST]", second_bos=False)
_NEXT_YI = _Frame(
    "<|im_start|>system\nAnswer the questions.<|im_end|><|im_start|>user\n",
    "\n{}<|im_end|><|im_start|>assistant\n",
    second_bos=False,
)


def runs_nvidia_example(model: Model) -> bool:
    """Whether both the vision engine and the language engine are the example's."""
    vision = model.pipeline.vision
    return isinstance(vision, VisionEngine) and vision.files.from_nvidia_example and _has_language_engine(model)


def as_nvidia_runs_it(model: Model) -> Model:
    """With the runner's prompt, for the requests that the runner takes. Any other model is returned as it is."""
    if not (runs_nvidia_example(model) and (theirs := nvidia_prompter(model))):
        return model
    ours = model.pipeline.prompt

    def prompt(conversation: Conversation, layouts: Sequence[TileLayout]) -> Prompt:
        return (theirs if _runner_takes(conversation) else ours)(conversation, layouts)

    return replace(model, pipeline=replace(model.pipeline, prompt=prompt))


def _runner_takes(conversation: Conversation) -> bool:
    one_turn = [message.role for message in conversation.messages] == ["user"]
    return one_turn and len(conversation.images) == 1 and not (conversation.raw or conversation.continue_final)


def nvidia_prompter(model: Model, early: bool | None = None) -> stages.Prompter | None:
    """The runner's prompt stage, or None where it has no single one for this model.

    LLaVA's frame is a bare `USER:` in `early` releases such as 0.9, and has Vicuna's system text in 1.x. The default is
    the later one for a model with a --language-engine, since we run none from before 1.0.
    """
    description = model.description
    if (
        description is None
        or (vision := description.vision) is None
        or vision.markup != "plain"
        or vision.groups_images
    ):
        return None
    if not vision.any_resolution:
        early = not _has_language_engine(model) if early is None else early
        frame = _EARLY_LLAVA if early else _LATER_LLAVA
    elif description.decoder.architecture == "mistral":
        frame = _NEXT_MISTRAL
    elif model.tokenizer.token_to_id("<|im_start|>") is not None and description.decoder.architecture == "llama":
        frame = _NEXT_YI
    else:
        return None
    return _RunnerPrompter(model.tokenizer, vision, frame)


def _has_language_engine(model: Model) -> bool:
    return model.manifest is not None and "language_engine" in model.manifest.details


@dataclass(frozen=True)
class _RunnerPrompter:
    tokenizer: Tokenizer
    vision: Vision
    frame: _Frame

    def __call__(self, conversation: Conversation, layouts: Sequence[TileLayout]) -> Prompt:
        vision, frame = self.vision, self.frame
        if not _runner_takes(conversation):
            raise UserError("NVIDIA's runner takes one image and one question. Leave out other images and messages.")
        texts = [part for part in conversation.messages[0].parts if isinstance(part, str)]
        question = "\n".join(texts).replace(f"{vision.placeholder}\n", "").replace(vision.placeholder, "")
        before = self.tokenizer.encode(frame.before).ids
        after = self.tokenizer.encode(frame.after.format(question), add_special_tokens=frame.second_bos).ids
        rows = row_count(vision, layouts[0]) if vision.any_resolution else vision.rows_per_tile
        return Prompt((*before, *[vision.placeholder_id] * rows, *after), (Span(len(before), len(before) + rows),))
