"""Each triggered bug shows on its trigger, and on no ordinary request."""

import pytest

from eval.diagnosis.own_bugs import BugBench
from eval.planted.server import serving
from eval.planted.triggered import TRIGGERED, make_engine
from eval.planted.triggered.client import ask, user
from llava_trt.diagnosis.stages import STAGES
from tests.support import tiny

ORDINARY = [user(tiny.picture(7), "describe this image"), user(tiny.picture(8), "what is this")]


@pytest.fixture(scope="module")
def bug_bench(tmp_path_factory):
    return BugBench(tmp_path_factory.mktemp("triggered"))


def test_each_report_has_one_bug_with_known_stages():
    assert len({bug.title for bug in TRIGGERED}) == len({bug.source for bug in TRIGGERED}) == len(TRIGGERED) == 28
    assert all(bug.stages and bug.stages <= set(STAGES) for bug in TRIGGERED)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("bug", TRIGGERED, ids=lambda bug: bug.title)
def test_only_the_trigger_shows_the_bug(bug_bench, bug, dtype):
    with (
        serving(make_engine(bug_bench, bug, dtype, planted=False)) as healthy,
        serving(make_engine(bug_bench, bug, dtype)) as planted,
    ):
        for messages in ORDINARY:
            assert ask(planted, messages) == ask(healthy, messages)
        assert bug.shows(healthy) == bug.shows(healthy) != bug.shows(planted)
