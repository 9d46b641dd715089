"""A failing request's files: itself, its passing neighbour, and a script that says whether it still fails."""

import ast
import inspect
import json
from dataclasses import replace
from typing import Any

from llava_trt.client import streams
from llava_trt.diagnosis.explore import resend, rules, sampling_rules
from llava_trt.diagnosis.explore.asking import Asker
from llava_trt.diagnosis.explore.requests import Request
from llava_trt.diagnosis.explore.rules import Pair, Rule
from llava_trt.diagnosis.explore.shrinking import Shrunk
from llava_trt.diagnosis.explore.trials import Trial
from llava_trt.diagnosis.measurements import Trigger
from llava_trt.diagnosis.options import TRIGGER_STEM
from llava_trt.numerics.floor import NOISE_MULTIPLE

_HEADER = '''"""Sends {stem}.json to a server, and exits with 1 while its fault is there. Written by llava-trt diagnose.

    python {stem}.py http://localhost:8000/v1

It exits with 0 once the fault is gone, and with 125 if it cannot tell, as `git bisect run` expects.
"""
'''


def hand_out(shrunk: Shrunk, asker: Asker, number: int) -> tuple[Trigger, dict[str, str]]:
    failing, stem = shrunk.failing, f"{TRIGGER_STEM}{number}"
    trigger, files = Trigger(description=shrunk.description, request=f"{stem}.json"), dict[str, Any]()
    files[f"{stem}.json"] = failing.heard and failing.heard.body
    # With no smaller request that passes, the nearest is its twin, or the same request sent alone.
    nearest = shrunk.neighbour.heard if shrunk.neighbour else None if failing.ruling else failing.twin
    if failing.condition.family == "picture" and failing.condition.rule is rules.same:
        nearest = failing.twin
    if nearest := failing.heard if failing.condition.family == "state" and not shrunk.edge else nearest:
        trigger.neighbour = f"{stem}-passes.json"
        files[trigger.neighbour] = nearest.body
    if rule_and_check := _check(failing, asker):
        files[f"{stem}-check.json"] = rule_and_check[1]
        trigger.script = f"{stem}.py"
    texts = {name: json.dumps(content, indent=1) + "\n" for name, content in files.items()}
    return trigger, texts | ({f"{stem}.py": _script(stem, rule_and_check[0])} if rule_and_check else {})


def _check(trial: Trial, asker: Asker) -> tuple[Rule, dict[str, Any]] | None:
    """None for a sampled reply that only the reference's odds show to be wrong."""

    def body(request: Request) -> dict[str, Any]:
        return asker.subject.body(asker.query(request))

    condition, heard, rule = trial.condition, trial.heard, trial.condition.rule
    if heard is None:
        return None
    check = {
        "twin": None,
        "expected": None,
        "mark": "",
        "noise": trial.noise,
        "beside": list(map(body, trial.beside)),
        "cancel": body(replace(trial.request, max_tokens=32)) if condition.cancelled else None,
        "lines before cancelling": 0 if condition.cancelled == "at once" else 6,
    }
    own = rule and rule(Pair(heard.body, heard.reply, (trial.twin or heard).reply, trial.noise or 1))
    if rule and own and own[0] > NOISE_MULTIPLE and trial.noise:
        mark = trial.request.mark * (condition.family == "state")
        return rule, check | {"twin": trial.twin and trial.twin.body, "mark": mark}
    if trial.ruling:
        return rules.as_transformers, check | {"expected": trial.ruling.expected, "noise": trial.ruling.noise}
    if not heard.body.get("temperature"):
        return rules.as_transformers, check | {"expected": heard.reply._replace(steps=[])}
    return None


def _script(stem: str, rule: Rule) -> str:
    """Those definitions of our own modules that the rule and `resend.main` lead to."""
    imports: dict[str, str] = {}
    definitions: dict[str, tuple[str, set[str]]] = {}
    for source in map(inspect.getsource, (streams, rules, sampling_rules, resend)):
        for node in ast.parse(source).body:
            text = ast.get_source_segment(source, node) or ""
            if isinstance(node, ast.Import | ast.ImportFrom) and "llava_trt" not in text:
                start = text.partition("import ")[0]
                imports |= {alias.name: f"{start}import {alias.name}" for alias in node.names}
            elif isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Assign):
                name = ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else node.name
                definitions[name] = text, {used.id for used in ast.walk(node) if isinstance(used, ast.Name)}
    needed, new = set[str](), {"main", rule.__name__}
    while new:
        needed |= new
        new = {used for name in new & set(definitions) for used in definitions[name][1]} - needed
    opening = "\n".join(
        ["from __future__ import annotations\n", *sorted(imports[name] for name in needed & {*imports})]
    )
    parts = [text for name, (text, _) in definitions.items() if name in needed]
    return "\n\n\n".join([_HEADER.format(stem=stem) + f"\n{opening}", *parts, f"sys.exit(main({rule.__name__}))\n"])
