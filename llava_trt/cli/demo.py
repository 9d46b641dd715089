"""`llava-trt demo`: draw some pictures, answer questions on them with an engine, and diagnose a planted bug."""

import shlex
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from llava_trt.cli.output import Status, say, say_table
from llava_trt.options import BackendName

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# It holds the default model's prompts, and keeps each engine's self-check short.
MAX_SEQ_LEN = 512
MAX_NEW_TOKENS = 24
# Each question is asked once for each rotation of its options, and the answer is a letter.
QUIZ: dict[str, Any] = {"rotate": True, "max_new_tokens": 4}
REPORT_FOLDER = "report"
EXPLORED_REQUESTS = 40


def run(
    *,
    model: str = DEFAULT_MODEL,
    output: Annotated[Path, Parameter(name=("--output", "-o"))] = Path("llava-trt-demo"),
    backend: BackendName | None = None,
) -> Status:
    """Answer questions on drawn pictures with an engine, compare it with transformers, and find a planted bug.

    Parameters
    ----------
    model
        A hub id, a checkpoint folder or an engine folder.
    output
        The folder for the pictures, their questions and the report.
    backend
        Where the engine runs. Default: the best one available.
    """
    from llava_trt.cli.demo_injection import HEADER, injection_table
    from llava_trt.cli.demo_pictures import PICTURES, QUESTIONS_FILE, read_without_turning, write_pictures
    from llava_trt.cli.diagnose import show_diagnosis
    from llava_trt.diagnosis.command import diagnose
    from llava_trt.engine.load import load
    from llava_trt.multiple_choice.evaluate import evaluate

    write_pictures(output)
    say(f"Drew {len(PICTURES)} pictures in {output}; {QUESTIONS_FILE} holds their multiple-choice questions.")
    length = MAX_SEQ_LEN if model == DEFAULT_MODEL else None
    with load(model, backend=backend, tiling=False, max_seq_len=length, embeds_dtype="float16") as engine:
        settings, manifest = engine.settings, engine.manifest
        if manifest:
            say(f"Self-check {manifest.self_check.status.replace('_', ' ')}: {manifest.self_check.summary}")
        say("", f"This is {model} on {engine.backend}, with {settings.vision_dtype} embeddings handed over as float16:")
        sampling = engine.pipeline.sampling.override(temperature=0, max_new_tokens=MAX_NEW_TOKENS)
        conversations = [engine.conversation(item.question, [output / item.file_name], None) for item in PICTURES]
        for picture, conversation in zip(PICTURES, conversations, strict=True):
            say(f"  {picture.file_name}: {picture.question}")
            say("    Reply: " + " ".join(engine.pipeline.stream(conversation, sampling).result().text.split()))
        score = evaluate(engine, output / QUESTIONS_FILE, **QUIZ)
        source = manifest.source.name if manifest else model
        with load(source, backend="hf", tiling=False, dtype=settings.dtype) as reference:
            rows = list(injection_table(reference.pipeline, engine.pipeline, conversations, sampling))
        say("", f"Injection A/B against transformers in {settings.dtype}:")
        say_table(HEADER, rows)
        right = f"{score['correct']} of {score['questions']}"
        say("", f"CircularEval on {QUESTIONS_FILE}: {right} questions are right in every order of their options.")
        words = ["llava-trt", "generate", model, "--no-tiling", "--image", str(output / PICTURES[-1].file_name)]
        words += ["--max-seq-len", str(length)] if length else []
        say("", "To ask it something yourself:", f"    {shlex.join([*words, '--prompt', 'Describe this picture.'])}")

        say("", "Now a bug is planted in that engine. The diagnosis is not told which one, or where.")
        faulty, report = engine.replace(image=read_without_turning), output / REPORT_FOLDER
        result = diagnose(faulty, output / QUESTIONS_FILE, report, controls=1, explore=EXPLORED_REQUESTS, **QUIZ)
    show_diagnosis(result, report)
    say("", "The planted bug: the engine ignored the EXIF tag that turns a phone's photograph upright.")
    return Status.DONE
