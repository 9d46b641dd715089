"""Changes that are read off the model itself: each of its settings, and each role that a weight or a module has."""

from llava_trt.diagnosis.explain.changes import Entry
from llava_trt.diagnosis.explain.derived import modules, settings, weights
from llava_trt.diagnosis.explain.derived.roles import roles_in
from llava_trt.diagnosis.explain.plain import Run


def derived_entries(run: Run) -> list[Entry]:
    roles = roles_in(run)
    return [*settings.entries(run), *weights.entries(run, roles), *modules.entries(run, roles)]
