"""A script that shows a named bug with transformers alone.

The script holds only our own code. The requests, the settings and the fitted values are data in JSON files beside it.
"""

import base64
import inspect
import json
import re
from typing import Any

from llava_trt.diagnosis.explain import plain
from llava_trt.diagnosis.explain.changes import Changes
from llava_trt.diagnosis.explain.handout.examples import Examples
from llava_trt.diagnosis.explain.observations import Observation
from llava_trt.diagnosis.explain.observer import Observer
from llava_trt.diagnosis.options import (
    PRIVATE_DATA_FILE,
    RESULT_FILE,
    SCRIPT_DATA_FILE,
    SCRIPT_FILE,
    SCRIPT_STEPS_FILE,
)

# Version 1 has the fields of its one request at the top.
FORMAT_VERSION = 2

_IMPORTS = {
    r"copy\.": "import copy",
    r"\bio\.": "import io",
    r"itertools": "import itertools",
    r"groupby": "from itertools import groupby",
    r"\bre\.": "import re",
    r"ImageOps": "from PIL import ImageOps",
    r"Image\.": "from PIL import Image",
    r"ACT2FN": "from transformers.activations import ACT2FN",
    r"EDGE|TEXT": "from reproduce_steps import EDGE, END, START, TEXT",
}
_SCRIPT = '''"""Shows the engine's bug with transformers alone: python reproduce.py [CHECKPOINT]"""

from __future__ import annotations

import base64
import json
import sys
from pathlib import Path

import torch
import transformers
{imports}
from reproduce_steps import Request, Run


{functions}


def read(name):
    path = Path(__file__).with_name(name)
    return json.loads(path.read_text("utf-8")) if path.exists() else {{}}


def show(data, request):
    turns = [
        (role, [x if isinstance(x, str) else base64.b64decode(x[0]) for x in parts]) for role, parts in request["turns"]
    ]
    for title, changes in (("transformers", []), ("with the bug", data["changes"])):
        with Run(model, processor, data["settings"], [base64.b64decode(x) for x in data["earlier"]]) as run:
            for name, parameters in changes:
                globals()[name](run, **{{k: tuple(v) if isinstance(v, list) else v for k, v in parameters.items()}})
            prepared = run.prepare(Request(turns, request["continuing"]))
            reply = run.text(run.generate(prepared, request["max_new_tokens"]))
            first = run.reported(run.raw(run.logits(prepared, [])[0]), prepared.token_ids, []).log_softmax(-1)
        print(f"{{title}}: {{reply!r}} ({{len(prepared.token_ids)}} prompt tokens, top logprob {{first.max():.4f}})")
    logprob = "None" if request["logprob"] is None else f"{{request['logprob']:.4f}}"
    print(f"the engine:   {{request['reply']!r}} ({{request['prompt_tokens']}} prompt tokens, top logprob {{logprob}})")


public, private = read("{public}"), read("{private}")
requests = [(data, request) for data in (public, private) if data for request in data.get("requests", [data])]
if not requests:
    sys.exit("No request in {public} shows the bug, and there is no {private} beside it.")
# A local checkpoint's path is not in the files for outsiders. In the report's own folder, the diagnosis has it.
checkpoint = sys.argv[1] if sys.argv[1:] else public["checkpoint"] or read("{result}").get("reference")
if not checkpoint:
    sys.exit("Name the checkpoint: python reproduce.py CHECKPOINT")
model = getattr(transformers, public["model"]).from_pretrained(checkpoint, dtype=torch.float32)
processor = transformers.AutoProcessor.from_pretrained(checkpoint)
if public["image_processor"]:
    processor.image_processor = getattr(transformers, public["image_processor"]).from_pretrained(checkpoint)
for data, request in requests:
    show(data, request)
'''


def code(changes: Changes) -> dict[str, str]:
    sources = [inspect.getsource(apply) for apply in dict.fromkeys(change.entry.apply for change in changes)]
    functions = "\n\n".join(re.sub(r"(?s)^@.*?\n(?=def )", "", source, count=1) for source in sources)
    imports = "".join(f"{line}\n" for pattern, line in _IMPORTS.items() if re.search(pattern, functions))
    names = {"public": SCRIPT_DATA_FILE, "private": PRIVATE_DATA_FILE, "result": RESULT_FILE}
    return {
        SCRIPT_FILE: _SCRIPT.format(imports=imports, functions=functions, **names),
        SCRIPT_STEPS_FILE: inspect.getsource(plain),
    }


def data(observer: Observer, examples: Examples, hub_id: str | None, private: bool) -> str:
    fields = {
        "format_version": FORMAT_VERSION,
        "checkpoint": hub_id,
        "model": observer.model_class,
        "image_processor": observer.image_processor and type(observer.image_processor).__name__,
        "changes": [(change.entry.apply.__name__, change.parameters) for change in examples.changes],
        "settings": observer.settings,
        "requests": [_request(examples, seen, private) for seen in examples.requests],
        "earlier": list(map(_encoded, examples.earlier)),
    }
    return json.dumps(fields, indent=1) + "\n"


def _request(examples: Examples, seen: Observation, private: bool) -> dict[str, Any]:
    request, answer = seen.request, seen.answer
    # A faulty engine can answer our request from the user's. A reply that transformers gives too cannot have come so.
    shown = answer and (private or examples.changed.reply(examples.changes, seen) == answer.text)
    return {
        "reply": answer.text if answer and shown else None,
        "prompt_tokens": answer and answer.prompt_tokens,
        "logprob": round(answer.top[0][0], 4) if answer and answer.top else None,
        "max_new_tokens": seen.budget,
        "continuing": request.continuing,
        "turns": [(role, [x if isinstance(x, str) else [_encoded(x)] for x in parts]) for role, parts in request.turns],
    }


def _encoded(file: bytes) -> str:
    return base64.b64encode(file).decode()
