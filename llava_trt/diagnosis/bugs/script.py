"""A script that shows a named bug on one request, with transformers alone.

The script holds only our own code. The request, the settings and the fitted values are data in a JSON file beside it.
"""

import base64
import inspect
import json
import re
from itertools import islice
from typing import Any

from llava_trt.diagnosis.asking.settings import SCRIPT_DATA_FILE, SCRIPT_FILE, SCRIPT_STEPS_FILE
from llava_trt.diagnosis.bugs import steps
from llava_trt.diagnosis.bugs.entries import Changes, names
from llava_trt.diagnosis.bugs.sightings import Sighting
from llava_trt.diagnosis.bugs.witness import Witness

_IMPORTS = {
    r"copy\.": "import copy",
    r"\bio\.": "import io",
    r"itertools": "import itertools",
    r"\bre\.": "import re",
    r"ImageOps": "from PIL import ImageOps",
    r"Image\.": "from PIL import Image",
    r"ACT2FN": "from transformers.activations import ACT2FN",
    r"EDGE|TEXT": "from reproduce_steps import EDGE, END, START, TEXT",
}
_SCRIPT = '''"""Shows the engine's bug on one request, with transformers alone: python reproduce.py [CHECKPOINT]"""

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

data = json.loads(Path(__file__).with_name("reproduce.json").read_text("utf-8"))
checkpoint = sys.argv[1] if sys.argv[1:] else data["checkpoint"]
model = getattr(transformers, data["model"]).from_pretrained(checkpoint, dtype=torch.float32)
processor = transformers.AutoProcessor.from_pretrained(checkpoint)
if data["image_processor"]:
    processor.image_processor = getattr(transformers, data["image_processor"]).from_pretrained(checkpoint)
turns = [(role, [x if isinstance(x, str) else base64.b64decode(x[0]) for x in parts]) for role, parts in data["turns"]]

for title, changes in (("transformers", []), ("with the bug", data["changes"])):
    with Run(model, processor, data["settings"], [base64.b64decode(x) for x in data["earlier"]]) as run:
        for name, parameters in changes:
            globals()[name](run, **{{k: tuple(v) if isinstance(v, list) else v for k, v in parameters.items()}})
        prepared = run.prepare(Request(turns, data["continuing"]))
        reply = run.text(run.generate(prepared, data["max_new_tokens"]))
        first = run.reported(run.raw(run.logits(prepared, [])[0]), prepared.token_ids, []).log_softmax(-1)
        print(f"{{title}}: {{reply!r}} ({{len(prepared.token_ids)}} prompt tokens, top logprob {{first.max():.4f}})")
print(f"the engine:   {{data['reply']!r}} ({{data['prompt_tokens']}} prompt tokens, top logprob {{data['logprob']}})")
'''


def files(witness: Witness, changes: Changes, seen: Sighting) -> dict[str, str]:
    sources = [inspect.getsource(apply) for apply in dict.fromkeys(change.entry.apply for change in changes)]
    functions = "\n\n".join(re.sub(r"(?s)^.*?\n(?=def )", "", source, count=1) for source in sources)
    imports = "".join(f"{line}\n" for pattern, line in _IMPORTS.items() if re.search(pattern, functions))
    return {
        SCRIPT_FILE: _SCRIPT.format(imports=imports, functions=functions),
        SCRIPT_STEPS_FILE: inspect.getsource(steps),
        SCRIPT_DATA_FILE: json.dumps(_data(witness, changes, seen), indent=1) + "\n",
    }


def _data(witness: Witness, changes: Changes, seen: Sighting) -> dict[str, Any]:
    def encoded(file: bytes) -> str:
        return base64.b64encode(file).decode()

    request, answer, earlier = seen.request, seen.answer, []
    with witness.trials.run(()) as run:
        model = run.model
        if "stale-image" in names(changes):
            sizes = [run.open(part).size for _, parts in request.turns for part in parts if isinstance(part, bytes)]
            same = [old for old in run.earlier if run.open(old).size in sizes]
            earlier = list(dict.fromkeys([*islice(run.earlier, 8), *same[:8]]))
    return {
        "format_version": 1,
        "checkpoint": witness.study.found.reference,
        "model": type(model).__name__,
        "image_processor": witness.image_processor and type(witness.image_processor).__name__,
        "changes": [(change.entry.apply.__name__, change.parameters) for change in changes],
        "reply": answer and answer.text,
        "prompt_tokens": answer and answer.prompt_tokens,
        "logprob": round(answer.top[0][0], 4) if answer and answer.top else None,
        "max_new_tokens": seen.budget,
        "settings": witness.settings,
        "continuing": request.continuing,
        "turns": [(role, [x if isinstance(x, str) else [encoded(x)] for x in parts]) for role, parts in request.turns],
        "earlier": list(map(encoded, earlier)),
    }
