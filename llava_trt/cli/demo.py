"""`llava-trt demo`: draw some pictures, answer questions on them with an engine, and diagnose a planted bug."""

import shlex
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from llava_trt.cli.output import Status, say
from llava_trt.options import BackendName

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# It holds the default model's prompts, and keeps each engine's self-check short.
MAX_SEQ_LEN = 512
REPLY: dict[str, Any] = {"temperature": 0, "max_new_tokens": 24}
# Each question is asked once for each rotation of its options, and the answer is a letter.
QUIZ: dict[str, Any] = {"rotate": True, "max_new_tokens": 4}
REPORT_FOLDER = "report"
# Enough to shrink a bug that every request shows.
EXPLORED_REQUESTS = 6


def run(
    *,
    model: str = DEFAULT_MODEL,
    output: Annotated[Path, Parameter(name=("--output", "-o"))] = Path("llava-trt-demo"),
    backend: BackendName | None = None,
) -> Status:
    """Answer questions on drawn pictures with an engine, and then find a bug that is planted in it.

    Parameters
    ----------
    model
        A hub id, a checkpoint folder or an engine folder.
    output
        The folder for the pictures, their questions and the report.
    backend
        Where the engine runs. Default: the best one available.
    """
    from llava_trt.cli.demo_pictures import PICTURES, QUESTIONS_FILE, write_pictures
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
        for picture in PICTURES:
            reply = engine.generate(picture.question, [output / picture.file_name], **REPLY)
            say(f"  {picture.file_name}: {picture.question}", "    Reply: " + " ".join(reply.text.split()))
        score = evaluate(engine, output / QUESTIONS_FILE, **QUIZ)
        right = f"{score['correct']} of {score['questions']}"
        say("", f"CircularEval on {QUESTIONS_FILE}: {right} questions are right in every order of their options.")
        words = ["llava-trt", "generate", model, "--no-tiling", "--image", str(output / PICTURES[-1].file_name)]
        words += ["--max-seq-len", str(length)] if length else []
        say("", "To ask it something yourself:", f"    {shlex.join([*words, '--prompt', 'Describe this picture.'])}")

        say("", "Now a bug is planted in that engine. The diagnosis is not told which one, or where.")
        faulty, report = engine.replace(prompt=_with_second_start(engine.pipeline.prompt)), output / REPORT_FOLDER
        result = diagnose(faulty, output / QUESTIONS_FILE, report, controls=1, explore=EXPLORED_REQUESTS, **QUIZ)
    show_diagnosis(result, report)
    say("", "Planted: The engine began every prompt with its first token twice, as real servers have done.")
    for cause in result["causes"]:
        say(f"Found:   The fault is in the stage '{cause['stage']}'.")
        if trigger := cause["trigger"]:
            say(f"Shrunk:  {trigger['description']} That request is in {report / trigger['request']}.")
        if bug := cause["bug"]:
            say(f"Named:   The engine {bug['description']} ({bug['name']}).")
    return Status.DONE


def _with_second_start(write_prompt: Callable[..., Any]) -> Callable[..., Any]:
    def faulty(*request: Any) -> Any:
        prompt = write_prompt(*request)
        spans = tuple((start + 1, stop + 1) for start, stop in prompt.image_spans)
        return replace(prompt, token_ids=prompt.token_ids[:1] + prompt.token_ids, image_spans=spans)

    return faulty
