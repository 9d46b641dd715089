import pytest


@pytest.fixture(scope="session")
def bench(tmp_path_factory):
    from eval.planted.bench import Bench

    return Bench(tmp_path_factory.mktemp("bench"))


@pytest.fixture(scope="session")
def questions(bench):
    return bench.questions[True]


@pytest.fixture
def reference_loads(monkeypatch):
    """Grows by one each time that a diagnosis loads the reference."""
    from llava_trt.diagnosis.reference import checkpoint as reference

    loads, load = [], reference.load

    def counted(*arguments, **options):
        loads.append(load(*arguments, **options))
        return loads[-1]

    monkeypatch.setattr(reference, "load", counted)
    return loads
