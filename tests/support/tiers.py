"""Which cases of a large matrix `make test` runs. `make test-peers` runs the others."""

import pytest


def quick_only(cases, quick):
    assert set(quick) <= set(cases)
    return [
        pytest.param(*(case if isinstance(case, tuple) else [case]), marks=[] if case in quick else [pytest.mark.peers])
        for case in cases
    ]
