"""What each side declares: its model config and its generation settings."""

import math
from collections.abc import Mapping
from typing import Any

from llava_trt.diagnosis.checks.needs import check
from llava_trt.diagnosis.checks.study import Meeting
from llava_trt.diagnosis.measurements import GENERATION_SETTINGS
from llava_trt.diagnosis.recording.survey import greedy
from llava_trt.diagnosis.stages import STAGES
from llava_trt.language.generation_config import sampling_from_config
from llava_trt.wording import listed, quoted, sentence

# Pixels and token ids are compared on every row, so for these two stages a key only explains what was found there.
_COMPARED_EXACTLY = ("preprocess", "prompt")
SHOWN = 3
_CONFIG_FIX = "Correct that key in the config that the engine was built from, and rebuild."


def compare_configs(meeting: Meeting) -> None:
    facts, own = meeting.reference.profile.facts, meeting.pipeline.profile.facts
    for stage in (stage for stage in STAGES if stage in {**facts.config, **own.config}):
        reference, engine = facts.config.get(stage, {}), own.config.get(stage, {})
        # transformers' own configs hold many keys that change nothing.
        decisive = facts.described and stage not in _COMPARED_EXACTLY
        if differences := _differences(list({**reference, **engine}), reference, engine):
            meeting.found.add(
                stage, "config", _account(differences), error=len(differences), decisive=decisive, fix=_CONFIG_FIX
            )
        else:
            meeting.found.add(stage, "config", "The config keys are equal.", error=0, decisive=False)


def compare_settings(meeting: Meeting) -> None:
    sides = (meeting.reference.profile, meeting.pipeline.profile)
    reference, engine = (greedy(side.sampling, 1).model_dump() for side in sides)
    if differences := _differences(list(reference), reference, engine):
        fix = "Give the engine the reference's generation_config.json, or pass these settings with each request."
        meeting.found.add("sampling", GENERATION_SETTINGS, _account(differences), error=len(differences), fix=fix)
    else:
        meeting.found.add("sampling", GENERATION_SETTINGS, "The settings in effect are equal.", error=0)
    random = ["temperature", "top_k", "top_p", "min_p"]
    reference, engine = (side.sampling.model_dump() for side in sides)
    if (reference["temperature"] or engine["temperature"]) and (idle := _differences(random, reference, engine)):
        evidence = _account(idle) + " That cannot change a greedy choice."
        meeting.found.add("sampling", "random sampling", evidence, error=len(idle), decisive=False)
    if not meeting.pipeline.profile.is_transformers:
        for notice in sampling_from_config(meeting.pipeline.profile.facts.generation)[1]:
            meeting.found.skip(f"a setting that the engine lacks ({notice.removesuffix('.')})")


config = check("the config", "shows pipeline")(compare_configs)
settings = check("generation settings", "shows pipeline")(compare_settings)


def _differences(keys: list[str], reference: Mapping[str, Any], engine: Mapping[str, Any]) -> list[str]:
    return [
        f"the engine has {key} {quoted(engine.get(key))} and the reference {quoted(reference.get(key))}"
        for key in keys
        if not _equal(reference.get(key), engine.get(key))
    ]


def _equal(one: Any, other: Any) -> bool:
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=1e-6)
    return bool(one == other)


def _account(differences: list[str]) -> str:
    return sentence(listed(differences, SHOWN).replace(" and the engine has", "; the engine has"))
