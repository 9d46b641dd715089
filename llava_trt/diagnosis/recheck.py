"""Asking again only what failed in an earlier report. The report points to the data, and holds no copy of it."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from llava_trt.client.options import is_url
from llava_trt.diagnosis.arguments import Arguments, Location
from llava_trt.diagnosis.measurements import Earlier, Measurements, Repeat
from llava_trt.diagnosis.options import MEASUREMENTS_FILE
from llava_trt.diagnosis.recording.profile import Precision
from llava_trt.diagnosis.subjects.protocol import Subject
from llava_trt.diagnosis.verdict import Judged, judge
from llava_trt.engine.model import Model
from llava_trt.errors import UserError
from llava_trt.options import BuildOptions, flag_for
from llava_trt.requests.cases import Case
from llava_trt.storage import expanded
from llava_trt.wording import listed

# A report may be someone else's, so it can grant nothing: no key, no host to fetch from, and no trust in code.
_SETTINGS = {
    "limit",
    "max_new_tokens",
    "prompt_style",
    "rotate",
    "encoding",
    "answers_from",
    "sweep",
    "resizer",
    "reference_dtype",
    "ignore",
}
_REQUESTS = {"data", "prompt", "images"}
_LOADING = {"tiling", *Precision.model_fields}
_BUILDING = {*BuildOptions.model_fields, "vision_engine", "embeds_dtype", "device"}


def to_repeat(
    given: Mapping[str, Any], arguments: Arguments, cases: Sequence[Case], found: Measurements, judged: Judged
) -> Repeat:
    keywords = arguments.settings.model_dump(mode="json", include=_SETTINGS, exclude_defaults=True)
    keywords |= arguments.loading.model_dump(include=_LOADING if arguments.kind else {"tiling"}, exclude_defaults=True)
    if (reference := given["reference"]) and not is_url(reference):
        keywords["reference"] = _from_anywhere(reference.name if isinstance(reference, Model) else reference)
    files = [image for image in given["images"] if isinstance(image, str | os.PathLike) and os.path.isfile(image)]  # noqa: PTH113
    if given["data"] is not None:
        keywords["data"] = _from_anywhere(given["data"])
    elif isinstance(given["prompt"], str) and len(files) == len(given["images"]):
        keywords |= {"prompt": given["prompt"], "images": list(map(_from_anywhere, files))}
    failed = {flip.index for flip in [*judged.explained, *judged.unexplained]}
    if not failed or any(cause.cost < 1 for cause in judged.causes):
        failed |= set(found.followed) or {case.index for case in cases}
    # What a cache or a batch does to a prompt depends on the others.
    everything = any(cause.stage == "batching" for cause in judged.causes)
    everything |= bool(found.uncompared or found.interrupted or not judged.causes)
    rows = [(case.index, case.digest) for case in cases if everything or case.index in failed]
    engine = None if arguments.kind or isinstance(arguments.model, Model) else _from_anywhere(arguments.model)
    flags = sorted(name for name in (_BUILDING if engine else set()) | {"scorer"} if given.get(name) is not None)
    conditions = [one.name for one in found.conditions if one.status == "differs" and one.family != "your data"]
    return Repeat(keywords=keywords, rows=rows, engine=engine, flags=flags, conditions=conditions)


def _from_anywhere(name: Location) -> str:
    return os.path.realpath(path) if os.path.exists(path := expanded(name)) else os.fspath(name)  # noqa: PTH110


def is_same_folder(one: Location, other: Location) -> bool:
    return os.path.realpath(expanded(one)) == os.path.realpath(expanded(other))


class Recheck:
    def __init__(self, folder: Location) -> None:
        self._folder, path = folder, Path(expanded(folder), MEASUREMENTS_FILE)
        try:
            found = Measurements.model_validate_json(path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            raise UserError(f"{folder} holds no finished report. Give --recheck the -o of a diagnosis.") from None
        except ValidationError:
            raise UserError(f"{path} is damaged, or from a later release. Diagnose again without --recheck.") from None
        judged = judge(found)
        if judged.verdict in ("match", "noise"):
            raise UserError(f"Nothing failed in {folder}, so there is nothing to recheck. Leave --recheck out.")
        if found.repeat is None:
            raise UserError(f"{folder} is from a release that did not note its data. Diagnose again without --recheck.")
        self._repeat, self._shown, self._against_engine = found.repeat, found.shown, found.against_engine
        self.conditions = None if found.interrupted or found.lapsed else found.repeat.conditions
        """Those to explore again. None for all."""
        self.causes = [
            Earlier(stage=cause.stage, stages=cause.stages, bug=cause.bug and cause.bug.name) for cause in judged.causes
        ]

    def completed(self, model: Any, given: Mapping[str, Any]) -> dict[str, Any]:
        """The earlier diagnosis's keywords, under those that are given now."""
        for name in ("allow_flips", "allow_kl", "record_only"):
            if given.get(name) is not None and given[name] is not False:
                raise UserError(f"--recheck asks only what failed, so {flag_for(name)} cannot apply. Leave it out.")
        if self._against_engine and not (given["reference"] or given.get("traces")):
            raise UserError(f"{self._folder} compared two engines. Give the same --reference or --traces again.")
        same = isinstance(model, str | os.PathLike) and _from_anywhere(model) == self._repeat.engine
        for name in (name for name in self._repeat.flags if given.get(name) is None and (same or name == "scorer")):
            raise UserError(
                f"The diagnosis in {self._folder} had {flag_for(name)}, so this would test something else. "
                "Give it again, or diagnose without --recheck."
            )
        names = _SETTINGS | {"reference"}
        names |= _REQUESTS if given["data"] is None and given["prompt"] is None and not len(given["images"]) else set()
        names |= _LOADING if isinstance(model, str | os.PathLike | Subject) else set()
        earlier = {name: value for name, value in self._repeat.keywords.items() if name in names}
        if is_url(earlier.get("reference")):
            del earlier["reference"]
        now = {name: value for name, value in given.items() if value is not None and (name != "images" or len(value))}
        return {**({} if "ignore" in earlier | now else {"search_seconds": 0}), **given, **earlier, **now}

    def doubt_what_is_hidden(self, found: Measurements) -> None:
        if hidden := sorted(set(self._shown) - set(found.shown)):
            found.skip(f"what the engine showed then and does not show now ({listed(hidden)})", essential=True)

    def chosen(self, cases: Sequence[Case]) -> list[Case]:
        digests = dict(self._repeat.rows)
        same = [case for case in cases if case.index in digests and case.digest == digests[case.index]]
        if lost := digests.keys() - {case.index for case in same}:
            raise UserError(
                f"Prompt {min(lost, key=str)!r} of {self._folder} is missing from the data, or has changed. "
                "Give the same data and flags as then, or diagnose again without --recheck."
            )
        return same
