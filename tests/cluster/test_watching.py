import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest

from llava_trt.cluster import replicas
from llava_trt.cluster.host import Loaded

OURS = Loaded("node", "onnx", "ours", 2, [])


class StandInCall:
    """Like Ray Serve's, one that failed raises again when it is cancelled."""

    def __init__(self, outcome):
        self.outcome = outcome

    def __await__(self):
        yield from asyncio.sleep(0).__await__()
        self.cancel()
        return self.outcome, []

    def cancel(self):
        if isinstance(self.outcome, Exception):
            raise self.outcome


@pytest.mark.parametrize(
    ("trouble", "warning"),
    [(RuntimeError("deleted"), "Lost replica 0 (deleted)"), (replace(OURS, fingerprint="other"), "different engines")],
)
def test_a_replicas_trouble_is_told_once_and_it_is_watched_until_it_is_back(monkeypatch, caplog, trouble, warning):
    monkeypatch.setattr(replicas, "PULSE_SECONDS", 0.001)
    outcomes, states = [OURS, *[trouble] * 4, OURS, OURS], []

    def pulse(_seconds):
        states.append(app.up)
        if not outcomes:
            raise asyncio.CancelledError
        return StandInCall(outcomes.pop(0))

    handle = SimpleNamespace(pulse=SimpleNamespace(remote=pulse), options=lambda stream: None)
    app = replicas.RemoteApp(0, handle, OURS)
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(app.watch())
    assert states == [True, True, False, False, False, False, True, True]
    assert caplog.text.count(warning) == 1
